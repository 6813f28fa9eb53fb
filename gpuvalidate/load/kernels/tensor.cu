// Load the tensor cores. Each warp multiplies ROWS tiles by COLUMNS tiles, FP16 in and FP32 out.
//
// A tile is 16 x 16. How its numbers are spread over a warp's registers differs between GPUs, and nothing here
// depends on that: the answer is loaded as a tile of sums, so it is spread as the sums are.
// The __hmma functions are the compiler's own, behind nvcuda::wmma. They need no header from the CUDA toolkit.

#include "arithmetic.cuh"

enum { ROWS = 4, COLUMNS = 2 };
enum { SIDE = 16 };
enum { REGISTERS = 8 };  // that each thread has of a tile
enum { STRETCH = 8 };    // 512 operations for each byte read; an H100 can do 295, and an L40S 419
enum { BY_ROW = 0, BY_COLUMN = 1 };
enum { ROW_TIMES_COLUMN = 1, NO_SATURATION = 0 };

typedef unsigned short Half;

// Each tile starts at a multiple of 32 bytes, as wmma.load demands.
struct Problem {
    Half left[ROWS][SIDE * SIDE];      // row by row
    Half right[COLUMNS][SIDE * SIDE];  // column by column
};

struct Input {
    float answer[ROWS][COLUMNS][SIDE * SIDE];  // row by row
    Problem problems[PROBLEMS];
};

extern "C" __global__ void __launch_bounds__(THREADS)
multiply(const Input *input, unsigned passes, Tally *tallies,
         const ulonglong2 *cells, unsigned mask, u64 seed, u64 flip, Mismatches *mismatches) {
    Stream stream = {cells, mask, seed, flip, mismatches};
    unsigned wrong = 0, digest = 0, pass = 0;
#pragma unroll 1
    for (; pass < passes; pass++) {
        const Problem &problem = input->problems[problem_of(pass)];
        int left[ROWS][REGISTERS], right[COLUMNS][REGISTERS];
        float sums[ROWS][COLUMNS][REGISTERS] = {};
#pragma unroll
        for (int i = 0; i < ROWS; i++) __hmma_m16n16k16_ld_a(left[i], (const int *)problem.left[i], SIDE, BY_ROW);
#pragma unroll
        for (int j = 0; j < COLUMNS; j++) __hmma_m16n16k16_ld_b(right[j], (const int *)problem.right[j], SIDE, BY_COLUMN);

        steps_while_reading<STRETCH>(stream, [&] {
#pragma unroll
            for (int i = 0; i < ROWS; i++) {
#pragma unroll
                for (int j = 0; j < COLUMNS; j++) {
                    __hmma_m16n16k16_mma_f32f32(sums[i][j], left[i], right[j], sums[i][j], ROW_TIMES_COLUMN, NO_SATURATION);
                }
            }
        });

#pragma unroll
        for (int i = 0; i < ROWS; i++) {
#pragma unroll
            for (int j = 0; j < COLUMNS; j++) {
#pragma unroll
                for (int k = 0; k < REGISTERS; k++) digest = with_sum(digest, sums[i][j][k]);
            }
        }
        if (problem_of(pass) != KNOWN) continue;  // the whole warp goes the same way
#pragma unroll
        for (int i = 0; i < ROWS; i++) {
#pragma unroll
            for (int j = 0; j < COLUMNS; j++) {
                float answer[REGISTERS];
                __hmma_m16n16k16_ld_c_f32(answer, input->answer[i][j], SIDE, BY_ROW);
#pragma unroll
                for (int k = 0; k < REGISTERS; k++) wrong += sums[i][j][k] != answer[k];
            }
        }
    }
    finish(tallies, pass, wrong, digest);
}
