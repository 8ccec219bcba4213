/* The loops around generated code for blocked images, [samples][blocks][pixels] vectors: elementwise
 * ops, batch norms, and sums over the pixels (see ../image_code.py).
 *
 * A *chunk* is a few pixels of one block of channels, and a *stretch* is a chunk's part in one sample.
 * A sum stays in a register for one chunk. Moments also keep their terms, for a second pass in L1. The
 * generator supplies:
 *
 *   OPERANDS, CONSTANTS, NORMS, SUMS   how many there are
 *   BEFORE_RUN       declares the constants, and what is the same for a whole channel
 *   BEFORE_STRETCH   declares the pointers to the images, and what is the same for a whole plane
 *   BEFORE_PIXEL, ELEMENT, AFTER_PIXEL   load, compute and store element `i`, which is in `lane`
 *   AFTER_STRETCH    adds to the sums of a plane or of a chunk
 *   AFTER_CHUNK      adds to the sums of a channel
 *   FINISH           stores those
 *
 * All of an element's loads precede its stores, so an output may overwrite an input.
 */
#include "functions.h"
#include "image.h"
#include "statistics.h"

#define CHUNK 128
#define PARALLEL_SUMS 64 /* from this many partial sums on, use all threads: each may be in another core's cache */

typedef struct {
    void *data[OPERANDS];
    sums *partial; /* [parts][blocks][SUMS] */
    i64 samples, channels, pixels;
    i64 pixel_parts, block_parts, part_pixels; /* for `whole_image`: a part has a multiple of `part_pixels` */
    double eps[NORMS], real[CONSTANTS];
    i64 whole[CONSTANTS];
} image_args;

/* Booleans are computed as ints, since with bytes in it a loop of LANES would be compiled to shorter
 * vectors. */
typedef union { float lane[LANES]; reg vector; } floats;
typedef union { int lane[LANES]; vi vector; } ints;

#define BLOCKS ceil_div(a->channels, LANES)
#define LEFT (a->channels - block * LANES)
#define OPERAND(j) ((float *)a->data[j])
#define CHANNELS(j) load_first(OPERAND(j) + block * LANES, LEFT)
#define PLANE(j) (OPERAND(j) + sample * a->channels + block * LANES)
#define IMAGE(type, j) ((type *)a->data[j] + ((sample * BLOCKS + block) * pixels + pixel) * LANES)
#define RAW ((float *)(raw + at - first))
#define KEEP_TERM(j) store((float *)(terms[j] + kept) + vector, term##j.vector);
#define TOTAL(j) (a->partial + (part * BLOCKS + block) * SUMS + (j))
#define INVERSE_DEVIATION(var, norm) (1 / square_root(CHANNELS(var) + (float)a->eps[norm]))
#define ZERO_PADDED(x) from_bits(to_bits(x) & is_real.lane[lane])

#define ADD_TO_PLANE(j, output)              \
    of_plane[j] += TO_DOUBLE(sum##j.vector); \
    if (pixel + count == pixels) store_first(PLANE(output), TO_FLOAT(of_plane[j]), LEFT), of_plane[j] = (vd){0};

NOINLINE void run(const void *args, i64 part, i64 block, i64 first, i64 end, vf *raw) {
    const image_args *a = args;
    const i64 pixels = a->pixels;
    const ints is_real = {.vector = first_lanes(LEFT)};
    reg terms[SUMS + 1][CHUNK], of_chunk[SUMS + 1] = {0};
    vd of_plane[SUMS + 1] = {0};
    BEFORE_RUN
    for (i64 at = first, sample = first / pixels, pixel = first % pixels, kept = 0, count; at < end; at += count) {
        count = lesser(lesser(pixels - pixel, end - at), SUMS ? CHUNK - kept : pixels);
        BEFORE_STRETCH
        for (i64 vector = 0; vector < count * LANES; vector += LANES) {
            BEFORE_PIXEL
#pragma omp simd
            for (int lane = 0; lane < LANES; lane++) {
                const i64 i = vector + lane;
                ELEMENT
            }
            AFTER_PIXEL
        }
        AFTER_STRETCH
        if ((pixel += count) == pixels) pixel = 0, sample++;
        if (SUMS && ((kept += count) == CHUNK || at + count == end)) {
            AFTER_CHUNK
            UNROLL for (int j = 0; j < SUMS; j++) of_chunk[j] = (reg){0};
            kept = 0;
        }
    }
}

static void begin(const void *args, i64 parts) {
    const image_args *a = args;
    if (!SUMS) return;
#pragma omp parallel for schedule(static) if (parts * BLOCKS >= PARALLEL_SUMS)
    for (i64 part = 0; part < parts; part++) __builtin_memset(a->partial + part * BLOCKS * SUMS, 0, BLOCKS * SUMS * sizeof(sums));
}

#define STORE(output, x) store_first(OPERAND(output) + block * LANES, x, LEFT);

static void finish(const void *args, i64 parts) {
    const image_args *a = args;
    const i64 part = 0, stride = BLOCKS * SUMS;
    if (!SUMS) return;
#pragma omp parallel for schedule(static) if (parts * BLOCKS >= PARALLEL_SUMS)
    for (i64 block = 0; block < BLOCKS; block++) { FINISH }
}

const image_kernel the_kernel = {begin, run, finish};

/* The entry point outside a convolution. Small planes are taken several samples at a time, and large
 * ones in the memory's order. */
void whole_image(const image_args *a) {
    const i64 parts = a->pixel_parts, step = a->pixels ? a->pixels * ceil_div(CHUNK, a->pixels) : 1;
    const i64 pieces = a->samples * a->pixels / a->part_pixels;
    begin(a, parts);
#pragma omp parallel for schedule(static) if (parts * a->block_parts > 1)
    for (i64 task = 0; task < parts * a->block_parts; task++) {
        const i64 part = task / a->block_parts, block_part = task % a->block_parts;
        const i64 end = share(pieces, part + 1, parts) * a->part_pixels;
        for (i64 at = share(pieces, part, parts) * a->part_pixels, next; at < end; at = next) {
            next = lesser(at - at % a->pixels + step, end);
            for (i64 block = share(BLOCKS, block_part, a->block_parts); block < share(BLOCKS, block_part + 1, a->block_parts); block++)
                run(a, part, block, at, next, 0);
        }
    }
    finish(a, parts);
}
