/* GEMM in bfloat16: float32 operands are rounded as they are packed, and the sums are float32.
 *
 * BF16 is 1 for the dot products of AVX-512 BF16, and 2 for the tiles of AMX. Both multiply pairs
 * along the depth. Any pairing will do if A and B agree, and k with half + k needs no shuffle across
 * loads. Both take the same packed operands, which are padded with zeros to whole tiles:
 *
 *     A   [LANES pairs of the depth][row]     a vector holds those pairs of one row
 *     B   [LANES columns][pair of the depth]  a vector holds one pair of each of those columns
 */
#pragma once
#include "bf16_instructions.h"
#include "microkernel.h"

#define BF16_VECTORS 4 /* of B and C, at most, in one call of `multiply_rounded` */

INLINE i64 whole_tiles(i64 count) { return ceil_div(count, LANES) * LANES; }
INLINE i64 pairs_in(i64 depth) { return (depth + 1) / 2; }

/* ---- Packing */

/* `lines` rows of A or columns of B, each `depth` long. One of the strides is 1. */
typedef struct {
    const float *at;
    i64 lines, depth, line_stride, depth_stride;
} operand;

/* One tile at a time, in the order of x's memory. A tile's vectors run `along_depth` or across it, as
 * they were loaded, and are transposed if the packed form has them the other way. */
INLINE void round_tiles(const int is_a, const int along_depth, operand x, pairs *packed, int prefetch) {
    const i64 half = pairs_in(x.depth), stride = along_depth ? x.line_stride : x.depth_stride;
    const i64 to_high = along_depth ? half : half * stride;
    for (i64 outer = 0; outer < (along_depth ? x.lines : half); outer += LANES)
        for (i64 inner = 0; inner < (along_depth ? half : x.lines); inner += LANES) {
            const i64 line = along_depth ? outer : inner, k = along_depth ? inner : outer;
            const i64 lines = x.lines - line, lows = half - k, highs = x.depth - half - k;
            const vi low_lanes = first_lanes(along_depth ? lows : lines), high_lanes = first_lanes(along_depth ? highs : lines);
            const float *from = x.at + outer * stride + inner;
            vf tile[LANES];
            UNROLL for (int i = 0; i < LANES; i++, from += stride) {
                const vf low = i < (along_depth ? lines : lows) ? keep(low_lanes, load(from)) : (vf){0};
                const vf high = i < (along_depth ? lines : highs) ? keep(high_lanes, load(from + to_high)) : (vf){0};
                tile[i] = (vf)paired(low, high);
                if (prefetch) __builtin_prefetch(from + LANES * stride, 0, 2), __builtin_prefetch(from + LANES * stride + to_high, 0, 2);
            }
            if (is_a != along_depth) transpose(tile);
            pairs *to = packed + (is_a ? k / LANES * whole_tiles(x.lines) + line : line / LANES * whole_tiles(half) + k);
            UNROLL for (int i = 0; i < LANES; i++) to[i] = (pairs)tile[i];
        }
}

NOINLINE void round_a(operand a, pairs *packed) {
    if (a.depth_stride == 1) round_tiles(1, 1, a, packed, 0);
    else round_tiles(1, 0, a, packed, 0);
}

/* With `prefetch`, for a B that is not in the cache. */
INLINE void round_b(operand b, pairs *packed, const int prefetch) {
    if (b.line_stride == 1) round_tiles(0, 0, b, packed, prefetch);
    else round_tiles(0, 1, b, packed, prefetch);
}

/* ---- C = A B + addend */

typedef struct {
    const pairs *a, *b;
    float *c;
    const float *addend; /* null, c itself, or with a row stride of 0 a bias */
    i64 rows, depth, vectors, last_lanes;
    i64 c_row_stride, addend_row_stride, vector_stride; /* in floats */
    byte_range urgent;                                  /* prefetched during the GEMM */
    prefetch_queue *later;                              /* prefetched after `urgent`; may be null */
} bf16_gemm;

INLINE void store_sum(const bf16_gemm *p, i64 row, i64 v, vf sum) {
    if (p->addend) sum += load(p->addend + row * p->addend_row_stride + v * p->vector_stride);
    store_first(p->c + row * p->c_row_stride + v * p->vector_stride, sum, v < p->vectors - 1 ? LANES : p->last_lanes);
}

#if BF16 == 1

#define BF16_ROWS(vectors) (REGISTERS >= 32 ? ((vectors) == 4 ? 6 : 8) : (vectors) > 2 ? 2 : 8 / (vectors))

/* `rows` rows from `first` on, with their sums in registers. The last may be padding. */
INLINE void dot_rows(const int rows, const int vectors, bf16_gemm *p, i64 first) {
    const i64 half = pairs_in(p->depth), b_stride = whole_tiles(half);
    const pairs *a = p->a + first, *b = p->b;
    reg sum[8][BF16_VECTORS];
    UNROLL for (int i = 0; i < rows; i++) UNROLL for (int v = 0; v < vectors; v++) sum[i][v] = (reg){0};
    for (i64 left = half; left > 0; left -= LANES, a += whole_tiles(p->rows)) {
        cursor ahead = next_to_fetch(&p->urgent, p->later, lesser(left, LANES));
        for (const unsigned *word = (const unsigned *)a, *end = word + lesser(left, LANES); word != end; word++, b++) {
            __builtin_prefetch(ahead.at, 0, 2), ahead.at += ahead.pace;
            pairs of_b[BF16_VECTORS];
            UNROLL for (int v = 0; v < vectors; v++) of_b[v] = b[v * b_stride];
            UNROLL for (int i = 0; i < rows; i++) {
                const pairs of_a = word[i * LANES] + (pairs){0};
                UNROLL for (int v = 0; v < vectors; v++) sum[i][v] = add_dot(sum[i][v], of_a, of_b[v]);
            }
        }
    }
    bf16_gemm to = *p; /* a local copy, which the stores cannot alias */
    to.vectors = vectors;
    UNROLL for (int i = 0; i < rows; i++)
        if (i < rows - 1 || first + i < to.rows) UNROLL for (int v = 0; v < vectors; v++) store_sum(&to, first + i, v, sum[i][v]);
}

