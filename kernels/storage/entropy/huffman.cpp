#include "storage/entropy/huffman.hpp"

#include <bit>

#include "dispatch.hpp"
#include "storage/entropy/bytes.hpp"

namespace entropy {
namespace {

// What a code costs besides its entropy, in bits.
constexpr float TABLE = 56, EACH_SYMBOL = 3, EACH_GAP = 0.7f;
constexpr float EACH_LEVEL = 0.03f;  // for each value and bit of the table's size: the time to decode

// To within 0.005, and 0 for 1.
inline float rough_log2(float x) {
    int bits = std::bit_cast<int>(x);
    float fraction = float(bits & 0x7FFFFF) * 0x1p-23f;
    return float((bits >> 23) - 127) + fraction + fraction * (1 - fraction) * (0.4229f - 0.1592f * fraction);
}

void write_branch(const Code& code, size_t first, size_t stop, int known, const u8* ranks, size_t count,
                  Output& out) {
    if (code.flat(first, stop)) {
        int bits = code.lengths[first] - known;
        return pack(ranks, count, u8(first), bits, out.grow(bytes_for(count * bits)));
    }
    size_t middle = code.middle(first, stop);
    Scratch<u8> mask(bytes_for(count)), side(count);
    mark(ranks, count, u8(middle), mask);
    out.put(mask, bytes_for(count));
    size_t ones = count_marked(mask, count);
    if (middle - first > 1) {
        select(ranks, count, mask, false, side);
        write_branch(code, first, middle, known + 1, side, count - ones, out);
    }
    select(ranks, count, mask, true, side);
    write_branch(code, middle, stop, known + 1, side, ones, out);
}

}  // namespace

Histogram::Histogram(const u8* values, size_t count) {
    // Several tables, since an increment must wait for the last one of the same count.
    constexpr size_t WAYS = 4;
    u32 partial[WAYS][256] = {};
    size_t i = 0;
    for (; i + 8 <= count; i += 8) {
        u32 low = load<u32>(values + i), high = load<u32>(values + i + 4);
        for (size_t k = 0; k < WAYS; k++) partial[k][low >> 8 * k & 255]++;
        for (size_t k = 0; k < WAYS; k++) partial[k][high >> 8 * k & 255]++;
    }
    for (; i < count; i++) partial[0][values[i]]++;
    vectorized([&, counts = counts] {
        u32 top = 0, low = 0, high = 0;
        for (u32 value = 0; value < 256; value++) {
            u32 sum = 0;
            for (size_t k = 0; k < WAYS; k++) sum += partial[k][value];
            u32 present = -u32(sum > 0);
            counts[value] = sum;
            top = std::max(top, sum << 8 | value);
            low = std::max(low, (255 - value) & present), high = std::max(high, value & present);
        }
        least = u8(255 - low), most = u8(high), commonest = u8(top);
    });
}

Huffman::Huffman(const Histogram& histogram, size_t count) : histogram_(histogram) {
    int counts[256 + 8] = {}, size = histogram.most - histogram.least + 1;
    std::copy_n(histogram.counts + histogram.least, size, counts);
    float best = INFINITY, total = float(count), log_total = rough_log2(total);
    for (int shift = 0; size > 2; shift++) {
        int bits, present;
        vectorized([&, size, log_total] {
            int sum = 0, found = 0;
            for (int i = 0; i < (size + 7) / 8 * 8; i++) {
                float each = float(counts[i]), length = log_total - rough_log2(each);
                sum += std::max(int(each * length + 0.5f), counts[i]), found += counts[i] > 0;
            }
            bits = sum, present = found;
        });
        float cost = bits + total * shift + TABLE + EACH_SYMBOL * present + EACH_GAP * size;
        float priced = cost + total * EACH_LEVEL * rough_log2(float(present));
        if (priced < best) best = priced, low_bits = shift, bytes = size_t(cost / 8);
        int half = (size + 1) / 2;
        for (int i = 0; i < half; i++) counts[i] = counts[2 * i] + counts[2 * i + 1];
        std::fill(counts + half, counts + size, 0);
        size = half;
    }
}

void Huffman::find_lengths(u8* lengths) const {
    u32 counts[256] = {}, leaves[256];
    for (int value = histogram_.least; value <= histogram_.most; value++)
        counts[(value - histogram_.least) >> low_bits] += histogram_.counts[value];
    size_t size = 0;
    for (size_t symbol = 0; symbol < symbols(); symbol++) {
        lengths[symbol] = 0;
        leaves[size] = counts[symbol] << 8 | u32(symbol);
        size += counts[symbol] > 0;
    }
    std::sort(leaves, leaves + size);
    // Joined nodes come out in order of weight, so the lightest node heads one of two queues.
    u32 weights[512];
    u16 parents[512];
    for (size_t i = 0; i < size; i++) weights[i] = leaves[i] >> 8;
    for (size_t leaf = 0, joined = size, next = size; next < 2 * size - 1; next++) {
        weights[next] = 0;
        for (int child = 0; child < 2; child++) {
            bool take_leaf = leaf < size && (joined == next || weights[leaf] <= weights[joined]);
            size_t node = take_leaf ? leaf++ : joined++;
            weights[next] += weights[node], parents[node] = u16(next);
        }
    }
    u8 depths[512];
    depths[2 * size - 2] = 0;
    for (size_t node = 2 * size - 2; node--;) depths[node] = depths[parents[node]] + 1;
    for (size_t i = 0; i < size; i++) lengths[leaves[i] & 255] = depths[i];
}

void Huffman::write(const u8* lengths, const u8* values, size_t count, Output& out) const {
    Code code(lengths, symbols());
    u8 rank_of[256], table[256] = {}, least = histogram_.least, most = histogram_.most;
    for (size_t rank = 0; rank < code.size; rank++) rank_of[code.symbols[rank]] = u8(rank);
    for (int value = least; value <= most; value++)
        if (histogram_.counts[value]) table[value] = rank_of[(value - least) >> low_bits];
    Scratch<u8> ranks(count);
    translate(values, count, table, least, most, ranks);
    write_branch(code, 0, code.size, 0, ranks, count, out);
    if (low_bits) pack(values, count, least, low_bits, out.grow(bytes_for(count * low_bits)));
}

}  // namespace entropy
