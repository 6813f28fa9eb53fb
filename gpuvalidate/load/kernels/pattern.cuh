// The pattern that the load test writes to memory, and how a kernel reports a cell that does not hold it.
//
// A cell is 16 bytes, the widest access that a thread can make.

typedef unsigned long long u64;

struct Mismatches {
    u64 cells;
    u64 first_address;  // starts as all ones
    u64 bits;           // each bit that differed in any 64-bit word
};

// Every step can be undone, so no two numbers give the same cell. Two addresses that reach one cell always show.
// `flip` is 0 for the pattern, and all ones for its complement.
__device__ ulonglong2 pattern(u64 number, u64 flip = 0) {
    u64 low = number * 0x9E3779B97F4A7C15;
    low ^= low >> 32;
    return make_ulonglong2(low ^ flip, low * 0xD6E8FEB86659FD93 ^ flip);
}

__device__ void compare_cell(const ulonglong2 *cell, ulonglong2 found, ulonglong2 right, Mismatches *mismatches) {
    u64 bits = (found.x ^ right.x) | (found.y ^ right.y);
    if (bits) {
        atomicAdd(&mismatches->cells, 1);
        atomicMin(&mismatches->first_address, (u64)cell);
        atomicOr(&mismatches->bits, bits);
    }
}
