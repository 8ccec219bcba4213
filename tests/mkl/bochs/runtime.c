/* What kernels need of libc and of OpenMP, for one thread on a machine with no system. */
typedef unsigned long size;

void *memset(void *to, int byte, size count) {
    void *at = to;
    __asm__ volatile("rep stosb" : "+D"(at), "+c"(count) : "a"(byte) : "memory");
    return to;
}

void *memcpy(void *to, const void *from, size count) {
    void *at = to;
    __asm__ volatile("rep movsb" : "+D"(at), "+S"(from), "+c"(count) : : "memory");
    return to;
}

void *memmove(void *to, const void *from, size count) {
    if (to < from) return memcpy(to, from, count);
    while (count--) ((volatile char *)to)[count] = ((const char *)from)[count];
    return to;
}

int omp_get_thread_num(void) { return 0; }
int omp_get_num_threads(void) { return 1; }
int omp_get_max_threads(void) { return 1; }
int omp_get_level(void) { return 0; }
void GOMP_parallel(void (*region)(void *), void *data, unsigned threads, unsigned flags) { region(data); }
void GOMP_barrier(void) {}
void GOMP_loop_end(void) {}
void GOMP_loop_end_nowait(void) {}
int GOMP_loop_nonmonotonic_dynamic_next(long *first, long *end) { return 0; }

int GOMP_loop_nonmonotonic_dynamic_start(long start, long stop, long step, long chunk, long *first, long *end) {
    return (*first = start) < (*end = stop);
}
