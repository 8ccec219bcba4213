/* The register-blocked kernel behind product.h. It is a library of its own, which the others get
 * as a pointer, so that its many shapes are compiled once.
 *
 * A block keeps `rows` x `vectors` sums in registers. At each step of the depth it loads one row of
 * B and broadcasts one column of A. ADJACENT says that A's row stride is 1; else its depth stride is.
 */
#include "product.h"

#define MOST_ROWS(vectors) ((vectors) == PANEL_VECTORS ? 6 : 8)
#define LINE_BYTES 64

INLINE void block(const int rows, const int vectors, const product *p, i64 first_row, const char *ahead, i64 ahead_step) {
    vf sum[8][PANEL_VECTORS] = {0};
    const float *a[8];
    UNROLL for (int i = 0; i < rows; i++) a[i] = p->a + (first_row + i) * (ADJACENT ? 1 : p->a_row_stride);
    const vf *b = p->b, *end = b + p->depth * vectors;

#define STEP(element)                                                          \
    UNROLL for (int i = 0; i < rows; i++) {                                    \
        const vf factor = splat(element);                                      \
        UNROLL for (int v = 0; v < vectors; v++) sum[i][v] += factor * b[v];   \
    }                                                                          \
    b += vectors;                                                              \
    if (vectors > 1) __builtin_prefetch(ahead, 0, 2), ahead += ahead_step;

    if (ADJACENT) {
        const i64 step = p->a_depth_stride;
        for (const float *column = a[0]; b != end; column += step) { STEP(column[i]) }
    } else {
        if (vectors == 1)
            for (i64 fours = p->depth / 4; fours; fours--) {
                UNROLL for (int k = 0; k < 4; k++) { STEP(a[i][k]) }
                UNROLL for (int i = 0; i < rows; i++) {
                    a[i] += 4;
                    OPAQUE(a[i]);
                }
            }
        for (i64 k = 0; b != end; k++) { STEP(a[i][k]) }
    }

    const i64 row_stride = p->c_row_stride, vector_stride = p->c_vector_stride, accumulate = p->accumulate;
    vf *c = p->c + first_row * row_stride;
    if (accumulate) {
        UNROLL for (int i = 0; i < rows; i++)
            UNROLL for (int v = 0; v < vectors; v++) sum[i][v] += c[i * row_stride + v * vector_stride];
    }
    UNROLL for (int i = 0; i < rows; i++)
        UNROLL for (int v = 0; v < vectors; v++) c[i * row_stride + v * vector_stride] = sum[i][v];
}

typedef void block_function(const product *, i64, const char *, i64);

#define EACH_ROWS(F, v) F(1, v) F(2, v) F(3, v) F(4, v) F(5, v) F(6, v) F(7, v) F(8, v)
#define EACH_SHAPE(F) EACH_ROWS(F, 1) EACH_ROWS(F, 2) EACH_ROWS(F, 3) EACH_ROWS(F, 4)

#define DEFINE(rows, vectors)                                                                      \
    static void block_##rows##_##vectors(const product *p, i64 row, const char *ahead, i64 step) { \
        if (vectors <= PANEL_VECTORS && rows <= MOST_ROWS(vectors))                                \
            block(rows, vectors, p, row, ahead, step);                                             \
    }
#define ENTRY(rows, vectors) [vectors][rows] = block_##rows##_##vectors,

EACH_SHAPE(DEFINE)
static block_function *const blocks[5][9] = {EACH_SHAPE(ENTRY)};

void multiply(const product *p) {
    const i64 most = MOST_ROWS(p->vectors);
    i64 fetched = 0;
    for (i64 row = 0, rows; row < p->rows; row += rows) {
        const i64 left = p->rows - row; /* the last two blocks share, so that neither is tiny */
        rows = left <= most ? left : left < 2 * most ? (left + 1) / 2 : most;
        if (fetched < p->ahead_bytes) blocks[p->vectors][rows](p, row, p->ahead + fetched, LINE_BYTES);
        else blocks[p->vectors][rows](p, row, (const char *)p->b, 0);
        fetched += p->depth * LINE_BYTES;
    }
}
