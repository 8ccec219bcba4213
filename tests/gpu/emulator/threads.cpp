// Runs a grid on one core. Each thread of a block is a fiber, which runs until it has to wait for
// others. Launches go through threads and blocks forwards and backwards in turn, so that a kernel
// that relies on their order, or lacks a barrier, gives wrong results.

#undef _FORTIFY_SOURCE  // it forbids a longjmp to another stack
#include <math.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

struct dim3 {
    unsigned x, y, z;
};
typedef unsigned long (*Entry)(const char* parameters);

extern "C" {
dim3 threadIdx, blockIdx, blockDim, gridDim;
unsigned char* dynamic_shared_bytes;
}

namespace {

constexpr int MAX_THREADS = 1024, STACK_BYTES = 128 << 10;

// Opens when all of its threads that are still running have arrived.
struct Barrier {
    unsigned running, arrived, generation;
    void open_if_complete() {
        if (arrived == running) arrived = 0, ++generation;
    }
};

struct Fiber {
    jmp_buf resume;
    bool created, done;
    Barrier* awaited;
    unsigned awaited_generation, exchanges;
    dim3 index;
};

Fiber fibers[MAX_THREADS];
Barrier block_barrier, warp_barriers[MAX_THREADS / 32];
unsigned long long mailboxes[2][MAX_THREADS];  // used in turn, so that one barrier is enough
jmp_buf scheduler;
unsigned current;
Entry entry;
const char* parameters;

void yield() {
    if (!_setjmp(fibers[current].resume)) _longjmp(scheduler, 1);
}

void wait_at(Barrier& barrier) {
    Fiber& fiber = fibers[current];
    fiber.awaited = &barrier;
    fiber.awaited_generation = barrier.generation;
    ++barrier.arrived;
    barrier.open_if_complete();
    yield();
}

void leave(Barrier& barrier) {
    --barrier.running;
    barrier.open_if_complete();
}

void run_threads_for_ever() {
    for (;;) {
        entry(parameters);
        fibers[current].done = true;
        leave(block_barrier);
        leave(warp_barriers[current / 32]);
        yield();
    }
}

// ucontext only makes the stack. Switching with it would cost a system call each time.
__attribute__((noinline)) void resume(Fiber& fiber) {
    if (_setjmp(scheduler)) return;
    if (fiber.created) _longjmp(fiber.resume, 1);
    fiber.created = true;
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = malloc(STACK_BYTES);
    context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, run_threads_for_ever, 0);
    setcontext(&context);
}

dim3 unravel(unsigned long i, dim3 sizes) {
    return {unsigned(i % sizes.x), unsigned(i / sizes.x % sizes.y),
            unsigned(i / sizes.x / sizes.y)};
}

bool run_block(unsigned threads, bool backwards) {
    block_barrier = {threads, 0, 0};
    for (unsigned first = 0; first < threads; first += 32)
        warp_barriers[first / 32] = {threads - first < 32 ? threads - first : 32, 0, 0};
    for (unsigned t = 0; t < threads; ++t)
        fibers[t].done = false, fibers[t].awaited = nullptr, fibers[t].exchanges = 0;
    while (block_barrier.running) {
        bool progress = false;
        for (unsigned t = 0; t < threads; ++t) {
            current = backwards ? threads - 1 - t : t;
            Fiber& fiber = fibers[current];
            if (fiber.done ||
                (fiber.awaited && fiber.awaited->generation == fiber.awaited_generation))
                continue;
            threadIdx = fiber.index;
            resume(fiber);
            progress = true;
        }
        if (!progress) {
            for (Fiber& fiber : fibers) fiber.created &= fiber.done;  // drop the stuck ones
            return false;
        }
    }
    return true;
}

unsigned long long* post(unsigned long long mine) {
    unsigned long long* boxes = mailboxes[fibers[current].exchanges++ % 2];
    boxes[current] = mine;
    wait_at(warp_barriers[current / 32]);
    return boxes + current / 32 * 32;
}

}  // namespace

extern "C" {

void __syncthreads() { wait_at(block_barrier); }
void meet_warp() { wait_at(warp_barriers[current / 32]); }
unsigned long long exchange_in_warp(unsigned long long mine, int lane) { return post(mine)[lane]; }

unsigned ballot_in_warp(bool mine) {
    const unsigned long long* votes = post(mine);
    unsigned ballot = 0;
    for (unsigned lane = 0; lane < 32; ++lane)
        if (current / 32 * 32 + lane < blockDim.x * blockDim.y * blockDim.z)
            ballot |= votes[lane] << lane;
    return ballot;
}

unsigned short float_to_half_bits(float x) {
    const _Float16 half = x;
    unsigned short bits;
    memcpy(&bits, &half, 2);
    return bits;
}

float half_bits_to_float(unsigned short bits) {
    _Float16 half;
    memcpy(&half, &bits, 2);
    return half;
}

// `sizes` is the grid's and then the block's. Returns false after a deadlock.
bool run_grid(Entry kernel, const char* block_of_parameters, const unsigned* sizes,
              unsigned shared_bytes) {
    static bool backwards;
    backwards = !backwards;
    entry = kernel, parameters = block_of_parameters;
    gridDim = {sizes[0], sizes[1], sizes[2]}, blockDim = {sizes[3], sizes[4], sizes[5]};
    const unsigned threads = blockDim.x * blockDim.y * blockDim.z;
    const unsigned long blocks = 1ul * gridDim.x * gridDim.y * gridDim.z;
    for (unsigned t = 0; t < threads; ++t) fibers[t].index = unravel(t, blockDim);
    dynamic_shared_bytes = static_cast<unsigned char*>(malloc(shared_bytes + 1));
    bool finished = true;
    for (unsigned long b = 0; b < blocks && finished; ++b) {
        blockIdx = unravel(backwards ? blocks - 1 - b : b, gridDim);
        memset(dynamic_shared_bytes, 0xff, shared_bytes);
        finished = run_block(threads, backwards);
    }
    free(dynamic_shared_bytes);
    return finished;
}
}
