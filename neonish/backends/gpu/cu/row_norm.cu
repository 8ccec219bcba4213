// Layer normalisation of (rows, width); see `neonish.ops.row_norm`. Outputs are overwritten. The
// row's first element is subtracted from each, to avoid cancellation when the mean is large.

// Elements are taken as differences from the row's first, which are exact where the mean is large.
struct Moments {
    float origin, mean, scale;
    __device__ float standardized(float x) const { return (x - origin - mean) * scale; }
};

__device__ inline Moments moments_of(const float* x, int width, float eps) {
    const float origin = x[0];
    float total = 0, squares = 0;
    for (unsigned i = threadIdx.x; i < width; i += blockDim.x) total += x[i] - origin;
    const float mean = block_sum(total) / width;
    for (unsigned i = threadIdx.x; i < width; i += blockDim.x) {
        const float deviation = x[i] - origin - mean;
        squares += deviation * deviation;
    }
    return {origin, mean, 1 / sqrtf(block_sum(squares) / width + eps)};
}

// A block handles a row.
KERNEL layer_norm(const float* x, const float* weight, const float* bias, Y* y, int width,
                  float eps) {
    x += blockIdx.x * width, y += blockIdx.x * width;
    const Moments m = moments_of(x, width, eps);
    for (unsigned i = threadIdx.x; i < width; i += blockDim.x)
        y[i] = Y(m.standardized(x[i]) * weight[i] + bias[i]);
}

// A block handles every gridDim.x-th row, and leaves its sums for dweight and dbias in its part of
// partial (blocks, 2, width).
KERNEL layer_norm_grad(const float* dy, const float* x, const float* weight, float* dx,
                       float* partial, int rows, int width, float eps) {
    float *dweight = partial + blockIdx.x * 2 * width, *dbias = dweight + width;
    for (unsigned i = threadIdx.x; i < width; i += blockDim.x) dweight[i] = dbias[i] = 0;
    for (unsigned row = blockIdx.x; row < rows; row += gridDim.x) {
        const int at = row * width;
        const Moments m = moments_of(x + at, width, eps);
        float sum_g = 0, sum_gz = 0;
        for (unsigned i = threadIdx.x; i < width; i += blockDim.x) {
            const float g = dy[at + i] * weight[i];
            sum_g += g, sum_gz += g * m.standardized(x[at + i]);
        }
        const float mean_g = block_sum(sum_g) / width, mean_gz = block_sum(sum_gz) / width;
        for (unsigned i = threadIdx.x; i < width; i += blockDim.x) {
            const float z = m.standardized(x[at + i]), slope = dy[at + i];
            dweight[i] += slope * z, dbias[i] += slope;
            dx[at + i] = m.scale * (slope * weight[i] - mean_g - z * mean_gz);
        }
    }
}

// A warp adds up one column of partial, which may have up to 2^32 elements.
KERNEL layer_norm_sums(const float* partial, float* dweight, float* dbias, int parts, int width) {
    const int column = blockIdx.x;
    float total = 0;
    for (unsigned part = threadIdx.x; part < parts; part += 32) total += partial[part * 2 * width + column];
    total = warp_sum(total);
    if (threadIdx.x == 0) (column < width ? dweight[column] : dbias[column - width]) = total;
}
