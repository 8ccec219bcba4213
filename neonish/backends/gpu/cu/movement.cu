// Kernels that move elements. T is any type of the elements' size.

typedef Walk<AXES, 2> CopyWalk;  // the offsets in y, and in x

// One thread for each element that is copied.
KERNEL copy_strided(T* y, const T* x, unsigned count, CopyWalk walk) {
    if (thread_index() >= count) return;
    int at[2];
    walk.locate(thread_index(), at);
    y[at[0]] = x[at[1]];
}

// Transposes each of a stack of matrices: y[b][column][row] = x[b][row][column]. Rows of x are
// `x_pitch` apart, and rows of y are filled up to `y_pitch` with zeros. A block of 32 x 8 threads
// takes a 32 x 32 tile through shared memory, so that both its reads and its writes coalesce.
KERNEL transpose_tiles(T* y, const T* x, int rows, int columns, int x_pitch, int y_pitch,
                       Divisor row_tiles, Divisor column_tiles) {
    __shared__ T tile[32][33];  // padded to avoid bank conflicts
    unsigned matrix = blockIdx.x;
    const int left = column_tiles.split(matrix) * 32, top = row_tiles.split(matrix) * 32;
    x += matrix * rows * x_pitch;
    y += matrix * columns * y_pitch;
    for (int i = threadIdx.y; i < 32; i += 8) {
        const int row = top + i, column = left + threadIdx.x;
        tile[i][threadIdx.x] = row < rows && column < columns ? x[row * x_pitch + column] : T(0);
    }
    __syncthreads();
    for (int i = threadIdx.y; i < 32; i += 8) {
        const int row = top + threadIdx.x, column = left + i;
        if (row < y_pitch && column < columns) y[column * y_pitch + row] = tile[threadIdx.x][i];
    }
}
