/* A dropout mask, one byte for each element, from Philox4x32-10 (see neonish.ops.random). */
#include "philox.h"

typedef struct {
    const i64 *state, *first_row; /* state: seed, stream, calls */
    u8 *mask;
    i64 size, row_size, threshold;
} mask_args;

#define BLOCKS 256 /* of four elements, in a task */

static void fill(const mask_args *a, unsigned long long first_block, unsigned *kept) {
    typedef unsigned words32 __attribute__((vector_size(2 * LANES), aligned(4), may_alias));
    for (int i = 0; i < BLOCKS; i += STREAMS * WIDE_LANES) {
        wide c[STREAMS][4];
        philox(a->state, first_block + i, c);
        UNROLL for (int s = 0; s < STREAMS; s++) {
            wide bytes = {0};
            UNROLL for (int word = 0; word < 4; word++)
                bytes |= ((c[s][word] & 0xffffffff) - a->threshold) >> 63 << 8 * word;
            *(words32 *)(kept + i + s * WIDE_LANES) = __builtin_convertvector(bytes, words32);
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
