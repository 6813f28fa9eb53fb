// Write a pattern to memory, and check it. patterns.py launches these.
//
// A block covers THREADS * CELLS_A_THREAD cells, and every buffer is a whole number of blocks, so no index needs a
// bounds check.

#include "pattern.cuh"

enum { THREADS = 256 };
enum { CELLS_A_THREAD = 4 };

// Neighbouring threads take neighbouring cells.
__device__ u64 cell_index(int turn) {
    return (u64)blockIdx.x * (THREADS * CELLS_A_THREAD) + threadIdx.x + turn * THREADS;
}

// In these two, `content` gives what the cell with an index should hold.
template <typename Content>
__device__ void write(ulonglong2 *cells, Content content) {
#pragma unroll
    for (int turn = 0; turn < CELLS_A_THREAD; turn++) cells[cell_index(turn)] = content(cell_index(turn));
}

template <typename Content>
__device__ void compare(const ulonglong2 *cells, Mismatches *mismatches, Content content) {
    // All loads start before the first is used.
    ulonglong2 found[CELLS_A_THREAD];
#pragma unroll
    for (int turn = 0; turn < CELLS_A_THREAD; turn++) found[turn] = cells[cell_index(turn)];
#pragma unroll
    for (int turn = 0; turn < CELLS_A_THREAD; turn++) {
        compare_cell(&cells[cell_index(turn)], found[turn], content(cell_index(turn)), mismatches);
    }
}

extern "C" __global__ void fill(ulonglong2 *cells, u64 seed, u64 flip) {
    write(cells, [=](u64 index) { return pattern(seed + index, flip); });
}

extern "C" __global__ void verify(const ulonglong2 *cells, u64 seed, u64 flip, Mismatches *mismatches) {
    compare(cells, mismatches, [=](u64 index) { return pattern(seed + index, flip); });
}

// For an all-reduce, a cell holds four floats. Each is a whole number of 2^-20, made from a word of the pattern.
// `shift` keeps every sum within a float's 24 bits, so that it is exact in whatever order NCCL adds.
__device__ u64 two_floats(int low, int high) {
    return __float_as_uint(low * 0x1p-20f) | (u64)__float_as_uint(high * 0x1p-20f) << 32;
}

// The sum of what the GPUs from number `first` to before number `end` send.
__device__ ulonglong2 sum_of_ranks(u64 index, u64 seed, u64 first, u64 end, unsigned shift) {
    int sums[4] = {};
#pragma unroll 1
    for (u64 rank = first; rank < end; rank++) {
        ulonglong2 cell = pattern(seed * (rank + 1) + index);
        sums[0] += (int)cell.x >> shift;
        sums[1] += (int)(cell.x >> 32) >> shift;
        sums[2] += (int)cell.y >> shift;
        sums[3] += (int)(cell.y >> 32) >> shift;
    }
    return make_ulonglong2(two_floats(sums[0], sums[1]), two_floats(sums[2], sums[3]));
}

extern "C" __global__ void fill_terms(ulonglong2 *cells, u64 seed, u64 rank, u64 shift) {
    write(cells, [=](u64 index) { return sum_of_ranks(index, seed, rank, rank + 1, shift); });
}

extern "C" __global__ void verify_sum(const ulonglong2 *cells, u64 seed, u64 ranks, u64 shift, Mismatches *mismatches) {
    compare(cells, mismatches, [=](u64 index) { return sum_of_ranks(index, seed, 0, ranks, shift); });
}
