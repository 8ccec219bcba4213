/* Weights of WEIGHT_BITS: float32, bfloat16, or int8 with a bfloat16 scale for each GROUP of a row. */
#pragma once
#include "vector.h"

#define GROUP 64 /* as in neonish.ops.quantized */
#define INT8 (WEIGHT_BITS == 8)

typedef unsigned short bf16;
#if INT8
typedef signed char weight;
#elif WEIGHT_BITS == 16
typedef bf16 weight;
#else
typedef float weight;
#endif

/* `to` = the integers of `from`, each in a wider lane. GCC 12 would do half a vector at a time. */
#if ONE_AVX_REGISTER && !defined __clang__
#define EXTEND(instruction, to, from) __asm__(instruction " %1, %0" : "=v"(to) : "m"(from))
#else
#define EXTEND(instruction, to, from) to = __builtin_convertvector(from, __typeof__(to))
#endif

/* LANES weights as floats, without their scale. */
INLINE vf load_weights(const weight *p) {
    typedef weight stored __attribute__((vector_size(sizeof(weight) * LANES), aligned(1), may_alias));
    vi lanes;
#if INT8
    EXTEND("vpmovsxbd", lanes, *(const stored *)p);
    return __builtin_convertvector(lanes, vf);
#elif WEIGHT_BITS == 16
    EXTEND("vpmovzxwd", lanes, *(const stored *)p);
    return (vf)(lanes << 16);
#else
    return load(p);
#endif
}

INLINE vf splat_scale(const bf16 *scale) {
    typedef bf16 halves __attribute__((vector_size(4 * LANES)));
    return (vf)((vi)(*scale + (halves){0}) << 16);
}
