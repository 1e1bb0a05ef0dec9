// Assembling selected rows of a sparse matrix as CSR: one pass counts each row's entries, and one copies
// them.
#include "tiles/sparse/csr.hpp"
#include "tiles/sparse/search.hpp"

namespace {

// Returns (references, tasks) for the pages whose boxes meet selected rows.
nb::tuple locate_rows(Held tiles, Span<const i64> packed) {
    Selection s(packed);
    std::vector<Ref> refs;
    std::vector<Task> tasks;
    for (size_t t = 0; t < tiles.size(); ++t) {
        Tile tile = held_tile(tiles, t);
        require(tile.sparse && tile.cols == 2, "a tile does not fit its index");
        for (u64 number = 0; number < tile.pages(); ++number) {
            Box box = tile.page_box(number);
            Positions span = s.axes[0].within(box.lo[0], box.hi[0]);
            if (!span.size()) continue;
            refs.push_back(tile.page_ref(number));
            tasks.push_back({i64(t), i64(number), span.begin, span.end});
        }
    }
    return nb::make_tuple(as_bytes(refs), as_bytes(tasks));
}

// The selected rows, but for those that `skipped` marks by their place in the result. It may be empty.
struct Wanted {
    Selection selection;
    const Axis& rows;
    u64 width;
    Span<const u8> skipped;

    Wanted(Span<const i64> packed, Span<const u8> skipped)
        : selection(packed), rows(selection.axes[0]), width(selection.axes[1].count), skipped(skipped) {
        require(
            selection.rank == 2 && !selection.points && (!skipped.size || i64(skipped.size) == rows.count),
            "bad selection");
    }

