/* Batch normalisation of blocked images, [samples][blocks][pixels] vectors.
 * The formulae are derived in neonish.ops.norm. Each part takes a contiguous share of the memory. */
#include "statistics.h"

typedef struct {
    const vf *x, *dy, *residual;
    vf *y; /* or dx */
    float *mean, *var, *weight, *bias, *dweight, *dbias;
    sums *partial; /* [parts][blocks] */
    i64 samples, channels, pixels, parts, relu;
    double eps;
    OPTIONAL(residual)
} norm_args;

/* Defines `part`, and runs of `length` vectors from `at` on, all of the channels from `c` on. */
#define EACH_RUN                                                                                  \
    const i64 blocks = ceil_div(a->channels, LANES), size = a->samples * blocks * a->pixels;      \
    _Pragma("omp parallel for schedule(static) if (a->parts > 1)")                                \
    for (i64 part = 0; part < a->parts; part++)                                                   \
        for (i64 at = share(size, part, a->parts), end = share(size, part + 1, a->parts), length, c; \
             at < end && (length = lesser(a->pixels - at % a->pixels, end - at),                  \
                          c = at / a->pixels % blocks * LANES, 1);                                \
             at += length)

#define CHANNELS(vector) load_first(a->vector + c, a->channels - c)

static void clear(const norm_args *a) {
    __builtin_memset(a->partial, 0, a->parts * ceil_div(a->channels, LANES) * sizeof(sums));
}

OPTIONAL(dy, y, weight, bias, dweight, dbias)
void batch_moments(const norm_args *a) {
    clear(a);
    EACH_RUN add_moments(a->partial + part * blocks + c / LANES, a->x + at, length);
    store_moments(a->partial, a->parts, a->channels, a->mean, a->var);
}

OPTIONAL(y, weight, bias)
void batch_norm_param_grads(const norm_args *a) {
    clear(a);
    EACH_RUN add_gradients(a->partial + part * blocks + c / LANES, a->dy + at, a->x + at, CHANNELS(mean), length);
    store_gradients(a->partial, a->parts, a->channels, a->var, a->eps, a->dweight, a->dbias);
}

/* The two sweeps, each also for a single run: so a convolution can make its input as it goes.
 * With `residual` and `relu`: y = relu(batch_norm(x) + residual). */
void batch_norm_run(const norm_args *a, i64 at, i64 length, i64 c) {
    const vf mean = CHANNELS(mean), bias = CHANNELS(bias);
    const vf scale = CHANNELS(weight) * inverse_deviation(a->var + c, a->eps, a->channels - c);
    const vf *x = a->x, *residual = a->residual;
    const i64 rectify = a->relu;
    vf *y = a->y;
    for (i64 i = at; i < at + length; i++) {
        vf value = (x[i] - mean) * scale + bias;
        if (residual) value += residual[i];
        y[i] = rectify ? relu(value) : value;
    }
}

/* Here `dweight` and `dbias` are inputs, already divided by the number of pixels. */
void batch_norm_input_grad_run(const norm_args *a, i64 at, i64 length, i64 c) {
    const vf r = inverse_deviation(a->var + c, a->eps, a->channels - c), mean = CHANNELS(mean);
    const vf scale = CHANNELS(weight) * r, slope = CHANNELS(dweight) * r, offset = CHANNELS(dbias);
    const vf *x = a->x, *dy = a->dy;
    vf *dx = a->y;
    for (i64 i = at; i < at + length; i++) dx[i] = scale * (dy[i] - offset - (x[i] - mean) * slope);
}

OPTIONAL(dy, dweight, dbias, partial)
void batch_norm(const norm_args *a) { EACH_RUN batch_norm_run(a, at, length, c); }

OPTIONAL(bias, partial)
void batch_norm_input_grad(const norm_args *a) { EACH_RUN batch_norm_input_grad_run(a, at, length, c); }
