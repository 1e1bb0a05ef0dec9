// Where newer writes lie over stored rows.
#include "read/resident.hpp"
#include "read/sparse.hpp"

namespace {

// Returns the indices on `axis` of the stored cells that an outer selection takes: ascending, and each once.
nb::bytes touched(Held tiles, Held pages, Span<const Task> tasks, Span<const i64> packed, size_t axis,
                  size_t item) {
    std::vector<i64> found;
    {
        nb::gil_scoped_release unlocked;
        Selection s(packed);
        require(!s.points && axis < s.rank, "bad selection");
        size_t last = s.rank - 1;
        auto note = [&](i64 index) {
            if (found.empty() || found.back() != index) found.push_back(index);
        };
        each_page(tiles, pages, tasks, s.rank, item, [&](SparseReader& reader, const Box& box) {
            bool only_rows = reader.sorted && !axis;
            for (size_t a = 1; a < s.rank; ++a)
                only_rows = only_rows && takes_all(s.axes[a], box.lo[a], box.hi[a]);
            each_run(reader, box, s.axes[0], [&](size_t begin, size_t end) {
                // Long rows are skipped by searching, without decoding their cells.
                while (only_rows && begin < end) {
                    i64 row = reader.coordinate(0, begin);
                    if (s.axes[0].lower(row) < s.axes[0].count && s.axes[0].at(s.axes[0].lower(row)) == row)
                        note(row);
                    begin = end_of_row(reader, row, begin, end);
                }
                each_cell(reader, begin, end, item, [&](const i64* coords, size_t pitch, const u8*) {
                    for (size_t a = 0; a <= last; ++a) {
                        i64 p = s.axes[a].lower(coords[a * pitch]);
                        if (p == s.axes[a].count || s.axes[a].at(p) != coords[a * pitch]) return;
                    }
                    note(coords[axis * pitch]);
                });
            });
        });
        std::ranges::sort(found);
        found.erase(std::unique(found.begin(), found.end()), found.end());
    }
    return as_bytes(found);
}

// Returns a `Patch` for each run of neighbouring cells, whose `page` is its task's number. The answer is None
// if an encoding does not keep values in its pages as they are.
nb::object list_patches(Held tiles, Held pages, Span<const Task> tasks, Span<const i64> shape, size_t item) {
    std::vector<Patch> found;
    bool is_verbatim = true;
    {
        nb::gil_scoped_release unlocked;
        size_t rank = shape.size;
        for (size_t i = 0; i < tasks.size && is_verbatim; ++i) {
            Tile tile = held_tile(tiles, tasks[i].tile);
            require(tile.cols == rank && tile.item == item, "a tile does not fit its array");
            Bytes block = pages[i], page = tile.page_in(block);
            auto reader = Readers<SparseReader>::of(tile);
            reader->open(page, tile.page_box(tasks[i].number));
            auto add = [&](const i64* coords, size_t pitch, size_t count, const u8* values) {
                u64 offset = 0, start = std::uintptr_t(values) - std::uintptr_t(page.data),
                    size = count * item;
                for (size_t a = 0; a < rank; ++a) {
                    require(fits(coords[a * pitch], a + 1 < rank ? 1 : count, shape[a]),
                            "a cell lies outside its array");
                    if (a) offset = offset * shape[a] + coords[a * pitch];
                }
                if (!(is_verbatim = is_verbatim && fits(start, size, page.size))) return;
                Patch patch{coords[0], u32(offset * item), u32(size), u32(i),
                            u32(block.size - page.size + start)};
                Patch* last = found.empty() ? nullptr : &found.back();
                if (last && last->row == patch.row && last->page == patch.page &&
                    last->offset + last->size == patch.offset && last->start + last->size == patch.start)
                    last->size += patch.size;
                else found.push_back(patch);
            };
            each_line(*reader, 0, reader->count, rank, item, rank > 1, add);
        }
    }
    return is_verbatim ? nb::object(as_bytes(found)) : nb::none();
}

}  // namespace

KERNELS(m) {
    m.def("touched", touched, "tiles"_a, "pages"_a, "tasks"_a, "packed"_a, "axis"_a, "item"_a);
    m.def("list_patches", list_patches, "tiles"_a, "pages"_a, "tasks"_a, "shape"_a, "item"_a);
}
