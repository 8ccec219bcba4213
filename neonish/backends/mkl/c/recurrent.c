/* The time loop of a recurrent layer, and its gradient (see neonish.ops.recurrent).
 *
 * Rows of the batch are independent, so each task takes some rows through all T steps, and no thread
 * waits for another. A row works in its own slots of the scratch memory, each H floats padded to whole
 * vectors. A step is a few GEMMs of a slot with one gate's packed (H, H) block of the weights, and an
 * elementwise pass over the gates. All outputs are overwritten.
 *
 * The build defines CELL, ACTIVATION and GATE_ACTIVATION.
 */
#define A_STEP 1
#include "functions.h"
#include "tiles.h"

enum { RNN, LSTM, GRU, GRU_RESET_AFTER };
enum { IDENTITY, RELU, SIGMOID, TANH };

#define GATES (CELL == RNN ? 1 : CELL == LSTM ? 4 : 3)
#define TAPE_BLOCKS (CELL == RNN ? 0 : CELL == LSTM ? 5 : CELL == GRU ? 3 : 4)
#define STATE_BLOCKS (CELL == LSTM ? 2 : 1)

/* A row's slots. In the backward pass they hold the gradients of the same things. */
enum { H_SLOT, C_SLOT, RESET_SLOT = C_SLOT, GATE_SLOT };

INLINE vf activate(int kind, vf x) {
    if (kind == IDENTITY || kind == RELU) return kind == RELU ? relu(x) : x;
#pragma omp simd
    for (int i = 0; i < LANES; i++) x[i] = kind == TANH ? nn_tanh(x[i]) : nn_sigmoid(x[i]);
    return x;
}

/* The derivative, from the output y. */
INLINE vf slope(int kind, vf y) {
    if (kind == IDENTITY || kind == RELU) return kind == RELU ? keep(y > 0, splat(1)) : splat(1);
    return kind == TANH ? 1 - y * y : y * (1 - y);
}

#define F(x) activate(ACTIVATION, x)
#define S(x) activate(GATE_ACTIVATION, x)
#define DF(y) slope(ACTIVATION, y)
#define DS(y) slope(GATE_ACTIVATION, y)

/* ---- GEMMs. A packed block is cut into panels of a few vectors, each stored as (H, width). */

typedef struct {
    const float *weight; /* (GATES * H, H) */
    float *packed;
    i64 H, backward; /* forward, a GEMM sums over the columns of a block; backward, its rows */
} pack_args;

void pack_weights(const pack_args *a) {
    const i64 H = a->H, vectors = ceil_div(H, LANES), panels = ceil_div(vectors, PANEL_VECTORS);
    const i64 k_stride = a->backward ? H : 1, j_stride = a->backward ? 1 : H;
#pragma omp parallel for collapse(2) schedule(static) if (GATES * H * H >= PARALLEL_ELEMENTS)
    for (i64 gate = 0; gate < GATES; gate++)
        for (i64 panel = 0; panel < panels; panel++) {
            const i64 first = share(vectors, panel, panels) * LANES;
            const i64 last = share(vectors, panel + 1, panels) * LANES;
            const float *block = a->weight + gate * H * H;
            float *to = a->packed + (gate * vectors * LANES + first) * H;
            for (i64 k = 0; k < H; k++)
                for (i64 j = first; j < last; j++)
                    *to++ = j < H ? block[k * k_stride + j * j_stride] : 0;
        }
}

/* The rows of one task. */
typedef struct {
    float *slots;
    const float *packed;
    i64 first, count, H, padded, stride, longest;
} task;

/* For each row: slot `to` = (or with `add`, +=) slot `from` times the block of `gate`. */
NOINLINE void multiply(const task *k, int from, int gate, int to, int add, upcoming *next) {
    const i64 H = k->H, vectors = k->padded / LANES, panels = ceil_div(vectors, PANEL_VECTORS);
    panel_gemm t = {k->slots + from * k->padded, (const vf *)(k->packed + gate * k->padded * H), k->slots + to * k->padded,
                    .rows = k->count, .depth = H, .row_stride = k->stride, .c_stride = k->stride,
                    .addend_stride = add ? k->stride : 0, .last_lanes = LANES, .next = next};
    for (i64 p = 0, width; p < panels; p++, t.b += width * H, t.c += width * LANES) {
        width = share(vectors, p + 1, panels) - share(vectors, p, panels);
        t.addend = add ? t.c : zeros;
        multiply_panel(&t, width);
    }
}

