// Prepended to every kernel. It includes no header, so NVRTC needs no toolkit and starts quickly.
// Tensors have fewer than 2^31 elements, so offsets are ints. A loop counter that may step past the
// end, by a whole block or grid, is unsigned.

#define KERNEL extern "C" __global__ void

#ifdef __CUDACC__  // CUDA-only code, which the tests replace to build kernels for the host
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fc00000)

__device__ inline unsigned short float_to_half_bits(float x) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}

__device__ inline float half_bits_to_float(unsigned short bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}

__device__ inline unsigned short float_to_bfloat_bits(float x) {
#if __CUDA_ARCH__ >= 800  // the paired conversion has full throughput, unlike the scalar one
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(0.0f), "f"(x));
    return pair;
#else
    const unsigned word = __float_as_uint(x);
    return x != x ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
#endif
}

// Marks a pointer that is not a kernel parameter as global, to avoid generic loads.
template <class Item> __device__ inline Item* in_global(Item* pointer) {
    __builtin_assume(__isGlobal(pointer));
    return pointer;
}

// The `shared_bytes` of the launch.
template <class Item> __device__ inline Item* dynamic_shared() {
    extern __shared__ __align__(16) unsigned char dynamic_bytes[];
    return reinterpret_cast<Item*>(dynamic_bytes);
}
#endif

// The 16-bit floats are storage types: they convert to float, and round to nearest even.
struct Half {
    unsigned short bits;
    Half() = default;
    __device__ explicit Half(float x) : bits(float_to_half_bits(x)) {}
    __device__ operator float() const { return half_bits_to_float(bits); }
};

struct BFloat {
    unsigned short bits;
    BFloat() = default;
    __device__ explicit BFloat(float x) : bits(float_to_bfloat_bits(x)) {}
    __device__ operator float() const { return __uint_as_float((unsigned)bits << 16); }
};

__device__ inline unsigned thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

// Divides numbers below 2^31 by a multiply and a shift, with constants that the host precomputes.
struct Divisor {
    unsigned value, multiplier, shift;
    __device__ unsigned quotient(unsigned n) const {
        return (__umulhi(n, multiplier) + n) >> shift;
    }
    // Returns n % value, and leaves n / value in n.
    __device__ unsigned split(unsigned& n) const {
        const unsigned whole = n;
        n = quotient(n);
        return whole - n * value;
    }
};

// A loop nest over several tensors, innermost first. `locate` gives iteration i's offset in each.
template <int LOOPS, int TENSORS> struct Walk {
    Divisor lengths[LOOPS];
    int strides[LOOPS][TENSORS];

    __device__ void locate(unsigned i, int (&offsets)[TENSORS]) const {
#pragma unroll
        for (int t = 0; t < TENSORS; ++t) offsets[t] = 0;
#pragma unroll
        for (int loop = 0; loop < LOOPS; ++loop) {
            const int position = loop + 1 < LOOPS ? lengths[loop].split(i) : i;
#pragma unroll
            for (int t = 0; t < TENSORS; ++t) offsets[t] += position * strides[loop][t];
        }
    }
};

// The maximum. Unlike fmaxf, it propagates NaN.
__device__ inline float larger(float a, float b) { return a > b || a != a ? a : b; }

// Reductions over a warp, and over a one-dimensional block of whole warps. Every thread must take
// part, and every thread gets the result. The order of the additions is fixed.
__device__ inline float warp_sum(float x) {
    for (int gap = 16; gap > 0; gap /= 2) x += __shfl_xor_sync(0xffffffff, x, gap);
    return x;
}

__device__ inline float warp_max(float x) {
    for (int gap = 16; gap > 0; gap /= 2) x = larger(x, __shfl_xor_sync(0xffffffff, x, gap));
    return x;
}

// Lane w of every warp gets the value of warp w, or `neutral` if there is none.
__device__ inline float gather_warps(float of_warp, float neutral) {
    __shared__ float of_warps[32];
    const unsigned lane = threadIdx.x % 32;
    __syncthreads();  // the previous call may still be reading
    if (lane == 0) of_warps[threadIdx.x / 32] = of_warp;
    __syncthreads();
    return lane < blockDim.x / 32 ? of_warps[lane] : neutral;
}

__device__ inline float block_sum(float x) {
    x = warp_sum(x);
    return blockDim.x == 32 ? x : warp_sum(gather_warps(x, 0.0f));
}

__device__ inline float block_max(float x) {
    x = warp_max(x);
    return blockDim.x == 32 ? x : warp_max(gather_warps(x, -INFINITY));
}

__device__ inline float nn_sigmoid(float x) {
    const float small = expf(-fabsf(x));
    return (x < 0 ? small : 1.0f) / (1 + small);
}

