// Finding the distinct ids of a batch, and replacing rows of a table.
//
// The ids are merge-sorted, one launch for each doubling of the runs. Then the first id of each
// group of equals is counted and moved to the front. Each thread handles one id, and none waits
// for another, so the result does not depend on their order.

#define INVALID 0x7fffffffffffffffLL  // sorts last

// How many of the ascending keys[0, count) are below `key`; with `or_equal`, not above it.
__device__ inline int count_below(const long long* keys, int count, long long key, bool or_equal) {
    int low = 0, high = count;
    while (low < high) {
        const int middle = low + (high - low) / 2;
        const bool below = keys[middle] < key || (or_equal && keys[middle] == key);
        if (below) low = middle + 1;
        else high = middle;
    }
    return low;
}

__device__ inline long long key_of(long long id, long long limit, long long skip) {
    return id >= 0 && id < limit && id != skip ? id : INVALID;
}

__device__ inline bool starts_group(const long long* sorted, int i) {
    return sorted[i] != INVALID && (i == 0 || sorted[i] != sorted[i - 1]);
}

KERNEL make_keys(const long long* ids, long long* keys, int count, long long limit, long long skip) {
    const int i = thread_index();
    if (i < count) keys[i] = key_of(ids[i], limit, skip);
}

// Merges each pair of ascending runs of `run` keys. A key's place is its place in its own run, plus
// the number of keys in the other run that go before it.
KERNEL merge_runs(const long long* keys, long long* merged, int count, int run) {
    const int i = thread_index();
    if (i >= count) return;
    const int own = i / run * run;
    const bool is_second = i / run % 2;
    const int left = count - own - run;  // after a first run
    const int others = is_second ? run : left < 0 ? 0 : left < run ? left : run;
    const int pair = is_second ? own - run : own;
    const long long* other = keys + (is_second ? pair : others ? own + run : own);
    merged[pair + i - own + count_below(other, others, keys[i], is_second)] = keys[i];
}

// One thread for each chunk of sorted keys.
KERNEL count_groups(const long long* sorted, int* groups, int count, int chunk) {
    const long long first = (long long)thread_index() * chunk;
    if (first >= count) return;
    int found = 0;
    for (int i = first; i < count && i < first + chunk; ++i) found += starts_group(sorted, i);
    groups[thread_index()] = found;
}

// Gives each sorted key the number of groups before it, and writes each group's id in that slot.
KERNEL number_groups(const long long* sorted, const int* groups, long long* numbers,
                     long long* distinct, int count, int chunk) {
    const int i = thread_index();
    if (i >= count || !starts_group(sorted, i)) return;
    int before = 0;
    for (int c = 0; c < i / chunk; ++c) before += groups[c];
    for (int j = i / chunk * chunk; j < i; ++j) before += starts_group(sorted, j);
    numbers[i] = before;
    distinct[before] = sorted[i];
}

KERNEL find_slots(const long long* ids, const long long* sorted, const long long* numbers,
                  long long* slots, int count, long long limit, long long skip) {
    const int i = thread_index();
    if (i >= count) return;
    const long long key = key_of(ids[i], limit, skip);
    slots[i] = key == INVALID ? -1 : numbers[count_below(sorted, count, key, false)];
}

// One thread for each element of `rows` (ids, width). The table keeps its other rows.
KERNEL put_rows(const long long* ids, const T* rows, T* table, int count, Divisor width,
                int table_rows) {
    unsigned slot = thread_index();
    if (slot >= count) return;
    const unsigned column = width.split(slot);
    const long long id = ids[slot];
    if (id >= 0 && id < table_rows) table[id * width.value + column] = rows[thread_index()];
}
