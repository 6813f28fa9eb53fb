// Load the tensor cores. Each warp multiplies ROWS tiles by COLUMNS tiles, FP16 in and FP32 out.
//
// A tile is 16 x 16. How its numbers are spread over a warp's registers differs between GPUs, and nothing here
// depends on that: the answer is loaded as a tile of sums, so it is spread as the sums are.
// The __hmma functions are the compiler's own, behind nvcuda::wmma. They need no header from the CUDA toolkit.

#include "arithmetic.cuh"

enum { ROWS = 4, COLUMNS = 2 };
enum { SIDE = 16 };
enum { REGISTERS = 8 };  // that each thread has of a tile
enum { BY_ROW = 0, BY_COLUMN = 1 };
enum { ROW_TIMES_COLUMN = 1, NO_SATURATION = 0 };

typedef unsigned short Half;

// Each tile starts at a multiple of 32 bytes, as wmma.load demands.
struct Problem {
    Half left[ROWS][SIDE * SIDE];              // row by row
    Half right[COLUMNS][SIDE * SIDE];          // column by column
    float answer[ROWS][COLUMNS][SIDE * SIDE];  // row by row
};

extern "C" __global__ void __launch_bounds__(THREADS)
multiply(const Problem *problems, unsigned passes, unsigned steps, Tally *tallies) {
#pragma unroll 1
    for (unsigned pass = 0; pass < passes; pass++) {
        const Problem &problem = problems[problem_of(pass)];
        int left[ROWS][REGISTERS], right[COLUMNS][REGISTERS];
        float sums[ROWS][COLUMNS][REGISTERS] = {};
#pragma unroll
        for (int i = 0; i < ROWS; i++) __hmma_m16n16k16_ld_a(left[i], (const int *)problem.left[i], SIDE, BY_ROW);
#pragma unroll
        for (int j = 0; j < COLUMNS; j++) __hmma_m16n16k16_ld_b(right[j], (const int *)problem.right[j], SIDE, BY_COLUMN);

#pragma unroll 1
        for (unsigned step = 0; step < steps; step++) {
#pragma unroll
            for (int i = 0; i < ROWS; i++) {
#pragma unroll
                for (int j = 0; j < COLUMNS; j++) {
                    __hmma_m16n16k16_mma_f32f32(sums[i][j], left[i], right[j], sums[i][j], ROW_TIMES_COLUMN, NO_SATURATION);
                }
            }
        }

        unsigned wrong = 0;
#pragma unroll
        for (int i = 0; i < ROWS; i++) {
#pragma unroll
            for (int j = 0; j < COLUMNS; j++) {
                float answer[REGISTERS];
                __hmma_m16n16k16_ld_c_f32(answer, problem.answer[i][j], SIDE, BY_ROW);
#pragma unroll
                for (int k = 0; k < REGISTERS; k++) wrong += sums[i][j][k] != answer[k];
            }
        }
        count_wrong(tallies, wrong);
        // The threads that counted must be back before the next wmma, which the whole warp executes as one.
        __syncwarp();
    }
    count_passes(tallies, passes);
}
