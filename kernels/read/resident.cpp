// Small reads from blocks that are already in the pool, each in one call.
#include "read/resident.hpp"

#include <unordered_map>

#include "tiles/sparse/search.hpp"

namespace {

bool contains(const Box& box, const i64* point, size_t rank) {
    for (size_t a = 0; a < rank; ++a)
        if (point[a] < box.lo[a] || point[a] >= box.hi[a]) return false;
    return true;
}

enum class Outcome { found, absent, not_resident };

Outcome from_dense(Resident& resident, const Tile& tile, const Box& stored, const i64* point, size_t rank,
                   bool reversed, u8* value) {
    i64 bounds[2 * MAX_RANK];
    size_t row = 0, col = 0;
    for (size_t a = 0; a < rank; ++a) {
        size_t from = reversed ? rank - 1 - a : a;
        bounds[a] = stored.lo[from], bounds[rank + a] = stored.hi[from];
        size_t offset = point[from] - bounds[a];
        if (a) col = col * (u64(bounds[rank + a]) - u64(bounds[a])) + offset;
        else row = offset;
    }
    check_shape(tile, Box(bounds, rank), rank);
    u64 number = row / tile.page_rows * tile.pages_across() + col / tile.page_cols;
    auto block = resident.page(tile, number);
    if (!block) return Outcome::not_resident;
    Page page(tile, number, *block);
    auto reader = Readers<DenseReader>::of(tile);
    reader->check(page);
    reader->decode(page, row - page.row, 1, col - page.col, 1, value, tile.item);
    return Outcome::found;
}

Outcome from_sparse(Resident& resident, const Tile& tile, const i64* point, size_t rank, u8* value) {
    require(tile.cols == rank, "a tile does not fit its index");
    for (u64 number = 0; number < tile.pages(); ++number) {
        Box box = tile.page_box(number);
        if (!contains(box, point, rank)) continue;
        auto block = resident.page(tile, number);
        if (!block) return Outcome::not_resident;
        auto reader = Readers<SparseReader>::of(tile);
        reader->open(tile.page_in(*block), box);
        bool found = false;
        auto take = [&](const u8* from) { found = from && std::memcpy(value, from, tile.item); };
        if (reader->sorted) take(find_sorted(*reader, point, rank));
        else
            each_cell(*reader, 0, reader->count, tile.item,
                      [&](const i64* coords, size_t pitch, const u8* from) {
                          for (size_t a = 0; a < rank; ++a)
                              if (coords[a * pitch] != point[a]) return;
                          take(from);
                      });
        if (found) return Outcome::found;
    }
    return Outcome::absent;
}

// A hash of the space tile that holds a point. A collision only costs speed, as each probe has its box.
u64 probe_key(Span<const i64> point, Span<const i64> space_tile) {
    require(point.size == space_tile.size, "lengths differ");
    u64 key = 0;
    for (size_t a = 0; a < point.size; ++a)
        key = key * 0x9E3779B1 + u64(point[a]) / std::max<u64>(space_tile[a], 1);
    return key;
}

// `probes` has an entry for each space tile seen so far, keyed by `probe_key`: a box, then a box and a
// reference for each tile that meets it, newest first. Writes the cell to `value` and returns the pool hits
// plus one, or 0 if `key` is not plainly in a known box or a block must be read first.
size_t resident_cell(Span<std::int32_t> table, Span<Slot> slots, Span<const u8> arena, i64 now,
                     nb::dict probes, Span<const i64> space_tile, nb::tuple key, bool reversed,
                     nb::bytes fill, Span<u8> value) {
    size_t rank = key.size(), entry = 2 * rank + sizeof(Ref) / sizeof(i64);
    if (rank != space_tile.size) return 0;
    require(rank >= 1 && rank <= MAX_RANK && value.size == fill.size(), "lengths differ");
    i64 point[MAX_RANK];
    for (size_t a = 0; a < rank; ++a) {
        nb::handle index = key[a];
        // Arrays and bools can pass for integers, but index differently.
        if (!PyLong_CheckExact(index.ptr()) || !nb::try_cast(index, point[a]) || point[a] < 0) return 0;
    }
    PyObject* known = PyDict_GetItem(probes.ptr(), nb::int_(probe_key({point, rank}, space_tile)).ptr());
    if (!known || !PyBytes_Check(known)) return 0;
    Span<const i64> probe{reinterpret_cast<const i64*>(PyBytes_AS_STRING(known)),
                          PyBytes_GET_SIZE(known) / sizeof(i64)};
    require(probe.size >= 2 * rank, "bad probe");
    if (!contains(Box(probe.data, rank), point, rank)) return 0;
    Resident resident({table, slots}, arena, now);
    for (size_t at = 2 * rank; at + entry <= probe.size; at += entry) {
        Box box(probe.data + at, rank);
        if (!contains(box, point, rank)) continue;
        Ref ref = load<Ref>(reinterpret_cast<const u8*>(probe.data + at + 2 * rank));
        auto block = resident(ref);
        if (!block) return 0;
        Outcome outcome;
        try {
            Tile tile(ref, *block);
            require(tile.item == fill.size(), "a tile holds another dtype");
            outcome = tile.sparse ? from_sparse(resident, tile, point, rank, value.data)
                                  : from_dense(resident, tile, box, point, rank, reversed, value.data);
        } catch (const Malformed&) {
            return 0;  // the general path reports it, with the file's name
        }
        if (outcome == Outcome::not_resident) return 0;
        if (outcome == Outcome::found) return resident.hits + 1;
    }
    std::memcpy(value.data, fill.data(), value.size);
    return resident.hits + 1;
}

// Rows from `start` to the next band's, of a tile of whole rows that lies at [lo, hi). It is empty if none
// does.
struct Band {
    i64 start, lo, hi;
    Ref ref;
};

// Copies rows, in any order, from these bands, of which the last only marks the end, and lays `patches` over
// them. Those are sorted by row and then by age, and `filter` has a bit set at each one's row, modulo its
// size. The places of rows that no tile holds whole are added to `others`. Returns the pool hits plus one, or
// 0 if an index is out of range or a block must be read first.
size_t resident_rows(Span<std::int32_t> table, Span<Slot> slots, Span<const u8> arena, i64 now,
                     Span<const Band> bands, Span<const u8> filter, Span<const Patch> patches,
                     Span<const Ref> patch_pages, Span<const i64> indices, Span<u8> out,
                     nb::list others) try {
    require(
        indices.size && bands.size >= 2 && out.size % indices.size == 0 && !(filter.size & (filter.size - 1)),
        "lengths differ");
    size_t row_bytes = out.size / indices.size;
    Resident resident({table, slots}, arena, now);
    struct Row {
        size_t place, band, seat, number;
        Ref ref;
        Bytes block;
    };
    struct Open {
        Tile tile;
        std::unique_ptr<DenseReader> reader;
    };
    struct Copy {
        u8* to;
        Bytes from;
    };
    // Each step depends on a cache miss of the one before, so each is taken for all rows at once.
    std::vector<Row> rows;
    std::vector<Copy> copies;
    std::vector<std::optional<Open>> tiles(std::min(bands.size, indices.size));
    std::vector<size_t> owner(tiles.size());
    rows.reserve(indices.size);
    for (size_t i = 0; i < indices.size; ++i) {
        i64 index = indices[i];
        if (index < bands[0].start || index >= bands[bands.size - 1].start) return 0;
        size_t band = 0;
        for (size_t left = bands.size - 1; left > 1; left -= left / 2)
            band += bands[band + left / 2].start <= index ? left / 2 : 0;
        if (bands[band].lo == bands[band].hi) {
            others.append(i);
            continue;
        }
        bool is_hidden = false;
        if (filter.size && filter[index >> 3 & (filter.size - 1)] >> (index & 7) & 1) {
            const Patch* patch = patches.data;
            for (size_t left = patches.size; left > 1; left -= left / 2)
                patch += patch[left / 2 - 1].row < index ? left / 2 : 0;
            for (; patch < patches.end() && patch->row == index; ++patch) {
                require(patch->page < patch_pages.size && fits(patch->offset, patch->size, row_bytes),
                        "bad patch");
                auto block = resident(patch_pages[patch->page]);
                if (!block) return 0;
                copies.push_back(
                    {out.data + i * row_bytes + patch->offset, block->part(patch->start, patch->size)});
                __builtin_prefetch(copies.back().from.data);
                is_hidden |= patch->size == row_bytes;
            }
        }
        if (is_hidden) continue;
        size_t at = band % tiles.size();
        while (owner[at] && owner[at] != band + 1) at = (at + 1) % tiles.size();
        owner[at] = band + 1;
        rows.push_back({i, band, at, 0, {}, {}});
    }
    size_t n = rows.size();
    std::vector<Bytes> headers(tiles.size());
    for (size_t at = 0; at < tiles.size(); ++at) {
        if (!owner[at]) continue;
        const Ref& ref = bands[owner[at] - 1].ref;
        auto block = resident(ref);
        if (!block) return 0;
        headers[at] = *block;
        __builtin_prefetch(block->data + ref.children * sizeof(Ref));
    }
    for (size_t at = 0; at < tiles.size(); ++at) {
        if (!owner[at]) continue;
        const Band* band = &bands[owner[at] - 1];
        Tile tile(band->ref, headers[at]);
        if (tile.page_cols != tile.cols || tile.rows != band->hi - band->lo) return 0;
        require(size_t(tile.cols) * tile.item == row_bytes, "a tile does not fit its array");
        tiles[at] = {tile, Readers<DenseReader>::of(tile)};
    }
    for (Row& row : rows) {
        const Tile& tile = tiles[row.seat]->tile;
        row.number = u32(indices[row.place] - bands[row.band].lo) / tile.page_rows;
        row.ref = tile.page_ref(row.number);
    }
    for (const Row& row : rows) resident.expect(row.ref, false);
    for (const Row& row : rows) resident.expect(row.ref, true);
    for (Row& row : rows) {
        auto block = resident(row.ref);
        if (!block) return 0;
        row.block = *block;
    }
    auto visit = [&](size_t i, auto&& f) {
        Open& open = *tiles[rows[i].seat];
        Page page(open.tile, rows[i].number, rows[i].block);
        f(*open.reader, page, indices[rows[i].place] - bands[rows[i].band].lo - page.row);
    };
    constexpr size_t AHEAD = 4;
    for (size_t i = 0; i < n + AHEAD; ++i) {
        if (i < n)
            visit(i, [](DenseReader& reader, const Page& page, size_t row) { reader.expect(page, row); });
        if (i >= AHEAD)
            visit(i - AHEAD, [&](DenseReader& reader, const Page& page, size_t row) {
                reader.check(page);
                reader.decode(page, row, 1, 0, page.cols, out.data + rows[i - AHEAD].place * row_bytes,
                              row_bytes);
            });
    }
    for (const Copy& copy : copies) std::memcpy(copy.to, copy.from.data, copy.from.size);
    return resident.hits + 1;
} catch (const Malformed&) {
    return 0;  // the general path reports it, with the file's name
}

// Copies runs of rows one after another, from bands without patches. Run i starts at row `starts[i]`, and
// fills the rows from `bounds[i]` to `bounds[i + 1]` of the result. Returns as `resident_rows` does, and 0
// also if no tile holds one of the rows whole.
size_t resident_runs(Span<std::int32_t> table, Span<Slot> slots, Span<const u8> arena, i64 now,
                     Span<const Band> bands, Span<const i64> starts, Span<const i64> bounds,
                     Span<u8> out) try {
    require(bounds.size == starts.size + 1 && bands.size >= 2 && !bounds[0], "lengths differ");
    i64 total = bounds[starts.size];
    require(total > 0 && out.size % total == 0, "lengths differ");
    size_t row_bytes = out.size / total;
    Resident resident({table, slots}, arena, now);
    struct Open {
        Tile tile;
        std::unique_ptr<DenseReader> reader;
    };
    struct Part {
        Open* open;
        size_t number, row, rows, place;
        Ref ref;
        Bytes block;
    };
    std::unordered_map<const Band*, Open> tiles;
    std::vector<Part> parts;
    parts.reserve(starts.size + starts.size / 4);
    for (size_t i = 0; i < starts.size; ++i) {
        require(bounds[i] <= bounds[i + 1] && bounds[i + 1] <= total, "bad bounds");
        for (i64 row = starts[i], place = bounds[i]; place < bounds[i + 1];) {
            if (row < bands[0].start || row >= bands[bands.size - 1].start) return 0;
            const Band* band = bands.data;
            for (size_t left = bands.size - 1; left > 1; left -= left / 2)
                band += band[left / 2].start <= row ? left / 2 : 0;
            if (row < band->lo || row >= band->hi) return 0;
            auto found = tiles.find(band);
            if (found == tiles.end()) {
                auto block = resident(band->ref);
                if (!block) return 0;
                Tile tile(band->ref, *block);
                if (tile.page_cols != tile.cols || tile.rows != band->hi - band->lo) return 0;
                require(size_t(tile.cols) * tile.item == row_bytes, "a tile does not fit its array");
                found = tiles.emplace(band, Open{tile, Readers<DenseReader>::of(tile)}).first;
            }
            const Tile& tile = found->second.tile;
            u32 number = u32(row - band->lo) / tile.page_rows, first = u32(row - band->lo) % tile.page_rows;
            i64 rows = std::min(
                {bounds[i + 1] - place, i64(tile.page_rows - first), band[1].start - row, band->hi - row});
            require(rows > 0, "bad bands");
            parts.push_back(
                {&found->second, number, first, size_t(rows), size_t(place), tile.page_ref(number), {}});
            row += rows, place += rows;
        }
    }
    for (const Part& part : parts) resident.expect(part.ref, false);
    for (const Part& part : parts) resident.expect(part.ref, true);
    for (Part& part : parts) {
        auto block = resident(part.ref);
        if (!block) return 0;
        part.block = *block;
        // The first values of a page of one width. For any other page this is only a harmless guess.
        size_t pitch = block->size / part.open->tile.page_rows,
               end = std::min<size_t>(part.rows * pitch, 256);
        for (size_t at = 0; at < end; at += 64) __builtin_prefetch(block->data + part.row * pitch + at, 0, 2);
    }
    for (const Part& part : parts) {
        Page page(part.open->tile, part.number, part.block);
        part.open->reader->check(page);
        part.open->reader->decode(page, part.row, part.rows, 0, page.cols, out.data + part.place * row_bytes,
                                  row_bytes);
    }
    return resident.hits + 1;
} catch (const Malformed&) {
    return 0;  // the general path reports it, with the file's name
}

// Parses a key of integers, slices that step forwards, None and an ellipsis. `integers` has the types that
// count as integers. Returns (the packed Selection, the result's shape), or None for any other key and for a
// window that is out of bounds, empty, or of more than `most` cells.
nb::object parse_window(nb::handle key, nb::tuple shape, nb::handle integers, u64 most) {
    size_t rank = shape.size();
    require(rank >= 1 && rank <= MAX_RANK, "bad shape");
    PyObject* only = key.ptr();
    std::span<PyObject*> items(&only, 1);
    if (PyTuple_CheckExact(only)) items = {PySequence_Fast_ITEMS(only), size_t(PyTuple_GET_SIZE(only))};
    size_t ellipses = std::ranges::count(items, Py_Ellipsis);
    size_t indexed = items.size() - ellipses - std::ranges::count(items, Py_None);
    if (ellipses > 1 || indexed > rank || items.size() > MAX_RANK) return nb::none();

    i64 packed[2 + 6 * MAX_RANK], lengths[2 * MAX_RANK];
    size_t axis = 0, dims = 0;
    auto length = [&] { return nb::cast<Py_ssize_t>(shape[axis]); };
    auto take = [&](i64 start, i64 step, i64 count) {
        std::ranges::copy(std::array<i64, 6>{start, count > 1 ? step : 1, count}, packed + 2 + 6 * axis++);
    };
    auto take_whole_axes = [&](size_t end) {
        while (axis < end) take(0, 1, lengths[dims++] = length());
    };
    for (PyObject* item : items) {
        if (item == Py_None) lengths[dims++] = 1;
        else if (item == Py_Ellipsis) take_whole_axes(axis + rank - indexed);
        else if (PySlice_Check(item)) {
            Py_ssize_t start, stop, step;
            if (PySlice_Unpack(item, &start, &stop, &step) < 0) return PyErr_Clear(), nb::none();
            if (step < 0) return nb::none();
            lengths[dims] = PySlice_AdjustIndices(length(), &start, &stop, step);
            take(start, step, lengths[dims++]);
        } else if (PySet_Contains(integers.ptr(), reinterpret_cast<PyObject*>(Py_TYPE(item))) == 1) {
            Py_ssize_t index = PyNumber_AsSsize_t(item, nullptr);  // one that overflows is clamped
            if (index < -length() || index >= length()) return nb::none();
            take(index < 0 ? index + length() : index, 1, 1);
        } else return nb::none();
    }
    take_whole_axes(rank);

    packed[0] = rank, packed[1] = 0;
    u64 cells = 1;
    for (size_t a = rank; a--;) {
        i64* spec = packed + 2 + 6 * a;
        spec[3] = cells;
        if (!spec[2] || u64(spec[2]) > most / cells) return nb::none();
        cells *= spec[2];
    }
    auto result = nb::steal(PyTuple_New(dims));
    if (!result) throw nb::python_error();
    for (size_t d = 0; d < dims; ++d) PyTuple_SET_ITEM(result.ptr(), d, nb::int_(lengths[d]).release().ptr());
    return nb::make_tuple(nb::bytes(packed, (2 + 6 * rank) * sizeof(i64)), result);
}

Span<const i64> numbers_in(nb::handle bytes) {
    require(PyBytes_Check(bytes.ptr()), "expected bytes");
    return {reinterpret_cast<const i64*>(PyBytes_AS_STRING(bytes.ptr())),
            PyBytes_GET_SIZE(bytes.ptr()) / sizeof(i64)};
}

// Tiles that share no cell, in order of their first rows. Each has a line of numbers: its box, whether it is
// dense, the greatest end on the first axis among the tiles up to it, and its reference.
struct Layer {
    Span<const i64> lines;
    size_t rank;

