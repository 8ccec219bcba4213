// The time loop of a recurrent layer, and its gradient (see neonish.ops.recurrent).
//
// Each row of the batch has working slots of H floats, PITCH apart: h, then c (LSTM) or r h' (GRU),
// then one for each gate. h' is the previous step's h. In the backward pass the slots hold the
// gradients of these. A step alternates GEMMs of slots and weights with elementwise stages, in
// which a thread handles one unit.
//
// If the weights fit into one block's registers, a persistent (`resident`) kernel takes a row
// through all steps, with the slots in shared memory. Otherwise the slots are in global memory, and
// each step is a few launches of cuBLASLt and `step_stage`. All outputs are overwritten.
//
// The build defines CELL, ACTIVATION, GATE_ACTIVATION, REVERSE, H and PITCH.

enum { RNN, LSTM, GRU, GRU_RESET_AFTER };
enum { IDENTITY, RELU, SIGMOID, TANH };
enum { H_SLOT = 0, C_SLOT = PITCH, RESET_SLOT = PITCH, GATE_SLOT = 2 * PITCH };

constexpr int GATES = CELL == RNN ? 1 : CELL == LSTM ? 4 : 3;
constexpr int TAPE_BLOCKS = CELL == RNN ? 0 : CELL == LSTM ? 5 : CELL == GRU ? 3 : 4;
constexpr int STATE_BLOCKS = CELL == LSTM ? 2 : 1;
constexpr int ROW_FLOATS = (2 + GATES) * PITCH;
constexpr int EARLY_GATES = GATES - (CELL == GRU);  // the gates whose GEMM reads h' directly

struct Tensors {
    const float *weight, *state;  // (GATES * H, H), (N, STATE_BLOCKS * H)
    const int* lengths;
    float *y, *tape;        // (N, T, H), (N, T, TAPE_BLOCKS * H); the backward pass reads them
    const float *a, *bias;  // forward: (N, T, GATES * H), and (H) for GRU_RESET_AFTER
    float* final;
    const float *dy, *dfinal;  // backward
    float *da, *dstate, *previous, *reset;
};

__device__ inline float activate(int kind, float x) {
    if (kind == TANH) return tanhf(x);
    return kind == SIGMOID ? nn_sigmoid(x) : kind == RELU && x < 0 ? 0.0f : x;
}

// The derivative, from the output y.
__device__ inline float slope(int kind, float y) {
    return kind == TANH ? 1 - y * y : kind == SIGMOID ? y * (1 - y) : kind == RELU ? y > 0 : 1.0f;
}

#define F(x) activate(ACTIVATION, x)
#define S(x) activate(GATE_ACTIVATION, x)
#define DF(y) slope(ACTIVATION, y)
#define DS(y) slope(GATE_ACTIVATION, y)

// One unit of one row. Its pointer to the slots is already at that unit.
struct Unit {
    float* slots;
    int row, j, length, steps;

    __device__ Unit(const Tensors& p, float* row_slots, int row, int j, int steps)
        : slots(row_slots + j), row(row), j(j), length(p.lengths[row]), steps(steps) {
        if (length > steps) length = steps;
    }
    __device__ float& gate(int b) const { return slots[GATE_SLOT + b * PITCH]; }
    // Its place in block b of step t, in a tensor of (N, T, blocks * H).
    __device__ int at(int t, int blocks = 1, int b = 0) const {
        return ((row * steps + t) * blocks + b) * H + j;
    }
    __device__ int in_state(int b) const { return (row * STATE_BLOCKS + b) * H + j; }
    __device__ void load_state(const float* state) const {
        for (int b = 0; b < STATE_BLOCKS; ++b) slots[b * PITCH] = state[in_state(b)];
    }
    __device__ void store_state(float* state) const {
        for (int b = 0; b < STATE_BLOCKS; ++b) state[in_state(b)] = slots[b * PITCH];
    }
};

// The time index of the s-th step in execution order.
__device__ inline int time_of(int s, int steps, bool backward) {
    return backward != bool(REVERSE) ? steps - 1 - s : s;
}

// ---- Forward. Loads are separate from the arithmetic, so that a resident kernel can prefetch.

struct Inputs {
    float a[4], bias;
};

__device__ inline Inputs read_inputs(const Tensors& p, const Unit& u, int t) {
    Inputs in = {};
    for (int b = 0; b < GATES; ++b) in.a[b] = p.a[u.at(t, GATES, b)];
    if (CELL == GRU_RESET_AFTER) in.bias = p.bias[u.j];
    return in;
}

// A GRU's r and z, and r h', which is the input of the candidate's GEMM.
__device__ inline void forward_gru_gates(const Unit& u, const Inputs& in) {
    for (int b = 0; b < 2; ++b) u.gate(b) = S(in.a[b] + u.gate(b));
    u.slots[RESET_SLOT] = u.gate(0) * u.slots[H_SLOT];
}

