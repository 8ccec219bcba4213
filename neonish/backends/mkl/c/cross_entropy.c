/* The cross-entropy of logits with labels of the type INDEX, and its gradient.
 * One task is one row, or LANES short ones. The gradient may overwrite the logits. */
#include "exp_sum.h"
#include "transposed.h"

typedef struct {
    const float *x, *dy; /* (rows, length) and (rows) */
    const INDEX *labels;
    float *y;
    i64 rows, length, ignore;
} entropy_args;

INLINE int counts(const entropy_args *a, i64 label) { return label >= 0 && label < a->length && label != a->ignore; }

/* Rows this short would leave lanes idle and spend their time on sums across a vector. They are
 * transposed, so that each has one lane. */
#define SHORT_ROW 48

static void short_cross_entropies(const entropy_args *a) {
    const i64 length = a->length;
#pragma omp parallel for schedule(static) if (a->rows * length >= PARALLEL_ELEMENTS)
    for (i64 first = 0; first < a->rows; first += LANES) {
        const i64 rows = lesser(LANES, a->rows - first);
        vi label;
        for (int i = 0; i < LANES; i++) label[i] = i < rows && counts(a, a->labels[first + i]) ? a->labels[first + i] : -1;
        vf x[SHORT_ROW + LANES], top = splat(-INFINITY), total = {0}, picked = {0};
        load_transposed(a->x + first * length, length, rows, length, x, 1);
        for (int k = 0; k < length; k++) top = choose(x[k] > top, x[k], top);
        for (int k = 0; k < length; k++) {
            vf shifted = x[k] - top;
            picked = choose(label == k, shifted, picked);
#pragma omp simd
            for (int i = 0; i < LANES; i++) shifted[i] = exp_of_negative(shifted[i]);
            total += x[k] = shifted;
        }
        if (a->dy) {
            const vf dy = load(a->dy + first), scale = 1 / total;
            for (int k = 0; k < length; k++) x[k] = keep(label >= 0, (x[k] * scale - keep(label == k, splat(1))) * dy);
            store_transposed(x, length, a->y + first * length, length, rows);
            continue;
        }
#pragma omp simd
        for (int i = 0; i < LANES; i++) total[i] = nn_log(total[i]);
        store_first(a->y + first, keep(label >= 0, total - picked), rows);
    }
}

OPTIONAL(dy)
void cross_entropy(const entropy_args *a) {
    if (a->length <= SHORT_ROW) return short_cross_entropies(a);
#pragma omp parallel for schedule(static) if (a->rows * a->length >= PARALLEL_ELEMENTS / 4)
    for (i64 i = 0; i < a->rows; i++) {
        const float *x = a->x + i * a->length;
        float top;
        const float total = row_exp_sum(x, a->length, &top);
        a->y[i] = counts(a, a->labels[i]) ? nn_log(total) - (x[a->labels[i]] - top) : 0;
    }
}

void cross_entropy_grad(const entropy_args *a) {
    if (a->length <= SHORT_ROW) return short_cross_entropies(a);
#pragma omp parallel for schedule(static) if (a->rows * a->length >= PARALLEL_ELEMENTS / 4)
    for (i64 i = 0; i < a->rows; i++) {
        const float *x = a->x + i * a->length, dy = a->dy[i];
        float *dx = a->y + i * a->length, top;
        if (!counts(a, a->labels[i])) {
            __builtin_memset(dx, 0, a->length * sizeof(float));
            continue;
        }
        const float scale = 1 / exp_sum(x, a->length, 1, &top, dx);
        const float at_label = (dx[a->labels[i]] * scale - 1) * dy;
#pragma omp simd
        for (i64 k = 0; k < a->length; k++) dx[k] = dx[k] * scale * dy;
        dx[a->labels[i]] = at_label;
    }
}
