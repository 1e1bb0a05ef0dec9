// Reading scattered cells: finding the pages a selection needs, and copying its cells out.
#include "read/sparse.hpp"
#include "read/resident.hpp"

namespace {

constexpr size_t MAX_COLLECTED_BYTES = size_t(1) << 31;

// Calls f with the offset of every place that a cell has in the result, going by its first `axes`
// coordinates. Lists may repeat an index.
template <class F>
void each_place(const Selection& s, size_t axes, const i64* coords, size_t pitch, size_t a, i64 offset,
                F&& f) {
    for (; a < axes; ++a) {
        const Axis& axis = s.axes[a];
        i64 index = coords[a * pitch], p = axis.lower(index);
        if (p == axis.count || axis.at(p) != index) return;
        for (; axis.index && p + 1 < axis.count && axis.index[p + 1] == index; ++p)
            each_place(s, axes, coords, pitch, a + 1, offset + axis.out(p), f);
        offset += axis.out(p);
    }
    f(offset);
}

void paint_page(SparseReader& reader, const Box& box, const Selection& s, const Result& out) {
    with_item_size(out.item, [&](auto item) {
        const Axis &first = s.axes[0], &last = s.axes[s.rank - 1];
        auto copy = [&](const i64* coords, size_t pitch, size_t count, const u8* values) {
            if (count == 1)
                return each_place(s, s.rank, coords, pitch, 0, 0,
                                  [&](i64 offset) { std::memcpy(out.at(offset), values, item); });
            i64 start = coords[(s.rank - 1) * pitch];
            Positions span = last.within(start, i64(u64(start) + count));
            if (!span.size()) return;
            each_place(s, s.rank - 1, coords, pitch, 0, span.begin, [&](i64 offset) {
                std::memcpy(out.at(offset, span.size()), values + (last.at(span.begin) - start) * item,
                            span.size() * item);
            });
        };
        if (!s.points)
            return each_run(reader, box, first, [&](size_t begin, size_t end) {
                each_line(reader, begin, end, s.rank, item, last.consecutive() && last.stride == 1, copy);
            });
        Positions span = first.within(box.lo[0], box.hi[0]);
        if (reader.sorted && size_t(span.size()) < reader.count) {
            i64 point[MAX_RANK];
            for (i64 p = span.begin; p < span.end; ++p) {
                if (!s.point_in(box, p)) continue;
                for (size_t a = 0; a < s.rank; ++a) point[a] = s.axes[a].index[p];
                if (const u8* value = find_sorted(reader, point, s.rank))
                    std::memcpy(out.at(first.out(p)), value, item);
            }
            return;
        }
        each_cell(reader, 0, reader.count, item, [&](const i64* coords, size_t pitch, const u8* value) {
            Positions match = span;
            for (size_t a = 0; a < s.rank && match.size(); ++a) {
                const i64* index = s.axes[a].index;
                auto [begin, end] =
                    std::equal_range(index + match.begin, index + match.end, coords[a * pitch]);
                match = {begin - index, end - index};
            }
            for (i64 p = match.begin; p < match.end; ++p) std::memcpy(out.at(first.out(p)), value, item);
        });
    });
}

// Calls f(page number, box) for each page of a tile whose box holds selected cells.
template <class F>
void each_needed_page(const Tile& tile, const Selection& s, F&& f) {
    require(tile.sparse && tile.cols == s.rank, "a tile does not fit its index");
    for (u64 number = 0; number < tile.pages(); ++number) {
        Box box = tile.page_box(number);
        if (!s.touches(box)) continue;
        for (size_t a = 0; a < s.rank; ++a) require(box.lo[a] >= 0 && box.hi[a] > box.lo[a], "bad page box");
        f(number, box);
    }
}

// Returns (references, tasks) for the pages whose boxes hold selected cells.
nb::tuple locate_cells(Held tiles, Span<const i64> packed) {
    Selection s(packed);
    std::vector<Ref> refs;
    std::vector<Task> tasks;
    for (size_t t = 0; t < tiles.size(); ++t) {
        Tile tile = held_tile(tiles, t);
        each_needed_page(tile, s, [&](u64 number, const Box&) {
            refs.push_back(tile.page_ref(number));
            tasks.push_back({i64(t), i64(number), 0, 0});
        });
    }
    return nb::make_tuple(as_bytes(refs), as_bytes(tasks));
}

void paint(Held tiles, Held pages, Span<const Task> tasks, Span<const i64> packed, Span<u8> result,
           size_t item) {
    nb::gil_scoped_release unlocked;
    Selection s(packed);
    Result out(result, item);
    each_page(tiles, pages, tasks, s.rank, item,
              [&](SparseReader& reader, const Box& box) { paint_page(reader, box, s, out); });
}

// An offset can pass the end of its page's box.
// Callers use collected cells as indices, some in SciPy's unchecked loops.
void check_inside(const Box& box, size_t rank, const i64* coords, size_t pitch, size_t count) {
    u64 outside = 0;  // in the sign bit, which needs no 64-bit comparison to vectorize
    for (size_t a = 0; a < rank; ++a) {
        u64 lo = box.lo[a], last = u64(box.hi[a]) - 1;
        for (size_t i = 0; i < count; ++i)
            outside |= (coords[a * pitch + i] - lo) | (last - coords[a * pitch + i]);
    }
    require(!(outside >> 63), "a cell lies outside its page's box");
}

// Writes the selected cells of the open page from position n on, and returns where they end.
size_t collect_page(SparseReader& reader, const Box& box, const Selection& s, i64* coords, size_t pitch,
                    u8* values, size_t item, size_t n) {
    size_t filters[MAX_RANK], filter_count = 0;
    for (size_t a = 0; a < s.rank; ++a)
        if (!takes_all(s.axes[a], box.lo[a], box.hi[a])) filters[filter_count++] = a;
    auto take = [&](size_t begin, size_t end) {
        require(begin <= end && end - begin <= pitch - n, "a tile has more cells than it says");
        for (; begin < end; begin += CELL_CHUNK) {
            size_t count = std::min(CELL_CHUNK, end - begin), first = n;
            const u8* decoded = reader.decode(begin, count, coords + n, pitch);
            check_inside(box, s.rank, coords + n, pitch, count);
            if (!filter_count) {
                std::memcpy(values + n * item, decoded, count * item);
                n += count;
                continue;
            }
            for (size_t i = 0; i < count; ++i) {
                bool selected = true;
                for (size_t f = 0; f < filter_count && selected; ++f) {
                    const Axis& axis = s.axes[filters[f]];
                    i64 index = coords[filters[f] * pitch + first + i];
                    if (axis.consecutive()) selected = u64(index) - u64(axis.at(0)) < u64(axis.count);
                    else if (i64 p = axis.lower(index); p == axis.count || axis.at(p) != index)
                        selected = false;
                }
                if (!selected) continue;
                for (size_t a = 0; a < s.rank; ++a) coords[a * pitch + n] = coords[a * pitch + first + i];
                with_item_size(
                    item, [&](auto size) { std::memcpy(values + n++ * size, decoded + i * size, size); });
            }
        }
    };
    if (filter_count && filters[0] == 0) each_run(reader, box, s.axes[0], take);
    else take(0, reader.count);
    return n;
}

// Returns (coordinates axis by axis, values) of the stored cells that an outer selection takes, each once.
nb::tuple collect(Held tiles, Held pages, Span<const Task> tasks, Span<const i64> packed, size_t item) {
    Selection s(packed);
    require(!s.points, "cells are collected by outer selections");
    size_t room = 0, n = 0;
    each_page(tiles, pages, tasks, s.rank, item,
              [&](SparseReader& reader, const Box&) { room += reader.count; });
    require(room * (s.rank * sizeof(i64) + item) <= MAX_COLLECTED_BYTES, "a tile has too many cells");
    // Not yet seen by Python.
    nb::bytes coords(nullptr, room * s.rank * sizeof(i64)), values(nullptr, room * item);
    i64* axes = static_cast<i64*>(const_cast<void*>(coords.data()));
    u8* items = static_cast<u8*>(const_cast<void*>(values.data()));
    {
        nb::gil_scoped_release unlocked;
        each_page(tiles, pages, tasks, s.rank, item, [&](SparseReader& reader, const Box& box) {
            n = collect_page(reader, box, s, axes, room, items, item, n);
        });
        for (size_t a = 1; a < s.rank && n < room; ++a)
            std::memmove(axes + a * n, axes + a * room, n * sizeof(i64));
    }
    if (n == room) return nb::make_tuple(coords, values);
    return nb::make_tuple(nb::bytes(axes, n * s.rank * sizeof(i64)), nb::bytes(items, n * item));
}

// Cells that are still in memory, in lexicographic order.
class Unencoded final : public SparseReader {
    const i64* coords;
    const u8* values;
    size_t rank, item;

public:
    Unencoded(Span<const i64> c, Span<const u8> v, size_t rank, size_t item)
        : coords(c.data), values(v.data), rank(rank), item(item) {
        count = v.size / item;
        sorted = true;
        require(c.size == count * rank, "lengths differ");
    }
    void open(Bytes, const Box&) override {}
    i64 coordinate(size_t axis, size_t cell) override { return coords[axis * count + cell]; }
    const u8* decode(size_t first, size_t cells, i64* out, size_t pitch) override {
        for (size_t a = 0; a < rank; ++a) std::copy_n(coords + a * count + first, cells, out + a * pitch);
        return values + first * item;
    }
};

void paint_sorted(Span<const i64> coords, Span<const u8> values, Span<const i64> packed, Span<u8> result,
                  size_t item) {
    Selection s(packed);
    Result out(result, item);
    Unencoded reader(coords, values, s.rank, item);
    std::vector<i64> everywhere(2 * s.rank, INT64_MAX);
    std::fill_n(everywhere.begin(), s.rank, 0);
    paint_page(reader, Box(everywhere.data(), s.rank), s, out);
}

}  // namespace

bool paint_resident(Resident& resident, const Tile& tile, const Selection& s, const Result& out) {
    auto reader = Readers<SparseReader>::of(tile);
    bool found = true;
    each_needed_page(tile, s, [&](u64 number, const Box& box) {
        auto block = found ? resident.page(tile, number) : std::nullopt;
        if (!(found = block.has_value())) return;
        reader->open(tile.page_in(*block), box);
        paint_page(*reader, box, s, out);
    });
    return found;
}

KERNELS(m) {
    m.def("locate_cells", locate_cells, "tiles"_a, "packed"_a);
    m.def("paint", paint, "tiles"_a, "pages"_a, "tasks"_a, "packed"_a, "result"_a, "item"_a);
    m.def("collect", collect, "tiles"_a, "pages"_a, "tasks"_a, "packed"_a, "item"_a);
    m.def("paint_sorted", paint_sorted, "coords"_a, "values"_a, "packed"_a, "result"_a, "item"_a);
}
