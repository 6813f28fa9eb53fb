// Load the FP32 units. Each thread multiplies a column by a row, which makes SIDE * SIDE independent sums.

#include "arithmetic.cuh"

enum { SIDE = 8 };

// The last index is the thread's lane, so that a warp reads neighbouring words.
struct Problem {
    float column[SIDE][WARP];
    float row[SIDE][WARP];
    float answer[SIDE][SIDE][WARP];
};

extern "C" __global__ void __launch_bounds__(THREADS)
multiply(const Problem *problems, unsigned passes, unsigned steps, Tally *tallies) {
    unsigned lane = threadIdx.x % WARP;
#pragma unroll 1
    for (unsigned pass = 0; pass < passes; pass++) {
        const Problem &problem = problems[problem_of(pass)];
        float column[SIDE], row[SIDE], sums[SIDE][SIDE] = {};
#pragma unroll
        for (int i = 0; i < SIDE; i++) {
            column[i] = problem.column[i][lane];
            row[i] = problem.row[i][lane];
        }

#pragma unroll 1
        for (unsigned step = 0; step < steps; step++) {
#pragma unroll
            for (int i = 0; i < SIDE; i++) {
#pragma unroll
                for (int j = 0; j < SIDE; j++) sums[i][j] = fmaf(column[i], row[j], sums[i][j]);
            }
        }

        unsigned wrong = 0;
#pragma unroll
        for (int i = 0; i < SIDE; i++) {
#pragma unroll
            for (int j = 0; j < SIDE; j++) wrong += sums[i][j] != problem.answer[i][j][lane];
        }
        count_wrong(tallies, wrong);
    }
    count_passes(tallies, passes);
}
