// The loop around generated statements. `kernels/elementwise.py` fills in the $names.
//
// A thread handles PACK neighbours in the stored order of the outputs. An input that is stored like
// them is read in one load, and the others through a walk. With IN_ROWS no pack crosses the end of
// the walk's innermost loop, so one step of it serves the pack. All loads precede all stores, so an
// output may take the place of an input that is stored like it. Padding channels are set to zero.

#include "packs.cuh"

#define nn_floor floorf
#define nn_rint rintf
#define nn_exp expf
#define nn_expm1 expm1f
#define nn_log logf
#define nn_log1p log1pf
#define nn_sqrt sqrtf
#define nn_sin sinf
#define nn_cos cosf
#define nn_tanh tanhf
#define nn_power powf
#define nn_fmod fmodf
#define nn_erf erff

__device__ inline float nn_softplus(float x) { return (x < 0 ? 0 : x) + log1pf(expf(-fabsf(x))); }

// gelu(x) = x * share(x), where the share is the normal distribution function or an approximation.
constexpr float GELU_SCALE = 1.5957691216f, GELU_CUBIC = 0.044715f;  // 2 * sqrt(2 / pi)
__device__ inline float exact_share(float x) { return 0.5f * erfcf(x * -0.70710678119f); }
__device__ inline float tanh_share(float x) {
    return nn_sigmoid(GELU_SCALE * (x + GELU_CUBIC * x * x * x));
}
__device__ inline float nn_gelu_none(float x) { return x * exact_share(x); }
__device__ inline float nn_gelu_tanh(float x) { return x * tanh_share(x); }
__device__ inline float nn_gelu_none_slope(float x) {
    return exact_share(x) + x * (0.3989422804f * expf(-0.5f * x * x));
}
__device__ inline float nn_gelu_tanh_slope(float x) {
    const float share = tanh_share(x);
    return share + x * (share * (1 - share) * GELU_SCALE * (1 + 3 * GELU_CUBIC * x * x));
}

// The sweeps of batch normalisation, with the inputs of their ops.
__device__ inline float batch_norm(float x, float mean, float var, float weight, float bias,
                                   float eps) {
    return (x - mean) * (weight * rsqrtf(var + eps)) + bias;
}

__device__ inline float batch_norm_input_grad(float dy, float x, float mean, float var,
                                              float weight, float mean_dweight, float mean_dbias,
                                              float eps) {
    const float r = rsqrtf(var + eps);
    return weight * r * (dy - mean_dbias - (x - mean) * (r * mean_dweight));
}

#if COPIES
// Where an update also writes the 16-bit copy of a weight. The weight is (filters, channels, cells)
// and the copy (padded filters, cells, padded channels); a matrix counts as one filter of one cell.
struct CopyShape {
    int output;  // the one that is copied, or -1
    unsigned filters, count, stored_count;
    Divisor channels, cells, padded_channels;
};

// The thread's elements go to their places. It also clears the padding among the copy's elements
// `first` to `first + PACK`.
__device__ inline void write_copy(Copy* copy, const CopyShape& shape, unsigned first,
                                  const Pack<float, PACK>& weights) {
    Pack<Copy, PACK> rounded;
#pragma unroll
    for (int lane = 0; lane < PACK; ++lane) rounded.items[lane] = Copy(weights.items[lane]);
    const bool is_padded = shape.stored_count != shape.count;
    if (!is_padded && shape.cells.value == 1) return store(copy + first, shape.count - first, rounded);
#pragma unroll
    for (int lane = 0; lane < PACK; ++lane) {
        unsigned k = first + lane;
        if (k < shape.count) {
            const unsigned cell = shape.cells.split(k), c = shape.channels.split(k);
            copy[(k * shape.cells.value + cell) * shape.padded_channels.value + c] = rounded.items[lane];
        }
        if (k = first + lane; is_padded && k < shape.stored_count) {
            const unsigned c = shape.padded_channels.split(k);
            if (c >= shape.channels.value || shape.cells.quotient(k) >= shape.filters)
                copy[first + lane] = Copy(0.0f);
        }
    }
}
#endif

typedef Walk<AXES, (WALKED > 0 ? WALKED : 1)> InputWalk;

KERNEL sweep(unsigned count, Divisor stored_channels, unsigned channels, InputWalk walk,
             $parameters) {
    const unsigned first = thread_index() * PACK, left = count - first;
    if (thread_index() >= (count + PACK - 1) / PACK) {
#if COPIES
        if (first < copy_shape.stored_count) write_copy(copy, copy_shape, first, {});
#endif
        return;
    }
    int at[WALKED > 0 ? WALKED : 1];
    if (IN_ROWS) walk.locate(first, at);
    $loads
#pragma unroll
    for (int lane = 0; lane < PACK; ++lane) {
        unsigned pixel = first + lane;
        // A lane past the end computes on spare bytes, but must not follow a walk out of its tensor.
        if (WALKED > 0 && !IN_ROWS) {
            if (lane >= left) break;
            walk.locate(first + lane, at);
        }
        if (!(PADDED && stored_channels.split(pixel) >= channels)) {
            $statements
        }
    }
    $stores
}
