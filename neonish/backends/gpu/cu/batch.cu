// Many launches of one kernel as one. `source.batched` fills in the $$names, and makes that kernel
// the function `run_job`, to which the thread's index within its own launch is passed.

struct Job {  // the parameters of one launch
    $fields
};

struct alignas(8) Assignment {  // of a block
    unsigned job, block_in_job;
};

KERNEL $name(const Job* __restrict__ jobs, const Assignment* __restrict__ assignments) {
    const Assignment own = assignments[blockIdx.x];
    const Job job = jobs[own.job];
    run_job(own.block_in_job * blockDim.x + threadIdx.x, $arguments);
}
