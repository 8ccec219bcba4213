// Attention and its gradient; see `neonish.ops.attention`. Outputs are overwritten.
//
// As in FlashAttention, scores exist only in registers, a 32 x 32 tile at a time. A block of four
// warps owns 32 queries (or, for dk and dv, 32 keys) of one head, and loops over the other side:
// the keys (or the queries). A warp has 8 of the block's own rows, and a lane has one row of the
// other side. The first stage computes each query's statistics by online softmax. Each later stage
// recomputes the probabilities P from them and writes one output, so no atomics are needed.
//
// STAGE names the output, GRADIENT says whether there is a dy and DROPOUT whether there is a state.
// A block writes 32 * COLUMNS columns of the output, whose elements are OUT.
#include "random.cu"

enum Stage { STATISTICS, Y, DQ, DK, DV };
constexpr int TILE = 32, ROWS = 8;

struct Problem {
    int heads, queries, keys, key_size, value_size, heads_first, is_causal, mask_strides[4];
};

// One head of a tensor: `length` rows of `size` floats.
struct Head {
    int offset, stride, length, size;
    __device__ Head(const Problem& p, int head, int length, int size)
        : offset(p.heads_first ? head * length * size : (head / p.heads * length * p.heads + head % p.heads) * size),
          stride(p.heads_first ? size : p.heads * size), length(length), size(size) {}
};

// 32 rows of a head, from `first` on. What lies outside it reads as zeros.
struct Rows {
    const float* tensor;
    Head head;
    int first;

    template <int PITCH> __device__ void load(float (&tile)[TILE][PITCH], int first_column) const {
        const int lane = threadIdx.x % 32, column = first_column + lane;
#pragma unroll 2
        for (int row = threadIdx.x / 32; row < TILE; row += TILE / ROWS) {
            const bool inside = first + row < head.length && column < head.size;
            tile[row][lane] = inside ? tensor[head.offset + (first + row) * head.stride + column] : 0.0f;
        }
    }
};

struct Tiles {
    float own[TILE][TILE];        // read by broadcast
    float other[TILE][TILE + 1];  // padded to avoid bank conflicts
};

// The dot products of a warp's own rows with a lane's other row.
__device__ inline void tile_dots(float (&dots)[ROWS], Tiles& tiles, Rows own, Rows other) {
    const int lane = threadIdx.x % 32, first_row = threadIdx.x / 32 * ROWS;
#pragma unroll
    for (int r = 0; r < ROWS; ++r) dots[r] = 0;
#pragma unroll 1
    for (int column = 0; column < own.head.size; column += TILE) {
        __syncthreads();
        own.load(tiles.own, column), other.load(tiles.other, column);
        __syncthreads();
#pragma unroll 4
        for (int i = 0; i < TILE; ++i) {
            const float x = tiles.other[lane][i];
#pragma unroll
            for (int r = 0; r < ROWS; ++r) dots[r] += tiles.own[first_row + r][i] * x;
        }
    }
}

// Add the other rows, weighted, to a warp's own. Here a lane is a column.
template <int WIDTH>
__device__ inline void add_weighted(float (&sums)[WIDTH][ROWS], Tiles& tiles, const float (&weights)[ROWS], Rows other) {
    const int lane = threadIdx.x % 32, first_row = threadIdx.x / 32 * ROWS;
    __syncthreads();
#pragma unroll
    for (int r = 0; r < ROWS; ++r) tiles.own[first_row + r][lane] = weights[r];
#pragma unroll
    for (int c = 0; c < WIDTH; ++c) {
        if (c) __syncthreads();
        other.load(tiles.other, (blockIdx.y * WIDTH + c) * TILE);
        __syncthreads();
        float of_tile[ROWS] = {};  // a separate partial sum bounds the rounding error of a long sequence
#pragma unroll 4
        for (int i = 0; i < TILE; ++i) {
            const float x = tiles.other[i][lane];
#pragma unroll
            for (int r = 0; r < ROWS; ++r) of_tile[r] += tiles.own[first_row + r][i] * x;
        }
#pragma unroll
        for (int r = 0; r < ROWS; ++r) sums[c][r] += of_tile[r];
    }
}

// For one query: P = exp(score - shift) * inv_sum, and mean_dp = sum(P * dP).
struct Statistics {
    float shift, inv_sum, mean_dp;
};

__device__ inline float shift_for(float top) { return top == -INFINITY ? 0.0f : top; }

__device__ inline bool is_kept(const long long* state, long long element, long long threshold) {
    const long long group = element / 4;
    unsigned words[4] = {unsigned(group), unsigned(group >> 32), unsigned(state[2]), unsigned(state[1])};
    philox(words, unsigned(state[0]), unsigned(state[0] >> 32));
    return (element & 2 ? (element & 1 ? words[3] : words[2]) : element & 1 ? words[1] : words[0]) < threshold;
}

__device__ inline float count_not_finite(const float* tensor, Head head) {
    float count = 0;
    for (unsigned i = threadIdx.x; tensor && i < head.length * head.size; i += blockDim.x) {
        const float x = tensor[head.offset + i / head.size * head.stride + i % head.size];
        count += x - x != 0;
    }
    return count;
}

