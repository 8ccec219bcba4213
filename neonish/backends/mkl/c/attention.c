/* Attention and its gradient; see neonish.ops.attention. Outputs are overwritten.
 *
 * A thread takes one head at a time. It packs the keys and values, and goes through the queries in
 * blocks of PANEL. It holds the scores of only that block, as (keys, PANEL): a query is a vector
 * lane, so the softmax needs no sums across lanes. Packed rows are padded with zeros to whole
 * panels, and there are whole panels of them, so the matrix product has no edges.
 */
#include "functions.h"
#if DROPOUT
#include "random.c"
#endif

#define PANEL (2 * LANES)
#define ROWS (REGISTERS / 4) /* of a block of the product; it divides PANEL */
#define RUN_KEYS 128         /* are summed apart, which bounds the rounding error of a long sequence */

typedef struct {
    const float *q, *k, *v, *dy, *mask;
    const i64 *state, *first_row;
    float *y, *dq, *dk, *dv, *scratch; /* scratch: `part_floats` for each of `parts` */
    i64 batch, heads, queries, keys, key_size, value_size;
    i64 mask_strides[4];
    i64 heads_first, is_causal, threshold, parts, part_floats;
    double scale, boost; /* boost: what dropout multiplies by */
    OPTIONAL(mask, state, first_row)
} attention_args;

/* One head of a tensor: `length` rows of `size` floats, `stride` apart. */
typedef struct { i64 offset, stride, size; } head_view;

/* A thread's scratch. Rows are `key_width` or `value_width` long; columns are (width, PANEL). */
typedef struct {
    i64 key_width, value_width;
    float *k, *v, *dk, *dv;                       /* a row for each key */
    float *q, *dy, *q_columns, *dy_columns, *out; /* of the block's queries */
    float *p, *ds;                                /* (keys, PANEL) */
    u8 *kept;                                     /* (PANEL, keys) */
} workspace;

INLINE i64 padded(i64 count) { return ceil_div(count, PANEL) * PANEL; }

static workspace workspace_of(const attention_args *a, i64 part) {
    workspace w = {padded(a->key_size), padded(a->value_size)};
    const i64 keys = padded(a->keys), widest = greater(w.key_width, w.value_width);
    float *next = a->scratch + part * a->part_floats;
#define TAKE(floats) ((next += (floats)) - (floats))
    w.k = TAKE(keys * w.key_width), w.v = TAKE(keys * w.value_width);
    w.dk = TAKE(keys * w.key_width), w.dv = TAKE(keys * w.value_width);
    w.q = TAKE(PANEL * widest), w.q_columns = TAKE(PANEL * widest), w.out = TAKE(PANEL * widest);
    w.dy = TAKE(PANEL * widest), w.dy_columns = TAKE(PANEL * widest);
    w.p = TAKE(keys * PANEL), w.ds = TAKE(keys * PANEL), w.kept = (u8 *)next;
    return w;
}

INLINE head_view view_of(const attention_args *a, i64 head, i64 length, i64 size) {
    if (a->heads_first) return (head_view){head * length * size, size, size};
    const i64 stride = a->heads * size;
    return (head_view){head / a->heads * length * stride + head % a->heads * size, stride, size};
}

/* Copy `count` rows from `first` on, and pad them. Returns whether they are all finite. */
NOINLINE int pack(float *to, const float *tensor, head_view view, i64 first, i64 count) {
    const i64 width = padded(view.size);
    vf zero_if_finite = {0};
    for (i64 row = 0; row < count; row++) {
        const float *from = tensor + view.offset + (first + row) * view.stride;
        i64 i = 0;
        for (; i + LANES <= view.size; i += LANES) {
            const vf x = load(from + i);
            store(to + row * width + i, x);
            zero_if_finite = (vf)((vi)zero_if_finite | (vi)(x - x));
        }
        for (; i < width; i += LANES) {
            const vf x = i < view.size ? load_first(from + i, view.size - i) : splat(0);
            store(to + row * width + i, x);
            zero_if_finite += x - x;
        }
    }
    __builtin_memset(to + count * width, 0, (padded(count) - count) * width * sizeof(float));
    return sum_lanes(zero_if_finite) == 0;
}

NOINLINE void unpack(float *tensor, head_view view, i64 first, i64 count, const float *from) {
    for (i64 row = 0; row < count; row++, from += padded(view.size))
        for (i64 i = 0; i < view.size; i += LANES)
            store_first(tensor + view.offset + (first + row) * view.stride + i, load(from + i), view.size - i);
}

