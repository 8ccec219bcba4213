/* The loops of a weight gradient (see conv.h), around the stages of its method.
 *
 * It is the GEMM of the sites of x, transposed, with those of dy. A task owns a chunk of the channels,
 * some panels and a part of the bands, and its sums stay in its L2 or L3. They are
 * [panel][point][tap][channel of the chunk][vector of the panel].
 */
#include "conv_parts.h"
#include "transposed.h"

typedef struct {
    i64 band_part, panel_part, first, count; /* the last two are its channels */
    vf *sums;
} task;

#define CHUNK_CHANNELS lesser(a->chunk_blocks * LANES, a->channels)
#define CHUNKS ceil_div(a->channels, CHUNK_CHANNELS)

/* A task that has all of the bands stores its results itself, and the thread's next task reuses the
 * memory of its sums. */
static task task_at(const conv_args *a, i64 number) {
    const i64 first = number / a->panel_parts % CHUNKS * CHUNK_CHANNELS;
    vf *sums = (vf *)a->partial + (a->band_parts == 1 ? omp_get_thread_num() : number) * a->task_vectors;
    return (task){number / a->panel_parts / CHUNKS, number % a->panel_parts, first, lesser(CHUNK_CHANNELS, a->channels - first), sums};
}

static vf *sums_of(const conv_args *a, task t, panel p) {
    return t.sums + (p.first - panel_at(a, FIRST_PANEL(t.panel_part)).first) * POINTS * DEPTH_TAPS * t.count;
}

/* Queue the prefetches for the GEMM of panel `i`: the next panel's dy, or after the last panel the next
 * unit's. */
static void look_ahead_of_sums(prefetch_queue *l, const conv_args *a, task t, unit u, i64 i) {
    const int is_last = i + 1 == FIRST_PANEL(t.panel_part + 1);
    const panel next = panel_at(a, is_last ? FIRST_PANEL(t.panel_part) : i + 1);
    clear_queue(l);
    EACH_RUN(is_last ? u.end : u.first, is_last ? u.next_end : u.end) {
        if (is_last) will_touch(l, BLOCKED_X, x_patch(a, r, (panel){t.first / LANES, ceil_div(t.count, LANES)}, 0));
        will_gather(l, a, a->y, y_patch(a, r, next, HAS_PROLOGUE));
    }
}

#define UNIT_SITES ((u.end - u.first) * a->band_sites)
#define GRADIENT_POINT_STRIDE (UNIT_SITES * p.vectors | 1)

static void gather_gradients(const conv_args *a, unit u, panel p, vf *own) {
    run_prologue(a, u, a->out_height, a->out_width, p);
    EACH_RUN(u.first, u.end)
        for (i64 v = 0; v < p.vectors; v++)
            METHOD->gather_gradient(a, r, p.first + v, own + a->results_at + r.site * p.vectors + v, p.vectors, GRADIENT_POINT_STRIDE, own + a->spare_at);
}

static void add_gemms(const conv_args *a, task t, unit u, panel p, const float *sites, const vf *own, prefetch_queue *later) {
    const i64 depth = DEPTH_TAPS * t.count;
    multiply_in_steps(a->multiply, (gemm){
        .a = sites, .a_row_stride = a->depth_stride, .a_depth_stride = a->site_stride, .a_step = a->point_stride,
        .b = own + a->results_at, .b_step = GRADIENT_POINT_STRIDE,
        .c = sums_of(a, t, p), .c_row_stride = p.vectors, .c_vector_stride = 1, .c_step = depth * p.vectors,
        .rows = depth, .depth = UNIT_SITES, .vectors = p.vectors, .repeats = POINTS - 1, .accumulate = u.number > 0,
        .later = later, .of_a = memo_of(a, own)}, 0);
}

/* This many channels are stored together, so that dw is written in runs of a few cache lines. */
#define STORED_CHANNELS (LANES * ceil_div(8, a->taps))

