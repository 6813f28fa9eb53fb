// Load the FP32 units. Each thread multiplies a column by a row, which makes SIDE * SIDE independent sums.

#include "arithmetic.cuh"

enum { SIDE = 8 };
enum { STRETCH = 32 };  // 128 operations for each byte read; an L40S can do 106

// The last index is the thread's lane, so that a warp reads neighbouring words.
struct Problem {
    float column[SIDE][WARP];
    float row[SIDE][WARP];
};

struct Input {
    float answer[SIDE][SIDE][WARP];
    Problem problems[PROBLEMS];
};

extern "C" __global__ void __launch_bounds__(THREADS)
multiply(const Input *input, unsigned passes, Tally *tallies,
         const ulonglong2 *cells, unsigned mask, u64 seed, u64 flip, Mismatches *mismatches) {
    Stream stream = {cells, mask, seed, flip, mismatches};
    unsigned lane = threadIdx.x % WARP, wrong = 0, digest = 0, pass = 0;
#pragma unroll 1
    for (; pass < passes; pass++) {
        const Problem &problem = input->problems[problem_of(pass)];
        float column[SIDE], row[SIDE], sums[SIDE][SIDE] = {};
#pragma unroll
        for (int i = 0; i < SIDE; i++) {
            column[i] = problem.column[i][lane];
            row[i] = problem.row[i][lane];
        }

        steps_while_reading<STRETCH>(stream, [&] {
#pragma unroll
            for (int i = 0; i < SIDE; i++) {
#pragma unroll
                for (int j = 0; j < SIDE; j++) sums[i][j] = fmaf(column[i], row[j], sums[i][j]);
            }
        });

#pragma unroll
        for (int i = 0; i < SIDE; i++) {
#pragma unroll
            for (int j = 0; j < SIDE; j++) digest = with_sum(digest, sums[i][j]);
        }
        if (problem_of(pass) != KNOWN) continue;
#pragma unroll
        for (int i = 0; i < SIDE; i++) {
#pragma unroll
            for (int j = 0; j < SIDE; j++) wrong += sums[i][j] != input->answer[i][j][lane];
        }
    }
    finish(tallies, pass, wrong, digest);
}
