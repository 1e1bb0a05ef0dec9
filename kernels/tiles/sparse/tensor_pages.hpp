// What the tensor kernels share: reading and writing pages, checks of coordinates, and numbers kept in byte
// planes.
#pragma once

#include <bit>

#include "tiles/tile.hpp"

constexpr size_t MAX_PAGE_CELLS = 1 << 16;

inline size_t bytes_for(u64 number) { return (std::bit_width(number) + 7) / 8; }

// Plane j holds byte j of each of `count` numbers, which a codec compresses far better than whole numbers.
inline void read_planes(const u8* planes, size_t width, size_t count, u64* out) {
    std::fill_n(out, count, 0);
    for (size_t j = 0; j < width; ++j)
        for (size_t i = 0; i < count; ++i) out[i] |= u64(planes[j * count + i]) << 8 * j;
}

inline bool all_inside(const i64* coords, size_t count, i64 lo, i64 hi) {
    u64 signs = lo | hi;
    for (size_t i = 0; i < count; ++i) signs |= (u64(coords[i]) - lo) | (u64(hi) - 1 - coords[i]);
    return !(signs >> 63);
}

inline void require_inside(const i64* coords, size_t count, i64 lo, i64 hi) {
    require(all_inside(coords, count, lo, hi), "a cell lies outside its page's box");
}

// A reader whose pages give their coordinates an axis at a time. `open` sets the box and the values.
class AxisReader : public SparseReader {
protected:
    size_t rank, item;
    const i64 *lo = nullptr, *hi = nullptr;
    const u8* values = nullptr;

    explicit AxisReader(const Tile& tile) : rank(tile.cols), item(tile.item) {}
    virtual void decode_axis(size_t axis, size_t first, size_t cells, i64* out) = 0;

public:
    i64 coordinate(size_t axis, size_t cell) final {
        i64 index;
        decode_axis(axis, cell, 1, &index);
        return index;
    }

    const u8* decode(size_t first, size_t cells, i64* coords, size_t pitch) final {
        for (size_t a = 0; a < rank; ++a) decode_axis(a, first, cells, coords + a * pitch);
        return values + first * item;
    }
};

// One page as it is written.
struct PageWriter {
    std::vector<u8>& data;
    const i64* coords;
    size_t pitch, rank, count;
    Box box;

    const i64* axis(size_t a) const { return coords + a * pitch; }
    u8* grow(size_t size) {
        data.resize(data.size() + size);
        return data.data() + data.size() - size;
    }
    template <class T>
    void put(T number) {
        store(grow(sizeof(T)), number);
    }
    template <class F>
    void put_planes(size_t width, size_t n, F number) {
        u8* planes = grow(width * n);
        for (size_t j = 0; j < width; ++j)
            for (size_t i = 0; i < n; ++i) planes[j * n + i] = u8(u64(number(i)) >> 8 * j);
    }
};

// Encodes cells [cuts[i], cuts[i + 1]) as page i: the count, what `indices` writes, and the values.
// Returns the pages, and fills in their boxes and ends.
template <class F>
nb::bytes write_pages(Span<const i64> coords, size_t rank, Span<const u8> values, size_t item,
                      Span<const i64> cuts, Span<i64> boxes, Span<i64> bounds, F&& indices) {
    require(item && cuts.size >= 2 && bounds.size == cuts.size, "lengths differ");
    size_t total = values.size / item, pages = cuts.size - 1;
    require(coords.size == rank * total && boxes.size == pages * 2 * rank, "lengths differ");
    std::vector<u8> data;
    {
        nb::gil_scoped_release unlocked;
        data.reserve(total * (rank + item));
        bounds[0] = 0;
        for (size_t p = 0; p < pages; ++p) {
            size_t first = cuts[p], n = cuts[p + 1] - cuts[p];
            require(n && n <= MAX_PAGE_CELLS && fits(first, n, total), "bad cuts");
            i64* box = boxes.data + 2 * p * rank;
            PageWriter page{data, coords.data + first, total, rank, n, Box(box, rank)};
            for (size_t a = 0; a < rank; ++a) {
                auto [least, greatest] = std::ranges::minmax(std::span(page.axis(a), n));
                require(least >= 0 && greatest < INT64_MAX, "a coordinate is out of range");
                box[a] = least;
                box[rank + a] = greatest + 1;
            }
            page.put(u32(n));
            indices(page);
            std::memcpy(page.grow(n * item), values.data + first * item, n * item);
            bounds[p + 1] = data.size();
        }
    }
    return as_bytes(data);
}
