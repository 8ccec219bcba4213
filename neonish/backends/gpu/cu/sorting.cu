// Sorting and prefix sums along the rows of (rows, width). T is the elements' type.

__device__ inline bool precedes(T a, T b) { return a < b || (b != b && a == a); }  // NaN comes last

// One pass of a stable merge sort. `from` holds each row's positions in sorted runs of `run`, or is
// null before the first pass. A thread moves one of them: its place in the merged pair of runs is
// its place in its own, plus the number of the other's that go before it.
KERNEL merge_pass(const T* x, const long long* from, long long* to, unsigned count, Divisor width,
                  unsigned run) {
    unsigned row = thread_index();
    if (row >= count) return;
    const unsigned at = width.split(row), start = row * width.value;
    const unsigned position = from ? from[start + at] : at;
    const T value = x[start + position];
    const bool is_right = at & run;
    const unsigned pair = at & ~(2 * run - 1), other = is_right ? pair : pair + run;
    unsigned low = other, high = other + run < width.value ? other + run : width.value;
    while (low < high) {
        const unsigned middle = low + (high - low) / 2;
        const T rival = x[start + (from ? from[start + middle] : middle)];
        if (is_right ? !precedes(value, rival) : precedes(rival, value)) low = middle + 1;
        else high = middle;
    }
    to[start + pair + (at & (run - 1)) + (low - other)] = position;
}

// A row is cut into `chunks` of `length`, with a thread for each. This sums each, in TOTAL.
KERNEL sum_chunks(const T* x, TOTAL* sums, unsigned count, Divisor chunks, unsigned length,
                  unsigned width) {
    unsigned row = thread_index();
    if (row >= count) return;
    const unsigned first = chunks.split(row) * length;
    TOTAL total = 0;
    for (unsigned i = first; i < first + length && i < width; ++i) total += x[row * width + i];
    sums[thread_index()] = total;
}

// Then each thread adds up the chunks before its own, and scans its own.
KERNEL scan_chunks(const T* x, const TOTAL* sums, T* y, unsigned count, Divisor chunks,
                   unsigned length, unsigned width) {
    unsigned row = thread_index();
    if (row >= count) return;
    const unsigned chunk = chunks.split(row), first = chunk * length;
    TOTAL total = 0;
    for (unsigned i = 0; i < chunk; ++i) total += sums[row * chunks.value + i];
    for (unsigned i = first; i < first + length && i < width; ++i)
        y[row * width + i] = T(total += x[row * width + i]);
}
