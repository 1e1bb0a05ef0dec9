// What the entropy codec's two directions share. docs/format.md gives the bytes.
//
// A block is cut into sections, a section into fields, and each field is stored as a column: a small tree of
// forms, in which each form leaves simpler columns to the ones below it. Nothing is decoded a bit at a time.
// Even a Huffman code is stored as one mask for each branch of its tree, so that it decodes by vector merges.
#pragma once

#include <bit>

#include "binding.hpp"

namespace entropy {

constexpr u16 ID = 5;                  // in a reference
constexpr size_t MOST_ROWS = 1 << 15;  // in a section
constexpr size_t SECTION_BYTES =
    1 << 17;  // that the encoder puts in one field, so that the scratch stays in cache
constexpr size_t MOST_FIELDS = 1 << 12;
constexpr int MOST_DEPTH = 12;    // of columns within columns
constexpr int LONGEST_CODE = 24;  // `MOST_ROWS` symbols cannot make a longer one
constexpr size_t SLACK = 64;      // vector loops may read and write so many bytes past the end of a column

// The high four bits of a column's first byte. The low four are a parameter.
enum class Form : u8 { constant, packed, huffman, planes, delta, common, repeat, follow, decimal, single };

enum class MaskForm : u8 { bits, ones, zeros, edges };

// Added to differences, so that small ones of either sign differ only in their lowest byte.
template <class T>
constexpr T BIAS = T(0x8080808080808080);

constexpr size_t SLOTS = 1 << 12;
inline u16 slot_of(u64 key) { return u16(key * 0x9E3779B97F4A7C15 >> 52); }

// Float64 values as integers over a power of ten. Those that were once float32 are `single`.
struct Decimals {
    int places;
    bool single;
    double scale = 1;
    Decimals(int places, bool single) : places(places), single(single) {
        for (int k = 0; k < places; k++) scale *= 10;
    }
    u64 bits_of(i64 whole) const {
        double value = double(whole) / scale;
        return std::bit_cast<u64>(single ? double(float(value)) : value);
    }
    i64 nearest(u64 bits) const {  // or 0 if there is none
        double product = std::bit_cast<double>(bits) * scale;
        return std::abs(product) < 0x1p51 ? i64(product + std::copysign(0.5, product)) : 0;
    }
    u64 error(u64 bits) const { return bits - bits_of(nearest(bits)); }
};

inline size_t bytes_for(size_t bits) { return (bits + 7) / 8; }

// Calls `f` with a zero of the unsigned type of that width.
template <class F>
void with_width(size_t width, F f) {
    if (width == 1) f(u8());
    else if (width == 2) f(u16());
    else if (width == 4) f(u32());
    else f(u64());
}

void* push_scratch(size_t bytes);
void pop_scratch();

// Room for `count` items and the slack. Each thread keeps a stack of buffers, so a column allocates nothing.
template <class T>
struct Scratch {
    T* const data;
    explicit Scratch(size_t count) : data(static_cast<T*>(push_scratch(count * sizeof(T) + SLACK))) {}
    Scratch(const Scratch&) = delete;
    ~Scratch() { pop_scratch(); }
    operator T*() const { return data; }
};

// `groups` times over: `lanes` items of each field in turn.
struct Section {
    size_t groups, lanes;
    std::vector<u8> widths;
    std::vector<size_t> starts;  // of each field within a group, and then the group's size

    Section(size_t lanes, std::vector<u8> widths);
    size_t rows() const { return groups * lanes; }
    size_t bytes() const { return groups * starts.back(); }
    void gather(const u8* section, size_t field, void* column) const;
    void scatter(const void* column, size_t field, u8* section) const;
    void slots(const u8* section, size_t field, u16* out) const;  // `slot_of` each of the field's items
};

// A canonical Huffman code. A symbol's rank is its place in the order of the codes.
struct Code {
    size_t size = 0;
    u8 symbols[256] = {}, lengths[256];  // by rank
    u32 starts[257];                     // each rank's code, padded with zeros to `LONGEST_CODE` bits

    // Symbol i has a code of `lengths[i]` bits, or none if that is 0.
    Code(const u8* lengths, size_t count);
    // Whether the ranks [first, stop), which share a prefix, are told apart by a fixed number of bits.
    bool flat(size_t first, size_t stop) const { return lengths[first] == lengths[stop - 1]; }
    // The first of them whose next bit is 1.
    size_t middle(size_t first, size_t stop) const {
        return std::lower_bound(starts + first, starts + stop, (starts[first] + starts[stop]) / 2) - starts;
    }
};

}  // namespace entropy
