// The part of CUDA C++ that the kernels use, for g++. It includes nothing, to compile quickly.

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(n) alignas(n)
#define __shared__ static  // blocks run one after the other
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")

struct dim3 {
    unsigned x, y, z;
};
struct alignas(8) float2 {
    float x, y;
};
struct alignas(16) float4 {
    float x, y, z, w;
};
constexpr int warpSize = 32;

extern "C" {
// In threads.cpp
extern dim3 threadIdx, blockIdx, blockDim, gridDim;
extern unsigned char* dynamic_shared_bytes;
void __syncthreads();
void meet_warp();
unsigned long long exchange_in_warp(unsigned long long mine, int from_lane);
unsigned ballot_in_warp(bool mine);

float expf(float), exp2f(float), expm1f(float), logf(float), log2f(float), log1pf(float);
float sqrtf(float), sinf(float), cosf(float), tanhf(float), erff(float), erfcf(float);
float fabsf(float), floorf(float), ceilf(float), rintf(float), powf(float, float);
float fmaxf(float, float), fminf(float, float), fmaf(float, float, float), fmodf(float, float);
double sqrt(double), exp(double), log(double), fabs(double);
}

inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __fdividef(float a, float b) { return a * (1 / b); }
inline bool isnan(float x) { return x != x; }
inline bool isinf(float x) { return __builtin_isinf(x); }
inline bool isfinite(float x) { return __builtin_isfinite(x); }
template <class A, class B> auto min(A a, B b) { return a < b ? a : b; }
template <class A, class B> auto max(A a, B b) { return a > b ? a : b; }
template <class Item> Item __ldg(const Item* from) { return *from; }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }

template <class To, class From> To same_bits(From from) {
    To to{};
    __builtin_memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return to;
}
inline unsigned __float_as_uint(float x) { return same_bits<unsigned>(x); }
inline int __float_as_int(float x) { return same_bits<int>(x); }
inline float __uint_as_float(unsigned x) { return same_bits<float>(x); }
inline float __int_as_float(int x) { return same_bits<float>(x); }

// What the prelude leaves to us
extern "C" unsigned short float_to_half_bits(float);
extern "C" float half_bits_to_float(unsigned short);
inline unsigned short float_to_bfloat_bits(float x) {
    const unsigned word = __float_as_uint(x);
    return x != x ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
}
template <class Item> Item* in_global(Item* pointer) { return pointer; }
template <class Item> Item* dynamic_shared() {
    return reinterpret_cast<Item*>(dynamic_shared_bytes);
}

// Only one thread runs at a time, so every update is atomic.
template <class Item, class Other> Item atomicExch(Item* at, Other value) {
    const Item old = *at;
    *at = value;
    return old;
}
template <class Item, class Other> Item atomicAdd(Item* at, Other x) {
    return atomicExch(at, *at + x);
}
template <class Item, class Other> Item atomicMin(Item* at, Other x) {
    return atomicExch(at, min(*at, x));
}
template <class Item, class Other> Item atomicMax(Item* at, Other x) {
    return atomicExch(at, max(*at, x));
}
template <class Item, class Other> Item atomicOr(Item* at, Other x) {
    return atomicExch(at, *at | x);
}
template <class Item> Item atomicCAS(Item* at, Item expected, Item x) {
    return atomicExch(at, *at == expected ? x : *at);
}
inline unsigned atomicInc(unsigned* at, unsigned last) {
    return atomicExch(at, *at >= last ? 0 : *at + 1);
}
inline void __threadfence() {}

// Masks are taken to be the whole warp.
inline int lane_in_warp() {
    return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % 32;
}
inline void __syncwarp(unsigned = ~0u) { meet_warp(); }
inline unsigned __ballot_sync(unsigned, bool mine) { return ballot_in_warp(mine); }
inline bool __any_sync(unsigned, bool mine) { return ballot_in_warp(mine); }
inline bool __all_sync(unsigned, bool mine) { return !ballot_in_warp(!mine); }
template <class Item> Item __shfl_sync(unsigned, Item mine, int lane) {
    return same_bits<Item>(exchange_in_warp(same_bits<unsigned long long>(mine), lane & 31));
}
template <class Item> Item __shfl_xor_sync(unsigned mask, Item mine, int bits) {
    return __shfl_sync(mask, mine, lane_in_warp() ^ bits);
}
template <class Item> Item __shfl_down_sync(unsigned mask, Item mine, int gap) {
    return __shfl_sync(mask, mine, lane_in_warp() + (lane_in_warp() + gap < 32 ? gap : 0));
}
template <class Item> Item __shfl_up_sync(unsigned mask, Item mine, int gap) {
    return __shfl_sync(mask, mine, lane_in_warp() - (lane_in_warp() >= gap ? gap : 0));
}

// A parameter block holds each parameter at the next multiple of its alignment.
struct ParameterReader {
    const char* block;
    unsigned long offset = 0;
    template <class Item> Item next() {
        Item item;
        offset = (offset + alignof(Item) - 1) / alignof(Item) * alignof(Item);
        if (block) __builtin_memcpy((void*)&item, block + offset, sizeof(Item));
        offset += sizeof(Item);
        return item;
    }
};

struct InOrder {  // braces evaluate their items from left to right
    template <class... Items> InOrder(void (*kernel)(Items...), Items... items) {
        if (kernel) kernel(items...);
    }
};

// Runs one thread, unless `block` is null. Returns the size that the block must have.
template <class... Items> unsigned long call_kernel(void (*kernel)(Items...), const char* block) {
    ParameterReader reader{block};
    InOrder{block ? kernel : nullptr, reader.next<Items>()...};
    return reader.offset;
}
