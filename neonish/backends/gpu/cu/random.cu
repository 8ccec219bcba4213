// Random words, or with MASK whether each is below a threshold.
// `neonish.ops.random` says which number an element gets.

// Philox4x32-10 (Salmon et al., 2011), in place.
__device__ inline void philox(unsigned (&words)[4], unsigned key0, unsigned key1) {
#pragma unroll
    for (int round = 0; round < 10; ++round) {
        const unsigned long long p0 = 0xD2511F53ull * words[0], p1 = 0xCD9E8D57ull * words[2];
        words[0] = (p1 >> 32) ^ words[1] ^ key0;
        words[2] = (p0 >> 32) ^ words[3] ^ key1;
        words[1] = p1;
        words[3] = p0;
        key0 += 0x9E3779B9;
        key1 += 0xBB67AE85;
    }
}

// state = (seed, stream, calls). A thread makes four numbers. The tensor may begin inside such a
// group, so the launch has one thread more than count / 4.
KERNEL draw(const long long* state, const long long* first_row, T* y, long long count,
            long long row_size, long long threshold) {
    const long long first = *first_row * row_size, group = first / 4 + thread_index();
    unsigned words[4] = {unsigned(group), unsigned(group >> 32), unsigned(state[2]),
                         unsigned(state[1])};
    philox(words, unsigned(state[0]), unsigned(state[0] >> 32));
#pragma unroll
    for (int lane = 0; lane < 4; ++lane) {
        const long long i = group * 4 + lane - first;
        if (i >= 0 && i < count) y[i] = MASK ? words[lane] < threshold : words[lane];
    }
}
