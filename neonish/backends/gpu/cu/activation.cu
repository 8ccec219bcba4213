// Softmax and cross-entropy. One block handles a row: `length` elements, `stride` apart.

// The row's maximum, and the sum of exp(x - maximum).
struct Normaliser {
    float maximum, total;
};

template <class Item> __device__ Normaliser normaliser(const Item* row, int length, int stride) {
    float maximum = -INFINITY, total = 0;
    for (unsigned i = threadIdx.x; i < length; i += blockDim.x)
        maximum = larger(maximum, row[i * stride]);
    maximum = block_max(maximum);
    for (unsigned i = threadIdx.x; i < length; i += blockDim.x)
        total += expf(row[i * stride] - maximum);
    return {maximum, block_sum(total)};
}

// x and y are (outer, length, inner). With LOG, y is the logarithm.
KERNEL softmax(const T* x, T* y, int length, Divisor inner) {
    unsigned outer = blockIdx.x;
    const int column = inner.split(outer), stride = inner.value;
    const int start = outer * length * stride + column;
    const Normaliser row = normaliser(x + start, length, stride);
    const float log_total = logf(row.total);
    for (unsigned i = threadIdx.x; i < length; i += blockDim.x) {
        const float shifted = x[start + i * stride] - row.maximum;
        y[start + i * stride] = T(LOG ? shifted - log_total : expf(shifted) / row.total);
    }
}

__device__ inline bool is_counted(long long label, int classes, long long ignore) {
    return label >= 0 && label < classes && label != ignore;
}

// logits (rows, classes), labels (rows) -> losses (rows)
KERNEL cross_entropy(const T* logits, const INDEX* labels, T* losses, int classes,
                     long long ignore) {
    const long long label = labels[blockIdx.x];
    float loss = 0;
    if (is_counted(label, classes, ignore)) {
        logits += blockIdx.x * classes;
        const Normaliser row = normaliser(logits, classes, 1);
        loss = logf(row.total) - (logits[label] - row.maximum);
    }
    if (threadIdx.x == 0) losses[blockIdx.x] = T(loss);
}

// logits (rows, classes), labels (rows), dy (rows) -> dx (rows, classes)
KERNEL cross_entropy_grad(const T* logits, const INDEX* labels, const T* dy, T* dx, int classes,
                          long long ignore) {
    const long long label = labels[blockIdx.x];
    const bool counted = is_counted(label, classes, ignore);
    logits += blockIdx.x * classes;
    dx += blockIdx.x * classes;
    const Normaliser row = normaliser(logits, classes, 1);
    for (unsigned i = threadIdx.x; i < classes; i += blockDim.x) {
        const float slope = expf(logits[i] - row.maximum) / row.total - (i == label);
        dx[i] = T(counted ? slope * dy[blockIdx.x] : 0.0f);
    }
}
