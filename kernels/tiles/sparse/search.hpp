// Searching the open page of a sparse tile, whatever its encoding.
#pragma once

#include "tiles/tile.hpp"

constexpr size_t CELL_CHUNK = 256;

// The first cell in [begin, end) whose coordinate on `axis` is at least `bound`. They must ascend there.
inline size_t lower_cell(SparseReader& reader, size_t axis, i64 bound, size_t begin, size_t end) {
    while (begin < end) {
        size_t middle = (begin + end) / 2;
        if (reader.coordinate(axis, middle) < bound) begin = middle + 1;
        else end = middle;
    }
    return begin;
}

// The value of the cell at `point` in a sorted page, or null.
inline const u8* find_sorted(SparseReader& reader, const i64* point, size_t rank) {
    size_t begin = 0, end = reader.count;
    while (begin < end) {
        size_t middle = (begin + end) / 2, a = 0;
        i64 coords[MAX_RANK];
        while (a < rank && (coords[0] = reader.coordinate(a, middle)) == point[a]) ++a;
        if (a == rank) return reader.decode(middle, 1, coords, 1);
        if (coords[0] < point[a]) begin = middle + 1;
        else end = middle;
    }
    return nullptr;
}

// Calls f(coordinates, pitch, value) for cells [begin, end).
template <class F>
void each_cell(SparseReader& reader, size_t begin, size_t end, size_t item, F&& f) {
    i64 coords[MAX_RANK * CELL_CHUNK];
    for (; begin < end; begin += CELL_CHUNK) {
        size_t n = std::min(CELL_CHUNK, end - begin);
        const u8* values = reader.decode(begin, n, coords, CELL_CHUNK);
        for (size_t i = 0; i < n; ++i) f(coords + i, CELL_CHUNK, values + i * item);
    }
}

// Calls f(reader, box) with each task's page open, if `wanted` takes its number and box.
template <class Wanted, class F>
void each_wanted_page(const Held& tiles, const Held& pages, Span<const Task> tasks, size_t rank, size_t item,
                      Wanted wanted, F&& f) {
    for (size_t i = 0; i < tasks.size;) {
        i64 t = tasks[i].tile;
        Tile tile = held_tile(tiles, t);
        auto reader = Readers<SparseReader>::of(tile);
        require(tile.cols == rank && tile.item == item, "a tile does not fit its array");
        for (; i < tasks.size && tasks[i].tile == t; ++i) {
            Box box = tile.page_box(tasks[i].number);
            if (!wanted(tasks[i].number, box)) continue;
            reader->open(tile.page_in(pages[i]), box);
            f(*reader, box);
        }
    }
}

template <class F>
void each_page(const Held& tiles, const Held& pages, Span<const Task> tasks, size_t rank, size_t item,
               F&& f) {
    each_wanted_page(tiles, pages, tasks, rank, item, [](size_t, const Box&) { return true; }, f);
}
