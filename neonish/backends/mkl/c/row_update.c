/* Elementwise code on some rows of tables, which it reads and overwrites. The generator supplies:
 *
 *   OPERANDS, CONSTANTS   how many there are
 *   TABLES                how many of the operands, from the first on, are tables that are read
 *   BEFORE                declares the constants, and loads the scalars
 *   ELEMENT               loads, computes and stores element `i` of row `id`, or of row `slot` of
 *                         an operand that is not a table
 */
#include "functions.h"

#define ROWS_AHEAD 8        /* the hardware prefetcher cannot predict the next row */
#define PREFETCH_FLOATS 256 /* of a row; the hardware prefetches the rest */

typedef struct {
    void *data[OPERANDS];
    const i64 *ids;
    i64 count, table_rows, width;
    double real[CONSTANTS];
    i64 whole[CONSTANTS];
} update_args;

static void update_slots(const update_args *a, i64 first, i64 end) {
    void *data[OPERANDS];
    UNROLL for (int j = 0; j < OPERANDS; j++) data[j] = a->data[j];
    const i64 width = a->width;
    BEFORE
    for (i64 slot = first; slot < end; slot++) {
        const i64 id = a->ids[slot], ahead = a->ids[lesser(slot + ROWS_AHEAD, end - 1)];
        if (ahead >= 0 && ahead < a->table_rows)
            UNROLL for (int j = 0; j < TABLES; j++)
                for (i64 i = 0; i < lesser(width, PREFETCH_FLOATS); i += 16)
                    __builtin_prefetch((float *)data[j] + ahead * width + i, 1, 2);
        if (id < 0 || id >= a->table_rows) continue;
#pragma omp simd
        for (i64 i = 0; i < width; i++) {
            ELEMENT
        }
    }
}

void update_rows(const update_args *a) {
#pragma omp parallel if (a->count * a->width >= PARALLEL_ELEMENTS)
    {
        const i64 thread = omp_get_thread_num(), threads = omp_get_num_threads();
        update_slots(a, share(a->count, thread, threads), share(a->count, thread + 1, threads));
    }
}
