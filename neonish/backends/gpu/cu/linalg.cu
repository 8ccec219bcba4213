// A naive GEMM, for problems that cuBLASLt refuses or gets wrong.

struct Strides {
    int matrix, row, column;
};

// c (m, n) = a (m, k) b (k, n), or with `accumulate` c += a b, for a stack of matrices. One thread
// computes one element of c.
KERNEL direct_gemm(const T* a, const T* b, RESULT* c, unsigned count, Divisor m, Divisor n,
                   int k, Strides of_a, Strides of_b, Strides of_c, int accumulate) {
    unsigned matrix = thread_index();
    if (matrix >= count) return;
    const int column = n.split(matrix), row = m.split(matrix);
    a += matrix * of_a.matrix + row * of_a.row;
    b += matrix * of_b.matrix + column * of_b.column;
    c += matrix * of_c.matrix + row * of_c.row + column;
    double sum = accumulate ? float(*c) : 0.0f;
    for (int i = 0; i < k; ++i) sum += a[i * of_a.column] * b[i * of_b.row];
    *c = RESULT(sum);
}