__device__ inline void forward_output(const Tensors& p, const Unit& u, const Inputs& in, int t) {
    float h = u.slots[H_SLOT], kept[5] = {};
    if (CELL == RNN) {
        h = F(in.a[0] + u.gate(0));
    } else if (CELL == LSTM) {  // input, forget, output, candidate, c
        for (int b = 0; b < 3; ++b) kept[b] = S(in.a[b] + u.gate(b));
        kept[3] = F(in.a[3] + u.gate(3));
        kept[4] = kept[1] * u.slots[C_SLOT] + kept[0] * kept[3];
        h = kept[2] * F(kept[4]);
    } else if (CELL == GRU) {  // r, z, candidate
        kept[0] = u.gate(0), kept[1] = u.gate(1), kept[2] = F(in.a[2] + u.gate(2));
        h = (1 - kept[1]) * h + kept[1] * kept[2];
    } else {  // r, z, candidate, W h' + u
        for (int b = 0; b < 2; ++b) kept[b] = S(in.a[b] + u.gate(b));
        kept[3] = u.gate(2) + in.bias, kept[2] = F(in.a[2] + kept[0] * kept[3]);
        h = kept[1] * h + (1 - kept[1]) * kept[2];
    }
    const bool real = t < u.length;
    if (real) u.slots[H_SLOT] = h;
    if (real && CELL == LSTM) u.slots[C_SLOT] = kept[4];
    p.y[u.at(t)] = real ? h : 0.0f;
    for (int b = 0; b < TAPE_BLOCKS; ++b) p.tape[u.at(t, TAPE_BLOCKS, b)] = real ? kept[b] : 0.0f;
}

// ---- Backward

struct Record {
    float dy, y, h_before, c_before, kept[5];
};

__device__ inline Record read_record(const Tensors& p, const Unit& u, int t) {
    Record r = {};
    if (t >= u.length) return r;
    const int before = REVERSE ? t + 1 : t - 1;
    const bool is_first = before < 0 || before >= u.length;
    r.dy = p.dy[u.at(t)];
    r.h_before = is_first ? p.state[u.in_state(0)] : p.y[u.at(before)];
    if (CELL == RNN) r.y = p.y[u.at(t)];
    if (CELL == LSTM) r.c_before = is_first ? p.state[u.in_state(1)] : p.tape[u.at(before, 5, 4)];
    for (int b = 0; b < TAPE_BLOCKS; ++b) r.kept[b] = p.tape[u.at(t, TAPE_BLOCKS, b)];
    return r;
}

// Writes the gates' gradients, which the weights multiply next, to the gate slots, and the gradient
// that bypasses the weights to the state slots. In a GRU that resets first, r's gradient depends on
// a GEMM, after which `backward_reset` completes it.
__device__ inline void backward_gates(const Tensors& p, const Unit& u, const Record& r, int t) {
    float d[4] = {}, reset = 0;
    if (t < u.length) {
        const float dh = u.slots[H_SLOT] + r.dy, h = r.h_before;
        float direct = 0;
        if (CELL == RNN) {
            d[0] = dh * DF(r.y);
        } else if (CELL == LSTM) {
            const float i = r.kept[0], k = r.kept[1], o = r.kept[2], g = r.kept[3];
            const float cell_out = F(r.kept[4]), dc = u.slots[C_SLOT] + dh * o * DF(cell_out);
            d[0] = dc * g * DS(i), d[1] = dc * r.c_before * DS(k);
            d[2] = dh * cell_out * DS(o), d[3] = dc * i * DF(g);
            u.slots[C_SLOT] = dc * k;
        } else if (CELL == GRU) {
            const float z = r.kept[1], g = r.kept[2];
            d[2] = dh * z * DF(g), d[1] = dh * (g - h) * DS(z), d[0] = h * DS(r.kept[0]);
            direct = dh * (1 - z), reset = r.kept[0] * h;
        } else {
            const float z = r.kept[1], g = r.kept[2];
            d[2] = dh * (1 - z) * DF(g), d[1] = dh * (h - g) * DS(z);
            d[0] = d[2] * r.kept[3] * DS(r.kept[0]);
            direct = dh * z, reset = r.kept[0] * d[2];
        }
        u.slots[H_SLOT] = direct;
    }
    for (int b = 0; b < GATES; ++b) u.gate(b) = p.da[u.at(t, GATES, b)] = d[b];
    p.previous[u.at(t)] = r.h_before;
    if (CELL >= GRU) p.reset[u.at(t)] = reset;
    if (CELL == GRU_RESET_AFTER) u.gate(2) = reset;
}