#define EACH_BF16_SHAPE(F) F(2, 1) F(4, 1) F(6, 1) F(8, 1) F(2, 2) F(4, 2) F(6, 2) F(8, 2) F(2, 3) F(4, 3) F(6, 3) F(8, 3) F(2, 4) F(4, 4) F(6, 4)
#define DEFINE_DOT(rows, vectors)                                            \
    static void dot_##rows##_##vectors(bf16_gemm *p, i64 first) {            \
        if (rows <= BF16_ROWS(vectors)) dot_rows(rows, vectors, p, first); \
    }
#define DOT_ENTRY(rows, vectors) [vectors][rows / 2] = dot_##rows##_##vectors,
EACH_BF16_SHAPE(DEFINE_DOT)
static void (*const dots[5][5])(bf16_gemm *, i64) = {EACH_BF16_SHAPE(DOT_ENTRY)};

NOINLINE void multiply_rounded(bf16_gemm *p) {
    for (i64 first = 0, most = BF16_ROWS(p->vectors); first < p->rows; first += most)
        dots[p->vectors][(lesser(p->rows - first, most) + 1) / 2](p, first);
}

#else

/* Up to 2 x 2 tiles of sums (0 to 3) at a time, from two tiles of A (4, 5) and two of B (6, 7). */
NOINLINE void multiply_rounded(bf16_gemm *p) {
    const bf16_gemm to = *p;
    const i64 depth = whole_tiles(pairs_in(to.depth));
    TILES_BEGIN();
    for (i64 v = 0; v < to.vectors; v += 2)
        for (i64 first = 0; first < to.rows; first += 2 * LANES) {
            const int is_tall = first + LANES < to.rows, is_wide = v + 1 < to.vectors;
            const pairs *a = to.a + first, *b = to.b + v * depth;
            TILE_ZERO(0); TILE_ZERO(1); TILE_ZERO(2); TILE_ZERO(3);
            for (i64 k = 0; k < depth; k += LANES, a += whole_tiles(to.rows)) {
                TILE_LOAD(4, a); TILE_LOAD(6, b + k); TILE_DOT(0, 4, 6);
                if (is_tall) { TILE_LOAD(5, a + LANES); TILE_DOT(1, 5, 6); }
                if (is_wide) { TILE_LOAD(7, b + depth + k); TILE_DOT(2, 4, 7); }
                if (is_tall && is_wide) TILE_DOT(3, 5, 7);
                if (p->urgent.at < p->urgent.end) fetch_from(&p->urgent, LANES);
                else if (p->later) fetch_some(p->later, LANES);
            }
            vf sums[2][2 * LANES] __attribute__((aligned(64)));
            TILE_STORE(0, sums[0]);
            if (is_tall) TILE_STORE(1, sums[0] + LANES);
            if (is_wide) TILE_STORE(2, sums[1]);
            if (is_tall && is_wide) TILE_STORE(3, sums[1] + LANES);
            for (i64 i = 0; i < lesser(2 * LANES, to.rows - first); i++)
                for (int j = 0; j <= is_wide; j++) store_sum(&to, first + i, v + j, sums[j][i]);
        }
    TILES_END();
}

#endif

/* ---- For operands that are in the cache, and are used once */

#define ROUNDED_ROWS 96
#define ROUNDED_DEPTH 192

/* Round A and B on the stack, a part at a time, and multiply them. `p` says where the result goes. If there is
 * a memo, A is rounded into that. */
NOINLINE void round_and_multiply(operand a, operand b, bf16_gemm p, memo *kept) {
    pairs of_a[ROUNDED_ROWS * ROUNDED_DEPTH / 2 / LANES] __attribute__((aligned(64)));
    pairs of_b[BF16_VECTORS * ROUNDED_DEPTH / 2] __attribute__((aligned(64)));
    float *const c = p.c;
    const int accumulates = p.addend != 0;
    p.b = of_b, p.last_lanes = LANES, p.addend_row_stride = p.c_row_stride;
    for (i64 column = 0; column < b.lines; column += BF16_VECTORS * LANES)
        for (i64 k = 0; !k || k < a.depth; k += ROUNDED_DEPTH) {
            p.vectors = lesser(BF16_VECTORS, (b.lines - column) / LANES), p.depth = lesser(ROUNDED_DEPTH, a.depth - k);
            round_b((operand){b.at + column + k * b.depth_stride, p.vectors * LANES, p.depth, 1, b.depth_stride}, of_b, 0);
            for (i64 row = 0; row < a.lines; row += ROUNDED_ROWS) {
                p.rows = lesser(ROUNDED_ROWS, a.lines - row);
                p.c = c + row * p.c_row_stride + column / LANES * p.vector_stride, p.addend = accumulates || k ? p.c : 0;
                pairs *rounded = kept ? next_of(kept, whole_tiles(p.rows) * whole_tiles(pairs_in(p.depth)) * 4) : of_a;
                if (!kept || !kept->is_filled)
                    round_a((operand){a.at + row * a.line_stride + k * a.depth_stride, p.rows, p.depth, a.line_stride, a.depth_stride}, rounded);
                p.a = rounded;
                multiply_rounded(&p);
            }
        }
}