/* (PANEL, width) to (width, PANEL) */
NOINLINE void to_columns(float *columns, const float *rows, i64 width) {
    for (i64 row = 0; row < PANEL; row += LANES)
        for (i64 column = 0; column < width; column += LANES) {
            vf tile[LANES];
            UNROLL for (int i = 0; i < LANES; i++) tile[i] = load(rows + (row + i) * width + column);
            transpose(tile);
            UNROLL for (int i = 0; i < LANES; i++) store(columns + (column + i) * PANEL + row, tile[i]);
        }
}

/* c (rows, width) = a b, or += with `add`. b is (depth, width), and a[i][j] is at i * down + j * along. */
INLINE void multiply(float *c, const float *a, i64 down, i64 along, const float *b, i64 rows,
                     i64 depth, i64 width, int add) {
    for (i64 column = 0; column < width; column += PANEL)
        for (i64 row = 0; row < rows; row += ROWS) {
            float *corner = c + row * width + column;
            reg sums[ROWS][2] = {0};
            for (i64 j = 0; j < depth; j++) {
                const reg low = load(b + j * width + column), high = load(b + j * width + column + LANES);
                UNROLL for (int i = 0; i < ROWS; i++) {
                    const float x = a[(row + i) * down + j * along];
                    sums[i][0] += x * low, sums[i][1] += x * high;
                }
            }
            UNROLL for (int i = 0; i < ROWS; i++)
                UNROLL for (int h = 0; h < 2; h++) {
                    float *to = corner + i * width + h * LANES;
                    store(to, add ? sums[i][h] + load(to) : sums[i][h]);
                }
        }
}

/* (keys, PANEL) from the keys' rows and the queries' columns */
NOINLINE void pair_up(float *pairs, const float *rows, const float *columns, i64 keys, i64 size) {
    multiply(pairs, rows, padded(size), 1, columns, keys, size, PANEL, 0);
}

/* For each query, the keys' rows weighted by (keys, PANEL) */
NOINLINE void mix_for_queries(float *out, const float *weights, const float *rows, i64 queries, i64 keys, i64 width) {
    i64 key = 0;
    do multiply(out, weights + key * PANEL, 1, PANEL, rows + key * width, queries, lesser(RUN_KEYS, keys - key), width, key > 0);
    while ((key += RUN_KEYS) < keys);
}

/* Add to each key the queries' rows weighted by (keys, PANEL) */
NOINLINE void mix_for_keys(float *sums, const float *weights, const float *rows, i64 queries, i64 keys, i64 width) {
    multiply(sums, weights, PANEL, 1, rows, keys, queries, width, 1);
}

/* The keys that a block works on. Hidden ones are skipped, unless 0 * NaN would come of them. */
INLINE i64 keys_in_reach(const attention_args *a, i64 end, int is_finite) {
    return a->is_causal && is_finite ? lesser(a->keys, end) : a->keys;
}

/* Leave P in w->p, for the `count` packed queries from `first` on. */
NOINLINE void weigh(const attention_args *a, const workspace *w, i64 head, i64 first, i64 count, i64 keys) {
    float *p = w->p;
    to_columns(w->q_columns, w->q, w->key_width);
    pair_up(p, w->k, w->q_columns, keys, a->key_size);

    const i64 *strides = a->mask_strides;
    const float scale = a->scale;
    float top[PANEL], total[PANEL];
    for (int i = 0; i < PANEL; i++) top[i] = -INFINITY, total[i] = 0;
    for (i64 key = 0; key < keys; key++) {
        float *scores = p + key * PANEL;
#pragma omp simd
        for (int i = 0; i < PANEL; i++) scores[i] *= scale;
        if (a->mask) {
            const float *mask = a->mask + head / a->heads * strides[0] + head % a->heads * strides[1] +
                                first * strides[2] + key * strides[3];
            if (strides[2]) for (int i = 0; i < count; i++) scores[i] += mask[i * strides[2]];
            else for (int i = 0; i < PANEL; i += LANES) store(scores + i, load(scores + i) + *mask);
        }
        const int earlier_queries = a->is_causal ? lesser(greater(key - first, 0), PANEL) : 0;
#pragma omp simd
        for (int i = 0; i < PANEL; i++) {
            scores[i] = i < earlier_queries ? -INFINITY : scores[i];
            top[i] = scores[i] > top[i] ? scores[i] : top[i];
        }
    }
    for (int i = 0; i < PANEL; i++) top[i] = top[i] == -INFINITY ? 0 : top[i];
    for (i64 start = 0; start < keys; start += RUN_KEYS) {
        float run[PANEL] = {0};
        for (i64 key = start; key < lesser(keys, start + RUN_KEYS); key++)
#pragma omp simd
            for (int i = 0; i < PANEL; i++) run[i] += p[key * PANEL + i] = nn_exp(p[key * PANEL + i] - top[i]);
        for (int i = 0; i < PANEL; i++) total[i] += run[i];
    }
    for (int i = 0; i < PANEL; i++) total[i] = total[i] == 0 ? 0 : 1 / total[i];
    for (i64 key = 0; key < keys; key++)
#pragma omp simd
        for (int i = 0; i < PANEL; i++) p[key * PANEL + i] *= total[i];

#if DROPOUT
    const i64 element = ((*a->first_row * a->heads + head) * a->queries + first) * a->keys;
    random_mask(&(mask_args){.state = a->state, .first_row = &element, .row_size = 1, .mask = w->kept,
                             .size = count * a->keys, .threshold = a->threshold});
#endif
}

