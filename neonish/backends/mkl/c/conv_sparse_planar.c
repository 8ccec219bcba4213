/* The weight gradient of a first layer that was followed by 2x2 max pooling (see conv.h).
 *
 * As in conv_sparse.c, only the pixel of each window that was the maximum is multiplied. But x has
 * too few channels to fill a vector. So a pixel's whole *patch* of x, all taps of all channels, is
 * laid out as VECTORS vectors, and for each filter and pooled pixel
 *
 *     dw[filter] += dy * patch[the maximum's pixel]      with dw in registers
 *
 * A band is one pooled row. The sums are [part of the bands][filter] patches.
 */
#include "conv_direct.c"
#include "transposed.h"

/* Filters are processed in groups of this size, which gives enough independent sums to hide the FMA's
 * latency. */
#define GROUP (VECTORS >= 8 ? 1 : VECTORS >= 4 ? 2 : 4)

/* Where the patch of each pooled pixel's maximum is, in bytes, for one block of filters. */
static void find_maxima(const u8 *index, i64 rows, i64 width, vi *places) {
    for (i64 row = 0; row < rows; row++)
        for (i64 column = 0; column < width; column += 2, index += LANES) {
            const vi cell = load_bytes(index);
            const vi pixel = (int)(2 * row * width + column) + (((cell & 2) != 0) & (int)width) + (cell & 1);
            *places++ = pixel * (int)(VECTORS * sizeof(vf));
        }
}

static void add_group(const vf *patches, const unsigned *places, const float *dy, i64 count, const vf *poison, vf *dw) {
    reg sum[GROUP][VECTORS];
    UNROLL for (int k = 0; k < GROUP; k++)
        UNROLL for (int v = 0; v < VECTORS; v++) sum[k][v] = poison[v];
    for (i64 i = 0; i < count * LANES; i += LANES)
        UNROLL for (int k = 0; k < GROUP; k++) {
            const vf *patch = (const vf *)((const char *)patches + places[i + k]);
            const reg value = splat(dy[i + k]);
            OPAQUE(patch);
            UNROLL for (int v = 0; v < VECTORS; v++) sum[k][v] += value * (reg)patch[v];
        }
    UNROLL for (int k = 0; k < GROUP; k++)
        UNROLL for (int v = 0; v < VECTORS; v++) dw[k * VECTORS + v] += sum[k][v];
}

static void add_run(const conv_args *a, run r, vf *own, vf *dw) {
    const i64 depth = a->taps * a->channels, pixels = r.bands * a->band_sites, first = r.band * a->band_sites / 4;
    vf *patches = own + a->results_at, *spare = own + a->spare_at, poison[VECTORS];
    gather(a, r, 0, a->channels, (float *)own, spare);
    for (i64 v = 0; v < VECTORS; v++) {
        load_transposed((float *)own + v * LANES * a->depth_stride, a->depth_stride, depth - v * LANES, pixels, patches + v, VECTORS);
        poison[v] = nan_unless_finite(patches + v, pixels, VECTORS);
    }
    for (i64 filter = 0; filter < a->filters; filter += LANES) {
        const image dy = y_plane(a, r.sample, filter / LANES);
        find_maxima(dy.index + first * LANES, r.bands, a->out_width, (vi *)spare);
        for (i64 k = 0; k < lesser(LANES, a->filters - filter); k += GROUP) {
            for (i64 i = k * pixels / 4 / LANES; i < (k + GROUP) * pixels / 4 / LANES; i++)
                __builtin_prefetch(dy.data + first + pixels / 4 + i, 0, 2);
            add_group(patches, (unsigned *)spare + k, (const float *)(dy.data + first) + k, pixels / 4, poison, dw + (filter + k) * VECTORS);
        }
    }
}

void weight_gradient(const conv_args *a) {
#pragma omp parallel for schedule(static)
    for (i64 part = 0; part < a->band_parts; part++) {
        vf *dw = (vf *)a->partial + part * a->task_vectors;
        __builtin_memset(dw, 0, a->task_vectors * sizeof(vf));
        const i64 end = share(a->samples * a->bands, part + 1, a->band_parts);
        for (i64 band = share(a->samples * a->bands, part, a->band_parts), count; band < end; band += count) {
            count = lesser(lesser(a->unit_bands, end - band), a->bands - band % a->bands);
            add_run(a, (run){band / a->bands, band % a->bands, count}, (vf *)a->workspace + omp_get_thread_num() * a->workspace_vectors, dw);
        }
    }
    vf *total = a->partial;
    EACH_PAIR(a->band_parts)
        for (i64 i = 0; i < a->task_vectors; i++) total[to * a->task_vectors + i] += total[from * a->task_vectors + i];
    float *w = a->w;
    for (i64 k = 0; k < a->filters; k++, total += VECTORS)
        for (i64 c = 0; c < a->channels; c++)
            for (i64 tap = 0; tap < a->taps; tap++) *w++ = ((float *)total)[tap * a->channels + c];
}