    // Calls f(place) for each time that `row` is selected, given the first position that is not before it.
    template <class F>
    void each_place(i64 position, i64 row, F&& f) const {
        for (; position < rows.count && rows.at(position) == row; ++position) {
            size_t place = rows.places ? rows.places[position] : position;
            require(place < size_t(rows.count), "bad selection");
            if (!skipped.size || !skipped[place]) f(place);
        }
    }
};

// Calls on_unit(place, page, unit) for pages of rows, and on_cell(place, column, value) for all others.
template <class OnUnit, class OnCell>
void each_wanted(const Held& tiles, const Held& pages, Span<const Task> tasks, const Wanted& wanted,
                 size_t item, OnUnit&& on_unit, OnCell&& on_cell) {
    const Axis& rows = wanted.rows;
    for (size_t i = 0; i < tasks.size;) {
        i64 t = tasks[i].tile;
        Tile tile = held_tile(tiles, t);
        require(tile.cols == 2 && tile.item == item, "a tile does not fit its array");
        bool by_rows = tile.encoding == CSR || tile.encoding == CSR_VI;
        auto reader = by_rows ? nullptr : Readers<SparseReader>::of(tile);
        for (; i < tasks.size && tasks[i].tile == t; ++i) {
            Box box = tile.page_box(tasks[i].number);
            Positions span = rows.within(box.lo[0], box.hi[0]);
            if (!span.size()) continue;
            if (by_rows) {
                CompressedPage page(tile);
                page.open(tile.page_in(pages[i]), box);
                require(page.index_lo + page.index_span <= wanted.width, "a cell lies outside its array");
                i64 p = span.begin;
                for (size_t u = 0; u < page.units && p < span.end;) {
                    Unit unit = page.unit(u);
                    i64 row = page.line_lo + unit.line, next = rows.at(p);
                    if (row < next)
                        u = page.search(u + 1, [&](size_t v) { return page.line(v) < next - page.line_lo; });
                    else if (row > next) p = rows.lower(row);
                    else wanted.each_place(p, row, [&](size_t place) { on_unit(place, page, unit); }), ++u;
                }
                continue;
            }
            reader->open(tile.page_in(pages[i]), box);
            i64 last = -1, p = rows.count;
            auto cell = [&](const i64* coords, size_t pitch, const u8* value) {
                require(coords[0] >= box.lo[0] && coords[0] < box.hi[0],
                        "a cell lies outside its page's box");
                require(u64(coords[pitch]) < wanted.width, "a cell lies outside its array");
                if (coords[0] != last) p = rows.lower(last = coords[0]);
                wanted.each_place(p, last, [&](size_t place) { on_cell(place, coords[pitch], value); });
            };
            bool seek = reader->sorted && size_t(span.size()) * 16 < reader->count;
            size_t end = 0;
            for (i64 q = span.begin; q < (seek ? span.end : span.begin + 1); ++q) {
                size_t begin = seek ? lower_cell(*reader, 0, rows.at(q), end, reader->count) : 0;
                end = seek ? lower_cell(*reader, 0, rows.at(q) + 1, begin, reader->count) : reader->count;
                each_cell(*reader, begin, end, item, cell);
            }
        }
    }
}

// Adds each row's entries to `counts`.
void count_rows(Held tiles, Held pages, Span<const Task> tasks, Span<const i64> packed,
                Span<const u8> skipped, size_t item, Span<i64> counts) {
    nb::gil_scoped_release unlocked;
    Wanted wanted(packed, skipped);
    require(i64(counts.size) == wanted.rows.count, "lengths differ");
    each_wanted(
        tiles, pages, tasks, wanted, item,
        [&](size_t place, const CompressedPage&, const Unit& unit) { counts[place] += unit.size; },
        [&](size_t place, i64, const u8*) { ++counts[place]; });
}

// Puts each row's entries `room[row]` before its end in `pointers`, and takes them from `room`.
// Returns whether each entry's column was beyond the one before it in its row.
template <class Index>
bool fill_rows(Held tiles, Held pages, Span<const Task> tasks, Span<const i64> packed, Span<const u8> skipped,
               size_t item, Span<i64> room, Span<const Index> pointers, Span<Index> indices, Span<u8> data) {
    nb::gil_scoped_release unlocked;
    Wanted wanted(packed, skipped);
    require(i64(room.size) == wanted.rows.count && pointers.size == room.size + 1 &&
                data.size == indices.size * item,
            "lengths differ");
    bool ascending = true;
    auto claim = [&](size_t place, i64 n, i64 column) {
        i64 at = pointers[place + 1] - room[place];
        require(n <= room[place] && fits(at, n, indices.size), "a row has more entries than were counted");
        room[place] -= n;
        ascending &= !at || at == pointers[place] || indices[at - 1] < column;
        return at;
    };
    each_wanted(
        tiles, pages, tasks, wanted, item,
        [&](size_t place, const CompressedPage& page, const Unit& unit) {
            i64 at = claim(place, unit.size, page.index_lo + unit.first);
            page.indices(unit, page.index_lo, &indices[at]);
            page.copy_values(unit.begin, unit.size, &data[at * item]);
        },
        [&](size_t place, i64 column, const u8* value) {
            i64 at = claim(place, 1, column);
            indices[at] = Index(column);
            std::memcpy(&data[at * item], value, item);
        });
    return ascending;
}

}  // namespace

KERNELS(m) {
    m.def("locate_rows", locate_rows, "tiles"_a, "packed"_a);
    m.def("count_rows", count_rows, "tiles"_a, "pages"_a, "tasks"_a, "packed"_a, "skipped"_a, "item"_a,
          "counts"_a);
    m.def("fill_rows", fill_rows<std::int32_t>, "tiles"_a, "pages"_a, "tasks"_a, "packed"_a, "skipped"_a,
          "item"_a, "room"_a, "pointers"_a, "indices"_a, "data"_a);
    m.def("fill_rows", fill_rows<i64>, "tiles"_a, "pages"_a, "tasks"_a, "packed"_a, "skipped"_a, "item"_a,
          "room"_a, "pointers"_a, "indices"_a, "data"_a);
}