    // Calls f(box, whether it is dense, reference) for each tile with selected cells, until f returns false.
    template <class F>
    bool each_tile(const Selection& s, F&& f) const {
        size_t pitch = 2 * rank + 2 + sizeof(Ref) / sizeof(i64), count = lines.size / pitch, begin = 0;
        i64 first = s.axes[0].at(0), last = s.axes[0].at(s.axes[0].count - 1);
        for (size_t end = count; begin < end;) {
            size_t middle = (begin + end) / 2;
            if (lines[middle * pitch + 2 * rank + 1] <= first) begin = middle + 1;
            else end = middle;
        }
        for (size_t i = begin; i < count && lines[i * pitch] <= last; ++i) {
            const i64* line = lines.data + i * pitch;
            Box box(line, rank);
            Ref ref = load<Ref>(reinterpret_cast<const u8*>(line + 2 * rank + 2));
            if (s.touches(box) && !f(box, bool(line[2 * rank]), ref)) return false;
        }
        return true;
    }

    bool covers(const Selection& s, u64 cells) const {
        each_tile(s, [&](const Box& box, bool dense, const Ref&) {
            if (dense) cells -= s.count_in(box);
            return dense;
        });
        return cells == 0;
    }
};

// Kernels see a column-ordered tile as its transpose.
bool gather_reversed(Resident& resident, const Tile& tile, const Box& box, Selection s, const Result& out) {
    i64 bounds[2 * MAX_RANK];
    std::reverse_copy(box.lo, box.lo + s.rank, bounds);
    std::reverse_copy(box.hi, box.hi + s.rank, bounds + s.rank);
    std::reverse(s.axes.begin(), s.axes.begin() + s.rank);
    return gather_resident(resident, tile, Box(bounds, s.rank), s, out);
}

// Copies an outer selection out of all the layers of an array, oldest first. False if a block is missing.
bool paint_layers(Resident& resident, std::span<const Layer> layers, bool reversed, const void* fill,
                  const Selection& s, const Result& out) {
    size_t covering = layers.size();  // one past the newest layer that hides all older ones, or 0
    while (covering && !layers[covering - 1].covers(s, out.size)) --covering;
    if (!covering)
        with_item_size(out.item, [&](auto item) {
            for (size_t i = 0; i < out.size; ++i) std::memcpy(out.data + i * item, fill, item);
        });
    auto copy = [&](const Box& box, bool dense, const Ref& ref) {
        auto block = resident(ref);
        if (!block) return false;
        Tile tile(ref, *block);
        require(tile.item == out.item, "a tile holds another dtype");
        if (!dense) return paint_resident(resident, tile, s, out);
        return reversed ? gather_reversed(resident, tile, box, s, out)
                        : gather_resident(resident, tile, box, s, out);
    };
    bool found = true;
    for (size_t i = covering ? covering - 1 : 0; i < layers.size() && (found || resident.missed); ++i)
        layers[i].each_tile(s, [&](const Box& box, bool dense, const Ref& ref) {
            found = copy(box, dense, ref) && found;
            return found || resident.missed;
        });
    return found;
}

std::vector<Layer> layers_in(nb::tuple layers, size_t rank) {
    std::vector<Layer> found;
    for (nb::handle each : layers) found.push_back({numbers_in(each), rank});
    return found;
}

// Copies a window from `parse_window`, or any other outer selection. Returns the pool hits plus one, or 0 if
// a block must be read first.
size_t resident_window(Span<std::int32_t> table, Span<Slot> slots, Span<const u8> arena, i64 now,
                       nb::tuple layers, bool reversed, nb::bytes fill, nb::bytes packed,
                       Span<u8> result) try {
    Selection s(numbers_in(packed));
    require(!s.points && s.axes[0].count, "bad window");
    Resident resident({table, slots}, arena, now);
    Result out(result, fill.size());
    return paint_layers(resident, layers_in(layers, s.rank), reversed, fill.data(), s, out)
               ? resident.hits + 1
               : 0;
} catch (const Malformed&) {
    return 0;  // the general path reports it, with the file's name
}

// Copies boxes into `result`, each in C order. A line of `boxes` is the lows, the highs, and the first cell's
// place in the result. Returns (pool hits, the lines that lacked a block, those blocks), or None for damage.
nb::object resident_boxes(Span<std::int32_t> table, Span<Slot> slots, Span<const u8> arena, i64 now,
                          nb::tuple layers, bool reversed, nb::bytes fill, Span<const i64> boxes, size_t rank,
                          Span<u8> result) try {
    size_t pitch = 2 * rank + 1;
    require(rank >= 1 && rank <= MAX_RANK && boxes.size % pitch == 0, "bad boxes");
    i64 packed[2 + 6 * MAX_RANK] = {i64(rank), 0};
    for (size_t a = 0; a < rank; ++a) packed[3 + 6 * a] = 1;
    Selection s({packed, 2 + 6 * rank});
    Result whole(result, fill.size());
    Resident resident({table, slots}, arena, now);
    std::vector<Ref> missed;
    std::vector<i64> lacking;
    resident.missed = &missed;
    auto all = layers_in(layers, rank);
    for (size_t i = 0; i < boxes.size / pitch; ++i) {
        const i64* line = boxes.data + i * pitch;
        u64 cells = 1;
        for (size_t a = rank; a--;) {
            require(0 <= line[a] && line[a] <= line[rank + a], "bad boxes");
            Axis& axis = s.axes[a];
            axis.start = line[a], axis.count = line[rank + a] - line[a], axis.stride = cells;
            require(!__builtin_mul_overflow(cells, u64(axis.count), &cells), "bad boxes");
        }
        if (!cells) continue;
        Result out({whole.at(line[2 * rank], cells), cells * whole.item}, whole.item);
        if (!paint_layers(resident, all, reversed, fill.data(), s, out)) lacking.push_back(i);
    }
    return nb::make_tuple(resident.hits, as_bytes(lacking), as_bytes(missed));
} catch (const Malformed&) {
    return nb::none();  // the general path reports it, with the file's name
}

}  // namespace

