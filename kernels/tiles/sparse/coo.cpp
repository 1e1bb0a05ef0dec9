// Coordinate pages: the cell count, a sorted flag, each axis's offsets from the page's box, and the values.
// In a sorted page the first axis may instead be steps from every 16th cell, which still finds any cell
// directly.
#include <bit>
#include <optional>

#include "dispatch.hpp"
#include "tiles/tile.hpp"

namespace {

constexpr size_t ANCHORED = 16;  // cells that share an anchor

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
        void decode(size_t first, size_t n, i64* __restrict out) const {
            auto widen = [=, from = data + first * width, base = base](auto narrow) {
                vectorized([=] {
                    for (size_t i = 0; i < n; ++i)
                        out[i] = base + load<decltype(narrow)>(from + i * sizeof(narrow));
                });
            };
            if (n >= 16 && width == 1) return widen(u8());
            if (n >= 16 && width == 2) return widen(u16());
            Offsets offsets = *this;
            for (size_t i = 0; i < n; ++i) out[i] = offsets[first + i];
        }
    };
    size_t rank, item;
    Offsets axes[MAX_RANK], anchors;
    bool anchored = false;
    const u8* values = nullptr;

public:
    explicit Coo(const Tile& tile) : rank(tile.cols), item(tile.item) {}

    void open(Bytes page, const Box& box) override {
        count = page.get<u32>(0);
        size_t at = 8, order = page.get<u16>(4), step_width = page.get<u16>(6);
        require(order <= 1 && step_width < 8, "bad page header");
        sorted = order, anchored = step_width;
        auto take = [&](size_t n, size_t width, i64 base) {
            return Offsets{page.part((at += n * width) - n * width, n * width).data, width, u64(base),
                           width ? ~u64(0) : 0};
        };
        if (anchored) {
            anchors = take((count + ANCHORED - 1) / ANCHORED, width_for(box.lo[0], box.hi[0]), box.lo[0]);
            axes[0] = take(count, step_width, 0);
        }
        for (size_t a = anchored; a < rank; ++a)
            axes[a] = take(count, width_for(box.lo[a], box.hi[a]), box.lo[a]);
        values = page.part(at, count * item).data;
    }

    i64 coordinate(size_t axis, size_t cell) override {
        return u64(axes[axis][cell]) + (anchored && !axis ? anchors[cell / ANCHORED] : 0);
    }

    const u8* decode(size_t first, size_t cells, i64* coords, size_t pitch) override {
        for (size_t a = 0; a < rank; ++a) axes[a].decode(first, cells, coords + a * pitch);
        if (anchored) {
            Offsets offsets = anchors;
            for (size_t i = 0; i < cells;) {
                size_t group = (first + i) / ANCHORED, stop = std::min(cells, (group + 1) * ANCHORED - first);
                for (u64 anchor = offsets[group]; i < stop; ++i) coords[i] = coords[i] + anchor;
            }
        }
        return values + first * item;
    }
};

const bool added = Readers<SparseReader>::add<Coo>(3);

// The bytes in a step from an anchor, for ascending coordinates, or 0 if plain offsets of `width` are as
// small.
size_t step_width_for(const i64* coords, size_t n, size_t width) {
    i64 longest = 1;
    for (size_t i = 0; i < n; i += ANCHORED)
        longest = std::max(longest, coords[std::min(i + ANCHORED, n) - 1] - coords[i]);
    size_t narrow = width_for(0, longest + 1);
    return n * narrow + (n + ANCHORED - 1) / ANCHORED * width < n * width ? narrow : 0;
}

// Encodes cells [cuts[i], cuts[i + 1]) as page i. Returns the pages, and fills in their boxes and ends.
nb::bytes encode_coo(Span<const i64> coords, Span<const u8> values, size_t item, Span<const i64> cuts,
                     Span<i64> boxes, Span<i64> bounds) {
    require(item && values.size >= item && cuts.size >= 2 && bounds.size == cuts.size, "lengths differ");
    size_t total = values.size / item, rank = coords.size / total, pages = cuts.size - 1;
    require(coords.size == rank * total && boxes.size == pages * 2 * rank, "lengths differ");
    std::vector<u8> data;
    bounds[0] = 0;
    std::optional<nb::gil_scoped_release> unlocked;
    if (pages > 1) unlocked.emplace();  // taking the lock back can cost more than one page does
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
            const i64* from = axis(a);
            if (size_t narrow = sorted && !a ? step_width_for(from, n, width) : 0) {
                store(&data[at - 2], u16(narrow));
                for (size_t i = 0; i < n; i += ANCHORED, at += width) store(&data[at], u64(from[i] - lo));
                for (size_t i = 0; i < n; ++i, at += narrow)
                    store(&data[at], u64(from[i] - from[i - i % ANCHORED]));
            } else {
                for (size_t i = 0; i < n; ++i, at += width) store(&data[at], u64(from[i] - lo));
            }
        }
        std::memcpy(&data[at], values.data + first * item, n * item);
        data.resize(bounds[p + 1] = at + n * item);
    }
    unlocked.reset();
    return as_bytes(data);
}

}  // namespace

KERNELS(m) {
    m.def("encode_coo", encode_coo, "coords"_a, "values"_a, "item"_a, "cuts"_a, "boxes"_a, "bounds"_a);
}
