// What the FP32 and tensor kernels share. arithmetic.py makes their problems and launches them.
//
// In each pass, a warp takes one problem, adds up the same product `steps` times in its registers, and compares
// the sums with the CPU's answer. All numbers are whole and small enough that no sum is ever rounded.

typedef unsigned long long u64;

enum { THREADS = 128 };
enum { WARP = 32 };
enum { PROBLEMS = 4 };
enum { MOST_SMS = 1024 };

// There is one for each SM.
struct Tally {
    u64 passes;  // that warps finished
    u64 wrong;   // sums
};

// The tally of the SM that runs this thread now. A thread can move when it is preempted.
__device__ Tally *own_tally(Tally *tallies) {
    unsigned sm;
    asm volatile("mov.u32 %0, %%smid;" : "=r"(sm));
    return &tallies[sm % MOST_SMS];
}

__device__ unsigned problem_of(unsigned pass) {
    return (pass + threadIdx.x / WARP) % PROBLEMS;
}

__device__ void count_wrong(Tally *tallies, unsigned wrong) {
    if (wrong) atomicAdd(&own_tally(tallies)->wrong, (u64)wrong);
}

__device__ void count_passes(Tally *tallies, unsigned passes) {
    if (threadIdx.x % WARP == 0) atomicAdd(&own_tally(tallies)->passes, (u64)passes);
}
