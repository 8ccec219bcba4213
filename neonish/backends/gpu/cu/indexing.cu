// Gather and scatter-add along an axis. The table is (outer, size, inner), and the gathered tensor
// is (outer, picks, inner). An index outside [0, size) reads as zeros and is never written to.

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

// A float32 sum of many equal terms accumulates rounding error. So an index that occurs more than
// SPILL_TERMS times is summed in a float64 buffer (a spill), and copied into the table afterwards.
// `spills` is (spill, outer, inner). `tallies` is (size, 2): each index's count, and its spill's
// number from 1. One more element after those holds the number of spills.
#define SPILL_TERMS 64

// One thread for each index. `spilled` gets the index that each spill is for.
KERNEL find_frequent(const INDEX* indices, unsigned* tallies, unsigned* spilled, unsigned count,
                     int size, long long skip) {
    if (thread_index() >= count) return;
    const long long index = indices[thread_index()];
    if (index < 0 || index >= size || index == skip) return;
    if (atomicAdd(&tallies[2 * index], 1u) != SPILL_TERMS) return;
    const unsigned spill = atomicAdd(&tallies[2ll * size], 1u);
    tallies[2 * index + 1] = spill + 1, spilled[spill] = index;
}

// Adds dy to dtable, with one thread for each element of dy. Repeated indices add in any order.
KERNEL scatter_add(const float* dy, const INDEX* indices, float* dtable, const unsigned* tallies,
                   double* spills, unsigned count, int size, Divisor picks, Divisor inner,
                   unsigned columns, long long skip) {
    unsigned outer = thread_index();
    if (outer >= count) return;
    const unsigned column = inner.split(outer);
    const long long index = indices[picks.split(outer)];
    if (index < 0 || index >= size || index == skip) return;
    if (const unsigned spill = picks.value > SPILL_TERMS ? tallies[2 * index + 1] : 0)
        atomicAdd(&spills[(spill - 1) * columns + outer * inner.value + column],
                  (double)dy[thread_index()]);
    else
        atomicAdd(&dtable[(outer * size + index) * inner.value + column], dy[thread_index()]);
}

// A deterministic scatter_add. A thread owns one column of the table's rows whose number is `share`
// modulo `shares`, a power of two, and loops over all the indices.
KERNEL scatter_add_in_order(const float* dy, const INDEX* indices, float* dtable,
                            const unsigned* tallies, double* spills, unsigned count, int size,
                            Divisor picks, Divisor inner, unsigned columns, long long skip,
                            Divisor shares) {
    unsigned outer = thread_index();
    if (outer >= count) return;
    const unsigned column = inner.split(outer), share = shares.split(outer);
    for (unsigned pick = 0; pick < picks.value; ++pick) {
        const long long index = indices[pick];
        if (index < 0 || index >= size || index == skip || (index & (shares.value - 1)) != share)
            continue;
        const float term = dy[(outer * picks.value + pick) * inner.value + column];
        if (const unsigned spill = picks.value > SPILL_TERMS ? tallies[2 * index + 1] : 0)
            spills[(spill - 1) * columns + outer * inner.value + column] += term;
        else
            dtable[(outer * size + index) * inner.value + column] += term;
    }
}

// One thread for each element that `spills` has room for.
KERNEL store_spills(const double* spills, const unsigned* tallies, const unsigned* spilled,
                    float* dtable, unsigned count, int size, Divisor outers, Divisor inner) {
    unsigned spill = thread_index();
    if (spill >= count) return;
    const unsigned column = inner.split(spill), outer = outers.split(spill);
    if (spill < tallies[2ll * size])
        dtable[(outer * size + spilled[spill]) * inner.value + column] = spills[thread_index()];
}
