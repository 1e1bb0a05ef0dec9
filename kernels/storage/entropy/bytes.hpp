// Vector loops over columns of bytes, and over masks of one bit for each item.
// Each may read and write `SLACK` bytes past the end of any argument.
#pragma once

#include "storage/entropy/format.hpp"

namespace entropy {

// Keeps the low `bits` bits of each value less `base`. The last byte is padded with zeros.
void pack(const u8* values, size_t count, u8 base, int bits, u8* out);
void unpack(const u8* packed, size_t count, u8 base, int bits, u8* out);

// out[i] = table[values[i]], in place if need be. Values lie in [least, most].
void translate(const u8* values, size_t count, const u8* table, u8 least, u8 most, u8* out);

// Marks the values that are at least `least`. The mask is padded with zeros to a whole word.
void mark(const u8* values, size_t count, u8 least, u8* mask);
size_t count_marked(const u8* mask, size_t count);

// Copies out the values whose bit equals `bit`.
void select(const u8* values, size_t count, const u8* mask, bool bit, u8* out);
// Undoes that: takes the next of `ones` or of `zeros` for each bit. With `step` 0, `zeros` is one byte for
// all.
void merge(const u8* zeros, size_t step, const u8* ones, const u8* mask, size_t count, u8* out);
// The same between two constants.
void pick(u8 zero, u8 one, const u8* mask, size_t count, u8* out);

// Calls `f` with the position of each 1 among the first `count` bits.
template <class F>
void each_marked(const u8* mask, size_t count, F f) {
    for (size_t first = 0; first < count; first += 64) {
        u64 word = load<u64>(mask + first / 8);
        if (count - first < 64) word &= (u64(1) << (count - first)) - 1;
        for (; word; word &= word - 1) f(first + __builtin_ctzll(word));
    }
}

}  // namespace entropy
