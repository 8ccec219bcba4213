/* The instructions of AVX-512 BF16 and AMX that bf16.h uses, or with BF16_IS_EMULATED the same in
 * portable code, for any LANES. Nothing outside this file depends on which it is.
 *
 * A *pair* is two bfloat16 numbers in one 32-bit word. A *tile* is LANES vectors, contiguous in memory.
 */
#pragma once
#include "vector.h"

typedef unsigned pairs __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#if BF16_IS_EMULATED

/* To nearest even, in the upper half of the word. Denormals become zero, and NaN stays NaN. */
INLINE pairs rounded(vf x) {
    const pairs bits = (pairs)x, nearest = bits + 0x7fff + (bits >> 16 & 1);
    const vf number = choose((bits & 0x7f800000) == 0, (vf)(bits & 0x80000000), (vf)nearest);
    return (pairs)choose(x != x, (vf)(bits | 0x400000), number) & 0xffff0000;
}

NOINLINE pairs paired(vf low, vf high) { return rounded(low) >> 16 | rounded(high); }

/* Products of bfloat16 numbers are exact, so only the two additions round. */
INLINE reg add_dot(reg sum, pairs a, pairs b) {
    sum += (reg)(a & 0xffff0000) * (reg)(b & 0xffff0000);
    return sum + (reg)(a << 16) * (reg)(b << 16);
}

NOINLINE void dot_tiles(pairs *c, const pairs *a, const pairs *b) {
    for (int i = 0; i < LANES; i++)
        for (int k = 0; k < LANES; k++) c[i] = (pairs)add_dot((reg)c[i], a[i][k] + (pairs){0}, b[k]);
}

#define TILES_BEGIN() pairs tmm[8][LANES]
#define TILES_END()
#define TILE_ZERO(t) __builtin_memset(tmm[t], 0, sizeof tmm[t])
#define TILE_LOAD(t, from) __builtin_memcpy(tmm[t], from, sizeof tmm[t])
#define TILE_STORE(t, to) __builtin_memcpy(to, tmm[t], sizeof tmm[t])
#define TILE_DOT(c, a, b) dot_tiles(tmm[c], tmm[a], tmm[b])

#else

INLINE pairs paired(vf low, vf high) {
    const pairs in_turn = (pairs){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + (16 << 16);
    pairs halves, both;
    __asm__("vcvtne2ps2bf16 %1, %2, %0" : "=v"(halves) : "v"(low), "v"(high));
    __asm__("vpermw %1, %2, %0" : "=v"(both) : "v"(halves), "v"(in_turn));
    return both;
}

INLINE reg add_dot(reg sum, pairs a, pairs b) {
    __asm__("vdpbf16ps %1, %2, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

/* Palette 1, and eight tiles of 16 rows of 64 bytes. Other libraries use the same threads' tiles, so
 * each GEMM configures them anew. */
static const struct __attribute__((aligned(64))) {
    u8 palette, reserved[15];
    unsigned short row_bytes[16];
    u8 rows[16];
} tile_configuration = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};

#define TILES_BEGIN() __asm__ volatile("ldtilecfg %0" : : "m"(tile_configuration))
#define TILES_END() __asm__ volatile("tilerelease")
#define TILE_ZERO(t) __asm__ volatile("tilezero %%tmm" #t : :)
#define TILE_LOAD(t, from) __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #t : : "r"(from), "r"(64l) : "memory")
#define TILE_STORE(t, to) __asm__ volatile("tilestored %%tmm" #t ", (%0,%1,1)" : : "r"(to), "r"(64l) : "memory")
#define TILE_DOT(c, a, b) __asm__ volatile("tdpbf16ps %%tmm" #b ", %%tmm" #a ", %%tmm" #c : :)

#endif
