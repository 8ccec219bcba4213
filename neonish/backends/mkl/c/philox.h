/* Philox4x32-10 (Salmon et al., 2011), many counters at a time. See neonish.ops.random. */
#pragma once
#include "vector.h"

/* A counter's words are held in 64-bit lanes, where a 32 x 32 bit product fits whole. */
typedef unsigned long long wide __attribute__((vector_size(4 * LANES)));
#define WIDE_LANES (LANES / 2)
#define STREAMS 4 /* independent vectors in flight, to hide the multiplier's latency */

INLINE wide low_product(wide a, unsigned b) {
#if LANES == 16 && ONE_AVX_REGISTER && !defined __clang__
    typedef long long signed_wide __attribute__((vector_size(64)));
    return (wide)__builtin_ia32_pmuludq512_mask((vi)a, (vi)(b + (wide){0}), (signed_wide){0}, -1);
#elif LANES == 8
    return (wide)__builtin_ia32_pmuludq256((vi)a, (vi)(b + (wide){0}));
#else
    return (a & 0xffffffff) * b;
#endif
}

/* Leaves word w of block first_block + s * WIDE_LANES + lane in the low half of c[s][w][lane].
 * `state` is (seed, stream, calls). */
INLINE void philox(const i64 *state, unsigned long long first_block, wide c[STREAMS][4]) {
    UNROLL for (int s = 0; s < STREAMS; s++) {
        UNROLL for (int lane = 0; lane < WIDE_LANES; lane++) c[s][0][lane] = s * WIDE_LANES + lane;
        c[s][0] += first_block;
        c[s][1] = c[s][0] >> 32, c[s][2] = state[2] + (wide){0}, c[s][3] = state[1] + (wide){0};
    }
    unsigned k0 = state[0], k1 = state[0] >> 32;
    UNROLL for (int round = 0; round < 10; round++, k0 += 0x9E3779B9, k1 += 0xBB67AE85)
        UNROLL for (int s = 0; s < STREAMS; s++) { /* the high halves are garbage, and are never read */
            const wide p0 = low_product(c[s][0], 0xD2511F53), p1 = low_product(c[s][2], 0xCD9E8D57);
            c[s][0] = (p1 >> 32) ^ c[s][1] ^ k0, c[s][1] = p1;
            c[s][2] = (p0 >> 32) ^ c[s][3] ^ k1, c[s][3] = p0;
        }
}
