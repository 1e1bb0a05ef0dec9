// Writing TOC pages. kernels/tiles/dense/toc.cpp describes them.
#include <bit>

#include "model/selection.hpp"

namespace {

// An open-addressed map from words to positive numbers.
class Numbering {
    struct Entry {
        u64 key;
        u32 number;
    };
    std::vector<Entry> entries = std::vector<Entry>(256);
    size_t used = 0;

    Entry& slot(u64 key) {
        size_t at = (key ^ key >> 29) * 0x9E3779B97F4A7C15ull >> (64 - std::countr_zero(entries.size()));
        while (entries[at].number && entries[at].key != key) at = (at + 1) & (entries.size() - 1);
        return entries[at];
    }

    void grow() {
        std::vector<Entry> old(2 * entries.size());
        old.swap(entries);
        for (const Entry& entry : old)
            if (entry.number) slot(entry.key) = entry;
    }

public:
    // The key's number, which becomes `fresh` if it had none.
    u32 find_or_add(u64 key, u32 fresh) {
        Entry& entry = slot(key);
        if (entry.number) return entry.number;
        entry = {key, fresh};
        if (2 * ++used > entries.size()) grow();
        return fresh;
    }
    // Counts from 1, in order of appearance.
    u32 number(u64 key) { return find_or_add(key, used + 1); }
    void clear() {
        std::ranges::fill(entries, Entry{});
        used = 0;
    }
};

u64 both(u64 high, u32 low) { return high << 32 | low; }

class Encoder {
    size_t item;
    Numbering distinct, halves, pairs, trie;
    std::vector<u32> columns, places, lengths, codes, cells;

    void append(u32 number, size_t width) {
        for (size_t i = 0; i < width; ++i) data.push_back(u8(number >> 8 * i));
    }

    // Lists each row's pairs in `cells`, and how many it has in `lengths`.
    void number_pairs(const u8* corner, size_t rows, size_t cols, size_t pitch) {
        with_item_size(item, [&](auto size) {
            for (size_t i = 0; i < rows; ++i) {
                size_t before = cells.size();
                for (size_t j = 0; j < cols; ++j) {
                    const u8* value = corner + i * pitch + j * size;
                    u64 words[2] = {};
                    std::memcpy(words, value, size);
                    if (words[0] | words[1]) add_pair(j, value, words);
                }
                lengths.push_back(cells.size() - before);
            }
        });
    }

    [[gnu::noinline]] void add_pair(size_t column, const u8* value, const u64* words) {
        u32 place =
            distinct.number(item > 8 ? both(halves.number(words[0]), halves.number(words[1])) : words[0]);
        if (place * item == values.size()) values.insert(values.end(), value, value + item);
        cells.push_back(pairs.number(both(column, place)));
        if (cells.back() <= columns.size()) return;
        columns.push_back(column);
        places.push_back(place);
    }

    // Turns `cells` into `codes` by longest matches, and `lengths` into counts of codes.
    void match() {
        size_t at = 0;
        for (u32& length : lengths) {
            size_t end = at + length, before = codes.size();
            while (at < end) {
                u32 node = cells[at++], fresh = columns.size() + 1 + codes.size();
                for (u32 child; at < end && (child = trie.find_or_add(both(node, cells[at]), fresh)) != fresh;
                     ++at)
                    node = child;
                codes.push_back(node);
            }
            length = codes.size() - before;
        }
    }

public:
    std::vector<u8> values, data;

    explicit Encoder(size_t item) : item(item), values(item) {}

    void add_page(const u8* corner, size_t rows, size_t cols, size_t pitch) {
        for (auto* list : {&columns, &places, &lengths, &codes, &cells}) list->clear();
        pairs.clear();
        trie.clear();
        number_pairs(corner, rows, cols, pitch);
        match();
        append(columns.size(), 4);
        append(codes.size(), 4);
        size_t widths = data.size();
        append(0, 4);
        for (const auto* list : {&columns, &places, &lengths, &codes}) {
            u32 bits = 1;
            for (u32 number : *list) bits |= number;
            size_t width = data[widths++] = (std::bit_width(bits) + 7) / 8;
            for (u32 number : *list) append(number, width);
        }
        append(0, 3);
    }
};

// The values, the pages, and their bounds; or None as soon as they are no smaller than the matrix.
nb::object encode_toc(Span<const u8> matrix, size_t item, size_t cols, size_t page_rows, size_t page_cols) {
    require(item && item <= 16 && cols && cols <= matrix.size && page_rows && page_cols, "bad page shape");
    size_t pitch = cols * item, rows = matrix.size / pitch;
    require(rows * pitch == matrix.size && rows * cols <= 1 << 30, "lengths differ");
    Encoder encoder(item);
    std::vector<i64> bounds{0};
    auto pays = [&] { return encoder.values.size() + encoder.data.size() < matrix.size; };
    {
        nb::gil_scoped_release unlocked;
        for (size_t row = 0; row < rows && pays(); row += page_rows)
            for (size_t col = 0; col < cols && pays(); col += page_cols) {
                encoder.add_page(matrix.data + row * pitch + col * item, std::min(page_rows, rows - row),
                                 std::min(page_cols, cols - col), pitch);
                bounds.push_back(encoder.data.size());
            }
    }
    if (!pays()) return nb::none();
    return nb::make_tuple(as_bytes(encoder.values), as_bytes(encoder.data), as_bytes(bounds));
}

}  // namespace

KERNELS(m) { m.def("encode_toc", encode_toc, "matrix"_a, "item"_a, "cols"_a, "page_rows"_a, "page_cols"_a); }
