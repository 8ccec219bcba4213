// The two reductions of batch normalisation, with one output for each channel.

#include "reduction.cuh"

// A run (see reduction.cuh) sums d and d^2, where d is the difference from its first term, to avoid
// cancellation when the mean is large. Runs are merged by the parallel algorithm of Chan, Golub and
// LeVeque.
template <class In, class Out> struct Moments {
    struct Run {
        float shift, sum, squares;
    };
    struct State {
        float count, mean, variance;
    };
    const In* x;
    Out *mean, *var;
    __device__ auto fetch(int offset) const { return load<LANES>(x + offset); }
    __device__ Run open(float first, int) const { return {first, 0, 0}; }
    __device__ void add(Run& run, float term, unsigned) const {
        const float d = term - run.shift;
        run.sum += d, run.squares += d * d;
    }
    __device__ State close(Run run, float count) const {
        const float inv_count = 1 / count, d = run.sum * inv_count;
        return {count, run.shift + d, larger(run.squares * inv_count - d * d, 0)};
    }
    __device__ State neutral() const { return {0, 0, 0}; }
    __device__ State combine(State a, State b) const {
        const float count = a.count + b.count, gap = b.mean - a.mean;
        const float of_b = __fdividef(b.count, count), of_a = __fdividef(a.count, count);
        const float within = of_a * a.variance + of_b * b.variance;
        const State both = {count, a.mean + of_b * gap, within + (of_a * gap) * (of_b * gap)};
        return a.count == 0 ? b : b.count == 0 ? a : both;
    }
    __device__ void store(unsigned channel, State all) const {
        mean[channel] = Out(all.count ? all.mean : NAN);
        var[channel] = Out(all.count ? all.variance : NAN);
    }
};

KERNEL batch_moments(Reduction plan, void* scratch, unsigned* arrivals, const X* x, V* mean,
                     V* var) {
    reduce(Moments<X, V>{x, mean, var}, plan, scratch, arrivals);
}

template <class Gradient, class In, class Vector> struct ParamGrads {
    struct Term {
        float dy, x;
    };
    struct State {
        float weighted, unweighted;  // the sums of dy * (x - mean), and of dy
    };
    struct Run {
        float mean;
        State sums;
    };
    const Gradient* dy;
    const In* x;
    const Vector *mean, *var, *divisor;
    Vector *dweight, *dbias, *mean_dweight, *mean_dbias;
    float eps;
    __device__ auto fetch(int offset) const {
        const auto grads = load<LANES>(dy + offset);
        const auto inputs = load<LANES>(x + offset);
        Pack<Term, LANES> terms;
#pragma unroll
        for (int i = 0; i < LANES; ++i) terms.items[i] = {grads.items[i], inputs.items[i]};
        return terms;
    }
    __device__ Run open(Term, int channel) const { return {mean[channel], neutral()}; }
    __device__ void add(Run& run, Term term, unsigned) const {
        run.sums = combine(run.sums, {term.dy * (term.x - run.mean), term.dy});
    }
    __device__ State close(Run run, unsigned) const { return run.sums; }
    __device__ State neutral() const { return {0, 0}; }
    __device__ State combine(State a, State b) const {
        return {a.weighted + b.weighted, a.unweighted + b.unweighted};
    }
    __device__ void store(unsigned channel, State sums) const {
        const float of_weight = sums.weighted / sqrtf(float(var[channel]) + eps);
        if (dweight) dweight[channel] = Vector(of_weight);
        if (dbias) dbias[channel] = Vector(sums.unweighted);
        if (!divisor) return;
        mean_dweight[channel] = Vector(of_weight / *divisor);
        mean_dbias[channel] = Vector(sums.unweighted / *divisor);
    }
};

// With a `divisor` it also writes the two means, and then dweight and dbias may be null.
KERNEL batch_norm_param_grads(Reduction plan, void* scratch, unsigned* arrivals, const DY* dy,
                              const X* x, const V* mean, const V* var, const V* divisor, V* dweight,
                              V* dbias, V* mean_dweight, V* mean_dbias, float eps) {
    reduce(ParamGrads<DY, X, V>{dy, x, mean, var, divisor, dweight, dbias, mean_dweight, mean_dbias,
                                eps},
           plan, scratch, arrivals);
}
