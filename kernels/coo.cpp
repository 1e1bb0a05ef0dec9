// Coordinate pages: the cell count, a sorted flag, each axis's offsets from the page's box, and the values.
#include <bit>

#include "tile.hpp"

namespace {

// Offsets take the fewest whole bytes that the box's extent needs.
size_t width_for(i64 lo, i64 hi) { return (std::bit_width(u64(hi) - u64(lo) - 1) + 7) / 8; }

class Coo final : public SparseReader {
    struct Offsets {
        const u8* data;
        size_t width;
        u64 base, mask;
        // The 8 bytes that end with an offset are always inside the page, which opens with 8 of its own.
        i64 operator[](size_t i) const {
            return i64(base + (load<u64>(data + (i + 1) * width - 8) >> ((64 - 8 * width) & 63) & mask));
        }
    };
    size_t rank, item;
    Offsets axes[MAX_RANK];
    const u8* values = nullptr;

public:
    explicit Coo(const Tile& tile) : rank(tile.cols), item(tile.item) {}

    void open(Bytes page, const Box& box) override {
        count = page.get<u32>(0);
        sorted = page.get<u32>(4);
        size_t at = 8;
        for (size_t a = 0; a < rank; ++a) {
            size_t width = width_for(box.lo[a], box.hi[a]);
            axes[a] = {page.part(at, count * width).data, width, u64(box.lo[a]), width ? ~u64(0) : 0};
            at += count * width;
        }
        values = page.part(at, count * item).data;
    }

    i64 coordinate(size_t axis, size_t cell) override { return axes[axis][cell]; }

    const u8* decode(size_t first, size_t cells, i64* coords, size_t pitch) override {
        for (size_t a = 0; a < rank; ++a) {
            Offsets offsets = axes[a];
            for (size_t i = 0; i < cells; ++i) coords[a * pitch + i] = offsets[first + i];
        }
        return values + first * item;
    }
};

const bool added = Readers<SparseReader>::add<Coo>(3);

// Encodes cells [cuts[i], cuts[i + 1]) as page i. Returns the pages, and fills in their boxes and ends.
nb::bytes encode_coo(Span<const i64> coords, Span<const u8> values, size_t item, Span<const i64> cuts, Span<i64> boxes,
                     Span<i64> bounds) {
    require(item && values.size >= item && cuts.size >= 2 && bounds.size == cuts.size, "lengths differ");
    size_t total = values.size / item, rank = coords.size / total, pages = cuts.size - 1;
    require(coords.size == rank * total && boxes.size == pages * 2 * rank, "lengths differ");
    std::vector<u8> data;
    bounds[0] = 0;
    for (size_t p = 0; p < pages; ++p) {
        size_t first = cuts[p], n = cuts[p + 1] - cuts[p], at = data.size();
        require(n && fits(first, n, total), "bad cuts");
        auto axis = [&](size_t a) { return coords.data + a * total + first; };
        bool sorted = true;
        for (size_t i = 1; i < n && sorted; ++i) {
            size_t a = 0;
            while (a + 1 < rank && axis(a)[i] == axis(a)[i - 1]) ++a;
            sorted = axis(a)[i] > axis(a)[i - 1];
        }
        data.resize(at + 16 + n * (8 * rank + item));
        store(&data[at], u32(n));
        store(&data[at + 4], u32(sorted));
        at += 8;
        for (size_t a = 0; a < rank; ++a) {
            auto [least, greatest] = std::minmax_element(axis(a), axis(a) + n);
            i64 lo = boxes[2 * p * rank + a] = *least, hi = boxes[(2 * p + 1) * rank + a] = *greatest + 1;
            size_t width = width_for(lo, hi);
            for (size_t i = 0; i < n; ++i, at += width) store(&data[at], u64(axis(a)[i] - lo));
        }
        std::memcpy(&data[at], values.data + first * item, n * item);
        data.resize(bounds[p + 1] = at + n * item);
    }
    return as_bytes(data);
}

}  // namespace

KERNELS(m) { m.def("encode_coo", encode_coo); }