/* Turn a task's sums for one panel and some channels, and those of the other parts of the bands, into dw. */
static void store_sums(const conv_args *a, task t, i64 i, i64 channel) {
    const i64 count = lesser(STORED_CHANNELS, t.count - channel), part_vectors = CHUNKS * a->panel_parts * a->task_vectors;
    const panel p = panel_at(a, i);
    const i64 stride = t.count * p.vectors, filter_size = a->channels * a->taps;
    vf *total = sums_of(a, t, p) + channel * p.vectors;
    EACH_PAIR(a->band_parts)
        for (i64 row = 0; row < POINTS * DEPTH_TAPS; row++)
            for (i64 j = row * stride; j < row * stride + count * p.vectors; j++) total[to * part_vectors + j] += total[from * part_vectors + j];
    vf g[STORED_CHANNELS * a->taps + LANES] __attribute__((aligned(64)));
    for (i64 v = 0, filter = p.first * LANES; v < p.vectors; v++, filter += LANES) {
        METHOD->unpack_filters(a, g, count, total + v, stride, p.vectors);
        store_transposed(g, count * a->taps, a->w + filter * filter_size + (t.first + channel) * a->taps, filter_size, a->filters - filter);
    }
}

/* A task that has all of the bands stores a panel as soon as its sums are complete. */
static void add_unit(const conv_args *a, task t, unit u, vf *own) {
    const int completes = a->band_parts == 1 && u.end == u.next_end;
    EACH_RUN(u.first, u.end) METHOD->gather(a, r, t.first, t.count, (float *)own, own + a->spare_at);
    EACH_PANEL(t.panel_part) {
        prefetch_queue later;
        gather_gradients(a, u, panel_at(a, i), own);
        look_ahead_of_sums(&later, a, t, u, i);
        if (completes) will_touch_filters(&later, a, panel_at(a, i), t.first);
        if (a->memo_at) *memo_of(a, own) = (memo){.is_filled = i > FIRST_PANEL(t.panel_part)};
        add_gemms(a, t, u, panel_at(a, i), (float *)own, own, &later);
        for (i64 c = 0; completes && c < t.count; c += STORED_CHANNELS) store_sums(a, t, i, c);
    }
}

#define SHARED_SITES(chunk) ((float *)((vf *)a->partial + a->shared_at) + (chunk) * POINTS * a->point_stride)

/* With few sites, all bands are one unit and each panel is a part, so that nothing is gathered twice. */
static void from_shared_sites(const conv_args *a) {
    const unit u = unit_at(a, 0, 0);
#pragma omp parallel
    {
        vf *own = own_workspace(a);
#pragma omp for schedule(static)
        for (i64 chunk = 0; chunk < CHUNKS; chunk++) {
            const task t = task_at(a, chunk * a->panels);
            EACH_RUN(u.first, u.end) METHOD->gather(a, r, t.first, t.count, SHARED_SITES(chunk), own + a->spare_at);
        }
#pragma omp for schedule(static) nowait
        for (i64 i = 0; i < a->panels; i++) {
            gather_gradients(a, u, panel_at(a, i), own);
            for (i64 chunk = 0; chunk < CHUNKS; chunk++) {
                const task t = task_at(a, chunk * a->panels + i);
                prefetch_queue later;
                clear_queue(&later);
                will_touch_filters(&later, a, panel_at(a, i), t.first);
                add_gemms(a, t, u, panel_at(a, i), SHARED_SITES(chunk), own, &later);
                for (i64 c = 0; c < t.count; c += STORED_CHANNELS) store_sums(a, t, i, c);
            }
        }
    }
}

void weight_gradient(const conv_args *a) {
    if (a->shared_at) return from_shared_sites(a);
    const i64 tasks_of_a_part = CHUNKS * a->panel_parts, pieces = ceil_div(CHUNK_CHANNELS, STORED_CHANNELS);
    const i64 most_panels = ceil_div(a->panels, a->panel_parts);
#pragma omp parallel
    {
#pragma omp for schedule(static) /* so that a thread has the samples that it had in the layers before */
        for (i64 number = 0; number < a->band_parts * tasks_of_a_part; number++) {
            const task t = task_at(a, number);
            EACH_UNIT(t.band_part) add_unit(a, t, u, own_workspace(a));
        }
        if (a->band_parts > 1) {
#pragma omp for schedule(static) nowait
            for (i64 number = 0; number < tasks_of_a_part * most_panels * pieces; number++) {
                const task t = task_at(a, number / pieces / most_panels);
                const i64 i = FIRST_PANEL(t.panel_part) + number / pieces % most_panels, c = number % pieces * STORED_CHANNELS;
                if (i < FIRST_PANEL(t.panel_part + 1) && c < t.count) store_sums(a, t, i, c);
            }
        }
    }
}
