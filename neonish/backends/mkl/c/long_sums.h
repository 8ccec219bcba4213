/* Keeping long sums accurate.
 *
 * A running float32 sum of n terms can be off by n / 3 roundings, and is if the terms are equal, as in
 * the uniform background of an image. So no running sum takes more than a few hundred additions. Longer
 * ones are cut into parts (see ../long_sums.py), which are added pairwise or in float64.
 */
#pragma once
#include "vector.h"

#define LONGEST_CHAIN 256

#define TO_DOUBLE(x) __builtin_convertvector(x, vd)
#define TO_FLOAT(x) __builtin_convertvector(x, vf)

/* Pairwise summation: adding part `from` to part `to`, for each pair, leaves the total in part 0. */
#define EACH_PAIR(parts)                                   \
    for (i64 apart = 1; apart < (parts); apart *= 2)       \
        for (i64 to = 0, from = apart; from < (parts); to += 2 * apart, from += 2 * apart)
