// What the FP32 and tensor kernels share. arithmetic.py launches them, and problems.py makes their input.
//
// In each pass, a warp takes one problem and adds up the same product STEPS times in its registers.
// Problem number KNOWN has small whole numbers, so that no sum is rounded, and the CPU's answer to compare with.
// The others have random numbers that use every bit. All sums go into a digest, which must be the same on every SM.

#include "pattern.cuh"

enum { THREADS = 128 };
enum { WARP = 32 };
enum { PROBLEMS = 4, KNOWN = 0 };
enum { STEPS = 64 };
enum { CELLS_AT_ONCE = 2 };

// There is one for each warp. It starts as zeros.
struct Tally {
    u64 sm;
    u64 passes;
    u64 wrong;  // sums of the known problem
    u64 digest;
};

// A buffer that holds a pattern, and how far a thread has come in reading it.
struct Stream {
    const ulonglong2 *cells;
    unsigned mask;  // the number of cells, which is a power of two, less 1
    u64 seed, flip;
    Mismatches *mismatches;
    unsigned next = blockIdx.x * THREADS + threadIdx.x;
};

__device__ unsigned problem_of(unsigned pass) {
    return (pass + threadIdx.x / WARP) % PROBLEMS;
}

// Do `step` STEPS times. During every STRETCH of them some cells are on their way from memory, and are then checked.
// So the memory works beside the arithmetic, which need not wait for it.
template <int STRETCH, typename Step>
__device__ void steps_while_reading(Stream &stream, Step step) {
#pragma unroll 1
    for (int done = 0; done < STEPS; done += STRETCH) {
        unsigned index[CELLS_AT_ONCE];
        ulonglong2 found[CELLS_AT_ONCE];
#pragma unroll
        for (int i = 0; i < CELLS_AT_ONCE; i++) {
            index[i] = stream.next & stream.mask;
            stream.next += gridDim.x * THREADS;
            // Volatile, or the compiler would put the load off until its value is used.
            asm volatile("ld.global.v2.u64 {%0, %1}, [%2];"
                         : "=l"(found[i].x), "=l"(found[i].y)
                         : "l"(__cvta_generic_to_global(&stream.cells[index[i]])));
        }
#pragma unroll 1
        for (int i = 0; i < STRETCH; i++) step();
#pragma unroll
        for (int i = 0; i < CELLS_AT_ONCE; i++) {
            ulonglong2 right = pattern(stream.seed + index[i], stream.flip);
            compare_cell(&stream.cells[index[i]], found[i], right, stream.mismatches);
        }
        // A thread that found a wrong cell must be back before the next wmma, which the whole warp executes as one.
        __syncwarp();
    }
}

// Every step can be undone, so one wrong sum always changes the digest. The rotation keeps two from cancelling.
__device__ unsigned with_sum(unsigned digest, float sum) {
    return __funnelshift_l(digest, digest, 7) * 0x9E3779B1 + __float_as_uint(sum);
}

__device__ void finish(Tally *tallies, unsigned passes, unsigned wrong, unsigned digest) {
    Tally *tally = &tallies[(blockIdx.x * THREADS + threadIdx.x) / WARP];
    atomicAdd(&tally->wrong, (u64)wrong);
    atomicAdd(&tally->digest, (u64)digest);
    if (threadIdx.x % WARP == 0) {
        unsigned sm;
        asm volatile("mov.u32 %0, %%smid;" : "=r"(sm));
        tally->sm = sm;
        tally->passes = passes;
    }
}
