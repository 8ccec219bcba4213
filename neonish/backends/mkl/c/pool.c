/* Pooling of blocked images, [planes][D][H][W] vectors. One task is one plane.
 * INDEX_BYTES is the size of a maximum's position in its window. */
#include "long_sums.h"

typedef struct {
    vf *image, *pooled; /* x and y, or in the backward pass dx and dy */
    void *index;        /* like `pooled` */
    i64 planes, size[3], count[3], taps[3], stride[3], padding[3], dilation[3];
    i64 divisor, count_padding; /* of an average: fixed if not 0, and whether padding counts */
} pool_args;

/* The cells [first, end) of a window that lie in the image, and the pixel of its cell 0. */
typedef struct { i64 first, end, origin; } span;

INLINE span window(const pool_args *a, int axis, i64 position) {
    span s = {0, a->taps[axis], position * a->stride[axis] - a->padding[axis]};
    while (s.origin + s.first * a->dilation[axis] < 0) s.first++;
    while (s.origin + (s.end - 1) * a->dilation[axis] >= a->size[axis]) s.end--;
    return s;
}

#define EACH_PLANE                                                                          \
    const pool_args copy = *args, *a = &copy;                                               \
    const i64 pixels = a->size[0] * a->size[1] * a->size[2];                                \
    const i64 windows = a->count[0] * a->count[1] * a->count[2];                            \
    _Pragma("omp parallel for schedule(static) if (a->planes * pixels * LANES >= PARALLEL_ELEMENTS)") \
    for (i64 plane = 0; plane < a->planes; plane++)

/* Defines the spans d, h and w, and `out`, the window's position in `pooled`. */
#define EACH_WINDOW                                                                         \
    for (i64 od = 0, out = plane * windows; od < a->count[0]; od++)                         \
        for (i64 oh = 0; oh < a->count[1]; oh++)                                            \
            for (span d = window(a, 0, od), h = window(a, 1, oh), w, *once = &w; once; once = 0) \
                for (i64 ow = 0; ow < a->count[2] && (w = window(a, 2, ow), 1); ow++, out++)

#define EACH_CELL                            \
    for (i64 t = d.first; t < d.end; t++)    \
        for (i64 r = h.first; r < h.end; r++) \
            for (i64 s = w.first; s < w.end; s++)

#define CELL(t, r, s) (int)(((t) * a->taps[1] + (r)) * a->taps[2] + (s))
#define PIXEL(t, r, s)                                                                        \
    a->image[((plane * a->size[0] + d.origin + (t) * a->dilation[0]) * a->size[1] + h.origin + \
              (r) * a->dilation[1]) * a->size[2] + w.origin + (s) * a->dilation[2]]

OPTIONAL(pooled, index)
void max_pool(const pool_args *args) {
    EACH_PLANE EACH_WINDOW {
        vf best = splat(-INFINITY);
        vi where = CELL(d.first, h.first, w.first) + (vi){0};
        EACH_CELL {
            const vf x = PIXEL(t, r, s);
            const vi wins = ~(x <= best) & (best == best); /* the first NaN stays */
            best = choose(wins, x, best);
            where = (wins & CELL(t, r, s)) | (~wins & where);
        }
        if (a->pooled) a->pooled[out] = best;
        if (a->index && INDEX_BYTES == 1) store_bytes((u8 *)a->index + out * LANES, where);
        if (a->index && INDEX_BYTES == 4) ((vi *)a->index)[out] = where;
    }
}

void max_pool_grad(const pool_args *args) {
    EACH_PLANE {
        __builtin_memset(a->image + plane * pixels, 0, pixels * sizeof(vf));
        EACH_WINDOW {
            const vf dy = a->pooled[out];
            const vi where = INDEX_BYTES == 1 ? load_bytes((u8 *)a->index + out * LANES) : ((vi *)a->index)[out];
            EACH_CELL PIXEL(t, r, s) += keep(where == CELL(t, r, s), dy);
        }
    }
}

INLINE i64 counted(const pool_args *a, int axis, span s) {
    if (!a->count_padding) return s.end - s.first;
    return lesser(a->taps[axis], a->size[axis] + a->padding[axis] - s.origin);
}

#define DIVISOR (float)(a->divisor ? a->divisor : counted(a, 0, d) * counted(a, 1, h) * counted(a, 2, w))

static void avg_pool_in_float64(const pool_args *args) {
    EACH_PLANE EACH_WINDOW {
        vd total = {0};
        EACH_CELL total += TO_DOUBLE(PIXEL(t, r, s));
        a->pooled[out] = TO_FLOAT(total / (double)DIVISOR);
    }
}

OPTIONAL(index)
void avg_pool(const pool_args *args) {
    if (greater(args->taps[0] * args->taps[1], args->taps[2]) > LONGEST_CHAIN) return avg_pool_in_float64(args);
    EACH_PLANE EACH_WINDOW {
        vf total = {0};
        for (i64 t = d.first; t < d.end; t++)
            for (i64 r = h.first; r < h.end; r++) {
                vf row = {0}; /* summed apart, so that a large window loses few digits */
                for (i64 s = w.first; s < w.end; s++) row += PIXEL(t, r, s);
                total += row;
            }
        a->pooled[out] = total / DIVISOR;
    }
}

OPTIONAL(index)
void avg_pool_grad(const pool_args *args) {
    EACH_PLANE {
        __builtin_memset(a->image + plane * pixels, 0, pixels * sizeof(vf));
        EACH_WINDOW {
            const vf part = a->pooled[out] / DIVISOR;
            EACH_CELL PIXEL(t, r, s) += part;
        }
    }
}
