/* Softmax, its logarithm, and the cross-entropy of logits with labels of the type INDEX.
 * x and y are [outer][length][inner]. One task is one softmax, or LANES short ones. */
#include "functions.h"
#include "product.h"

typedef struct {
    const float *x, *dy;
    const INDEX *labels;
    float *y;
    i64 outer, length, inner, logarithm, ignore;
} softmax_args;

/* The largest of a row, and the sum of exp(x - largest), which a NaN anywhere turns to NaN. */
INLINE float exp_sum(const float *x, i64 length, i64 stride, float *largest) {
    float top = -INFINITY;
#pragma omp simd reduction(max : top)
    for (i64 k = 0; k < length; k++) top = x[k * stride] > top ? x[k * stride] : top;
    double total = 0;
    for (i64 first = 0; first < length; first += 1024) {
        float part = 0;
#pragma omp simd reduction(+ : part)
        for (i64 k = first; k < lesser(first + 1024, length); k++) part += nn_exp(x[k * stride] - top);
        total += part;
    }
    *largest = top;
    return total;
}

/* The same for a contiguous row. One that fits in a vector is the common case, and is padded. */
static float row_exp_sum(const float *x, i64 length, float *largest) {
    if (length > LANES) return exp_sum(x, length, 1, largest);
    const vf padded = choose(first_lanes(length), load(x), splat(-INFINITY));
    return exp_sum((const float *)&padded, LANES, 1, largest);
}

INLINE void normalise(const softmax_args *a, const float *x, float *y, i64 stride, float top, float total) {
    const float shift = nn_log(total), scale = 1 / total;
    if (a->logarithm)
#pragma omp simd
        for (i64 k = 0; k < a->length; k++) y[k * stride] = x[k * stride] - top - shift;
    else
#pragma omp simd
        for (i64 k = 0; k < a->length; k++) y[k * stride] = nn_exp(x[k * stride] - top) * scale;
}

void softmax(const softmax_args *a) {
#pragma omp parallel for schedule(static) if (a->outer * a->length * a->inner >= PARALLEL_ELEMENTS / 4)
    for (i64 i = 0; i < a->outer * a->inner; i++) {
        const i64 first = i / a->inner * a->length * a->inner + i % a->inner;
        float top, total;
        if (a->inner == 1) {
            total = row_exp_sum(a->x + first, a->length, &top);
            normalise(a, a->x + first, a->y + first, 1, top, total);
        } else {
            total = exp_sum(a->x + first, a->length, a->inner, &top);
            normalise(a, a->x + first, a->y + first, a->inner, top, total);
        }
    }
}

INLINE int counts(const softmax_args *a, i64 label) { return label >= 0 && label < a->length && label != a->ignore; }

/* Rows this short would leave lanes idle and spend their time on sums across a vector. They are
 * transposed, so that each has one lane. */
#define SHORT_ROW 48

static void short_cross_entropies(const softmax_args *a) {
    const i64 length = a->length;
#pragma omp parallel for schedule(static) if (a->outer * length >= PARALLEL_ELEMENTS)
    for (i64 first = 0; first < a->outer; first += LANES) {
        const i64 rows = lesser(LANES, a->outer - first);
        vi label;
        for (int i = 0; i < LANES; i++) label[i] = i < rows && counts(a, a->labels[first + i]) ? a->labels[first + i] : -1;
        vf x[SHORT_ROW + LANES], top = splat(-INFINITY), total = {0}, picked = {0};
        load_transposed(a->x + first * length, length, rows, length, x, 1);
        for (int k = 0; k < length; k++) top = choose(x[k] > top, x[k], top);
        for (int k = 0; k < length; k++) {
            vf shifted = x[k] - top;
            picked = choose(label == k, shifted, picked);
#pragma omp simd
            for (int i = 0; i < LANES; i++) shifted[i] = nn_exp(shifted[i]);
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

void cross_entropy(const softmax_args *a) {
    if (a->length <= SHORT_ROW) return short_cross_entropies(a);
#pragma omp parallel for schedule(static) if (a->outer * a->length >= PARALLEL_ELEMENTS / 4)
    for (i64 i = 0; i < a->outer; i++) {
        const float *x = a->x + i * a->length;
        float top;
        const float total = row_exp_sum(x, a->length, &top);
        a->y[i] = counts(a, a->labels[i]) ? nn_log(total) - (x[a->labels[i]] - top) : 0;
    }
}

void cross_entropy_grad(const softmax_args *a) {
    if (a->length <= SHORT_ROW) return short_cross_entropies(a);
#pragma omp parallel for schedule(static) if (a->outer * a->length >= PARALLEL_ELEMENTS / 4)
    for (i64 i = 0; i < a->outer; i++) {
        const float *x = a->x + i * a->length, dy = a->dy[i];
        float *dx = a->y + i * a->length, top;
        if (!counts(a, a->labels[i])) {
            __builtin_memset(dx, 0, a->length * sizeof(float));
            continue;
        }
        const float scale = 1 / row_exp_sum(x, a->length, &top);
        const int label = a->labels[i];
        for (int first = 0; first < a->length; first += LANES) {
            vf part = load(x + first);
#pragma omp simd
            for (int k = 0; k < LANES; k++) part[k] = (nn_exp(part[k] - top) * scale - (first + k == label)) * dy;
            store_first(dx + first, part, a->length - first);
        }
    }
}
