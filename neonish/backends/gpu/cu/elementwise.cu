// The loop around generated statements. `kernels/elementwise.py` fills in the $names.
//
// A thread handles PACK consecutive elements, in the memory order of the outputs. An input with the
// same shape and layout is read in one vector load, and a broadcast input through a `Walk`. With
// IN_ROWS no pack crosses the end of the walk's innermost loop, so its offsets are computed once.
// All loads precede all stores, so an output may overwrite an input with the same layout. Padding
// channels are set to zero.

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

// gelu(x) = x * cdf(x), where cdf is the normal distribution function or its tanh approximation.
constexpr float GELU_SCALE = 1.5957691216f, GELU_CUBIC = 0.044715f;  // 2 * sqrt(2 / pi)
__device__ inline float exact_cdf(float x) { return 0.5f * erfcf(x * -0.70710678119f); }
__device__ inline float tanh_cdf(float x) {
    return nn_sigmoid(GELU_SCALE * (x + GELU_CUBIC * x * x * x));
}
__device__ inline float nn_gelu_none(float x) { return x * exact_cdf(x); }
__device__ inline float nn_gelu_tanh(float x) { return x * tanh_cdf(x); }
__device__ inline float nn_gelu_none_slope(float x) {
    return exact_cdf(x) + x * (0.3989422804f * expf(-0.5f * x * x));
}
__device__ inline float nn_gelu_tanh_slope(float x) {
    const float cdf = tanh_cdf(x);
    return cdf + x * (cdf * (1 - cdf) * GELU_SCALE * (1 + 3 * GELU_CUBIC * x * x));
}

// Batch norm's elementwise ops. The parameters are in the order of the ops' inputs.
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
// The shape of the 16-bit copy of a weight that an update also writes. The weight is (filters,
// channels, cells) and the copy (padded filters, cells, padded channels). A matrix counts as one
// filter of one cell.
struct CopyShape {
    int output;  // the one that is copied, or -1
    unsigned filters, count, stored_count;
    Divisor channels, cells, padded_channels;
};

// Scatters the thread's elements into the copy, and zeroes the padding among the copy's elements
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

KERNEL elementwise(unsigned count, Divisor stored_channels, unsigned channels, InputWalk walk,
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
        // A lane past the end may read a buffer's slack bytes, but no broadcast input out of
        // bounds.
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
