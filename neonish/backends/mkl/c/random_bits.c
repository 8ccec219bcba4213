/* 32 random bits for each element. neonish.ops.random says which an element gets. */
#include "philox.h"

typedef struct {
    const i64 *state, *first_row;
    unsigned *bits;
    i64 size, row_size;
} bits_args;

#define WORDS (4 * STREAMS * WIDE_LANES) /* of one call of philox */

void random_bits(const bits_args *a) {
    const i64 first = *a->first_row * a->row_size;
#pragma omp parallel for schedule(static) if (a->size >= PARALLEL_ELEMENTS)
    for (i64 at = -(first % 4); at < a->size; at += WORDS) {
        wide c[STREAMS][4];
        philox(a->state, (first + at) / 4, c);
        const unsigned end = lesser(WORDS, a->size - at);
        for (unsigned i = greater(-at, 0); i < end; i++)
            a->bits[at + i] = c[i / 4 / WIDE_LANES][i % 4][i / 4 % WIDE_LANES];
    }
}
