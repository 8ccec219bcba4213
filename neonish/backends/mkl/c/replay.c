/* Make a plan's calls in order, without returning to Python in between, and copy its batches in. */
#include "prefetch_for_write.h"

void omp_set_num_threads(int);
void omp_set_dynamic(int);
int omp_get_dynamic(void);
int omp_in_parallel(void);

#define TEAM_IS_SHORT -1

/* A function whose arguments are all pointers or integers. */
typedef struct {
    void *function;
    i64 returns_status, count, argument[13];
} step;

/* Arithmetic on denormals is a hundred times slower, and gradients often decay into them. So
 * each thread treats them as zeros while a plan runs, and gets its own mode back afterwards. */
#if defined __x86_64__
#define FLUSHING 0x8040ul
static unsigned long get_mode(void) { return __builtin_ia32_stmxcsr(); }
static void set_mode(unsigned long mode) { __builtin_ia32_ldmxcsr(mode); }
#elif defined __aarch64__
#define FLUSHING (1ul << 24)
static unsigned long get_mode(void) {
    unsigned long mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static void set_mode(unsigned long mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#else
#define FLUSHING 0ul
static unsigned long get_mode(void) { return 0; }
static void set_mode(unsigned long mode) {}
#endif

/* Stays 0 in a thread that the runtime starts in the middle of a plan, and that inherits our mode. */
static __thread unsigned long own_flushing;

static void set_flushing(unsigned long bits) { set_mode((get_mode() & ~FLUSHING) | bits); }

/* Returns the size of the team. The calling thread is set twice, since LLVM's runtime undoes what a
 * region did to its mode. */
static int flush_denormals(void) {
    int team = 0;
#pragma omp parallel
    {
        if (!omp_get_thread_num()) team = omp_get_num_threads();
        own_flushing = get_mode() & FLUSHING;
        set_flushing(FLUSHING);
    }
    set_flushing(FLUSHING);
    return team;
}

static void restore_modes(void) {
#pragma omp parallel
    set_flushing(own_flushing);

    set_flushing(own_flushing); /* the calling thread again, as above */
}

static int call(const step *s) {
    const i64 *x = s->argument;
    if (s->count == 1) return ((void (*)(i64))s->function)(x[0]), 0;
    if (s->count <= 5) return ((int (*)(i64, i64, i64, i64, i64))s->function)(x[0], x[1], x[2], x[3], x[4]);
    return ((int (*)(i64, i64, i64, i64, i64, i64, i64, i64, i64, i64, i64, i64, i64))s->function)(
        x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7], x[8], x[9], x[10], x[11], x[12]);
}

/* Returns 0, or 256 times the position of the call that failed plus its status. The thread settings
 * are put back too, since other libraries and other backends share the runtime.
 *
 * Our kernels share their work among however many threads the team has. But a oneDNN primitive has
 * divided its own in advance, and skips the share of a thread that is absent, or of all but one inside
 * another parallel region. So without the whole team nothing is run, and the result is TEAM_IS_SHORT.
 */
i64 replay(const step *steps, int count, int threads, int (*set_mkl_threads)(int)) {
    if (threads > 1 && omp_in_parallel()) return TEAM_IS_SHORT;
    const int omp_before = omp_get_max_threads(), dynamic_before = omp_get_dynamic();
    const int mkl_before = set_mkl_threads ? set_mkl_threads(threads) : 0;
    omp_set_num_threads(threads);
    omp_set_dynamic(0);

    i64 failure = flush_denormals() == threads ? 0 : TEAM_IS_SHORT;
    for (i64 i = 0; i < count && !failure; i++) {
        const int status = call(steps + i);
        if (steps[i].returns_status && status) failure = 256 * i + (status & 255);
    }

    restore_modes();
    omp_set_num_threads(omp_before);
    omp_set_dynamic(dynamic_before);
    if (set_mkl_threads) set_mkl_threads(mkl_before);
    return failure;
}

#define WRITE_AHEAD_BYTES 1024

typedef float chunk __attribute__((vector_size(4 * LANES), aligned(1), may_alias));

/* Non-temporal stores, which bypass the caches, and the fence that makes them visible. */
#if ONE_AVX_REGISTER
#define STREAM(to, value) __asm__("vmovntps %1, %0" : "=m"(to) : "v"(value))
#define FENCE() __builtin_ia32_sfence()
#else
#define STREAM(to, value) ((to) = (value))
#define FENCE()
#endif

/* Copy a batch into memory that the threads have read in the step before. Its lines are prefetched for
 * writing, or where that is slower, `streamed` with non-temporal stores. */
void copy_batch(char *to, const char *from, i64 bytes, int threads, int streamed) {
    const i64 lines = bytes / 64;
    streamed &= (i64)to % 64 == 0;
#pragma omp parallel num_threads(threads)
    {
#pragma omp for schedule(static) nowait
        for (i64 line = 0; line < lines; line++) {
            if (!streamed) prefetch_for_write(to + 64 * line + WRITE_AHEAD_BYTES, 64);
            __builtin_prefetch(from + 64 * line + 2 * WRITE_AHEAD_BYTES, 0, 2);
            UNROLL for (i64 at = 64 * line; at < 64 * line + 64; at += sizeof(chunk))
                if (streamed) STREAM(*(chunk *)(to + at), *(const chunk *)(from + at));
                else *(chunk *)(to + at) = *(const chunk *)(from + at);
        }
        if (streamed) FENCE();
    }
    __builtin_memcpy(to + 64 * lines, from + 64 * lines, bytes % 64);
}
