/* Normal numbers, bit for bit those of NumPy's RandomState: MT19937 and Marsaglia's polar method.
 *
 * Four words of the generator make a point (x, y) in the square [-1, 1)^2. If s = x^2 + y^2 lies in
 * (0, 1), then y and x times sqrt(-2 log(s) / s) are two independent normal numbers. One thread finds
 * the points, since the generator is sequential, and all threads share the logarithms.
 */
#include "vector.h"

#define WORDS 624
#define MIDDLE 397

typedef struct {
    unsigned *key; /* (WORDS,): the generator's state, which is advanced */
    i64 *position; /* of the next word in it, likewise */
    double *out;   /* (pairs, 2), overwritten */
    i64 pairs;
    double loc, scale;
} normal_args;

INLINE unsigned twisted(unsigned word, unsigned next, unsigned middle) {
    const unsigned joined = (word & 0x80000000u) | (next & 0x7fffffffu);
    return middle ^ (joined >> 1) ^ (-(joined & 1) & 0x9908b0dfu);
}

static void twist(unsigned *key) {
    for (int i = 0; i < WORDS - MIDDLE; i++) key[i] = twisted(key[i], key[i + 1], key[i + MIDDLE]);
    for (int i = WORDS - MIDDLE; i < WORDS - 1; i++) key[i] = twisted(key[i], key[i + 1], key[i + MIDDLE - WORDS]);
    key[WORDS - 1] = twisted(key[WORDS - 1], key[0], key[MIDDLE - 1]);
}

INLINE unsigned tempered(unsigned word) {
    word ^= word >> 11;
    word ^= (word << 7) & 0x9d2c5680u;
    word ^= (word << 15) & 0xefc60000u;
    return word ^ (word >> 18);
}

/* 53 bits of two words, as a number in [-1, 1). No step of this rounds. */
INLINE double coordinate(const unsigned *words) { return (int)(words[0] >> 5) * 0x1p-26 + (int)(words[1] >> 6) * 0x1p-52 - 1; }

/* A product that is rounded before it is added, as in NumPy, and not contracted into an FMA. */
INLINE double product(double a, double b) {
    volatile double rounded = a * b;
    return rounded;
}

static void find_points(const normal_args *a) {
    unsigned words[WORDS + 3];
    int count = 0, used = 0;
    for (i64 i = *a->position; i < WORDS; i++) words[count++] = tempered(a->key[i]);
    for (double *point = a->out, *end = point + 2 * a->pairs; point < end; used += 4) {
        if (count - used < 4) {
            count -= used;
            for (int i = 0; i < count; i++) words[i] = words[used + i];
            twist(a->key);
            for (int i = 0; i < WORDS; i++) words[count + i] = tempered(a->key[i]);
            count += WORDS, used = 0;
        }
        const double x = coordinate(words + used), y = coordinate(words + used + 2), s = product(x, x) + product(y, y);
        point[0] = y, point[1] = x;
        point += 2 * ((s < 1) & (s > 0)); /* a branch would be mispredicted for every fifth point */
    }
    *a->position = WORDS - (count - used);
}

void normal_pairs(const normal_args *a) {
    find_points(a);
#pragma omp parallel for schedule(static)
    for (i64 i = 0; i < a->pairs; i++) {
        double *point = a->out + 2 * i;
        const double s = product(point[1], point[1]) + product(point[0], point[0]);
        const double factor = __builtin_sqrt(-2 * __builtin_log(s) / s);
        for (int j = 0; j < 2; j++) point[j] = a->loc + product(a->scale, factor * point[j]);
    }
}
