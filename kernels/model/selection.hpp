// Which cells a read asks for, and where each goes in the result. Built by arraystore/model/selection.py.
#pragma once

#include <array>

#include "binding.hpp"

constexpr size_t MAX_RANK = 32;

// Positions [begin, end) along an axis of a selection.
struct Positions {
    i64 begin, end;
    i64 size() const { return end - begin; }
};

// Ascending indices: a range, or a sorted list that may repeat.
struct Axis {
    i64 start, step, count, stride;
    const i64* index;   // null for a range
    const i64* places;  // where each position goes in the result; null if it stays
    // If not null, walks of dense pages take only these ascending runs of positions: patches hide the rest.
    Span<const Positions> runs = {};

    i64 at(i64 position) const { return index ? index[position] : start + position * step; }
    i64 out(i64 position) const { return (places ? places[position] : position) * stride; }
    bool consecutive() const { return !index && step == 1; }

    // The first position whose index is at least `bound`.
    i64 lower(i64 bound) const {
        if (index) return std::lower_bound(index, index + count, bound) - index;
        if (bound <= start) return 0;
        return std::min(count, step == 1 ? bound - start : (bound - start - 1) / step + 1);
    }
    Positions within(i64 lo, i64 hi) const {
        i64 begin = lower(lo);
        if (index && (begin == count || index[begin] >= hi)) return {begin, begin};
        return {begin, std::max(begin, lower(hi))};
    }
};

// Cells lo[a] <= index < hi[a] on each axis a. Stored as the lows, then the highs.
struct Box {
    const i64 *lo, *hi;
    Box(const i64* bounds, size_t rank) : lo(bounds), hi(bounds + rank) {}
};

// Either the outer product of its axes, or a list of points in lexicographic order.
// For points, every axis lists one coordinate of each, and only the first axis is sorted.
struct Selection {
    size_t rank;
    bool points;
    std::array<Axis, MAX_RANK> axes;

    // `packed` is rank, points, six numbers for each axis, and then the lists those refer to.
    // The first axis's runs, if it has any, come last, and twice their number is added to `points`.
    explicit Selection(Span<const i64> packed) {
        require(packed.size >= 2, "bad selection");
        rank = packed[0];
        points = packed[1] & 1;
        require(rank >= 1 && rank <= MAX_RANK && packed.size >= 2 + 6 * rank, "bad selection");
        for (size_t a = 0; a < rank; ++a) {
            const i64* spec = packed.data + 2 + 6 * a;
            auto list = [&](i64 offset) -> const i64* {
                require(!offset || fits(offset, spec[2], packed.size), "bad selection");
                return offset ? packed.data + offset : nullptr;
            };
            axes[a] = {spec[0], spec[1], spec[2], spec[3], list(spec[4]), list(spec[5])};
            require(spec[0] >= 0 && spec[1] >= 1 && spec[2] >= 0, "bad selection");
            require(!points || (axes[a].index && spec[2] == axes[0].count), "bad selection");
        }
        if (size_t numbers = packed[1] - points) {
            require(!points && numbers <= packed.size, "bad selection");
            axes[0].runs = {reinterpret_cast<const Positions*>(packed.end() - numbers), numbers / 2};
        }
    }

    // Whether a point lies in `box` on every axis but the first.
    bool point_in(const Box& box, i64 position) const {
        for (size_t a = 1; a < rank; ++a)
            if (axes[a].index[position] < box.lo[a] || axes[a].index[position] >= box.hi[a]) return false;
        return true;
    }

    bool touches(const Box& box) const {
        if (points) {
            for (i64 p = axes[0].lower(box.lo[0]); p < axes[0].count && axes[0].index[p] < box.hi[0]; ++p)
                if (point_in(box, p)) return true;
            return false;
        }
        for (size_t a = 0; a < rank; ++a) {
            i64 first = axes[a].lower(box.lo[a]);
            if (first == axes[a].count || axes[a].at(first) >= box.hi[a]) return false;
        }
        return true;
    }

    // How many selected cells lie in `box`. It wraps for selections too large to read.
    u64 count_in(const Box& box) const {
        Positions rows = axes[0].within(box.lo[0], box.hi[0]);
        u64 count = points ? 0 : rows.size();
        if (points)
            for (i64 p = rows.begin; p < rows.end; ++p) count += point_in(box, p);
        else
            for (size_t a = 1; a < rank; ++a) count *= axes[a].within(box.lo[a], box.hi[a]).size();
        return count;
    }
};

// The flat result of a read, in items of `item` bytes.
struct Result {
    u8* data;
    size_t item, size;

    Result(Span<u8> bytes, size_t item) : data(bytes.data), item(item), size(item ? bytes.size / item : 0) {
        require(item >= 1 && item <= 16 && !(item & (item - 1)), "bad item size");
    }
    u8* at(i64 offset, u64 extent = 1) const {
        require(fits(offset, extent, size), "a cell falls outside the result");
        return data + offset * item;
    }
};

// Calls f with the item size as a compile-time constant, so that copies of one item inline.
template <class F>
void with_item_size(size_t item, F&& f) {
    switch (item) {
        case 1: return f(std::integral_constant<size_t, 1>());
        case 2: return f(std::integral_constant<size_t, 2>());
        case 4: return f(std::integral_constant<size_t, 4>());
        case 8: return f(std::integral_constant<size_t, 8>());
        case 16: return f(std::integral_constant<size_t, 16>());
    }
    fail("bad item size");
}
