/* Attention to a KV cache; see neonish.ops.cached_attention. Only its filled part is read, in place.
 *
 * In `attend_one_step` a thread takes one query at a time, and the vectors run along its features.
 * In `attend_many_steps` it takes PANEL queries that share their keys, and each is a vector lane.
 */
#include "across.h"
#include "functions.h"

#define RUN_KEYS 128 /* keys in one partial sum, which bounds the rounding error of a long sequence */

typedef struct {
    const float *q;             /* (batch, steps, heads, group, size) */
    const float *keys, *values; /* (slot_count, heads, capacity, size) */
    const i64 *positions;       /* (batch, steps) */
    const i64 *slots;           /* (batch) */
    float *y;                   /* like q, overwritten */
    float *scratch;             /* `part_floats` for each of `parts` */
    i64 batch, steps, heads, group, size, slot_count, capacity, parts, part_floats;
    OPTIONAL(slots)
} cache_args;

INLINE i64 slot_of(const cache_args *a, i64 row) { return a->slots ? a->slots[row] : row; }

/* Where one head of a row begins in the keys and in the values. */
INLINE i64 start_of(const cache_args *a, i64 row, i64 head) {
    return (slot_of(a, row) * a->heads + head) * a->capacity * a->size;
}

/* How many keys a step sees. For a slot that is out of range, it is 0. */
INLINE i64 seen_by(const cache_args *a, i64 row, i64 step) {
    if (slot_of(a, row) < 0 || slot_of(a, row) >= a->slot_count) return 0;
    return greater(lesser(a->positions[row * a->steps + step], a->capacity - 1) + 1, 0);
}

#define KEYS 4                           /* are scored at a time */
#define VECTORS (LANES == 16 ? 4 : 8) /* of a value are summed at a time */

/* Leave each key's score in `scores`. The values are fetched meanwhile, as a second stream. */
static void score(float *scores, const float *q, const float *keys, const float *values, i64 count, i64 size) {
    for (i64 first = 0; first < count; first += KEYS) {
        const float *key[KEYS];
        reg dots[KEYS] = {0};
        UNROLL for (int j = 0; j < KEYS; j++) key[j] = keys + lesser(first + j, count - 1) * size;
        for (i64 at = first * size; at < (first + KEYS) * size; at += 16) __builtin_prefetch(values + at, 0, 2);
        i64 i = 0;
        for (; i + LANES <= size; i += LANES) UNROLL for (int j = 0; j < KEYS; j++) dots[j] += load(q + i) * load(key[j] + i);
        if (i < size) UNROLL for (int j = 0; j < KEYS; j++) dots[j] += load_first(q + i, size - i) * load_first(key[j] + i, size - i);
        UNROLL for (int j = 0; j < KEYS; j++) scores[first + j] = across(dots[j]);
    }
}

static void one_query(float *y, const float *q, const float *keys, const float *values, i64 count, i64 size, float *p) {
    score(p, q, keys, values, count, size);
    const float scale = 1 / __builtin_sqrtf(size);
    const i64 padded = ceil_div(count, LANES) * LANES;
    store(p + count, splat(-INFINITY));
    float top = -INFINITY;
#pragma omp simd reduction(max : top)
    for (i64 key = 0; key < padded; key++) top = p[key] > top ? p[key] : top;
    top = top == -INFINITY ? 0 : top;
#pragma omp simd
    for (i64 key = 0; key < padded; key++) p[key] = nn_exp((p[key] - top) * scale);
    reg totals = {0};
    for (i64 key = 0; key < padded; key += LANES) totals += load(p + key);
    const float total = across(totals), norm = total == 0 ? 0 : 1 / total;

    for (i64 i = 0; i < size; i += VECTORS * LANES) {
        reg sums[VECTORS] = {0};
        for (i64 first = 0; first < count; first += RUN_KEYS) {
            reg run[VECTORS] = {0};
            for (i64 key = first; key < lesser(count, first + RUN_KEYS); key++)
                UNROLL for (int v = 0; v < VECTORS; v++) run[v] += p[key] * load(values + key * size + lesser(i + v * LANES, size));
            UNROLL for (int v = 0; v < VECTORS; v++) sums[v] += run[v];
        }
        UNROLL for (int v = 0; v < VECTORS; v++)
            if (i + v * LANES < size) store_first(y + i + v * LANES, sums[v] * norm, size - i - v * LANES);
    }
}

void attend_one_step(const cache_args *a) {
    const i64 per_row = a->heads * a->group, queries = a->batch * per_row;
#pragma omp parallel for schedule(static) if (a->parts > 1)
    for (i64 part = 0; part < a->parts; part++)
        for (i64 i = share(queries, part, a->parts); i < share(queries, part + 1, a->parts); i++) {
            const i64 row = i / per_row, start = start_of(a, row, i % per_row / a->group);
            one_query(a->y + i * a->size, a->q + i * a->size, a->keys + start, a->values + start,
                      seen_by(a, row, 0), a->size, a->scratch + part * a->part_floats);
        }
}

#define PANEL (3 * LANES)
#define ROWS 4 /* of a tile of the GEMM */

