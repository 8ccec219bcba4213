// The frame of every reduction. The order in which it combines is fixed, so results repeat.
//
// A block of 256 threads works on `width` outputs, with 256 / width threads for each. Long
// reductions are also split over gridDim.y; the parts go to `partials`, (parts, outputs), and a
// second launch, with `gathering` set, combines those.
//
// A reducer says what is computed:
//   State                              what is known of some elements
//   State neutral()                    ... of none
//   State load(offset, output, i)      ... of the element at `offset`, number i of its output
//   State combine(State, State)
//   void store(output, State)

constexpr unsigned REDUCTION_THREADS = 256;

struct Reduction {
    Walk<AXES, 1> kept, reduced;  // their offsets add up to an element's
    unsigned outputs, length, width;
    unsigned outputs_adjacent;  // in memory, and so neighbouring threads take neighbouring outputs
    unsigned gathering;
};

template <class Reducer>
__device__ void reduce(const Reducer& reducer, const Reduction& plan, void* scratch) {
    typedef typename Reducer::State State;
    __shared__ State states[REDUCTION_THREADS];
    State* partials = static_cast<State*>(scratch);
    const unsigned t = threadIdx.x, depth = REDUCTION_THREADS / plan.width;
    const unsigned worker = plan.outputs_adjacent ? t / plan.width : t % depth;
    const unsigned output =
        blockIdx.x * plan.width + (plan.outputs_adjacent ? t % plan.width : t / depth);

    State state = reducer.neutral();
    if (output < plan.outputs) {
        int base[1], step[1];
        plan.kept.locate(output, base);
        for (unsigned i = blockIdx.y * depth + worker; i < plan.length; i += gridDim.y * depth) {
            if (plan.gathering) {
                state = reducer.combine(state, partials[i * plan.outputs + output]);
            } else {
                plan.reduced.locate(i, step);
                state = reducer.combine(state, reducer.load(base[0] + step[0], output, i));
            }
        }
    }
    const unsigned next_worker = plan.outputs_adjacent ? plan.width : 1;
    for (unsigned half = depth / 2; half > 0; half /= 2) {
        if (worker >= half && worker < 2 * half) states[t] = state;
        __syncthreads();
        if (worker < half) state = reducer.combine(state, states[t + half * next_worker]);
    }
    if (worker > 0 || output >= plan.outputs) return;
    if (gridDim.y > 1) {
        partials[blockIdx.y * plan.outputs + output] = state;
    } else {
        reducer.store(output, state);
    }
}
