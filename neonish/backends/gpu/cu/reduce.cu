// Reductions of x, whose elements are X, to y, whose elements are Y. They are computed in WIDE.

#include "reduction.cuh"

template <class In, class Out, class Wide> struct Sum {
    typedef Wide State;
    const In* x;
    Out* y;
    __device__ State neutral() const { return 0; }
    __device__ State load(int offset, unsigned, unsigned) const { return x[offset]; }
    __device__ State combine(State a, State b) const { return a + b; }
    __device__ void store(unsigned output, State sum) const { y[output] = Out(sum); }
};

KERNEL sum(Reduction plan, void* scratch, const X* x, Y* y) {
    reduce(Sum<X, Y, WIDE>{x, y}, plan, scratch);
}

// The first NaN, or else the first maximum: its value, or with POSITION where it is.
template <class In, class Out, class Wide, bool POSITION> struct Best {
    struct State {
        Wide value;
        int position;  // -1: none yet
    };
    const In* x;
    Out* y;
    __device__ State neutral() const { return {0, -1}; }
    __device__ State load(int offset, unsigned, unsigned i) const { return {x[offset], (int)i}; }
    __device__ State combine(State a, State b) const {
        if (a.position < 0 || b.position < 0) return a.position < 0 ? b : a;
        const State early = a.position < b.position ? a : b, late = a.position < b.position ? b : a;
        return early.value != early.value || early.value >= late.value ? early : late;
    }
    __device__ void store(unsigned output, State best) const {
        y[output] = POSITION ? Out(best.position) : Out(best.value);
    }
};

KERNEL best(Reduction plan, void* scratch, const X* x, Y* y) {
    reduce(Best<X, Y, WIDE, ARGMAX>{x, y}, plan, scratch);
}

// finding = (position, value) of the first index outside [low, high) but not `ignore`, or (-1, 0).
template <class Index> struct FirstInvalid {
    typedef unsigned State;
    const Index* indices;
    long long *finding, low, high, ignore;
    __device__ State neutral() const { return ~0u; }
    __device__ State load(int offset, unsigned, unsigned) const {
        const long long index = indices[offset];
        return (index < low || index >= high) && (index != ignore || ignore == low) ? offset : ~0u;
    }
    __device__ State combine(State a, State b) const { return a < b ? a : b; }
    __device__ void store(unsigned, State first) const {
        finding[0] = (int)first;
        finding[1] = first == ~0u ? 0 : indices[first];
    }
};

// To ignore nothing, pass ignore = low.
KERNEL find_invalid(Reduction plan, void* scratch, const X* indices, long long* finding,
                    long long low, long long high, long long ignore) {
    reduce(FirstInvalid<X>{indices, finding, low, high, ignore}, plan, scratch);
}