/* ---- What both directions share */

typedef struct {
    const float *packed, *state; /* state: (N, STATE_BLOCKS * H) */
    const int *lengths;
    float *y, *tape;       /* (N, T, H), (N, T, TAPE_BLOCKS * H); the backward pass reads them */
    float *scratch;        /* (N, row_floats) */
    const float *a, *bias; /* forward: (N, T, GATES * H), and (H) for GRU_RESET_AFTER */
    float *final;
    const float *dy, *dfinal; /* backward */
    float *da, *dstate, *previous, *reset;
    i64 N, T, H, reverse, tasks, row_floats;
} recurrent_args;

INLINE void clear(float *p, i64 count) { __builtin_memset(p, 0, count * sizeof(float)); }

/* Task `i`, with its slots cleared and then given `state`. */
NOINLINE task begin(const recurrent_args *a, i64 i, const float *state) {
    const i64 first = share(a->N, i, a->tasks), H = a->H;
    task k = {a->scratch + first * a->row_floats, a->packed, first,
              share(a->N, i + 1, a->tasks) - first, H, ceil_div(H, LANES) * LANES, a->row_floats};
    clear(k.slots, k.count * k.stride);
    for (i64 r = 0; r < k.count; r++) {
        k.longest = greater(k.longest, a->lengths[first + r]);
        for (int b = 0; b < STATE_BLOCKS; b++)
            __builtin_memcpy(k.slots + r * k.stride + b * k.padded,
                             state + ((first + r) * STATE_BLOCKS + b) * H, H * sizeof(float));
    }
    return k;
}

NOINLINE void finish(const task *k, float *state) {
    for (i64 r = 0; r < k->count; r++)
        for (int b = 0; b < STATE_BLOCKS; b++)
            __builtin_memcpy(state + ((k->first + r) * STATE_BLOCKS + b) * k->H,
                             k->slots + r * k->stride + b * k->padded, k->H * sizeof(float));
}

/* Prefetch step `t` of the task's rows in a tensor (N, T, blocks * H). They lie so far apart that the
 * hardware would not, and a step's GEMMs take long enough to hide the wait. */
INLINE void expect_step(upcoming *u, const recurrent_args *a, const task *k, const float *tensor, i64 blocks, i64 t) {
    const i64 width = blocks * a->H;
    if (0 <= t && t < a->T) expect(u, (strided){tensor + (k->first * a->T + t) * width, k->count, width, a->T * width});
}

/* One vector, at unit j, of a slot or of block `b` of a step. Lanes past H hold anything: no GEMM reads them. */
#define SLOT(slot) (*(vf *)(slots + (slot) * padded + j))
#define GET(step, b) load((step) + (b) * H + j)
#define PUT(step, b, x) store_first((step) + (b) * H + j, x, H - j)

/* ---- Forward */

/* A GRU's r, z and r h', which the candidate's GEMM needs. */
INLINE void forward_gates(const recurrent_args *a, i64 step, float *slots, i64 padded) {
    const i64 H = a->H;
    const float *in = a->a + step * GATES * H;
    float *tape = a->tape + step * TAPE_BLOCKS * H;
    for (i64 j = 0; j < H; j += LANES) {
        const vf r = S(GET(in, 0) + SLOT(GATE_SLOT));
        const vf z = S(GET(in, 1) + SLOT(GATE_SLOT + 1));
        PUT(tape, 0, r), PUT(tape, 1, z);
        SLOT(RESET_SLOT) = r;
        if (CELL == GRU) SLOT(RESET_SLOT) *= SLOT(H_SLOT);
        SLOT(GATE_SLOT + 1) = z;
    }
}