KERNELS(m) {
    m.def("probe_key", probe_key, "point"_a, "space_tile"_a);
    m.def("resident_cell", resident_cell, "table"_a, "slots"_a, "arena"_a, "now"_a, "probes"_a,
          "space_tile"_a, "key"_a, "reversed"_a, "fill"_a, "value"_a);
    m.def("resident_rows", resident_rows, "table"_a, "slots"_a, "arena"_a, "now"_a, "bands"_a, "filter"_a,
          "patches"_a, "patch_pages"_a, "indices"_a, "out"_a, "others"_a);
    m.def("resident_runs", resident_runs, "table"_a, "slots"_a, "arena"_a, "now"_a, "bands"_a, "starts"_a,
          "bounds"_a, "out"_a);
    m.def("parse_window", parse_window, "key"_a.none(), "shape"_a, "integers"_a, "most"_a);
    m.def("resident_boxes", resident_boxes, "table"_a, "slots"_a, "arena"_a, "now"_a, "layers"_a,
          "reversed"_a, "fill"_a, "boxes"_a, "rank"_a, "result"_a);
    m.def("resident_window", resident_window, "table"_a, "slots"_a, "arena"_a, "now"_a, "layers"_a,
          "reversed"_a, "fill"_a, "packed"_a, "result"_a);
}
