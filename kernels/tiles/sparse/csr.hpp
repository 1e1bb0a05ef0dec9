// Pages of CSR, CSC and CSR-VI. A line is a row, or in CSC a column, and an index is a place along it.
// Lines are cut into units: up to 256 cells whose gaps all fit the page's gap width. A long gap starts a new
// unit, so loops over a unit have no branches, and an empty line has no unit, so it costs nothing.
#pragma once

#include <bit>

#include "tiles/tile.hpp"

constexpr u8 CSR = 8, CSC = 9, CSR_VI = 10;
constexpr size_t UNIT_CELLS = 256, MOST_PAGE_CELLS = 65535;

inline bool is_compressed(u8 encoding) { return encoding == CSR || encoding == CSC || encoding == CSR_VI; }
inline size_t offset_width(u64 length) { return (std::bit_width(length - 1) + 7) / 8; }
inline size_t code_width(u64 values) { return values <= 256 ? 1 : values <= 65536 ? 2 : 4; }

// Calls f with a value of the unsigned type of 1, 2 or 4 bytes.
template <class F>
[[gnu::always_inline]] inline decltype(auto) with_width(size_t width, F&& f) {
    if (width == 1) return f(u8());
    if (width == 2) return f(u16());
    return f(u32());
}

// Cells [begin, begin + size) of a page. `line` and `first` count from the page's box, and lie in it.
struct Unit {
    size_t begin, size;
    u64 line, first;
    const u8* gaps;  // size - 1 of them
};

// Opening a page takes constant time, so each unit and code is checked when it is used.
class CompressedPage {
    // The 8 bytes that end with an offset are always inside the page, which opens with 8 of its own.
    struct Offsets {
        const u8* data;
        size_t width;
        u64 operator[](size_t i) const {
            return width ? load<u64>(data + (i + 1) * width - 8) >> (64 - 8 * width) : 0;
        }
    };
    Offsets lines{}, firsts{};
    const u8 *ends = nullptr, *gaps = nullptr;

public:
    size_t major, item;  // the axis that numbers the lines, and the bytes in a value
    Bytes table;         // the distinct values, if cells hold codes
    size_t distinct, cell_width;
    size_t count = 0, units = 0, gap_width = 0;
    u64 line_lo = 0, line_span = 0, index_lo = 0, index_span = 0;
    const u8* cells = nullptr;  // values or codes

    explicit CompressedPage(const Tile& tile)
        : major(tile.encoding == CSC), item(tile.item), table(tile.meta), distinct(table.size / item),
          cell_width(distinct ? code_width(distinct) : item) {
        require(tile.sparse && tile.cols == 2, "a tile does not fit its array");
        require(table.size % item == 0 && (major || (tile.encoding == CSR_VI) == bool(distinct)),
                "bad table of values");
    }

    void open(Bytes page, const Box& box) {
        count = page.get<u16>(0), units = page.get<u16>(2), gap_width = page.get<u32>(4);
        require(units && units <= count && (gap_width == 1 || gap_width == 2 || gap_width == 4),
                "bad page header");
        for (size_t a = 0; a < 2; ++a) require(box.lo[a] >= 0 && box.hi[a] > box.lo[a], "bad page box");
        line_lo = box.lo[major], line_span = box.hi[major] - box.lo[major];
        index_lo = box.lo[1 - major], index_span = box.hi[1 - major] - box.lo[1 - major];
        size_t at = 8;
        auto take = [&](size_t size) { return page.part((at += size) - size, size).data; };
        ends = take(2 * units);
        lines = {take(units * offset_width(line_span)), offset_width(line_span)};
        firsts = {take(units * offset_width(index_span)), offset_width(index_span)};
        gaps = take((count - units) * gap_width);
        cells = take(count * cell_width);
        require(at == page.size && end(units - 1) == count, "a page's lengths do not add up");
    }

    size_t end(size_t u) const { return load<u16>(ends + 2 * u); }
    u64 line(size_t u) const { return lines[u]; }
    u64 first(size_t u) const { return firsts[u]; }

    [[gnu::always_inline]] Unit unit(size_t u) const {
        size_t begin = u ? end(u - 1) : 0, stop = end(u);
        u64 number = lines[u], first = firsts[u];
        require((stop - begin - 1 < UNIT_CELLS) & (begin >= u) & (stop + units <= count + u + 1) &
                    (number < line_span) & (first < index_span),
                "bad unit");
        return {begin, stop - begin, number, first, gaps + (begin - u) * gap_width};
    }

    // The first unit from `low` on for which `before` is false.
    template <class F>
    size_t search(size_t low, F&& before) const {
        for (size_t high = units; low < high;) {
            size_t middle = (low + high) / 2;
            if (before(middle)) low = middle + 1;
            else high = middle;
        }
        return low;
    }

    // Writes `base` plus the offset from the box of a unit's cells.
    // Gaps are never negative, so one check serves.
    template <class Index>
    [[gnu::always_inline]] void indices(const Unit& unit, u64 base, Index* __restrict out) const {
        u64 at = base + unit.first;
        const u8* from = unit.gaps;
        size_t n = unit.size - 1;
        *out++ = Index(at);
        with_width(gap_width, [&](auto gap) {
#pragma GCC unroll 4
            for (size_t i = 0; i < n; ++i) out[i] = Index(at += load<decltype(gap)>(from + i * sizeof(gap)));
        });
        require(at - base < index_span, "a cell lies outside its page's box");
    }

    void copy_values(size_t first, size_t n, u8* out) const;
};
