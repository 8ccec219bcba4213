/* A line that another core has read must be taken from it before it is written. Stores do that one
 * after the other, at some 30 ns each, unless their lines were claimed ahead. */
#pragma once
#include "vector.h"

INLINE void claim(const void *start, i64 bytes) {
    UNROLL for (i64 at = 0; at < bytes; at += 64) {
#ifdef __x86_64__ /* GCC's builtin would only read, unless all CPUs of the target had this */
        __asm__ volatile("prefetchw (%0)" : : "r"((const char *)start + at));
#else
        __builtin_prefetch((const char *)start + at, 1);
#endif
    }
}
