/* The register-blocked kernel behind product.h. It is a library of its own, which the others get
 * as a pointer, so that its many shapes are compiled once. */
#include "product.h"

#define MOST_ROWS(vectors) (REGISTERS >= 32 ? ((vectors) == 4 ? 6 : 8) : ((vectors) == 2 ? 6 : 8))
#define LINE_BYTES 64

INLINE void block(const int rows, const int vectors, const product *p, i64 first_row, const char *ahead,
                  i64 ahead_step) {
    vf sum[8][PANEL_VECTORS] = {0};
    const float *a[8];
    UNROLL for (int i = 0; i < rows; i++) a[i] = p->a + (first_row + i) * p->a_row_stride;
    const i64 step = p->a_depth_stride;
    i64 k = 0;
    for (const vf *b = p->b, *end = b + p->depth * vectors; b != end; b += vectors, k += step) {
        __builtin_prefetch(ahead, 0, 2);
        ahead += ahead_step;
        UNROLL for (int i = 0; i < rows; i++) {
            const vf factor = splat(a[i][k]);
            UNROLL for (int v = 0; v < vectors; v++) sum[i][v] += factor * b[v];
        }
    }
    const i64 row_stride = p->c_row_stride, vector_stride = p->c_vector_stride;
    vf *c = p->c + first_row * row_stride;
    if (p->accumulate) {
        UNROLL for (int i = 0; i < rows; i++)
            UNROLL for (int v = 0; v < vectors; v++) sum[i][v] += c[i * row_stride + v * vector_stride];
    }
    UNROLL for (int i = 0; i < rows; i++)
        UNROLL for (int v = 0; v < vectors; v++) c[i * row_stride + v * vector_stride] = sum[i][v];
}

typedef void block_function(const product *, i64, const char *, i64);

#define BLOCK(rows, vectors)                                                                       \
    static void block_##rows##_##vectors(const product *p, i64 row, const char *ahead, i64 step) { \
        if (vectors <= PANEL_VECTORS && rows <= MOST_ROWS(vectors)) block(rows, vectors, p, row, ahead, step); \
    }
#define EACH_ROWS(F, vectors) F(1, vectors) F(2, vectors) F(3, vectors) F(4, vectors) F(5, vectors) F(6, vectors) F(7, vectors) F(8, vectors)
#define EACH_SHAPE(F) EACH_ROWS(F, 1) EACH_ROWS(F, 2) EACH_ROWS(F, 3) EACH_ROWS(F, 4)
#define ENTRY(rows, vectors) [vectors][rows] = block_##rows##_##vectors,

EACH_SHAPE(BLOCK)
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
