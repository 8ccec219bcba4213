// Clears `verdict` if an element of any tensor is NaN or infinite. blockIdx.y picks the tensor.

struct Tensors {
    struct {
        const T* data;
        long long count;
    } entries[TENSORS];
};

KERNEL all_finite(unsigned char* verdict, Tensors tensors) {
    const T* x = tensors.entries[blockIdx.y].data;
    const unsigned count = tensors.entries[blockIdx.y].count;
    bool finite = true;
    for (unsigned i = thread_index(); i < count; i += gridDim.x * blockDim.x)
        finite &= fabsf(x[i]) < INFINITY;
    if (!finite) *verdict = 0;
}