INLINE void forward_output(const recurrent_args *a, i64 step, float *slots, i64 padded) {
    const i64 H = a->H;
    const float *in = a->a + step * GATES * H;
    float *tape = a->tape + step * TAPE_BLOCKS * H, *y = a->y + step * H;
    for (i64 j = 0; j < H; j += LANES) {
        vf h = SLOT(H_SLOT);
        if (CELL == RNN) {
            h = F(GET(in, 0) + SLOT(GATE_SLOT));
        } else if (CELL == LSTM) {
            vf gate[4]; /* input, forget, output, candidate */
            UNROLL for (int b = 0; b < 4; b++) {
                const vf sum = GET(in, b) + SLOT(GATE_SLOT + b);
                gate[b] = b < 3 ? S(sum) : F(sum);
                PUT(tape, b, gate[b]);
            }
            const vf c = SLOT(C_SLOT) = gate[1] * SLOT(C_SLOT) + gate[0] * gate[3];
            PUT(tape, 4, c);
            h = gate[2] * F(c);
        } else {
            vf inner = SLOT(GATE_SLOT + 2);
            if (CELL == GRU_RESET_AFTER) {
                inner += GET(a->bias, 0);
                PUT(tape, 3, inner);
                inner *= SLOT(RESET_SLOT);
            }
            const vf z = SLOT(GATE_SLOT + 1), g = F(GET(in, 2) + inner);
            PUT(tape, 2, g);
            h = CELL == GRU ? (1 - z) * h + z * g : z * h + (1 - z) * g;
        }
        SLOT(H_SLOT) = h;
        PUT(y, 0, h);
    }
}

static void forward_step(const recurrent_args *a, const task *k, i64 t) {
    const i64 H = a->H;
    const int *lengths = a->lengths + k->first;
    if (t < k->longest) {
        upcoming next;
        expect_nothing(&next);
        expect_step(&next, a, k, a->a, GATES, t), expect_step(&next, a, k, a->tape, TAPE_BLOCKS, t);
        expect_step(&next, a, k, a->y, 1, t);
        spread_over(&next, k->count, GATES * k->padded / LANES);
        for (int gate = 0; gate < GATES - (CELL == GRU); gate++)
            multiply(k, H_SLOT, gate, GATE_SLOT + gate, 0, &next);
        for (i64 r = 0; r < k->count && CELL >= GRU; r++)
            if (t < lengths[r])
                forward_gates(a, (k->first + r) * a->T + t, k->slots + r * k->stride, k->padded);
        if (CELL == GRU) multiply(k, RESET_SLOT, 2, GATE_SLOT + 2, 0, &next);
    }
    for (i64 r = 0; r < k->count; r++) {
        const i64 step = (k->first + r) * a->T + t;
        if (t < lengths[r]) forward_output(a, step, k->slots + r * k->stride, k->padded);
        else clear(a->y + step * H, H), clear(a->tape + step * TAPE_BLOCKS * H, TAPE_BLOCKS * H);
    }
}

OPTIONAL(bias, dy, dfinal, da, dstate, previous, reset)
void recurrent(const recurrent_args *a) {
#pragma omp parallel for schedule(static) if (a->tasks > 1)
    for (i64 i = 0; i < a->tasks; i++) {
        const task k = begin(a, i, a->state);
        for (i64 s = 0; s < a->T; s++) forward_step(a, &k, a->reverse ? a->T - 1 - s : s);
        finish(&k, a->final);
    }
}

/* ---- Backward */

/* The gates' gradients, and the part of the previous state's gradient that bypasses the weights. For a
 * GRU that resets first, r's gradient needs the result of a GEMM, and is left to `backward_reset`. */
INLINE void backward_gates(const recurrent_args *a, i64 row, i64 t, float *slots, i64 padded) {
    const i64 H = a->H, step = row * a->T + t, ahead = a->reverse ? 1 : -1;
    const int is_first = t == (a->reverse ? lesser(a->lengths[row], a->T) - 1 : 0);
    const float *start = a->state + row * STATE_BLOCKS * H;
    const float *y = a->y + step * H, *dy = a->dy + step * H;
    const float *tape = a->tape + step * TAPE_BLOCKS * H;
    const float *h_before = is_first ? start : y + ahead * H;
    const float *c_before = is_first ? start + H : tape + (ahead * TAPE_BLOCKS + 4) * H;
    float *da = a->da + step * GATES * H, *previous = a->previous + step * H;
    float *reset = a->reset + step * H;
    for (i64 j = 0; j < H; j += LANES) {
        const vf dh = SLOT(H_SLOT) + GET(dy, 0), h = GET(h_before, 0);
        vf d[4], direct = {0};
        if (CELL == RNN) {
            d[0] = dh * DF(GET(y, 0));
        } else if (CELL == LSTM) {
            const vf i = GET(tape, 0), k = GET(tape, 1);
            const vf o = GET(tape, 2), g = GET(tape, 3);
            const vf shown = F(GET(tape, 4)), dc = SLOT(C_SLOT) + dh * o * DF(shown);
            d[0] = dc * g * DS(i), d[1] = dc * GET(c_before, 0) * DS(k);
            d[2] = dh * shown * DS(o), d[3] = dc * i * DF(g);
            SLOT(C_SLOT) = dc * k;
        } else {
            const vf r = GET(tape, 0), z = GET(tape, 1);
            const vf g = GET(tape, 2);
            if (CELL == GRU) {
                direct = dh * (1 - z);
                d[2] = dh * z * DF(g), d[1] = dh * (g - h) * DS(z), d[0] = h * DS(r);
                PUT(reset, 0, r * h);
            } else {
                direct = dh * z;
                d[2] = dh * (1 - z) * DF(g), d[1] = dh * (h - g) * DS(z);
                d[0] = d[2] * GET(tape, 3) * DS(r);
                PUT(reset, 0, SLOT(RESET_SLOT) = r * d[2]);
            }
        }
        UNROLL for (int b = 0; b < GATES; b++) {
            SLOT(GATE_SLOT + b) = d[b];
            if (CELL != GRU || b) PUT(da, b, d[b]);
        }
        PUT(previous, 0, h);
        SLOT(H_SLOT) = direct;
    }
}

