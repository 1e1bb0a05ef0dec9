// What writing and reading bit planes share. The layout is in docs/format.md.
#pragma once

#include <bit>
#include <cmath>

#include "dispatch.hpp"
#include "tiles/tile.hpp"

namespace planes {

constexpr u8 ID = 20;
constexpr size_t PLANES = 32;
constexpr size_t BAND_PAGES = PLANES + 2;  // the kept cells, the planes, the mends
constexpr size_t BLOCK = 256, BLOCK_BYTES = BLOCK / 8;

typedef u64 Word __attribute__((vector_size(BLOCK_BYTES)));

template <class T>
using BitsOf = std::conditional_t<sizeof(T) == 4, u32, u64>;

inline size_t blocks_of(size_t cells) { return (cells + BLOCK - 1) / BLOCK; }

// In each of the 32 bytes, exchanges bit k of word b with bit b of word k. That turns eight planes of a block
// into a byte for each of its cells, and back.
[[gnu::always_inline]] inline void transpose(Word (&w)[8]) {
    constexpr u64 masks[] = {0x5555555555555555, 0x3333333333333333, 0x0f0f0f0f0f0f0f0f};
#pragma GCC unroll 3
    for (int stage = 0; stage < 3; ++stage) {
        int apart = 1 << stage;
#pragma GCC unroll 8
        for (int b = 0; b < 8; ++b) {
            if (b & apart) continue;
            Word moved = ((w[b] >> apart) ^ w[b + apart]) & masks[stage];
            w[b + apart] ^= moved;
            w[b] ^= moved << apart;
        }
    }
}

// A cell is low + code * step. Steps have 20 significant bits, so that the product is exact, and every
// processor gives the same value whether or not it fuses the addition.
inline double step_between(double low, double high) {
    u64 bits = std::bit_cast<u64>((high - low) / 4294967295.0);
    return high > low ? std::bit_cast<double>((bits | ((u64(1) << 33) - 1)) + 1) : 0;
}

// Each column's low and step, repeated so that a block starting at any column finds its own side by side.
struct Scales {
    std::vector<double> low, step;

    // `ends` has the columns' least values, and then their greatest.
    template <class T>
    void fit(const u8* ends, size_t cols) {
        low.resize(cols + BLOCK), step.resize(cols + BLOCK);
        vectorized([=, low = low.data(), step = step.data()] {
            for (size_t j = 0; j < cols; ++j) {
                low[j] = load<T>(ends + j * sizeof(T));
                step[j] = step_between(low[j], load<T>(ends + (cols + j) * sizeof(T)));
            }
        });
        for (size_t j = cols; j < cols + BLOCK; ++j) low[j] = low[j - cols], step[j] = step[j - cols];
    }
};

}  // namespace planes
