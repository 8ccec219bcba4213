/* The weight gradient of a convolution of any rank and grouping, as im2col and GEMM.
 *
 * oneDNN has this too, but adds up all pixels in one running sum, which is off by 1e-3 in a volume with
 * a uniform background. Here DEPTH_STEP output pixels at a time are gathered and multiplied:
 *
 *     sums[tap and channel][filter] += windows[pixel][tap and channel]^T dy[pixel][filter]
 *
 * A task owns one part of the pixels, one group, and a chunk of the rows of the sums. Groups that
 * are narrower than a vector are *bundled*: several are multiplied as one, and the blocks off the
 * diagonal are dropped. Below, `groups`, `channels` and `filters` are of the bundles.
 */
#include "microkernel.h"

/* One vector of a window: it lies `offset` floats from the window's corner, and `at` pixels along each
 * axis. It becomes the rows from `row` on; the next piece overwrites any surplus lanes. */
typedef struct { i64 offset, row, at[3]; } piece;

typedef struct {
    const float *x, *dy; /* blocked or channels last */
    float *dw;           /* (all filters, channels / bundled, taps) */
    vf *workspace;       /* for each thread */
    vf *partial;         /* [part][group][tap][channel][vector of filters] */
    const piece *pieces; /* and one more, whose `row` is the end */
    void *multiply;
    i64 x_strides[3], dy_strides[4]; /* in floats, to the next sample, group, pixel; and vector */
    i64 size[3], out_size[3], stride[3], padding[3];
    i64 samples, groups, bundled, channels, filters, taps;
    i64 piece_count, chunks, parts, window_floats, workspace_vectors;
} general_args;

#define VECTORS ceil_div(a->filters, LANES)
#define ROWS (a->taps * a->channels)

/* An output pixel, and its number within its sample. */
typedef struct { i64 sample, pixel, at[3]; } position;

INLINE void next_line(const general_args *a, position *p) {
    p->at[2] = 0;
    UNROLL for (int axis = 1; axis >= 0; axis--) {
        if (++p->at[axis] < a->out_size[axis]) return;
        p->at[axis] = 0;
    }
    p->sample++;
}

/* windows[pixel][row of the chunk], for `count` pixels from `p` on, a line of them at a time. */
NOINLINE void gather_windows(const general_args *args, position p, i64 count, i64 group, const piece *first,
                             const piece *end, float *windows) {
    const general_args copy = *args, *a = &copy;
    const i64 across = a->stride[2], pace = across * a->x_strides[2], window = a->window_floats;
    for (i64 run; count; count -= run, windows += run * window, next_line(a, &p)) {
        run = lesser(count, a->out_size[2] - p.at[2]);
        i64 corner[3], pixel = 0;
        UNROLL for (int axis = 0; axis < 3; axis++) {
            corner[axis] = p.at[axis] * a->stride[axis] - a->padding[axis];
            pixel = pixel * a->size[axis] + corner[axis];
        }
        const float *x = a->x + p.sample * a->x_strides[0] + group * a->x_strides[1] + pixel * a->x_strides[2];
        for (const piece *v = first; v != end; v++) {
#define IS_PADDING(axis, i) ((unsigned long)(corner[axis] + v->at[axis] + (i) * across) >= (unsigned long)a->size[axis])
            const int line_is_padding = IS_PADDING(0, 0) | IS_PADDING(1, 0);
            float *to = windows + v->row - first->row;
            i64 i = 0, stop = run;
            while (i < stop && (line_is_padding || IS_PADDING(2, i))) store(to + i++ * window, (vf){0});
            while (i < stop && IS_PADDING(2, stop - 1)) store(to + --stop * window, (vf){0});
            for (const float *from = x + v->offset; i < stop; i++) store(to + i * window, load(from + i * pace));
        }
    }
}

