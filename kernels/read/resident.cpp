// Small reads from blocks that are already in the pool, each in one call.
#include <optional>

#include "tiles/sparse/search.hpp"

namespace {

// The caller holds the pool's lock throughout, so nothing needs pinning.
class Resident {
    SlotTable index;
    Bytes arena;
    i64 now;
    Fence fence;

public:
    size_t hits = 0;

    Resident(SlotTable index, Span<const u8> arena, i64 now)
        : index(index), arena{arena.data, arena.size}, now(now) {}

    // Starts fetching the table entry that a lookup will need or, once that is there, its slot.
    void expect(const Ref& ref, bool slot) const {
        const std::int32_t* entry = &index.table[index.home(ref.nonce, ref.offset)];
        __builtin_prefetch(slot ? static_cast<const void*>(index.slots.data + std::max(*entry, 0)) : entry);
    }

    std::optional<Bytes> operator()(const Ref& ref) {
        Slot* slot = index.find(ref);
        if (!slot || slot->state != READY) return std::nullopt;
        slot->used = now;
        slot->swept = 0;
        ++hits;
        return fence(arena.part(slot->start, ref.size));
    }
};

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
    auto block = tile.ref.children ? resident(tile.page_ref(number)) : Bytes();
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
        auto block = tile.ref.children ? resident(tile.page_ref(number)) : Bytes();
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

// A tile of whole rows, from `start` to the next band's.
struct Band {
    i64 start;
    Ref ref;
};

// Copies rows, in any order, from an array that is just these bands; the last only marks its end.
// Returns the pool hits, or 0 if an index is out of range or a block must be read first.
size_t resident_rows(Span<std::int32_t> table, Span<Slot> slots, Span<const u8> arena, i64 now,
                     Span<const Band> bands, Span<const i64> indices, Span<u8> out) try {
    size_t n = indices.size;
    require(n && bands.size >= 2 && out.size % n == 0, "lengths differ");
    Resident resident({table, slots}, arena, now);
    struct Row {
        size_t band, number;
        Ref ref;
        Bytes block;
    };
    struct Open {
        Tile tile;
        std::unique_ptr<DenseReader> reader;
    };
    // Each step depends on a cache miss of the one before, so each is taken for all rows at once.
    std::vector<Row> rows(n);
    std::vector<std::optional<Open>> tiles(std::min(bands.size, n));
    std::vector<size_t> seat(n), owner(tiles.size());
    for (size_t i = 0; i < n; ++i) {
        if (indices[i] < bands[0].start || indices[i] >= bands[bands.size - 1].start) return 0;
        size_t band = 0;
        for (size_t left = bands.size - 1; left > 1; left -= left / 2)
            band += bands[band + left / 2].start <= indices[i] ? left / 2 : 0;
        size_t at = band % tiles.size();
        while (owner[at] && owner[at] != band + 1) at = (at + 1) % tiles.size();
        owner[at] = band + 1;
        rows[i].band = band, seat[i] = at;
    }
    std::vector<Bytes> headers(tiles.size());
    for (size_t at = 0; at < tiles.size(); ++at) {
        if (!owner[at]) continue;
        const Ref& ref = bands[owner[at] - 1].ref;
        auto block = resident(ref);
        if (!block) return 0;
        headers[at] = *block;
        __builtin_prefetch(block->data + ref.children * sizeof(Ref));
    }
    size_t row_bytes = out.size / n;
    for (size_t at = 0; at < tiles.size(); ++at) {
        if (!owner[at]) continue;
        const Band* band = &bands[owner[at] - 1];
        Tile tile(band->ref, headers[at]);
        if (tile.page_cols != tile.cols || tile.rows != band[1].start - band->start) return 0;
        require(size_t(tile.cols) * tile.item == row_bytes, "a tile does not fit its array");
        tiles[at] = {tile, Readers<DenseReader>::of(tile)};
    }
    for (size_t i = 0; i < n; ++i) {
        const Tile& tile = tiles[seat[i]]->tile;
        rows[i].number = u32(indices[i] - bands[rows[i].band].start) / tile.page_rows;
        rows[i].ref = tile.page_ref(rows[i].number);
    }
    for (const Row& row : rows) resident.expect(row.ref, false);
    for (const Row& row : rows) resident.expect(row.ref, true);
    for (Row& row : rows) {
        auto block = resident(row.ref);
        if (!block) return 0;
        row.block = *block;
    }
    auto visit = [&](size_t i, auto&& f) {
        Open& open = *tiles[seat[i]];
        Page page(open.tile, rows[i].number, rows[i].block);
        f(*open.reader, page, indices[i] - bands[rows[i].band].start - page.row);
    };
    constexpr size_t AHEAD = 4;
    for (size_t i = 0; i < n + AHEAD; ++i) {
        if (i < n)
            visit(i, [](DenseReader& reader, const Page& page, size_t row) { reader.expect(page, row); });
        if (i >= AHEAD)
            visit(i - AHEAD, [&](DenseReader& reader, const Page& page, size_t row) {
                reader.check(page);
                reader.decode(page, row, 1, 0, page.cols, out.data + (i - AHEAD) * row_bytes, row_bytes);
            });
    }
    return resident.hits;
} catch (const Malformed&) {
    return 0;  // the general path reports it, with the file's name
}

}  // namespace

KERNELS(m) {
    m.def("probe_key", probe_key, "point"_a, "space_tile"_a);
    m.def("resident_cell", resident_cell, "table"_a, "slots"_a, "arena"_a, "now"_a, "probes"_a,
          "space_tile"_a, "key"_a, "reversed"_a, "fill"_a, "value"_a);
    m.def("resident_rows", resident_rows, "table"_a, "slots"_a, "arena"_a, "now"_a, "bands"_a, "indices"_a,
          "out"_a);
}
