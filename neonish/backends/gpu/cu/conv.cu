// Filter packing for cuDNN, and naive convolutions. A filter is (K, C / groups, cells), in the type
// W, where `cells` is the number of positions in its window.

#include "windows.cuh"

// To cuDNN's order, (padded K, cells, padded C), with zeros for the padding. One thread for each
// packed element.
KERNEL pack_filter(const W* filter, T* packed, unsigned count, int filters, int channels,
                   Divisor cells, Divisor padded_channels) {
    unsigned k = thread_index();
    if (k >= count) return;
    const int c = padded_channels.split(k), cell = cells.split(k);
    const bool real = k < filters && c < channels;
    packed[thread_index()] =
        T(real ? float(filter[(k * channels + c) * cells.value + cell]) : 0.0f);
}

// The inverse of pack_filter. One thread for each element of the filter.
KERNEL unpack_filter(const T* packed, W* filter, unsigned count, Divisor channels, Divisor cells,
                     int padded_channels) {
    unsigned k = thread_index();
    if (k >= count) return;
    const int cell = cells.split(k), c = channels.split(k);
    filter[thread_index()] = W(float(packed[(k * cells.value + cell) * padded_channels + c]));
}

// Naive forward and backward kernels, for problems that cuDNN refuses or gets wrong. One thread
// computes one element of the result. `image` describes x and dx, and `maps` y and dy.

KERNEL direct_forward(const T* x, const W* filter, T* y, Image image, Image maps, Window window,
                      int groups) {
    const unsigned i = thread_index();
    if (i >= maps.count) return;
    const Position p = maps.locate(i);
    const int channels = image.channels / groups, cells = window.cells();
    double sum = 0;
    if (p.c < maps.channels) {
        const int first = p.c / (maps.channels / groups) * channels;
        window.for_each<true>(p.at, image, [&](int cell, At at) {
            for (int c = 0; c < channels; ++c)
                sum += x[image.offset(p.n, first + c, at)] *
                       filter[(p.c * channels + c) * cells + cell];
        });
    }
    y[i] = T(sum);
}

KERNEL direct_input_grad(const T* dy, const W* filter, T* dx, Image image, Image maps,
                         Window window, int groups) {
    const unsigned i = thread_index();
    if (i >= image.count) return;
    const Position p = image.locate(i);
    const int channels = image.channels / groups, filters = maps.channels / groups;
    const int cells = window.cells();
    double sum = 0;
    if (p.c < image.channels) {
        const int first = p.c / channels * filters, c = p.c % channels;
        window.for_each<false>(p.at, maps, [&](int cell, At at) {
            for (int k = first; k < first + filters; ++k)
                sum += dy[maps.offset(p.n, k, at)] * filter[(k * channels + c) * cells + cell];
        });
    }
    dx[i] = T(sum);
}

KERNEL direct_weight_grad(const T* x, const T* dy, W* dw, Image image, Image maps, Window window,
                          int groups) {
    const int channels = image.channels / groups, cells = window.cells();
    if (thread_index() >= maps.channels * channels * cells) return;
    const int i = thread_index(), cell = i % cells, k = i / cells / channels;
    const int c = k / (maps.channels / groups) * channels + i / cells % channels;
    const int tap[3] = {cell / window.taps[2] / window.taps[1],
                        cell / window.taps[2] % window.taps[1], cell % window.taps[2]};
    double sum = 0;
    for (int j = 0; j < maps.sizes[0] * maps.sizes[1] * maps.sizes[2]; ++j) {
        const int to[3] = {j / maps.sizes[2] / maps.sizes[1], j / maps.sizes[2] % maps.sizes[1],
                           j % maps.sizes[2]};
        int at[3];
#pragma unroll
        for (int axis = 0; axis < 3; ++axis)
            at[axis] = window.element(axis, to[axis], tap[axis], image.sizes[axis]);
        if (at[0] < 0 || at[1] < 0 || at[2] < 0) continue;
        for (int n = 0; n < image.samples; ++n)
            sum += x[image.offset(n, c, at)] * dy[maps.offset(n, k, to)];
    }
    dw[i] = W(sum);
}
