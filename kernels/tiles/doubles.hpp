// Four doubles in a register, for the loops over columns.
#pragma once

#include <bit>

#include "dispatch.hpp"
#include "tiles/numbers.hpp"

typedef double Four __attribute__((vector_size(32)));
typedef i64 FourWords __attribute__((vector_size(32)));

[[gnu::always_inline]] inline Four four_at(const void* at) { return load<Four>(static_cast<const u8*>(at)); }
[[gnu::always_inline]] inline void put_four(void* at, Four values) {
    std::memcpy(at, &values, sizeof values);
}
[[gnu::always_inline]] inline Four four_of(double value) { return Four{value, value, value, value}; }
[[gnu::always_inline]] inline double sum_of(Four v) { return (v[0] + v[2]) + (v[1] + v[3]); }

#if !defined(__clang__) && __GNUC__ < 12
#define __builtin_shufflevector(a, b, ...) __builtin_shuffle(a, b, FourWords{__VA_ARGS__})
#endif

// Swaps the rows and columns of four vectors, which start `pitch` bytes apart.
[[gnu::always_inline]] inline std::array<Four, 4> turned(const void* first, size_t pitch) {
    const u8* at = static_cast<const u8*>(first);
    Four a = four_at(at), b = four_at(at + pitch), c = four_at(at + 2 * pitch), d = four_at(at + 3 * pitch);
    Four p = __builtin_shufflevector(a, b, 0, 4, 2, 6), q = __builtin_shufflevector(a, b, 1, 5, 3, 7);
    Four r = __builtin_shufflevector(c, d, 0, 4, 2, 6), s = __builtin_shufflevector(c, d, 1, 5, 3, 7);
    return {__builtin_shufflevector(p, r, 0, 1, 4, 5), __builtin_shufflevector(q, s, 0, 1, 4, 5),
            __builtin_shufflevector(p, r, 2, 3, 6, 7), __builtin_shufflevector(q, s, 2, 3, 6, 7)};
}

// The sum of each vector.
[[gnu::always_inline]] inline Four sums_of(Four a, Four b, Four c, Four d) {
    Four p = __builtin_shufflevector(a, b, 0, 4, 2, 6) + __builtin_shufflevector(a, b, 1, 5, 3, 7);
    Four q = __builtin_shufflevector(c, d, 0, 4, 2, 6) + __builtin_shufflevector(c, d, 1, 5, 3, 7);
    return __builtin_shufflevector(p, q, 0, 1, 4, 5) + __builtin_shufflevector(p, q, 2, 3, 6, 7);
}

// Zeros that start at a cache line.
class Doubles {
    std::vector<double> room;

public:
    double* data;
    explicit Doubles(size_t count) : room(count + 8) {
        data = room.data() + -(reinterpret_cast<uintptr_t>(room.data()) / sizeof(double)) % 8;
    }
    Doubles(const Doubles&) = delete;
    double& operator[](size_t i) const { return data[i]; }
};
