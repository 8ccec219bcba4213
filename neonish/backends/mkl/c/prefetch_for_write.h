/* A core must own a cache line before it writes to it. If another core has read the lines, stores wait
 * for them one at a time, some 30 ns each. Prefetching for ownership overlaps those waits. */
#pragma once
#include "vector.h"

INLINE void prefetch_for_write(const void *start, i64 bytes) {
    UNROLL for (i64 at = 0; at < bytes; at += 64) {
#ifdef __x86_64__ /* GCC's builtin prefetches only for reading, unless the target guarantees PREFETCHW */
        __asm__ volatile("prefetchw (%0)" : : "r"((const char *)start + at));
#else
        __builtin_prefetch((const char *)start + at, 1);
#endif
    }
}
