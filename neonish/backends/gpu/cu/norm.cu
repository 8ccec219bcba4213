// The two reductions of batch normalisation, with one output for each channel. Sums are doubles.

#include "reduction.cuh"

struct TwoSums {
    struct State {
        double first, second;
    };
    __device__ State neutral() const { return {0, 0}; }
    __device__ State combine(State a, State b) const {
        return {a.first + b.first, a.second + b.second};
    }
};

// The sums of d and d^2, where d is the distance from the channel's first element. With that shift
// one pass is enough: a large mean does not cancel the variance away.
template <class In, class Out> struct Moments : TwoSums {
    const In* x;
    Out *mean, *var;
    int channel_stride;
    double count;
    __device__ double shift(unsigned channel) const {
        const float first = count > 0 ? float(x[channel * channel_stride]) : 0.0f;
        return fabsf(first) < INFINITY ? first : 0.0f;
    }
    __device__ State load(int offset, unsigned channel, unsigned) const {
        const double d = float(x[offset]) - shift(channel);
        return {d, d * d};
    }
    __device__ void store(unsigned channel, State sums) const {
        const double d = sums.first / count, variance = sums.second / count - d * d;
        mean[channel] = Out(shift(channel) + d);
        var[channel] = Out(variance < 0 ? 0 : variance);
    }
};

KERNEL batch_moments(Reduction plan, void* scratch, const X* x, V* mean, V* var, int channel_stride,
                     double count) {
    reduce(Moments<X, V>{{}, x, mean, var, channel_stride, count}, plan, scratch);
}

template <class Gradient, class In, class Vector> struct ParamGrads : TwoSums {
    const Gradient* dy;
    const In* x;
    const Vector *mean, *var;
    Vector *dweight, *dbias;
    float eps;
    __device__ State load(int offset, unsigned channel, unsigned) const {
        const double gradient = float(dy[offset]);
        return {gradient * (float(x[offset]) - float(mean[channel])), gradient};
    }
    __device__ void store(unsigned channel, State sums) const {
        dweight[channel] = Vector(sums.first / sqrtf(float(var[channel]) + eps));
        dbias[channel] = Vector(sums.second);
    }
};

KERNEL batch_norm_param_grads(Reduction plan, void* scratch, const DY* dy, const X* x,
                              const V* mean, const V* var, V* dweight, V* dbias, float eps) {
    reduce(ParamGrads<DY, X, V>{{}, dy, x, mean, var, dweight, dbias, eps}, plan, scratch);
}
