// Write a pattern to memory, and check it. patterns.py launches these.
//
// A cell is 16 bytes, the widest access that a thread can make. A block covers THREADS * CELLS_A_THREAD cells,
// and every buffer is a whole number of blocks, so no index needs a bounds check.

typedef unsigned long long u64;

enum { THREADS = 256 };
enum { CELLS_A_THREAD = 4 };

struct Mismatches {
    u64 cells;
    u64 first_address;  // starts as all ones
    u64 bits;           // each bit that differed in any 64-bit word
};

// Every step can be undone, so no two numbers give the same cell. Two addresses that reach one cell always show.
__device__ ulonglong2 pattern(u64 number) {
    u64 low = number * 0x9E3779B97F4A7C15;
    low ^= low >> 32;
    return make_ulonglong2(low, low * 0xD6E8FEB86659FD93);
}

// Neighbouring threads take neighbouring cells.
__device__ u64 cell_index(int turn) {
    return (u64)blockIdx.x * (THREADS * CELLS_A_THREAD) + threadIdx.x + turn * THREADS;
}

// `flip` is 0 for the pattern, and all ones for its complement.
extern "C" __global__ void fill(ulonglong2 *cells, u64 seed, u64 flip) {
#pragma unroll
    for (int turn = 0; turn < CELLS_A_THREAD; turn++) {
        ulonglong2 cell = pattern(seed + cell_index(turn));
        cells[cell_index(turn)] = make_ulonglong2(cell.x ^ flip, cell.y ^ flip);
    }
}

// `expected` gives the right content for a cell's index.
template <typename Expected>
__device__ void compare(const ulonglong2 *cells, Mismatches *mismatches, Expected expected) {
    // All loads start before the first is used.
    ulonglong2 found[CELLS_A_THREAD];
#pragma unroll
    for (int turn = 0; turn < CELLS_A_THREAD; turn++) {
        found[turn] = cells[cell_index(turn)];
    }

    u64 differences[CELLS_A_THREAD];
    u64 bits = 0;
#pragma unroll
    for (int turn = 0; turn < CELLS_A_THREAD; turn++) {
        ulonglong2 right = expected(cell_index(turn));
        differences[turn] = (found[turn].x ^ right.x) | (found[turn].y ^ right.y);
        bits |= differences[turn];
    }
    if (!bits) return;

    u64 wrong = 0;
    int first = 0;
#pragma unroll
    for (int turn = CELLS_A_THREAD - 1; turn >= 0; turn--) {
        if (differences[turn]) {
            wrong++;
            first = turn;
        }
    }
    atomicAdd(&mismatches->cells, wrong);
    atomicMin(&mismatches->first_address, (u64)&cells[cell_index(first)]);
    atomicOr(&mismatches->bits, bits);
}

extern "C" __global__ void verify(const ulonglong2 *cells, u64 seed, u64 flip, Mismatches *mismatches) {
    compare(cells, mismatches, [=](u64 index) {
        ulonglong2 cell = pattern(seed + index);
        return make_ulonglong2(cell.x ^ flip, cell.y ^ flip);
    });
}

// Check the result of an all-reduce, for which GPU number `rank` filled its buffer with the seed `seed * (rank + 1)`.
extern "C" __global__ void verify_sum(const ulonglong2 *cells, u64 seed, u64 ranks, Mismatches *mismatches) {
    compare(cells, mismatches, [=](u64 index) {
        ulonglong2 sum = make_ulonglong2(0, 0);
#pragma unroll 1
        for (u64 rank = 0; rank < ranks; rank++) {
            ulonglong2 cell = pattern(seed * (rank + 1) + index);
            sum.x += cell.x;
            sum.y += cell.y;
        }
        return sum;
    });
}
