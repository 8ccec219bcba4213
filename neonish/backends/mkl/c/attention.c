/* Attention and its gradient; see neonish.ops.attention. Outputs are overwritten.
 *
 * A thread takes one head at a time. It packs the keys and values, and goes through the queries in
 * blocks of up to BLOCK. It holds the scores of only that block, as (keys, BLOCK): a query is a
 * vector lane, so the softmax needs no sums across lanes. Packed rows are padded with zeros to
 * whole vectors, and their number to whole tiles, so that the GEMMs have no edges.
 */
#include "functions.h"
#include "register_tile.h"
#include "transposed.h"
#if DROPOUT
#include "random.c"
#endif
#if BF16
#include "bf16.h"
#endif

#define BLOCK_VECTORS 3
#define BLOCK (BLOCK_VECTORS * LANES)
#define TILE_ROWS (REGISTERS >= 32 && LANES > 4 ? 8 : 4) /* it divides LANES */
#define RUN_KEYS 128 /* keys in one partial sum, which bounds the rounding error of a long sequence */

typedef struct {
    const float *q, *k, *v, *dy, *mask;
    const i64 *state, *first_row;
    float *y, *dq, *dk, *dv;
    void *scratch; /* `thread_bytes` for each of `parts` */
    i64 batch, heads, queries, keys, key_size, value_size;
    i64 mask_strides[4];
    i64 heads_first, is_causal, threshold, parts, thread_bytes;
    double scale, boost; /* boost: what dropout multiplies by */
    OPTIONAL(mask, state, first_row)
} attention_args;

/* One head of a tensor: `length` rows of `size` floats, `stride` apart. */
typedef struct { i64 offset, stride, size; } head_view;

/* A thread's scratch. Rows are `key_width` or `value_width` long; columns are (width, BLOCK). */
typedef struct {
    i64 key_width, value_width;
    float *k, *v, *dk, *dv;        /* a row for each key */
    float *q, *dy, *columns, *out; /* of the block's queries */
    float *p, *ds, *factors;       /* (keys, BLOCK): P, the mask and later dS, and dropout's factors */
    u8 *kept;                      /* (BLOCK, keys) */
} workspace;

/* The queries from `first` on, which fill `vectors`, and the `keys` that they may see. */
typedef struct { i64 head, first, count, vectors, keys; } block;

#define EACH_VECTOR(b) UNROLL for (int h = 0; h < BLOCK_VECTORS; h++) if (h < (b).vectors)
#define EACH_KEY(b) for (i64 key = 0; key < (b).keys; key++) EACH_VECTOR(b)
#define AT(pairs) ((vf *)(pairs))[key * BLOCK_VECTORS + h]

INLINE i64 padded(i64 count) { return ceil_div(count, LANES) * LANES; }

static workspace workspace_of(const attention_args *a, i64 part) {
    workspace w = {padded(a->key_size), padded(a->value_size)};
    const i64 keys = padded(a->keys), widest = greater(w.key_width, w.value_width);
    float *next = a->scratch + part * a->thread_bytes;
#define TAKE(floats) ((next += (floats)) - (floats))
    w.k = TAKE(keys * w.key_width), w.v = TAKE(keys * w.value_width);
    w.dk = TAKE(keys * w.key_width), w.dv = TAKE(keys * w.value_width);
    w.q = TAKE(BLOCK * widest), w.dy = TAKE(BLOCK * widest);
    w.columns = TAKE(BLOCK * widest), w.out = TAKE(BLOCK * widest);
    w.p = TAKE(keys * BLOCK), w.ds = TAKE(keys * BLOCK), w.factors = TAKE(keys * BLOCK), w.kept = (u8 *)next;
    return w;
}

INLINE head_view view_of(const attention_args *a, i64 head, i64 length, i64 size) {
    if (a->heads_first) return (head_view){head * length * size, size, size};
    const i64 stride = a->heads * size;
    return (head_view){head / a->heads * length * stride + head % a->heads * size, stride, size};
}

#define ROWS_AHEAD 8 /* a head's rows lie too far apart for the hardware's prefetcher */