/* One panel of dy as [pixel][vector]. Lanes past the group's filters make sums that are not used. */
NOINLINE void gather_gradient(const general_args *a, position p, i64 count, i64 group, i64 first, i64 vectors, vf *to) {
    const i64 pixels = a->out_size[0] * a->out_size[1] * a->out_size[2], *strides = a->dy_strides, pace = strides[2];
    for (i64 run; count; count -= run, to += run * vectors, p.sample++, p.pixel = 0) {
        run = lesser(count, pixels - p.pixel);
        for (i64 v = 0; v < vectors; v++) {
            const float *dy = a->dy + p.sample * strides[0] + group * strides[1] + p.pixel * pace + (first + v) * strides[3];
            for (i64 i = 0; i < run; i++) to[i * vectors + v] = load(dy + i * pace);
        }
    }
}

static void run_task(const general_args *a, i64 part, i64 group, i64 chunk, vf *own) {
    const piece *first = a->pieces + share(a->piece_count, chunk, a->chunks);
    const piece *end = a->pieces + share(a->piece_count, chunk + 1, a->chunks);
    const i64 *size = a->out_size, pixels = size[0] * size[1] * size[2], panels = ceil_div(VECTORS, PANEL_VECTORS);
    const i64 begin = share(a->samples * pixels, part, a->parts), stop = share(a->samples * pixels, part + 1, a->parts);
    vf *sums = a->partial + ((part * a->groups + group) * ROWS + first->row) * VECTORS;
    float *windows = (float *)(own + DEPTH_STEP * PANEL_VECTORS);
    for (i64 n = begin; n < stop; n += DEPTH_STEP) {
        const i64 count = lesser(DEPTH_STEP, stop - n), pixel = n % pixels;
        const position p = {n / pixels, pixel, {pixel / size[2] / size[1], pixel / size[2] % size[1], pixel % size[2]}};
        gather_windows(a, p, count, group, first, end, windows);
        for (i64 panel = 0; panel < panels; panel++) {
            const i64 v = share(VECTORS, panel, panels), vectors = share(VECTORS, panel + 1, panels) - v;
            gather_gradient(a, p, count, group, v, vectors, own);
            ((microkernel *)a->multiply)(&(gemm){
                .a = windows, .a_row_stride = 1, .a_depth_stride = a->window_floats, .b = own,
                .c = sums + v, .c_row_stride = VECTORS, .c_vector_stride = 1,
                .rows = end->row - first->row, .depth = count, .vectors = vectors, .accumulate = n > begin});
        }
    }
}

/* Add up the parts for one input channel of a group, and store the sums of the filters that read that
 * channel. */
static void store_channel(const general_args *a, i64 group, i64 channel) {
    const i64 channels = a->channels / a->bundled, filters = a->filters / a->bundled, vectors = VECTORS;
    const i64 part_vectors = a->groups * ROWS * vectors, tap_vectors = a->channels * vectors, taps = a->taps;
    vf *sums = a->partial + (group * ROWS + channel) * vectors;
    EACH_PAIR(a->parts)
        for (vf *row = sums; row < sums + taps * tap_vectors; row += tap_vectors)
            for (i64 v = 0; v < vectors; v++) row[to * part_vectors + v] += row[from * part_vectors + v];
    for (i64 k = channel / channels * filters, end = k + filters; k < end; k++) {
        float *dw = a->dw + ((group * a->filters + k) * channels + channel % channels) * taps;
        for (i64 tap = 0; tap < taps; tap++) dw[tap] = ((const float *)(sums + tap * tap_vectors))[k];
    }
}

void weight_gradient(const general_args *a) {
#pragma omp parallel
    {
        vf *own = a->workspace + omp_get_thread_num() * a->workspace_vectors;
#pragma omp for schedule(dynamic) collapse(3)
        for (i64 part = 0; part < a->parts; part++)
            for (i64 group = 0; group < a->groups; group++)
                for (i64 chunk = 0; chunk < a->chunks; chunk++) run_task(a, part, group, chunk, own);
#pragma omp for schedule(static) collapse(2)
        for (i64 group = 0; group < a->groups; group++)
            for (i64 channel = 0; channel < a->channels; channel++) store_channel(a, group, channel);
    }
}