INLINE void drop_out(const attention_args *a, const workspace *w, float *pairs, i64 count, i64 keys) {
    const float boost = a->boost;
    if (DROPOUT)
        for (i64 key = 0; key < keys; key++)
            for (i64 i = 0; i < count; i++) pairs[key * PANEL + i] *= w->kept[i * a->keys + key] * boost;
}

/* Turn dP into dS. A query's dS must add up to zero, or its dq takes on what all keys have in common.
 * So what rounding has left of the mean is taken off too. */
INLINE void through_softmax(float *ds, const float *p, i64 keys, float scale) {
#define EACH_VECTOR for (i64 at = 0; at < keys * PANEL; at += PANEL) UNROLL for (i64 h = 0, i = at; h < 2; h++, i += LANES)
    reg mean[2] = {0}, rest[2] = {0};
    EACH_VECTOR mean[h] += load(p + i) * load(ds + i);
    EACH_VECTOR rest[h] += load(p + i) * (load(ds + i) - mean[h]);
    EACH_VECTOR store(ds + i, load(p + i) * (load(ds + i) - mean[h] - rest[h]) * scale);
}

static void one_head(const attention_args *a, const workspace *w, i64 head) {
    const head_view q = view_of(a, head, a->queries, a->key_size), y = view_of(a, head, a->queries, a->value_size);
    const head_view k = view_of(a, head, a->keys, a->key_size), v = view_of(a, head, a->keys, a->value_size);
    const int keys_are_finite = pack(w->k, a->k, k, 0, a->keys) & pack(w->v, a->v, v, 0, a->keys);
    if (a->dy) __builtin_memset(w->dk, 0, padded(a->keys) * (w->key_width + w->value_width) * sizeof(float));

    for (i64 first = 0; first < a->queries; first += PANEL) {
        const i64 count = lesser(PANEL, a->queries - first);
        int is_finite = keys_are_finite & pack(w->q, a->q, q, first, count);
        if (a->dy) is_finite &= pack(w->dy, a->dy, y, first, count);
        const i64 keys = keys_in_reach(a, first + PANEL, is_finite);
        weigh(a, w, head, first, count, keys);
        if (!a->dy) {
            drop_out(a, w, w->p, count, keys);
            mix_for_queries(w->out, w->p, w->v, count, keys, w->value_width);
            unpack(a->y, y, first, count, w->out);
            continue;
        }
        to_columns(w->dy_columns, w->dy, w->value_width);
        pair_up(w->ds, w->v, w->dy_columns, keys, a->value_size);
        drop_out(a, w, w->ds, count, keys);
        through_softmax(w->ds, w->p, keys, a->scale);
        drop_out(a, w, w->p, count, keys);
        mix_for_keys(w->dv, w->p, w->dy, count, keys, w->value_width);
        mix_for_keys(w->dk, w->ds, w->q, count, keys, w->key_width);
        mix_for_queries(w->out, w->ds, w->k, count, keys, w->key_width);
        unpack(a->dq, q, first, count, w->out);
    }
    if (a->dy) unpack(a->dk, k, 0, a->keys, w->dk), unpack(a->dv, v, 0, a->keys, w->dv);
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