/* Copy `count` rows from `first` on, and pad them. Returns whether they are all finite. */
NOINLINE int pack(float *to, const float *tensor, head_view view, i64 first, i64 count) {
    const i64 width = padded(view.size);
    vi not_finite = {0};
    for (i64 row = 0; row < count; row++) {
        const float *from = tensor + view.offset + (first + row) * view.stride;
        for (i64 i = 0; i < width; i += LANES) {
            __builtin_prefetch(from + ROWS_AHEAD * view.stride + i, 0, 2);
            vf x = load(from + i);
            if (i + LANES > view.size) x = keep(first_lanes(view.size - i), x);
            store(to + row * width + i, x);
            not_finite |= (vi)(x - x);
        }
    }
    __builtin_memset(to + count * width, 0, (padded(count) - count) * width * sizeof(float));
    return sum_lanes((vf)not_finite) == 0;
}

/* The inverse of `pack`. If there are `scales`, each row is multiplied by its own. */
NOINLINE void unpack(float *tensor, head_view view, i64 first, i64 count, const float *from, const float *scales) {
    for (i64 row = 0; row < count; row++, from += padded(view.size)) {
        float *to = tensor + view.offset + (first + row) * view.stride;
        const float scale = scales ? scales[row] : 1;
        for (i64 i = 0; i < view.size; i += LANES) {
            __builtin_prefetch(to + ROWS_AHEAD * view.stride + i, 1, 2);
            store_first(to + i, load(from + i) * scale, view.size - i);
        }
    }
}

/* ---- GEMMs: c = a b, or += with `add`. b and c have rows of `stride`; a[i][j] is at i * down + j * along. */

INLINE void multiply_panel(const int vectors, float *c, const float *a, i64 down, i64 along, const float *b,
                           i64 stride, i64 rows, i64 depth, int add) {
    for (i64 row = 0; row < rows; row += TILE_ROWS, a += TILE_ROWS * down, c += TILE_ROWS * stride) {
        tile_sums sums;
        const tile_operands o = {{a}, (const vf *)b, TILE_ROWS, down, along, stride / LANES, .is_often_shallow = 1};
        multiply_in_registers(TILE_ROWS, vectors, o, depth, sums);
        UNROLL for (int i = 0; i < TILE_ROWS; i++)
            UNROLL for (int v = 0; v < vectors; v++) {
                float *to = c + i * stride + v * LANES;
                if (add) sums[i][v] += load(to);
                store(to, sums[i][v]);
            }
    }
}

INLINE void multiply(float *c, const float *a, i64 down, i64 along, const float *b, i64 stride, i64 rows,
                     i64 depth, i64 vectors, int add) {
#if BF16
    return round_and_multiply((operand){a, rows, depth, down, along}, (operand){b, vectors * LANES, depth, 1, stride},
                              (bf16_gemm){.c = c, .addend = add ? c : 0, .c_row_stride = stride, .vector_stride = LANES}, 0);
#endif
    for (i64 width; vectors; vectors -= width, b += width * LANES, c += width * LANES) {
        width = vectors == 4 ? 2 : lesser(vectors, 3);
        if (width == 3) multiply_panel(3, c, a, down, along, b, stride, rows, depth, add);
        else if (width == 2) multiply_panel(2, c, a, down, along, b, stride, rows, depth, add);
        else multiply_panel(1, c, a, down, along, b, stride, rows, depth, add);
    }
}

/* The dot product of each key's row with each query's, as (keys, BLOCK). */
NOINLINE void dot_keys_queries(const workspace *w, block b, float *pairs, const float *of_keys, const float *of_queries, i64 size) {
    const i64 width = padded(size);
    for (i64 h = 0; h < b.vectors; h++)
        load_transposed(of_queries + h * LANES * width, width, LANES, width, (vf *)w->columns + h, BLOCK_VECTORS);
    multiply(pairs, of_keys, width, 1, w->columns, BLOCK, b.keys, size, b.vectors, 0);
}

/* For each query, the keys' rows weighted by (keys, BLOCK). */
NOINLINE void mix_for_queries(block b, float *out, const float *weights, const float *rows, i64 width) {
    i64 key = 0;
    do multiply(out, weights + key * BLOCK, 1, BLOCK, rows + key * width, width, b.count, lesser(RUN_KEYS, b.keys - key), width / LANES, key > 0);
    while ((key += RUN_KEYS) < b.keys);
}