/* c (rows, PANEL) = a b, or += with `add`. b is (depth, PANEL), and a[i][j] is at i * down + j * along.
 * c has room for whole tiles. */
INLINE void multiply(float *c, const float *a, i64 down, i64 along, const float *b, i64 rows, i64 depth, int add) {
    for (i64 row = 0; row < rows; row += ROWS) {
        const float *of_row[ROWS];
        reg sums[ROWS][3] = {0};
        UNROLL for (int i = 0; i < ROWS; i++) of_row[i] = a + lesser(row + i, rows - 1) * down;
        for (i64 j = 0; j < depth; j++) {
            const reg right[3] = {load(b + j * PANEL), load(b + j * PANEL + LANES), load(b + j * PANEL + 2 * LANES)};
            UNROLL for (int i = 0; i < ROWS; i++)
                UNROLL for (int v = 0; v < 3; v++) sums[i][v] += of_row[i][j * along] * right[v];
        }
        UNROLL for (int i = 0; i < ROWS; i++)
            UNROLL for (int v = 0; v < 3; v++) {
                float *to = c + (row + i) * PANEL + v * LANES;
                store(to, add ? sums[i][v] + load(to) : sums[i][v]);
            }
    }
}

/* The queries from `first` on, counting along (steps, group). They go through at least `reach` keys. */
static void one_panel(const cache_args *a, i64 row, i64 head, i64 first, i64 reach, float *scratch) {
    const i64 size = a->size, count = lesser(PANEL, a->steps * a->group - first), start = start_of(a, row, head);
    float *columns = scratch, *p = scratch + (size + ROWS) * PANEL; /* (size, PANEL), (keys, PANEL) */
    float top[PANEL], total[PANEL];
    int seen[PANEL];
    i64 place[PANEL];
    for (int i = 0; i < PANEL; i++) {
        const i64 query = first + lesser(i, count - 1), step = query / a->group;
        place[i] = (((row * a->steps + step) * a->heads + head) * a->group + query % a->group) * size;
        seen[i] = seen_by(a, row, step), reach = greater(reach, seen[i]);
        top[i] = -INFINITY, total[i] = 0;
        for (i64 d = 0; d < size; d++) columns[d * PANEL + i] = a->q[place[i] + d];
    }
    multiply(p, a->keys + start, size, 1, columns, reach, size, 0);

    const float scale = 1 / __builtin_sqrtf(size);
    for (int key = 0; key < reach; key++)
#pragma omp simd
        for (int i = 0; i < PANEL; i++) {
            const float masked = p[key * PANEL + i] += key < seen[i] ? 0 : -INFINITY;
            top[i] = masked > top[i] ? masked : top[i];
        }
    for (int i = 0; i < PANEL; i++) top[i] = top[i] == -INFINITY ? 0 : top[i];
    __builtin_memset(columns, 0, (size + ROWS) * PANEL * sizeof(float));
    for (i64 key = 0; key < reach; key += RUN_KEYS) {
        const i64 keys = lesser(RUN_KEYS, reach - key);
        float *weights = p + key * PANEL, run[PANEL] = {0};
        for (i64 j = 0; j < keys; j++)
#pragma omp simd
            for (int i = 0; i < PANEL; i++) run[i] += weights[j * PANEL + i] = nn_exp((weights[j * PANEL + i] - top[i]) * scale);
        for (int i = 0; i < PANEL; i++) total[i] += run[i];
        multiply(columns, a->values + start + key * size, 1, size, weights, size, keys, 1);
    }
    for (int i = 0; i < count; i++) {
        const float norm = total[i] == 0 ? 0 : 1 / total[i];
        for (i64 d = 0; d < size; d++) a->y[place[i] + d] = columns[d * PANEL + i] * norm;
    }
}

/* How many keys every panel must visit. It is 0, so that masked keys are skipped, unless that would hide
 * a 0 * NaN. Then it is the most that any step sees. */
static i64 least_reach(const cache_args *a, i64 row, i64 head) {
    i64 fewest = a->capacity, most = 0;
    for (i64 step = 0; step < a->steps; step++)
        fewest = lesser(fewest, seen_by(a, row, step)), most = greater(most, seen_by(a, row, step));
    const float *keys = a->keys + start_of(a, row, head), *values = a->values + start_of(a, row, head);
    int is_finite = 1;
#pragma omp simd reduction(& : is_finite)
    for (i64 i = fewest * a->size; i < most * a->size; i++) is_finite &= keys[i] - keys[i] == values[i] - values[i];
    return is_finite ? 0 : most;
}

void attend_many_steps(const cache_args *a) {
    const i64 panels = ceil_div(a->steps * a->group, PANEL);
#pragma omp parallel for schedule(static) if (a->parts > 1)
    for (i64 part = 0; part < a->parts; part++) {
        i64 known = -1, reach = 0;
        /* Later panels see more keys, so the threads take them in turn. */
        for (i64 task = part; task < a->batch * a->heads * panels; task += a->parts) {
            const i64 row = task / panels / a->heads, head = task / panels % a->heads;
            if (task / panels != known) known = task / panels, reach = least_reach(a, row, head);
            one_panel(a, row, head, task % panels * PANEL, reach, a->scratch + part * a->part_floats);
        }
    }
}
