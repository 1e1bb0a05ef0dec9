// Choosing a Huffman code for a column of bytes, and writing the column in it.
#pragma once

#include "storage/entropy/output.hpp"

namespace entropy {

struct Histogram {
    u32 counts[256];
    u8 least, most, commonest;
    Histogram(const u8* values, size_t count);
};

// A code for the high bits of each value less the least. The low bits are left as they are: where the counts
// change smoothly that costs next to nothing, and the code's table and tree are much smaller.
struct Huffman {
    int low_bits = 0;
    size_t bytes = SIZE_MAX;  // an estimate, with the table

    Huffman(const Histogram& histogram, size_t count);
    size_t symbols() const { return ((histogram_.most - histogram_.least) >> low_bits) + 1; }
    void find_lengths(u8* lengths) const;
    void write(const u8* lengths, const u8* values, size_t count, Output& out) const;

private:
    const Histogram& histogram_;
};

}  // namespace entropy
