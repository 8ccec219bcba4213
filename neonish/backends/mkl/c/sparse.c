/* Finding the distinct ids of a batch, and replacing rows of a table. */
#include "vector.h"

typedef struct {
    i64 id, position;
} entry;

typedef struct {
    const i64 *ids;
    i64 *distinct, *slots; /* (capacity), (count) */
    entry *scratch;        /* (2, count) */
    i64 count, capacity, limit, skip;
} unique_args;

#define DIGIT_BITS 10
#define DIGITS (1 << DIGIT_BITS)

/* A radix sort, with only as many passes as an id below the limit has digits. */
void unique_ids(const unique_args *a) {
    entry *from = a->scratch, *to = a->scratch + a->count;
    i64 valid = 0;
    for (i64 i = 0; i < a->count; i++) {
        const i64 id = a->ids[i];
        a->slots[i] = -1;
        if (id >= 0 && id < a->limit && id != a->skip) from[valid++] = (entry){id, i};
    }
    for (int shift = 0; shift < 63 && (a->limit - 1) >> shift > 0; shift += DIGIT_BITS) {
        i64 starts[DIGITS + 1] = {0};
        for (i64 i = 0; i < valid; i++) starts[(from[i].id >> shift & (DIGITS - 1)) + 1]++;
        for (int digit = 1; digit < DIGITS; digit++) starts[digit] += starts[digit - 1];
        for (i64 i = 0; i < valid; i++) to[starts[from[i].id >> shift & (DIGITS - 1)]++] = from[i];
        entry *sorted = to;
        to = from, from = sorted;
    }
    i64 found = 0;
    for (i64 i = 0; i < valid; i++) {
        if (i == 0 || from[i].id != from[i - 1].id) a->distinct[found++] = from[i].id;
        a->slots[from[i].position] = found - 1;
    }
    while (found < a->capacity) a->distinct[found++] = -1;
}

typedef struct {
    const u8 *table, *rows; /* (table_rows, row_bytes), (count, row_bytes) */
    const i64 *ids;
    u8 *result; /* which may be the table */
    i64 count, table_rows, row_bytes;
} put_args;

void put_rows(const put_args *a) {
    if (a->result != a->table) __builtin_memcpy(a->result, a->table, a->table_rows * a->row_bytes);
#pragma omp parallel for schedule(static) if (a->count * a->row_bytes >= 4 * PARALLEL_ELEMENTS)
    for (i64 i = 0; i < a->count; i++)
        if (a->ids[i] >= 0 && a->ids[i] < a->table_rows)
            __builtin_memcpy(a->result + a->ids[i] * a->row_bytes, a->rows + i * a->row_bytes,
                             a->row_bytes);
}
