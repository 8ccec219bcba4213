/* Elementary functions of one float, good to a few units in the last place.
 *
 * They have no branches and call nothing, so a loop under `#pragma omp simd` that uses them is
 * vectorised. NaN in gives NaN out. Only power, sin, cos, erf and fmod are left to the C library.
 */
#pragma once
#include "vector.h"

INLINE float from_bits(unsigned bits) { return (union { unsigned u; float f; }){.u = bits}.f; }
INLINE unsigned to_bits(float x) { return (union { float f; unsigned u; }){.f = x}.u; }
INLINE float two_to_the(int n) { return from_bits((unsigned)(n + 127) << 23); }
INLINE float clamp(float x, float low, float high) {
    x = x < low ? low : x;
    return x > high ? high : x;
}

INLINE float nn_sqrt(float x) { return __builtin_sqrtf(x); }
INLINE float nn_floor(float x) { return __builtin_floorf(x); }
INLINE float nn_rint(float x) { return __builtin_rintf(x); }
INLINE float nn_sin(float x) { return __builtin_sinf(x); }
INLINE float nn_cos(float x) { return __builtin_cosf(x); }
INLINE float nn_power(float x, float y) { return __builtin_powf(x, y); }
INLINE float nn_erf(float x) { return __builtin_erff(x); }
INLINE float nn_fmod(float x, float y) { return __builtin_fmodf(x, y); }

/* Split x = n ln 2 + r with |r| <= ln 2 / 2, and return exp(r) - 1 by a minimax polynomial.
 *
 * A loop over these functions is bound by their latency, so polynomials follow Estrin's scheme. */
INLINE float reduced_expm1(float x, int *n) {
    const float rounder = 12582912.0f; /* 1.5 * 2^23: adding it leaves a whole number */
    const float shifted = x * 1.44269504f + rounder, whole = shifted - rounder;
    *n = (int)(to_bits(shifted) - to_bits(rounder));
    const float r = (x - whole * 0.693359375f) + whole * 2.12194440e-4f, r2 = r * r;
    const float low = 1.666654349e-01f * r + 4.999999815e-01f, high = 8.366538522e-03f * r + 4.166720046e-02f;
    return ((1.388251589e-03f * r2 + high) * r2 + low) * r2 + r;
}

/* exp(x) for x <= 0, as in a softmax. It needs no clamp, and is 0 where it would be denormal. */
INLINE float exp_of_negative(float x) {
    int n;
    const float p = reduced_expm1(x, &n), power = two_to_the(n);
    return from_bits(to_bits(p * power + power) & -!(x < -87.33f));
}

INLINE float nn_exp(float x) {
    int n;
    const float p = reduced_expm1(clamp(x, -104.0f, 89.0f), &n);
    return (p + 1) * two_to_the(n >> 1) * two_to_the(n - (n >> 1)); /* 2^n alone may overflow */
}

INLINE float nn_expm1(float x) {
    int n;
    const float p = reduced_expm1(clamp(x, -20.0f, 89.0f), &n), half = two_to_the(n - 1);
    return 2 * (p * half + (half - 0.5f));
}

/* With x = 2^n m and m near 1, log m = 2 atanh((m - 1) / (m + 1)). */
INLINE float nn_log(float x) {
    const int n = (int)(to_bits(x) - to_bits(0.70710678f)) >> 23;
    const float m = from_bits(to_bits(x) - ((unsigned)n << 23));
    const float s = (m - 1) / (m + 1), q = s * s;
    const float series = q * (2.0f / 3 + q * (2.0f / 5 + q * (2.0f / 7 + q * (2.0f / 9))));
    float y = n * 0.693359375f + ((s * series - n * 2.12194440e-4f) + 2 * s);
    y = x < INFINITY ? y : x;
    y = x < 0 ? __builtin_nanf("") : y;
    return x == 0 ? -INFINITY : y;
}

INLINE float nn_log1p(float x) {
    const float u = 1 + x, lost = (x - (u - 1)) / u;
    return nn_log(u) + ((u > 0) & (u < INFINITY) ? lost : 0.0f);
}

INLINE float nn_tanh(float x) {
    int n;
    const float size = __builtin_fabsf(x), p = reduced_expm1(-2 * size, &n), power = two_to_the(n);
    const float e = p * power + (power - 1), ratio = e / (2 + e);
    return __builtin_copysignf(size > 10 ? 1.0f : ratio, x);
}

INLINE float nn_sigmoid(float x) {
    const float small = exp_of_negative(-__builtin_fabsf(x));
    return (x < 0 ? small : 1.0f) / (1 + small);
}

INLINE float nn_softplus(float x) { return (x < 0 ? 0.0f : x) + nn_log1p(exp_of_negative(-__builtin_fabsf(x))); }

/* P(Z <= x) for a standard normal Z, given gaussian = exp(-x^2 / 2). The rational function is a minimax
 * fit of P(Z > z) / gaussian, within 6e-9 of it from z = 0 until the gaussian underflows. */
INLINE float normal_cdf(float x, float gaussian) {
    const unsigned size = to_bits(__builtin_fabsf(x)), most = to_bits(14.0f);
    const float z = from_bits(size < most ? size : most);
    const float p = (((3.990838133e-03f * z + 3.979925476e-02f) * z + 1.807771160e-01f) * z + 4.350009027e-01f) * z + 0.5f;
    const float q = ((((1.000340125e-02f * z + 9.976946466e-02f) * z + 4.629763689e-01f) * z + 1.192331818f) * z + 1.667886608f) * z + 1;
    const float tail = gaussian * (p / q);
    return x < 0 ? tail : 1 - tail;
}

INLINE float nn_gelu_none(float x) { return x * normal_cdf(x, exp_of_negative(-0.5f * x * x)); }

INLINE float nn_gelu_none_slope(float x) {
    const float gaussian = exp_of_negative(-0.5f * x * x);
    return normal_cdf(x, gaussian) + x * gaussian * 0.39894228f;
}

INLINE float tanh_share(float x) { return nn_sigmoid(1.59576912f * (x + 0.044715f * x * x * x)); }
INLINE float nn_gelu_tanh(float x) { return x * tanh_share(x); }

INLINE float nn_gelu_tanh_slope(float x) {
    const float s = tanh_share(x);
    return s + x * s * (1 - s) * 1.59576912f * (1 + 0.134145f * x * x);
}
