// Sliding windows over (N, C, D, H, W): shared by convolution and pooling. A tensor with
// fewer spatial axes has leading ones of size 1.

struct Position {
    int n, c, at[3];
};

// A tensor, contiguous or with its channels last.
struct Image {
    int samples, channels, sizes[3];
    int strides[5];
    Divisor stored[4];  // the lengths of the stored axes after the first
    int channels_last;
    unsigned count;  // of stored elements, with the padding channels

    // The position of stored element i. It is padding if c >= channels.
    __device__ Position locate(unsigned i) const {
        Position p;
        if (channels_last) p.c = stored[3].split(i);
#pragma unroll
        for (int axis = 2; axis >= 0; --axis)
            p.at[axis] = channels_last ? stored[axis].split(i) : stored[axis + 1].split(i);
        if (!channels_last) p.c = stored[0].split(i);
        p.n = i;
        return p;
    }

    __device__ int offset(int n, int c, const int (&at)[3]) const {
        return n * strides[0] + c * strides[1] + at[0] * strides[2] + at[1] * strides[3] +
               at[2] * strides[4];
    }
};

struct Window {
    int taps[3], stride[3], padding[3], dilation[3];

    __device__ int cells() const { return taps[0] * taps[1] * taps[2]; }

    // Along an axis of `size`: the element under tap `tap` of window `i`, or -1 for padding.
    __device__ int element(int axis, int i, int tap, int size) const {
        const int at = i * stride[axis] - padding[axis] + tap * dilation[axis];
        return at >= 0 && at < size ? at : -1;
    }

    // Along an axis with `count` windows: the one whose tap `tap` is on element `i`, or -1.
    __device__ int owner(int axis, int i, int tap, int count) const {
        const int start = i + padding[axis] - tap * dilation[axis];
        if (start < 0) return -1;
        const int window = start / stride[axis];
        return window * stride[axis] == start && window < count ? window : -1;
    }

    // Calls visit(cell, at) for the cells in row order. FORWARD: `from` is a window, and `at` the
    // element of `other` under the cell. Else `from` is an element, and `at` the window of `other`
    // that has it under that cell. Cells without one are left out.
    template <bool FORWARD, class Visit>
    __device__ void for_each(const int (&from)[3], const Image& other, Visit visit) const {
        int at[3];
        const auto find = [&](int axis, int tap) {
            const int size = other.sizes[axis];
            at[axis] =
                FORWARD ? element(axis, from[axis], tap, size) : owner(axis, from[axis], tap, size);
            return at[axis] >= 0;
        };
        for (int t = 0; t < taps[0]; ++t) {
            if (!find(0, t)) continue;
            for (int r = 0; r < taps[1]; ++r) {
                if (!find(1, r)) continue;
                for (int s = 0; s < taps[2]; ++s)
                    if (find(2, s)) visit((t * taps[1] + r) * taps[2] + s, at);
            }
        }
    }
};

typedef const int (&At)[3];
