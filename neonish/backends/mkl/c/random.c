/* A dropout mask, one byte for each element, from Philox4x32-10 (see neonish.ops.random). */
#include "vector.h"

typedef struct {
    const i64 *state, *first_row; /* state: seed, stream, calls */
    u8 *mask;
    i64 size, row_size, threshold;
} mask_args;

#define BLOCKS 256 /* of four elements, in a task */

/* A counter's words are held in 64-bit lanes, where a 32 x 32 bit product fits whole. */
typedef unsigned long long wide __attribute__((vector_size(4 * LANES)));
#define WIDE_LANES (LANES / 2)
#define STREAMS 4 /* independent vectors in flight, to hide the multiplier's latency */

INLINE wide low_product(wide a, unsigned b) {
#if LANES == 16 && !defined __clang__
    typedef long long signed_wide __attribute__((vector_size(64)));
    return (wide)__builtin_ia32_pmuludq512_mask((vi)a, (vi)(b + (wide){0}), (signed_wide){0}, -1);
#elif LANES == 8 && defined __AVX2__
    return (wide)__builtin_ia32_pmuludq256((vi)a, (vi)(b + (wide){0}));
#else
    return (a & 0xffffffff) * b;
#endif
}

static void fill(const mask_args *a, unsigned long long first_block, unsigned *kept) {
    typedef unsigned narrow __attribute__((vector_size(2 * LANES), aligned(4), may_alias));
    for (int i = 0; i < BLOCKS; i += STREAMS * WIDE_LANES) {
        wide c[STREAMS][4];
        UNROLL for (int s = 0; s < STREAMS; s++) {
            UNROLL for (int lane = 0; lane < WIDE_LANES; lane++) c[s][0][lane] = s * WIDE_LANES + lane;
            c[s][0] += first_block + i;
            c[s][1] = c[s][0] >> 32, c[s][2] = a->state[2] + (wide){0}, c[s][3] = a->state[1] + (wide){0};
        }
        unsigned k0 = a->state[0], k1 = a->state[0] >> 32;
        for (int round = 0; round < 10; round++, k0 += 0x9E3779B9, k1 += 0xBB67AE85)
            UNROLL for (int s = 0; s < STREAMS; s++) { /* the high halves hold rubbish, unread */
                const wide p0 = low_product(c[s][0], 0xD2511F53), p1 = low_product(c[s][2], 0xCD9E8D57);
                c[s][0] = (p1 >> 32) ^ c[s][1] ^ k0, c[s][1] = p1;
                c[s][2] = (p0 >> 32) ^ c[s][3] ^ k1, c[s][3] = p0;
            }
        UNROLL for (int s = 0; s < STREAMS; s++) {
            wide bytes = {0};
            UNROLL for (int word = 0; word < 4; word++)
                bytes |= ((c[s][word] & 0xffffffff) - a->threshold) >> 63 << 8 * word;
            *(narrow *)(kept + i + s * WIDE_LANES) = __builtin_convertvector(bytes, narrow);
        }
    }
}

void random_mask(const mask_args *a) {
    const i64 first = *a->first_row * a->row_size, skipped = first % 4;
#pragma omp parallel for schedule(static) if (a->size >= PARALLEL_ELEMENTS)
    for (i64 at = -skipped; at < a->size; at += 4 * BLOCKS) {
        unsigned kept[BLOCKS];
        fill(a, (first + at) / 4, kept);
        const i64 begin = greater(at, 0), end = lesser(at + 4 * BLOCKS, a->size);
        __builtin_memcpy(a->mask + begin, (u8 *)kept + (begin - at), greater(end - begin, 0));
    }
}