// A block handles a head. Tiles under the causal mask may be skipped only if the head is all
// finite: otherwise the reference gets NaN from 0 * NaN there, and so must we.
KERNEL attention_may_skip(const float* q, const float* k, const float* v, const float* dy,
                          int* may_skip, Problem p) {
    const int head = blockIdx.x;
    const float count = block_sum(count_not_finite(q, Head(p, head, p.queries, p.key_size)) +
                                  count_not_finite(k, Head(p, head, p.keys, p.key_size)) +
                                  count_not_finite(v, Head(p, head, p.keys, p.value_size)) +
                                  count_not_finite(dy, Head(p, head, p.queries, p.value_size)));
    if (threadIdx.x == 0) may_skip[head] = count == 0;
}

// statistics is (batch * heads, queries). mask, state and first_row may be null.
KERNEL __launch_bounds__(128)
attention(const float* q, const float* k, const float* v, const float* dy, const float* mask,
          const long long* state, const long long* first_row, const int* may_skip,
          Statistics* statistics, OUT* out, Problem p, float scale, float boost,
          long long threshold) {
    constexpr bool owns_keys = STAGE == DK || STAGE == DV, needs_dp = GRADIENT && STAGE != DV;
    __shared__ Tiles tiles;
    const int own_count = owns_keys ? p.keys : p.queries, blocks_in_head = (own_count + TILE - 1) / TILE;
    const int head = blockIdx.x / blocks_in_head, own = blockIdx.x % blocks_in_head * TILE;
    const int lane = threadIdx.x % 32, first_of_warp = own + threadIdx.x / 32 * ROWS;
    const Head q_head(p, head, p.queries, p.key_size), y_head(p, head, p.queries, p.value_size);
    const Head k_head(p, head, p.keys, p.key_size), v_head(p, head, p.keys, p.value_size);
    statistics += head * p.queries;
    if (mask) mask += head / p.heads * p.mask_strides[0] + head % p.heads * p.mask_strides[1];

    const bool skips = p.is_causal && may_skip[head];
    const int begin = owns_keys && skips ? own : 0;
    const int end = owns_keys ? p.queries : skips && own + TILE < p.keys ? own + TILE : p.keys;
    float sums[COLUMNS][ROWS] = {}, top[ROWS], total[ROWS] = {}, weighted[ROWS] = {};
#pragma unroll
    for (int r = 0; r < ROWS; ++r) top[r] = -INFINITY;

#pragma unroll 1
    for (int other = begin; other < end; other += TILE) {
        const int first_query = owns_keys ? other : own, first_key = owns_keys ? own : other;
        const Rows queries{q, q_head, first_query}, dy_rows{dy, y_head, first_query};
        const Rows keys{k, k_head, first_key}, values{v, v_head, first_key};
        float pairs[ROWS], dp[ROWS] = {};
        tile_dots(pairs, tiles, owns_keys ? keys : queries, owns_keys ? queries : keys);
        if (needs_dp) tile_dots(dp, tiles, owns_keys ? values : dy_rows, owns_keys ? dy_rows : values);
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
            const int query = owns_keys ? other + lane : first_of_warp + r;
            const int key = owns_keys ? first_of_warp + r : other + lane;
            if (query >= p.queries || key >= p.keys) {
                pairs[r] = 0;
                continue;
            }
            float score = pairs[r] * scale, factor = 1;
            if (mask) score += mask[query * p.mask_strides[2] + key * p.mask_strides[3]];
            if (p.is_causal && key > query) score = -INFINITY;
            if (DROPOUT && (STAGE != STATISTICS || GRADIENT)) {
                const long long element = ((*first_row * p.heads + head) * p.queries + query) * p.keys + key;
                factor = is_kept(state, element, threshold) * boost;
            }
            if (STAGE == STATISTICS) {
                const float before = top[r], shift = shift_for(top[r] = fmaxf(before, score));
                const float rescale = expf(before - shift), weight = expf(score - shift);
                total[r] = total[r] * rescale + weight;
                weighted[r] = weighted[r] * rescale + weight * dp[r] * factor;
            } else {
                const Statistics s = statistics[query];
                const float weight = expf(score - s.shift) * s.inv_sum;
                pairs[r] = needs_dp ? weight * (dp[r] * factor - s.mean_dp) * scale : weight * factor;
            }
        }
        if (STAGE != STATISTICS)
            add_weighted(sums, tiles, pairs, STAGE == Y ? values : STAGE == DQ ? keys : STAGE == DK ? queries : dy_rows);
    }

    const Head result = STAGE == Y ? y_head : STAGE == DQ ? q_head : STAGE == DK ? k_head : v_head;
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
        const int row = first_of_warp + r;
        if (STAGE == STATISTICS) {
            const float shift = shift_for(warp_max(top[r])), rescale = expf(top[r] - shift);
            const float all = warp_sum(total[r] * rescale), inv_sum = all == 0 ? 0.0f : 1 / all;
            const float mean_dp = warp_sum(weighted[r] * rescale) * inv_sum;
            if (lane == 0 && row < own_count) statistics[row] = {shift, inv_sum, mean_dp};
            continue;
        }
#pragma unroll
        for (int c = 0; c < COLUMNS; ++c) {
            const int column = (blockIdx.y * COLUMNS + c) * TILE + lane;
            if (row < own_count && column < result.size) out[result.offset + row * result.stride + column] = OUT(sums[c][r]);
        }
    }
}
