// Scaled pages: each column has codes of its own width, and eight rows of all the columns lie together.
// So a column decodes at vector speed, and one row is still only a few cache lines. See docs/format.md.
#pragma once

#include <bit>

#include "tiles/tile.hpp"

namespace scaled {

constexpr u8 ID = 19;
constexpr size_t GROUP_ROWS = 8;
constexpr int MAX_POWER = 18;
constexpr double MAX_WHOLE = 0x1p51;  // sums of two such integers are exact, and `ROUNDER` works on them
constexpr double ROUNDER = 0x1.8p52;  // adding it leaves the nearest integer in the low bits

enum class Form : u8 {
    decimal,  // (base + code * step) / 10^power
    single,   // the same, rounded to float32
    floats,   // the code is a float32 or a float64
    listed,   // every code is a position in the list
};

struct Head {
    Number number;
    u8 unused[3];
    u32 group_bytes;
};

// In the first two forms, codes below `listed` are positions in the list too: NaN, and other exceptions.
struct Column {
    u8 width;
    Form form;
    u8 power;
    u8 bits;     // of its greatest code, in the first two forms
    u32 offset;  // of its codes in a group
    u32 listed;
    u32 list;  // where its doubles start in the meta
    double base, step;
};
static_assert(sizeof(Head) == 8 && sizeof(Column) == 32);

constexpr std::array<double, MAX_POWER + 1> TENS = [] {
    std::array<double, MAX_POWER + 1> tens{1};
    for (int k = 1; k <= MAX_POWER; ++k) tens[k] = tens[k - 1] * 10;
    return tens;
}();

// The doubles that the meta must have from the start of a list. In the last form that is a power of two, so
// masking a code is enough to keep a damaged one inside.
inline u64 list_room(const Column& c) {
    return c.form == Form::listed ? std::bit_ceil(u64(c.listed)) : c.listed;
}

inline size_t groups_of(size_t rows) { return (rows + GROUP_ROWS - 1) / GROUP_ROWS; }

}  // namespace scaled
