/* OpenMP, through GNU's ABI alone.
 *
 * libgomp, Intel's runtime and LLVM's all provide that ABI. So a kernel from any compiler runs on
 * the threads that oneDNN, oneMKL and PyTorch use, whichever runtime the process has.
 */
#pragma once

#define HIDDEN __attribute__((visibility("hidden")))

int omp_get_thread_num(void);
int omp_get_num_threads(void);
int omp_get_max_threads(void);
int omp_get_level(void);

#ifndef __clang__
/* Even for a region that its `if` leaves to one thread, libgomp builds a team and makes a system
 * call. A small model has ten of those in a step, so the linker sends them here (see compilers.py). */
void __real_GOMP_parallel(void (*region)(void *), void *data, unsigned threads, unsigned flags);

HIDDEN void __wrap_GOMP_parallel(void (*region)(void *), void *data, unsigned threads, unsigned flags) {
    if (threads == 1 && !omp_get_level()) region(data);
    else __real_GOMP_parallel(region, data, threads, flags);
}
#else
/* Clang calls LLVM's ABI (openmp/runtime/src/kmp.h), which libgomp lacks. The rest of this file
 * translates the calls for `parallel`, `for` with a static or dynamic schedule, `barrier` and
 * `reduction`. A kernel that uses another construct does not load. Nothing reads `location`, a
 * place in the source, or `id`, LLVM's number for a thread. */

void GOMP_parallel(void (*region)(void *), void *data, unsigned threads, unsigned flags);
void GOMP_parallel_start(void (*region)(void *), void *data, unsigned threads);
void GOMP_parallel_end(void);
void GOMP_barrier(void);
void GOMP_atomic_start(void);
void GOMP_atomic_end(void);
_Bool GOMP_loop_dynamic_start(long begin, long end, long step, long chunk, long *from, long *to);
_Bool GOMP_loop_dynamic_next(long *from, long *to);
void GOMP_loop_end_nowait(void);

/* A region is a function with one word for each variable that it shares. It ignores further ones. */
#define MOST_SHARED 64
#define WORDS_4(w) (w)[0], (w)[1], (w)[2], (w)[3]
#define WORDS_16(w) WORDS_4(w), WORDS_4(w + 4), WORDS_4(w + 8), WORDS_4(w + 12)
#define WORDS_64(w) WORDS_16(w), WORDS_16(w + 16), WORDS_16(w + 32), WORDS_16(w + 48)

struct omp_region {
    void (*function)();
    void *shared[MOST_SHARED];
};

static __thread int omp_next_team_size; /* from `num_threads`; 0 is the default */

static void omp_run_region(void *data) {
    const struct omp_region *region = data;
    int id = 0;
    region->function(&id, &id, WORDS_64(region->shared));
}

HIDDEN int __kmpc_global_thread_num(void *location) { return 0; }
HIDDEN void __kmpc_push_num_threads(void *location, int id, int threads) { omp_next_team_size = threads; }
HIDDEN void __kmpc_barrier(void *location, int id) { GOMP_barrier(); }

HIDDEN void __kmpc_fork_call(void *location, int count, void (*function)(), ...) {
    struct omp_region region = {function};
    __builtin_va_list words;
    if (count > MOST_SHARED) __builtin_trap();
    __builtin_va_start(words, function);
    for (int i = 0; i < count; i++) region.shared[i] = __builtin_va_arg(words, void *);
    __builtin_va_end(words);
    const int threads = omp_next_team_size;
    omp_next_team_size = 0;
    GOMP_parallel(omp_run_region, &region, threads, 0);
}

/* Around a region whose `if` is false. It needs a team of one only inside another region. */
HIDDEN void __kmpc_serialized_parallel(void *location, int id) {
    omp_next_team_size = 0;
    if (omp_get_level()) GOMP_parallel_start(0, 0, 1);
}

HIDDEN void __kmpc_end_serialized_parallel(void *location, int id) {
    if (omp_get_level()) GOMP_parallel_end();
}

/* The first chunk of a dynamic loop, which GNU's runtime hands out when the loop starts. */
static __thread struct { _Bool is_waiting, exists; long from, to; } omp_first_chunk;

#define STATIC_IN_CHUNKS 33

/* Clang numbers a loop's iterations from 0 to `*upper`, in the type T. A static schedule shares
 * them out as GCC does: in one run for each thread, the longer ones first. */
#define OMP_LOOPS(suffix, T)                                                                                       \
    HIDDEN void __kmpc_for_static_init_##suffix(void *location, int id, int schedule, int *is_last, T *lower,      \
                                                T *upper, T *stride, T step, T chunk) {                            \
        const long count = *upper + 1l, thread = omp_get_thread_num(), threads = omp_get_num_threads();            \
        if ((schedule & 255) == STATIC_IN_CHUNKS) {                                                                \
            *lower = thread * chunk, *upper = *lower + chunk - 1, *stride = threads * chunk;                       \
            *is_last = (count - 1) / chunk % threads == thread;                                                    \
            return;                                                                                                \
        }                                                                                                          \
        const long each = count / threads, longer = count % threads, own = each + (thread < longer);               \
        *lower = thread * each + (thread < longer ? thread : longer), *upper = *lower + own - 1, *stride = count;  \
        *is_last = own && *upper == count - 1;                                                                     \
    }                                                                                                              \
    HIDDEN void __kmpc_dispatch_init_##suffix(void *location, int id, int schedule, T lower, T upper, T step,      \
                                              T chunk) {                                                           \
        omp_first_chunk.is_waiting = 1;                                                                            \
        omp_first_chunk.exists =                                                                                   \
            GOMP_loop_dynamic_start(lower, upper + 1l, 1, chunk, &omp_first_chunk.from, &omp_first_chunk.to);      \
    }                                                                                                              \
    HIDDEN int __kmpc_dispatch_next_##suffix(void *location, int id, int *is_last, T *lower, T *upper, T *step) {  \
        long from = omp_first_chunk.from, to = omp_first_chunk.to;                                                 \
        const int exists = omp_first_chunk.is_waiting ? omp_first_chunk.exists : GOMP_loop_dynamic_next(&from, &to); \
        omp_first_chunk.is_waiting = 0;                                                                            \
        if (exists) *lower = from, *upper = to - 1, *step = 1;                                                     \
        else GOMP_loop_end_nowait();                                                                               \
        return exists;                                                                                             \
    }

OMP_LOOPS(4, int)
OMP_LOOPS(4u, unsigned)
OMP_LOOPS(8, long)
OMP_LOOPS(8u, unsigned long)

HIDDEN void __kmpc_for_static_fini(void *location, int id) {}
HIDDEN void __kmpc_dispatch_deinit(void *location, int id) {}

/* 1 tells the thread to combine its own result with the shared one, which it does under a lock. */
HIDDEN int __kmpc_reduce_nowait(void *location, int id, int count, unsigned long bytes, void *own, void *combine, void *lock) {
    GOMP_atomic_start();
    return 1;
}

HIDDEN void __kmpc_end_reduce_nowait(void *location, int id, void *lock) { GOMP_atomic_end(); }
#endif
