// Pooling of an `image` into a `pooled` one of the same layout. One thread computes one stored
// element of the result, so nothing is added atomically.

#include "windows.cuh"

// y, or index, may be null. The index is the cell with the first NaN, or else the first maximum.
KERNEL max_pool(const T* x, T* y, INDEX* index, Image image, Image pooled, Window window) {
    const unsigned i = thread_index();
    if (i >= pooled.count) return;
    const Position p = pooled.locate(i);
    float best = 0;
    int best_cell = -1;
    if (p.c < pooled.channels) {
        window.for_each<true>(p.at, image, [&](int cell, At at) {
            const float value = x[image.offset(p.n, p.c, at)];
            if (best_cell < 0 || (best == best && !(value <= best))) best = value, best_cell = cell;
        });
    }
    if (y) y[i] = T(best);
    if (index) index[i] = best_cell < 0 ? 0 : best_cell;
}

KERNEL max_pool_grad(const T* dy, const INDEX* index, T* dx, Image image, Image pooled,
                     Window window) {
    const unsigned i = thread_index();
    if (i >= image.count) return;
    const Position p = image.locate(i);
    float sum = 0;
    if (p.c < image.channels) {
        window.for_each<false>(p.at, pooled, [&](int cell, At at) {
            const int offset = pooled.offset(p.n, p.c, at);
            if (index[offset] == cell) sum += dy[offset];
        });
    }
    dx[i] = T(sum);
}

// The divisor of the window at `at`: `fixed` unless that is 0, and otherwise the number of its
// cells inside the image or, with `count_padding`, inside the padded image.
__device__ inline float divisor_of(At at, const Image& image, const Window& window, int fixed,
                                   int count_padding) {
    if (fixed) return fixed;
    int cells = 1;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
        const int margin = count_padding ? window.padding[axis] : 0;
        const int start = at[axis] * window.stride[axis] - window.padding[axis];
        cells *= min(start + window.taps[axis], image.sizes[axis] + margin) - max(start, -margin);
    }
    return cells;
}

KERNEL avg_pool(const T* x, T* y, Image image, Image pooled, Window window, int fixed,
                int count_padding) {
    const unsigned i = thread_index();
    if (i >= pooled.count) return;
    const Position p = pooled.locate(i);
    float mean = 0;
    if (p.c < pooled.channels) {
        double sum = 0;  // a window can be a whole image
        window.for_each<true>(p.at, image,
                              [&](int, At at) { sum += x[image.offset(p.n, p.c, at)]; });
        mean = float(sum) / divisor_of(p.at, image, window, fixed, count_padding);
    }
    y[i] = T(mean);
}

KERNEL avg_pool_grad(const T* dy, T* dx, Image image, Image pooled, Window window, int fixed,
                     int count_padding) {
    const unsigned i = thread_index();
    if (i >= image.count) return;
    const Position p = image.locate(i);
    float sum = 0;
    if (p.c < image.channels) {
        window.for_each<false>(p.at, pooled, [&](int, At at) {
            sum += dy[pooled.offset(p.n, p.c, at)] /
                   divisor_of(at, image, window, fixed, count_padding);
        });
    }
    dx[i] = T(sum);
}