/* Add to each key the queries' rows weighted by (keys, BLOCK). */
NOINLINE void mix_for_keys(block b, float *sums, const float *weights, const float *rows, i64 width) {
    for (i64 key = 0; key < b.keys; key += RUN_KEYS) /* so that a long sequence's sums pass through L1 once */
        multiply(sums + key * width, weights + key * BLOCK, BLOCK, 1, rows, width, lesser(RUN_KEYS, b.keys - key), b.count, width / LANES, 1);
}

/* ---- One block of queries */

/* Load the mask into w->ds. Returns the number of keys up to and including the last unmasked one. */
NOINLINE i64 read_mask(const attention_args *a, const workspace *w, block b) {
    const i64 *strides = a->mask_strides;
    const float *mask = a->mask + b.head / a->heads * strides[0] + b.head % a->heads * strides[1] + b.first * strides[2];
    for (i64 h = 0; h < b.vectors; h++, mask += LANES * strides[2])
        if (strides[2] && strides[3])
            load_transposed(mask, strides[2], b.count - h * LANES, b.keys, (vf *)w->ds + h, BLOCK_VECTORS);
        else
            for (i64 key = 0; key < b.keys; key++) AT(w->ds) = strides[2] ? load(mask) : splat(mask[key * strides[3]]);
    for (i64 key = b.keys - 1; key >= 0; key--) {
        vi is_seen = {0};
        EACH_VECTOR(b) is_seen |= first_lanes(b.count - h * LANES) & (AT(w->ds) != -INFINITY);
        if (sum_lanes(keep(is_seen, splat(1)))) return key + 1;
    }
    return 0;
}

/* Store exp(score - maximum) in w->p, and the reciprocal of each query's sum in `scales`. */
NOINLINE void softmax_numerators(const attention_args *a, const workspace *w, block b, vf *scales) {
    float *p = w->p;
    const float *mask = a->mask ? w->ds : 0, scale = a->scale;
    const i64 seen_by_all = a->is_causal ? b.first + 1 : b.keys;
    reg top[BLOCK_VECTORS], total[BLOCK_VECTORS] = {0};
    dot_keys_queries(w, b, p, w->k, w->q, a->key_size);
    UNROLL for (int h = 0; h < BLOCK_VECTORS; h++) top[h] = splat(-INFINITY);
    EACH_KEY(b) {
        vf score = AT(p) * scale;
        if (mask) score += AT(mask);
        if (key >= seen_by_all) score = choose(first_lanes(key - b.first - h * LANES), splat(-INFINITY), score);
        top[h] = choose(score > (vf)top[h], score, top[h]);
        AT(p) = score;
    }
    EACH_VECTOR(b) top[h] = keep((vf)top[h] != -INFINITY, top[h]);
    for (block run = b; b.keys > 0; b.keys -= RUN_KEYS, p += RUN_KEYS * BLOCK) {
        reg sum[BLOCK_VECTORS] = {0};
        run.keys = lesser(b.keys, RUN_KEYS);
        EACH_KEY(run) {
            vf x = AT(p) - top[h];
#pragma omp simd
            for (int i = 0; i < LANES; i++) x[i] = exp_of_negative(x[i]);
            sum[h] += AT(p) = x;
        }
        EACH_VECTOR(b) total[h] += sum[h];
    }
    EACH_VECTOR(b) scales[h] = keep((vf)total[h] != 0, 1 / total[h]);
}

#if DROPOUT
NOINLINE void draw_factors(const attention_args *a, const workspace *w, block b) {
    const i64 element = ((*a->first_row * a->heads + b.head) * a->queries + b.first) * a->keys;
    random_mask(&(mask_args){.state = a->state, .first_row = &element, .row_size = 1, .mask = w->kept,
                             .size = b.count * a->keys, .threshold = a->threshold});
    const vf boost = splat(a->boost);
    for (i64 h = 0; h < b.vectors; h++)
        for (i64 first = 0; first < b.keys; first += LANES) {
            vf square[LANES];
            UNROLL for (int i = 0; i < LANES; i++) square[i] = keep(load_bytes(w->kept + (h * LANES + i) * a->keys + first) != 0, boost);
            transpose(square);
            UNROLL for (i64 i = 0, key = first; i < LANES; i++, key++) AT(w->factors) = square[i];
        }
}
#endif

