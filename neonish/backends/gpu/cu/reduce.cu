// Reductions of x, whose elements are X, to y, whose elements are Y. They are computed in WIDE.

#include "reduction.cuh"

template <class In, class Out, class Wide> struct Sum : SimpleReducer<Sum<In, Out, Wide>, Wide> {
    const In* x;
    Out* y;
    __device__ auto fetch(int offset) const { return load<LANES>(x + offset); }
    __device__ void add(Wide& sum, In term, unsigned) const { sum += term; }
    __device__ Wide neutral() const { return 0; }
    __device__ Wide combine(Wide a, Wide b) const { return a + b; }
    __device__ void store(unsigned output, Wide sum) const { y[output] = Out(sum); }
};

KERNEL sum(Reduction plan, void* scratch, unsigned* arrivals, const X* x, Y* y) {
    reduce(Sum<X, Y, WIDE>{{}, x, y}, plan, scratch, arrivals);
}

template <class Wide> struct Candidate {
    Wide value;
    int position;  // -1: none yet
};

// The first NaN, or else the first maximum: its value, or with POSITION where it is.
template <class In, class Out, class Wide, bool POSITION>
struct Best : SimpleReducer<Best<In, Out, Wide, POSITION>, Candidate<Wide>> {
    typedef Candidate<Wide> State;
    const In* x;
    Out* y;
    __device__ static bool holds(State early, Wide late) {
        return early.value != early.value || early.value >= late;
    }
    __device__ auto fetch(int offset) const { return load<LANES>(x + offset); }
    __device__ void add(State& best, In term, unsigned position) const {
        if (best.position < 0 || !holds(best, term)) best = {term, (int)position};
    }
    __device__ State neutral() const { return {0, -1}; }
    __device__ State combine(State a, State b) const {
        if (a.position < 0 || b.position < 0) return a.position < 0 ? b : a;
        const State early = a.position < b.position ? a : b, late = a.position < b.position ? b : a;
        return holds(early, late.value) ? early : late;
    }
    __device__ void store(unsigned output, State best) const {
        y[output] = POSITION ? Out(best.position) : Out(best.value);
    }
};

KERNEL best(Reduction plan, void* scratch, unsigned* arrivals, const X* x, Y* y) {
    reduce(Best<X, Y, WIDE, ARGMAX>{{}, x, y}, plan, scratch, arrivals);
}

// finding = (position, value) of the first index outside [low, high) but not `ignore`, or (-1, 0).
template <class Index> struct FirstInvalid : SimpleReducer<FirstInvalid<Index>, unsigned> {
    const Index* indices;
    long long *finding, low, high, ignore;
    __device__ auto fetch(int offset) const { return load<LANES>(indices + offset); }
    __device__ void add(unsigned& first, long long index, unsigned position) const {
        if ((index < low || index >= high) && (index != ignore || ignore == low))
            first = min(first, position);
    }
    __device__ unsigned neutral() const { return ~0u; }
    __device__ unsigned combine(unsigned a, unsigned b) const { return min(a, b); }
    __device__ void store(unsigned, unsigned first) const {
        finding[0] = (int)first;
        finding[1] = first == ~0u ? 0 : indices[first];
    }
};

// To ignore nothing, pass ignore = low.
KERNEL find_invalid(Reduction plan, void* scratch, unsigned* arrivals, const X* indices,
                    long long* finding, long long low, long long high, long long ignore) {
    reduce(FirstInvalid<X>{{}, indices, finding, low, high, ignore}, plan, scratch, arrivals);
}
