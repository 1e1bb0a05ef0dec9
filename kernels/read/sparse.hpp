// Walking the selected cells of a sparse page.
#pragma once

#include "tiles/sparse/search.hpp"

// Whether the selection has every index of the box on this axis.
inline bool takes_all(const Axis& axis, i64 lo, i64 hi) {
    return axis.consecutive() && axis.within(lo, hi).size() == hi - lo;
}

// In a sorted page, the first cell in (begin, end) that is not in `row`, or else `end`.
inline size_t end_of_row(SparseReader& reader, i64 row, size_t begin, size_t end) {
    size_t step = 1;
    for (; step < end - begin && reader.coordinate(0, begin + step) == row; step *= 4) begin += step;
    return lower_cell(reader, 0, i64(u64(row) + 1), begin + 1, std::min(begin + step, end));
}

// Calls f(begin, end) for runs of the page's cells, and skips those that the first axis rules out where that
// is cheap.
template <class F>
void each_run(SparseReader& reader, const Box& box, const Axis& axis, F&& f) {
    if (!reader.sorted) return f(size_t(0), reader.count);
    Positions span = axis.within(box.lo[0], box.hi[0]);
    if (!span.size()) return;
    if (axis.consecutive() || size_t(span.size()) * 8 > reader.count) {
        size_t begin = lower_cell(reader, 0, axis.at(span.begin), 0, reader.count);
        return f(begin, lower_cell(reader, 0, axis.at(span.end - 1) + 1, begin, reader.count));
    }
    size_t end = 0;
    for (i64 p = span.begin; p < span.end && end < reader.count; ++p) {
        i64 row = axis.at(p);
        if (reader.coordinate(0, end) > row) continue;
        size_t begin = end = lower_cell(reader, 0, row, end, reader.count);
        if (begin < reader.count && reader.coordinate(0, begin) == row)
            f(begin, end = end_of_row(reader, row, begin, reader.count));
    }
}

// Calls f(coordinates, pitch, count, values) for cells [begin, end). If they may be `joined`, those that
// follow one another on the last axis come together, as the cells of an updated row do.
template <class F>
void each_line(SparseReader& reader, size_t begin, size_t end, size_t rank, size_t item, bool joined, F&& f) {
    i64 coords[MAX_RANK * CELL_CHUNK];
    joined = joined && reader.sorted;
    for (; begin < end; begin += CELL_CHUNK) {
        size_t n = std::min(CELL_CHUNK, end - begin);
        const u8* values = reader.decode(begin, n, coords, CELL_CHUNK);
        // Distinct, sorted cells leave no choice for those between two that follow.
        auto follows = [&](size_t i, size_t j) {
            const i64* last = coords + (rank - 1) * CELL_CHUNK;
            bool same = u64(last[j]) - u64(last[i]) == j - i;
            for (const i64* axis = coords; same && axis < last; axis += CELL_CHUNK) same = axis[i] == axis[j];
            return same;
        };
        for (size_t i = 0, last; i < n; i = last + 1) {
            last = i;
            if (joined && i + 1 < n && follows(i, i + 1))
                for (size_t step = CELL_CHUNK / 2; step; step /= 2)
                    if (last + step < n && follows(i, last + step)) last += step;
            f(coords + i, CELL_CHUNK, last + 1 - i, values + i * item);
        }
    }
}
