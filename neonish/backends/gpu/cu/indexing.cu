// Picking along an axis. The table is (outer, size, inner), and what is picked from it is
// (outer, picks, inner). An index outside [0, size) reads as zeros and is never written to.

// One thread for each picked element. T is any type of the elements' size.
KERNEL take(const T* table, const INDEX* indices, T* picked, unsigned count, int size,
            Divisor picks, Divisor inner) {
    unsigned outer = thread_index();
    if (outer >= count) return;
    const unsigned column = inner.split(outer);
    const long long index = indices[picks.split(outer)];
    const bool valid = index >= 0 && index < size;
    picked[thread_index()] = valid ? table[(outer * size + index) * inner.value + column] : 0;
}

// Adds dy to dtable, with one thread for each element of dy. Repeated indices add in any order.
KERNEL scatter_add(const float* dy, const INDEX* indices, float* dtable, unsigned count, int size,
                   Divisor picks, Divisor inner, long long skip) {
    unsigned outer = thread_index();
    if (outer >= count) return;
    const unsigned column = inner.split(outer);
    const long long index = indices[picks.split(outer)];
    if (index >= 0 && index < size && index != skip)
        atomicAdd(&dtable[(outer * size + index) * inner.value + column], dy[thread_index()]);
}

// The same in a fixed order. A thread owns one column of those rows of the table whose number is
// its `share` modulo `shares`, a power of two, and goes through all the indices.
KERNEL scatter_add_in_order(const float* dy, const INDEX* indices, float* dtable, unsigned count,
                            int size, Divisor picks, Divisor inner, long long skip,
                            Divisor shares) {
    unsigned outer = thread_index();
    if (outer >= count) return;
    const unsigned column = inner.split(outer), share = shares.split(outer);
    for (unsigned pick = 0; pick < picks.value; ++pick) {
        const long long index = indices[pick];
        if (index >= 0 && index < size && index != skip && (index & (shares.value - 1)) == share)
            dtable[(outer * size + index) * inner.value + column] +=
                dy[(outer * picks.value + pick) * inner.value + column];
    }
}
