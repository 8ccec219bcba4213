// Clears `flag` if an element of any tensor is NaN or infinite. blockIdx.y picks the tensor.

#include "packs.cuh"

constexpr int PACK = 16 / sizeof(T);

struct Tensors {
    struct {
        const T* data;
        long long count;
    } entries[TENSORS];
};

KERNEL all_finite(unsigned char* flag, Tensors tensors) {
    const T* x = tensors.entries[blockIdx.y].data;
    const unsigned count = tensors.entries[blockIdx.y].count;
    bool finite = true;
    for (unsigned i = thread_index() * PACK; i < count; i += gridDim.x * blockDim.x * PACK) {
        const auto pack = load<PACK>(x + i);
#pragma unroll
        for (int lane = 0; lane < PACK; ++lane)
            finite &= (fabsf(pack.items[lane]) < INFINITY) | (i + lane >= count);
    }
    if (!finite) *flag = 0;
}