INLINE void backward_reset(const recurrent_args *a, i64 step, float *slots, i64 padded) {
    const i64 H = a->H;
    const float *tape = a->tape + step * TAPE_BLOCKS * H;
    float *da = a->da + step * GATES * H;
    for (i64 j = 0; j < H; j += LANES) {
        SLOT(GATE_SLOT) *= SLOT(RESET_SLOT);
        PUT(da, 0, SLOT(GATE_SLOT));
        SLOT(H_SLOT) += SLOT(RESET_SLOT) * GET(tape, 0);
    }
}

static void backward_step(const recurrent_args *a, const task *k, i64 t) {
    const i64 H = a->H;
    const int *lengths = a->lengths + k->first;
    for (i64 r = 0; r < k->count; r++) {
        const i64 step = (k->first + r) * a->T + t;
        float *slots = k->slots + r * k->stride;
        if (t < lengths[r]) {
            backward_gates(a, k->first + r, t, slots, k->padded);
            continue;
        }
        clear(slots + GATE_SLOT * k->padded, GATES * k->padded); /* so that the GEMMs add nothing */
        clear(a->da + step * GATES * H, GATES * H), clear(a->previous + step * H, H);
        if (CELL >= GRU) clear(a->reset + step * H, H), clear(slots + RESET_SLOT * k->padded, H);
    }
    if (t >= k->longest) return;
    const i64 ahead = a->reverse ? 1 : -1;
    upcoming next;
    expect_nothing(&next);
    expect_step(&next, a, k, a->tape, TAPE_BLOCKS, t + ahead), expect_step(&next, a, k, a->y, 1, t + 2 * ahead);
    expect_step(&next, a, k, a->dy, 1, t + ahead), expect_step(&next, a, k, a->da, GATES, t + ahead);
    expect_step(&next, a, k, a->previous, 1, t + ahead), expect_step(&next, a, k, a->reset, CELL >= GRU, t + ahead);
    spread_over(&next, k->count, GATES * k->padded / LANES);
    if (CELL == GRU_RESET_AFTER) multiply(k, RESET_SLOT, 2, H_SLOT, 1, &next);
    if (CELL == GRU) {
        multiply(k, GATE_SLOT + 2, 2, RESET_SLOT, 0, &next);
        for (i64 r = 0; r < k->count; r++)
            if (t < lengths[r])
                backward_reset(a, (k->first + r) * a->T + t, k->slots + r * k->stride, k->padded);
    }
    for (int gate = 0; gate < GATES - (CELL >= GRU); gate++)
        multiply(k, GATE_SLOT + gate, gate, H_SLOT, 1, &next);
}

OPTIONAL(a, bias, final)
void recurrent_grad(const recurrent_args *a) {
#pragma omp parallel for schedule(static) if (a->tasks > 1)
    for (i64 i = 0; i < a->tasks; i++) {
        const task k = begin(a, i, a->dfinal);
        for (i64 s = 0; s < a->T; s++) backward_step(a, &k, a->reverse ? s : a->T - 1 - s);
        finish(&k, a->dstate);
    }
}