/* Turn dP into dS, and w->p into the probabilities that multiplied the values, after dropout. A query's
 * dS must add up to zero, or the mean of the keys leaks into its dq. So a second pass subtracts the
 * rounding error of the first pass's mean. */
NOINLINE void softmax_backward(const workspace *w, block b, const vf *scales, float scale) {
    float *p = w->p, *ds = w->ds;
    const float *factors = w->factors;
    reg mean[BLOCK_VECTORS] = {0}, rest[BLOCK_VECTORS] = {0};
    EACH_KEY(b) {
        if (DROPOUT) AT(ds) *= AT(factors);
        const vf weight = AT(p) *= scales[h];
        mean[h] += weight * AT(ds);
    }
    EACH_KEY(b) rest[h] += AT(p) * (AT(ds) - mean[h]);
    EACH_KEY(b) {
        AT(ds) = AT(p) * (AT(ds) - mean[h] - rest[h]) * scale;
        if (DROPOUT) AT(p) *= AT(factors);
    }
}

static void one_head(const attention_args *a, const workspace *w, i64 head) {
    const head_view q = view_of(a, head, a->queries, a->key_size), y = view_of(a, head, a->queries, a->value_size);
    const head_view k = view_of(a, head, a->keys, a->key_size), v = view_of(a, head, a->keys, a->value_size);
    const int keys_are_finite = pack(w->k, a->k, k, 0, a->keys) & pack(w->v, a->v, v, 0, a->keys);
    if (a->dy) __builtin_memset(w->dk, 0, padded(a->keys) * (w->key_width + w->value_width) * sizeof(float));

    const i64 vectors = ceil_div(a->queries, LANES), blocks = ceil_div(vectors, BLOCK_VECTORS);
    for (i64 i = 0, first = 0; i < blocks; i++) {
        block b = {head, first, .vectors = (vectors + i) / blocks, .keys = a->keys};
        b.count = lesser(b.vectors * LANES, a->queries - first), first += b.count;
        int is_finite = keys_are_finite & pack(w->q, a->q, q, b.first, b.count);
        if (a->dy) is_finite &= pack(w->dy, a->dy, y, b.first, b.count);

        /* Skip whole vectors of keys that are masked for every query of the block, unless that would
         * hide a 0 * NaN. */
        if (a->is_causal && is_finite) b.keys = lesser(b.keys, padded(first));
        const i64 visible = a->mask ? read_mask(a, w, b) : b.keys;
        if (is_finite) b.keys = lesser(b.keys, padded(visible));

        vf scales[BLOCK_VECTORS];
        softmax_numerators(a, w, b, scales);
#if DROPOUT
        draw_factors(a, w, b);
        if (!a->dy) EACH_KEY(b) AT(w->p) *= AT(w->factors);
#endif
        if (!a->dy) {
            mix_for_queries(b, w->out, w->p, w->v, w->value_width);
            unpack(a->y, y, b.first, b.count, w->out, (const float *)scales);
            continue;
        }
        dot_keys_queries(w, b, w->ds, w->v, w->dy, a->value_size);
        softmax_backward(w, b, scales, a->scale);
        mix_for_keys(b, w->dv, w->p, w->dy, w->value_width);
        mix_for_keys(b, w->dk, w->ds, w->q, w->key_width);
        mix_for_queries(b, w->out, w->ds, w->k, w->key_width);
        unpack(a->dq, q, b.first, b.count, w->out, 0);
    }
    if (a->dy) unpack(a->dk, k, 0, a->keys, w->dk, 0), unpack(a->dv, v, 0, a->keys, w->dv, 0);
}

/* Computes y, or if there is a dy the gradients. */
static void each_head(const attention_args *a) {
#pragma omp parallel for schedule(static) if (a->parts > 1)
    for (i64 part = 0; part < a->parts; part++) {
        const workspace w = workspace_of(a, part);
        const i64 heads = a->batch * a->heads, end = share(heads, part + 1, a->parts);
        for (i64 head = share(heads, part, a->parts); head < end; head++) one_head(a, &w, head);
    }
}

OPTIONAL(dy, dq, dk, dv)
void attention(const attention_args *a) { each_head(a); }

OPTIONAL(y)
void attention_grad(const attention_args *a) { each_head(a); }
