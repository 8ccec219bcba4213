/* Masks with one bit for each element, by which a kernel visits only the elements that are not zero. */
#pragma once
#include "vector.h"

typedef unsigned long long mask;

/* Bit i is the sign of lane i, and so the result of a comparison. */
INLINE mask signs_of(vi x) {
#if LANES == 16 && ONE_AVX_REGISTER
    return __builtin_ia32_cvtd2mask512(x);
#elif LANES == 8
    return __builtin_ia32_movmskps256((reg)x);
#else
    int bits = 0;
    UNROLL for (int i = 0; i < LANES; i++) bits += (x[i] >> 31) & (1 << i);
    return bits;
#endif
}

INLINE mask nonzero_lanes(vf x) { return signs_of(x != 0); }

INLINE i64 lowest_bit(mask bits) {
#ifdef __x86_64__ /* without BMI the builtin is BSF, which is microcoded on AMD's CPUs */
    __asm__("rep bsf %0, %0" : "+r"(bits) : : "cc");
    return bits;
#else
    return __builtin_ctzll(bits);
#endif
}

/* The lanes of x that are in `kept`, followed by any others. AVX2 has to look up their order. */
INLINE vf compress(vf x, mask kept, const u8 orders[][8]) {
#if LANES == 16 && ONE_AVX_REGISTER
    return __builtin_ia32_compresssf512_mask(x, x, kept);
#elif LANES == 8
    return __builtin_ia32_permvarsf256(x, load_bytes(orders[kept]));
#else
    for (int i = 0, n = 0; i < LANES; n += kept >> i++ & 1) x[n] = x[i];
    return x;
#endif
}
