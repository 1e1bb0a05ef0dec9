#include "storage/entropy/format.hpp"

#include <numeric>

namespace entropy {
namespace {

thread_local struct {
    std::vector<std::vector<u8>> buffers;
    size_t used = 0;
} stack;

// Copies `count` runs of `size` bytes. The usual sizes are constants, which makes each run one move.
void copy_runs(const u8* from, size_t from_step, u8* to, size_t to_step, size_t size, size_t count) {
    auto copy = [=](auto bytes) {
#pragma GCC unroll 4
        for (size_t i = 0; i < count; i++) std::memcpy(to + i * to_step, from + i * from_step, bytes);
    };
    if (from_step == to_step) return void(std::memcpy(to, from, size * count));
    switch (size) {
        case 1: return copy(std::integral_constant<size_t, 1>());
        case 2: return copy(std::integral_constant<size_t, 2>());
        case 4: return copy(std::integral_constant<size_t, 4>());
        case 8: return copy(std::integral_constant<size_t, 8>());
        case 16: return copy(std::integral_constant<size_t, 16>());
        case 32: return copy(std::integral_constant<size_t, 32>());
        case 64: return copy(std::integral_constant<size_t, 64>());
        default: return copy(size);
    }
}

}  // namespace

void* push_scratch(size_t bytes) {
    auto& [buffers, used] = stack;
    if (used == buffers.size()) buffers.emplace_back();
#ifdef ARRAYSTORE_SANITIZE
    buffers[used].clear();  // a buffer of the exact size shows any overrun
#endif
    if (buffers[used].size() < bytes) buffers[used] = std::vector<u8>(bytes);
    return buffers[used++].data();
}

void pop_scratch() { stack.used--; }

Section::Section(size_t lanes, std::vector<u8> field_widths)
    : groups(0), lanes(lanes), widths(std::move(field_widths)), starts(widths.size() + 1) {
    require(lanes && lanes <= MOST_ROWS && !widths.empty() && widths.size() <= MOST_FIELDS,
            "a section has too few or too many lanes or fields");
    for (size_t i = 0; i < widths.size(); i++) {
        size_t width = widths[i];
        require(width == 1 || width == 2 || width == 4 || width == 8, "a field has 1, 2, 4 or 8 bytes");
        starts[i + 1] = starts[i] + lanes * width;
    }
}

void Section::gather(const u8* section, size_t field, void* column) const {
    size_t run = lanes * widths[field];
    copy_runs(section + starts[field], starts.back(), static_cast<u8*>(column), run, run, groups);
}

void Section::scatter(const void* column, size_t field, u8* section) const {
    size_t run = lanes * widths[field];
    copy_runs(static_cast<const u8*>(column), run, section + starts[field], starts.back(), run, groups);
}

void Section::slots(const u8* section, size_t field, u16* out) const {
    with_width(widths[field], [&]<class T>(T) {
        Scratch<T> keys(rows());
        gather(section, field, keys);
        std::transform(keys.data, keys.data + rows(), out, slot_of);
    });
}

Code::Code(const u8* given, size_t count) {
    u8 present[256];
    size_t found = 0;
    for (size_t i = 0; i < count; i++) present[found] = u8(i), found += given[i] != 0;
    size = found;
    u16 places[LONGEST_CODE + 2] = {};
    for (size_t k = 0; k < found; k++) {
        require(given[present[k]] <= LONGEST_CODE, "a Huffman code is too long");
        places[given[present[k]] + 1]++;
    }
    std::partial_sum(places, places + LONGEST_CODE + 1, places);
    for (size_t k = 0; k < found; k++) {
        u8 length = given[present[k]];
        size_t rank = places[length]++;
        symbols[rank] = present[k], lengths[rank] = length;
    }
    u32 next = starts[0] = 0;
    for (size_t rank = 0; rank < found; rank++)
        starts[rank + 1] = next += 1u << (LONGEST_CODE - lengths[rank]);
    require(next == 1u << LONGEST_CODE, "a Huffman code is not complete");
}

}  // namespace entropy
