// The skeleton of every reduction. It is one launch, and deterministic: the order is fixed.
//
// A thread loads LANES consecutive elements at once. They belong to LANES outputs if the outputs
// are adjacent in memory, and otherwise to one. A block of 256 threads is `width` such loads wide,
// and 256 / width deep. A thread accumulates its terms in runs of 32, and the block combines its
// threads in a tree. A long reduction is also split over gridDim.y blocks, and the last of those to
// finish combines the partial results. So no chain of additions is long, and float32 is accurate
// enough.
//
// A reducer says what is computed:
//   fetch(offset)                      loads LANES terms
//   Run open(first term, output)       the empty accumulator of a run
//   void add(Run&, term, position)
//   State close(Run, terms)            the partial result of a run
//   State neutral()                    the identity of `combine`
//   State combine(State, State)
//   void store(output, State)

#include "packs.cuh"

constexpr unsigned REDUCTION_THREADS = 256, RUN = 32, ENTRIES = REDUCTION_THREADS * LANES;
constexpr int IN_FLIGHT = 4;  // loads that a thread issues before it uses them

struct Reduction {
    Walk<AXES, 1> kept, reduced;  // over packs; their offsets add up
    unsigned steps, width, outputs_adjacent;
    // The outputs are `rows` x `row_length`, and a row is padded to whole packs.
    unsigned rows, row_length;
    Divisor padded_row;

    // The output in a column of the grid, or -1 if that is padding.
    __device__ int output(unsigned column) const {
        const unsigned in_row = padded_row.split(column);
        return column < rows && in_row < row_length ? int(column * row_length + in_row) : -1;
    }
};

// The base of a reducer whose Run and State are the same type.
template <class Self, class Partial> struct SimpleReducer {
    typedef Partial State;
    typedef Partial Run;
    template <class Term> __device__ Run open(Term, int) const {
        return static_cast<const Self*>(this)->neutral();
    }
    __device__ State close(Run run, unsigned) const { return run; }
};

// `states` is a matrix of ENTRIES elements. Its first row receives the total of each column.
template <class Reducer, class State>
__device__ void combine_rows(const Reducer& reducer, State* states, unsigned columns) {
    __syncthreads();
#pragma unroll 1
    for (unsigned half = ENTRIES / 2; half >= columns; half /= 2) {
#pragma unroll 1
        for (unsigned i = threadIdx.x; i < half; i += REDUCTION_THREADS)
            states[i] = reducer.combine(states[i], states[i + half]);
        __syncthreads();
    }
}

// True in the last block of a grid column to finish, which then sees the other blocks' writes. The
// counter is zero before and after.
__device__ inline bool is_last_to_arrive(unsigned* counter) {
    __shared__ bool is_last;
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) {
        is_last = atomicInc(counter, gridDim.y - 1) == gridDim.y - 1;
        __threadfence();
    }
    __syncthreads();
    return is_last;
}

// `scratch` has room for (gridDim.x, gridDim.y, columns) states, and `arrivals` for gridDim.x.
template <class Reducer>
__device__ void reduce(const Reducer& reducer, const Reduction& plan, void* scratch,
                       unsigned* arrivals) {
    typedef typename Reducer::State State;
    __shared__ State states[ENTRIES];
    const bool across = plan.outputs_adjacent;
    const unsigned t = threadIdx.x, depth = REDUCTION_THREADS / plan.width;
    const unsigned worker = across ? t / plan.width : t % depth;
    const unsigned slot = across ? t % plan.width : t / depth;
    const unsigned spread = across ? LANES : 1, columns = plan.width * spread;

    State own[LANES];
#pragma unroll
    for (int lane = 0; lane < LANES; ++lane) own[lane] = reducer.neutral();
    const int output = plan.output(blockIdx.x * columns + slot * spread);
    if (output >= 0) {
        int base[1], offset[1];
        plan.kept.locate(blockIdx.x * plan.width + slot, base);
        const auto fetch = [&](unsigned step) {
            plan.reduced.locate(step, offset);
            return reducer.fetch(base[0] + offset[0]);
        };
        const unsigned stride = gridDim.y * depth, last_output = plan.rows * plan.row_length - 1;
#pragma unroll 1
        for (unsigned step = blockIdx.y * depth + worker; step < plan.steps; step += RUN * stride) {
            const unsigned count = min((plan.steps - step + stride - 1) / stride, RUN);
            const auto first = fetch(step);
            typename Reducer::Run runs[LANES];
#pragma unroll
            for (int lane = 0; lane < LANES; ++lane)
                runs[lane] = reducer.open(first.items[lane],
                                          min(unsigned(output + lane * across), last_output));
            const auto add = [&](decltype(first)& terms, unsigned at) {
#pragma unroll
                for (int lane = 0; lane < LANES; ++lane)
                    reducer.add(runs[lane], terms.items[lane], across ? at : at * LANES + lane);
            };
            unsigned at = step, left = count;
#pragma unroll 1
            for (; left >= IN_FLIGHT; left -= IN_FLIGHT) {
                decltype(fetch(0)) terms[IN_FLIGHT];
#pragma unroll
                for (int i = 0; i < IN_FLIGHT; ++i) terms[i] = fetch(at + i * stride);
#pragma unroll
                for (int i = 0; i < IN_FLIGHT; ++i, at += stride) add(terms[i], at);
            }
#pragma unroll 1
            for (; left; --left, at += stride) add(fetch(at), at);
#pragma unroll
            for (int lane = 0; lane < LANES; ++lane)
                own[lane] = reducer.combine(own[lane], reducer.close(runs[lane], count));
        }
    }
#pragma unroll
    for (int lane = 0; lane < LANES; ++lane)
        states[across ? t * LANES + lane : (worker * LANES + lane) * columns + slot] = own[lane];
    combine_rows(reducer, states, columns);

    if (gridDim.y > 1) {
        const unsigned count = gridDim.y * columns;
        State* parts = static_cast<State*>(scratch) + blockIdx.x * count;
#pragma unroll 1
        for (unsigned i = t; i < columns; i += REDUCTION_THREADS)
            parts[blockIdx.y * columns + i] = states[i];
        if (!is_last_to_arrive(arrivals + blockIdx.x)) return;
#pragma unroll 1
        for (unsigned entry = t; entry < ENTRIES; entry += REDUCTION_THREADS) {
            State total = reducer.neutral();
#pragma unroll 1
            for (unsigned first = entry; first < count; first += IN_FLIGHT * ENTRIES) {
                State some[IN_FLIGHT];
#pragma unroll
                for (unsigned i = 0, at = first; i < IN_FLIGHT; ++i, at += ENTRIES)
                    some[i] = at < count ? parts[at] : reducer.neutral();
#pragma unroll
                for (int i = 0; i < IN_FLIGHT; ++i) total = reducer.combine(total, some[i]);
            }
            states[entry] = total;
        }
        combine_rows(reducer, states, columns);
    }
#pragma unroll 1
    for (unsigned i = t; i < columns; i += REDUCTION_THREADS)
        if (const int own_output = plan.output(blockIdx.x * columns + i); own_output >= 0)
            reducer.store(own_output, states[i]);
}
