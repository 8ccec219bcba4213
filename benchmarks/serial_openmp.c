/* An OpenMP runtime that runs the threads of a team one after another, and times each one's share.
 *
 * Preloaded, it takes the place of GNU's for every parallel region of the process. The threads are
 * coroutines. A *phase* is what they do between two barriers. Chunks of a dynamic loop are dealt out
 * in turn, and timed one by one, so that simulation.py can schedule them as real threads would.
 */
#include <stdbool.h>
#include <stdlib.h>
#include <time.h>
#include <ucontext.h>

#define MOST_THREADS 1024
#define STACK_BYTES (8 << 20)

/* Pseudo thread numbers. FORK is serial time that ends in a fork. A dynamic loop's chunk i is CHUNK - i. */
enum { SERIAL = -1, FORK = -2, CHUNK = -3 };

typedef struct { long node, phase, thread, nanoseconds; } stretch;

typedef struct {
    ucontext_t context;
    void *stack;
    bool is_done, in_chunk;
    long start, end, step, chunk; /* of its dynamic loop */
} thread;

stretch *stretches;
long stretch_count;

static thread threads[MOST_THREADS];
static ucontext_t scheduler;
static void (*region)(void *), *region_data;
static long team_size = 1, running, depth, node, phase, capacity, wall_start, cpu_start;

int omp_get_max_threads(void);

static long now(clockid_t clock) {
    struct timespec t;
    clock_gettime(clock, &t);
    return t.tv_sec * 1000000000 + t.tv_nsec;
}

static void start_clocks(void) { cpu_start = now(CLOCK_THREAD_CPUTIME_ID), wall_start = now(CLOCK_MONOTONIC); }

/* The wall clock is quick to read. The CPU clock is not, but leaves out what other processes take. */
static void end_stretch(long who) {
    const long wall = now(CLOCK_MONOTONIC) - wall_start, cpu = now(CLOCK_THREAD_CPUTIME_ID) - cpu_start;
    if (stretch_count == capacity) stretches = realloc(stretches, (capacity += 1 << 16) * sizeof(stretch));
    stretches[stretch_count++] = (stretch){node, phase, who, wall < cpu ? wall : cpu};
    start_clocks();
}

/* What follows belongs to this node of the plan. */
void begin_node(long number) {
    end_stretch(SERIAL);
    node = number;
}

void begin_step(void) { stretch_count = phase = node = 0, start_clocks(); }

/* A region inside another has one thread. */
static bool is_shared(void) { return depth == 1; }

int omp_get_level(void) { return depth; }
int omp_in_parallel(void) { return depth > 0; }
int omp_get_num_threads(void) { return is_shared() ? team_size : 1; }
int omp_get_thread_num(void) { return is_shared() ? running : 0; }
bool GOMP_single_start(void) { return !omp_get_thread_num(); }

static void run_thread(void) {
    start_clocks();
    region(region_data);
    end_stretch(running);
    threads[running].is_done = true;
}

void GOMP_barrier(void) {
    if (!is_shared()) return;
    end_stretch(running);
    swapcontext(&threads[running].context, &scheduler);
    start_clocks();
}

void GOMP_parallel(void (*function)(void *), void *data, unsigned asked, unsigned flags) {
    if (depth++) {
        function(data), depth--;
        return;
    }
    team_size = asked ? asked : omp_get_max_threads();
    end_stretch(team_size > 1 ? FORK : SERIAL);
    region = function, region_data = data;
    for (thread *t = threads; t < threads + team_size; t++) {
        t->stack = t->stack ? t->stack : malloc(STACK_BYTES), t->is_done = false;
        getcontext(&t->context);
        t->context.uc_stack = (stack_t){.ss_sp = t->stack, .ss_size = STACK_BYTES};
        t->context.uc_link = &scheduler;
        makecontext(&t->context, run_thread, 0);
    }
    for (; !threads[0].is_done; phase++)
        for (running = 0; running < team_size; running++) swapcontext(&scheduler, &threads[running].context);
    depth--, start_clocks();
}

bool GOMP_loop_nonmonotonic_dynamic_next(long *first, long *end) {
    if (!is_shared()) return false;
    thread *t = threads + running;
    end_stretch(t->in_chunk ? CHUNK - t->chunk : running);
    t->chunk += team_size;
    *first = t->start + t->chunk * t->step, *end = *first + t->step < t->end ? *first + t->step : t->end;
    return t->in_chunk = *first < t->end;
}

/* For loops that count upwards. */
bool GOMP_loop_nonmonotonic_dynamic_start(long start, long stop, long increment, long chunk, long *first, long *end) {
    if (!is_shared()) return (*first = start) < (*end = stop);
    thread *t = threads + running;
    t->start = start, t->end = stop, t->step = increment * chunk, t->chunk = running - team_size;
    return GOMP_loop_nonmonotonic_dynamic_next(first, end);
}

void GOMP_loop_end(void) { GOMP_barrier(); }
void GOMP_loop_end_nowait(void) {}