__device__ inline void backward_reset(const Tensors& p, const Unit& u, const Record& r, int t) {
    if (t >= u.length) return;
    p.da[u.at(t, GATES, 0)] = u.gate(0) *= u.slots[RESET_SLOT];
    u.slots[H_SLOT] += u.slots[RESET_SLOT] * r.kept[0];
}

// ---- Resident kernels: a block for each row, and a thread for each unit of each gate, which keeps
// its H weights in registers. The threads of gate 0 also do the elementwise stages.

__device__ inline float dot(const float (&weights)[H], const float* slot) {
    float sums[4] = {};
#pragma unroll
    for (int k = 0; k < H; ++k) sums[k % 4] += weights[k] * slot[k];
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

KERNEL __launch_bounds__(GATES * H, 1) resident_forward(Tensors p, int steps) {
    __align__(16) __shared__ float slots[ROW_FLOATS];
    const int b = threadIdx.x / H;
    const Unit u(p, slots, blockIdx.x, threadIdx.x % H, steps);
    float weights[H];
#pragma unroll
    for (int k = 0; k < H; ++k) weights[k] = p.weight[threadIdx.x * H + k];
    Inputs next = {};
    if (b == 0) u.load_state(p.state), next = read_inputs(p, u, time_of(0, steps, false));
    for (int s = 0; s < steps; ++s) {
        const Inputs in = next;
        if (b == 0 && s + 1 < steps) next = read_inputs(p, u, time_of(s + 1, steps, false));
        __syncthreads();
        if (b < EARLY_GATES) u.gate(b) = dot(weights, slots + H_SLOT);
        __syncthreads();
        if (CELL == GRU) {
            if (b == 0) forward_gru_gates(u, in);
            __syncthreads();
            if (b == 2) u.gate(2) = dot(weights, slots + RESET_SLOT);
            __syncthreads();
        }
        if (b == 0) forward_output(p, u, in, time_of(s, steps, false));
    }
    if (b == 0) u.store_state(p.final);
}

KERNEL __launch_bounds__(GATES * H, 1) resident_backward(Tensors p, int steps) {
    __align__(16) __shared__ float slots[ROW_FLOATS];
    __shared__ float dh_parts[GATES * H];  // of the gradient of h', from each gate
    const int b = threadIdx.x / H;
    const Unit u(p, slots, blockIdx.x, threadIdx.x % H, steps);
    const float* own_gate = slots + GATE_SLOT + b * PITCH;
    float weights[H];
#pragma unroll
    for (int k = 0; k < H; ++k) weights[k] = p.weight[(b * H + k) * H + u.j];
    Record next = {};
    if (b == 0) u.load_state(p.dfinal), next = read_record(p, u, time_of(0, steps, true));
    for (int s = 0; s < steps; ++s) {
        const int t = time_of(s, steps, true);
        const Record record = next;
        if (b == 0 && s + 1 < steps) next = read_record(p, u, time_of(s + 1, steps, true));
        if (b == 0) backward_gates(p, u, record, t);
        __syncthreads();
        if (CELL == GRU) {
            if (b == 2) u.slots[RESET_SLOT] = dot(weights, own_gate);
            __syncthreads();
            if (b == 0) backward_reset(p, u, record, t);
            __syncthreads();
        }
        if (b < EARLY_GATES) dh_parts[threadIdx.x] = dot(weights, own_gate);
        __syncthreads();
        if (b == 0)
            for (int from = 0; from < EARLY_GATES; ++from) u.slots[H_SLOT] += dh_parts[from * H + u.j];
    }
    if (b == 0) u.store_state(p.dstate);
}

// ---- One stage of step t, between two GEMMs. A thread for each of the (N, H) units.

enum { LOAD_STATE, GRU_GATES, OUTPUT, STORE_FINAL, LOAD_DFINAL, GATE_GRADS, RESET_GRAD, STORE_DSTATE };

KERNEL step_stage(Tensors p, float* slots, int rows, int steps, int stage, int t) {
    const int row = thread_index() / H;
    if (row >= rows) return;
    const Unit u(p, slots + row * ROW_FLOATS, row, thread_index() % H, steps);
    switch (stage) {
        case LOAD_STATE: return u.load_state(p.state);
        case GRU_GATES: return forward_gru_gates(u, read_inputs(p, u, t));
        case OUTPUT: return forward_output(p, u, read_inputs(p, u, t), t);
        case STORE_FINAL: return u.store_state(p.final);
        case LOAD_DFINAL: return u.load_state(p.dfinal);
        case GATE_GRADS: return backward_gates(p, u, read_record(p, u, t), t);
        case RESET_GRAD: return backward_reset(p, u, read_record(p, u, t), t);
        case STORE_DSTATE: return u.store_state(p.dstate);
    }
}
