/* Vectors of LANES floats, in GCC's and Clang's portable vector extensions.
 *
 * The build defines LANES (16 for AVX-512, 8 for AVX2, else 4) and REGISTERS (how many vector
 * registers there are). No system header is included: that alone would double the time to compile.
 */
#pragma once
#include "openmp.h"

typedef long long i64;
typedef unsigned char u8;

typedef float vf __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float reg __attribute__((vector_size(4 * LANES))); /* for accumulators: GCC makes needless copies of a `vf` */
typedef int vi __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef double vd __attribute__((vector_size(8 * LANES), aligned(8), may_alias));
typedef short vs __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
typedef u8 vb __attribute__((vector_size(LANES), aligned(1), may_alias));

/* True if a vector is one register of AVX2 or AVX-512, so that intrinsics and assembly can take it. The
 * tests also build 16 lanes for AVX2. */
#define ONE_AVX_REGISTER (LANES == 8 || (LANES == 16 && __AVX512F__))

#define INLINE static inline __attribute__((always_inline))
#define NOINLINE static __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 64")
#define INFINITY __builtin_inff()

/* Names the pointers of an argument struct that may be null: inside the struct for all of its entry
 * points, or before one of them. ../calls.py refuses to bind a call that lacks any other. */
#define OPTIONAL(...)

/* Below this many elements, waking the other threads costs more than they save. */
#define PARALLEL_ELEMENTS 16384

INLINE i64 lesser(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 greater(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }

/* Where part `part` of `parts` nearly equal ones begins, in `count` items. */
INLINE i64 share(i64 count, i64 part, i64 parts) { return count * part / parts; }

INLINE vf splat(float x) { return x - (vf){0}; }
INLINE vf load(const float *p) { return *(const vf *)p; }
INLINE void store(float *p, vf x) { *(vf *)p = x; }
INLINE vf choose(vi mask, vf yes, vf no) { return (vf)((mask & (vi)yes) | (~mask & (vi)no)); }
INLINE vf keep(vi mask, vf x) { return (vf)(mask & (vi)x); }
INLINE vf relu(vf x) { return keep(~(x < 0), x); } /* NaN stays NaN */

/* A mask of the first `count` lanes. */
INLINE vi first_lanes(i64 count) {
    vi lane;
    UNROLL for (int i = 0; i < LANES; i++) lane[i] = i;
    return lane < (int)lesser(count, LANES);
}

/* `count` floats and then zeros. It reads a whole vector, which every buffer has room for. */
INLINE vf load_first(const float *p, i64 count) { return keep(first_lanes(count), load(p)); }

INLINE void store_first(float *p, vf x, i64 count) {
    if (count >= LANES) store(p, x);
#if LANES == 16 && ONE_AVX_REGISTER
    else __builtin_ia32_storeups512_mask(p, x, (1 << greater(count, 0)) - 1);
#elif LANES == 8
    else __builtin_ia32_maskstoreps256((void *)p, first_lanes(count), x);
#else
    else for (int i = 0; i < count; i++) p[i] = x[i];
#endif
}

INLINE float sum_lanes(vf x) {
    float total = 0;
#pragma omp simd reduction(+ : total)
    for (int i = 0; i < LANES; i++) total += x[i];
    return total;
}

INLINE vf square_root(vf x) {
    for (int i = 0; i < LANES; i++) x[i] = __builtin_sqrtf(x[i]);
    return x;
}

/* GCC 12 converts between bytes and ints lane by lane, unless the conversion goes through shorts. */
INLINE vi load_bytes(const u8 *p) {
#if LANES == 16 && ONE_AVX_REGISTER && !defined __clang__
    typedef char bytes __attribute__((vector_size(16), aligned(1), may_alias));
    return __builtin_ia32_pmovzxbd512_mask(*(const bytes *)p, (vi){0}, -1);
#elif LANES == 8 && !defined __clang__
    vi x;
    __asm__("vpmovzxbd %1, %0" : "=x"(x) : "m"(*(const vb *)p));
    return x;
#else
    return __builtin_convertvector(__builtin_convertvector(*(const vb *)p, vs), vi);
#endif
}

INLINE void store_bytes(u8 *p, vi x) {
    *(vb *)p = __builtin_convertvector(__builtin_convertvector(x, vs), vb);
}

#if LANES == 16
#define EVENS 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30
#define LOW_HALVES 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define HIGH_HALVES 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#elif LANES == 8
#define EVENS 0, 2, 4, 6, 8, 10, 12, 14
#define LOW_HALVES 0, 8, 1, 9, 2, 10, 3, 11
#define HIGH_HALVES 4, 12, 5, 13, 6, 14, 7, 15
#else
#define EVENS 0, 2, 4, 6
#define LOW_HALVES 0, 4, 1, 5
#define HIGH_HALVES 2, 6, 3, 7
#endif
#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (vi){__VA_ARGS__})
#endif

INLINE vf even_lanes(vf a, vf b) { return SHUFFLE(a, b, EVENS); }

/* The lanes of two vectors in turn: a[0], b[0], a[1], b[1] and so on. */
INLINE void interleave(vf a, vf b, vf to[2]) {
    to[0] = SHUFFLE(a, b, LOW_HALVES), to[1] = SHUFFLE(a, b, HIGH_HALVES);
}

/* Transpose LANES vectors in place, by log2(LANES) rounds of interleaving. */
INLINE void transpose(vf rows[LANES]) {
#if LANES == 8 /* AVX2 is slow to cross the halves of a vector, so only the last round does */
    vf pairs[8], quads[8];
    UNROLL for (int i = 0; i < 8; i += 2) {
        pairs[i] = SHUFFLE(rows[i], rows[i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
        pairs[i + 1] = SHUFFLE(rows[i], rows[i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
    }
    UNROLL for (int i = 0; i < 8; i += 2) {
        const int j = i - i % 4 / 2;
        quads[i] = SHUFFLE(pairs[j], pairs[j + 2], 0, 1, 8, 9, 4, 5, 12, 13);
        quads[i + 1] = SHUFFLE(pairs[j], pairs[j + 2], 2, 3, 10, 11, 6, 7, 14, 15);
    }
    UNROLL for (int i = 0; i < 4; i++) {
        rows[i] = SHUFFLE(quads[i], quads[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
        rows[i + 4] = SHUFFLE(quads[i], quads[i + 4], 4, 5, 6, 7, 12, 13, 14, 15);
    }
#else
    UNROLL for (int round = 0; round < __builtin_ctz(LANES); round++) {
        vf mixed[LANES];
        UNROLL for (int i = 0; i < LANES / 2; i++) interleave(rows[i], rows[i + LANES / 2], mixed + 2 * i);
        UNROLL for (int i = 0; i < LANES; i++) rows[i] = mixed[i];
    }
#endif
}
