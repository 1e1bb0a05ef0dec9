// Reading one cell from blocks that are already in the pool, in one call.
#include <optional>

#include "sparse.hpp"

namespace {

// The caller holds the pool's lock throughout, so nothing needs pinning.
class Resident {
    SlotTable index;
    Bytes arena;
    i64 now;

public:
    size_t hits = 0;

    Resident(SlotTable index, Span<const u8> arena, i64 now) : index(index), arena{arena.data, arena.size}, now(now) {}

    std::optional<Bytes> operator()(const Ref& ref) {
        Slot* slot = index.find(ref);
        if (!slot || slot->state != READY) return std::nullopt;
        slot->used = now;
        slot->swept = 0;
        ++hits;
        return arena.part(slot->start, ref.size);
    }
};

bool contains(const Box& box, const i64* point, size_t rank) {
    for (size_t a = 0; a < rank; ++a)
        if (point[a] < box.lo[a] || point[a] >= box.hi[a]) return false;
    return true;
}

enum class Outcome { found, absent, not_resident };

Outcome from_dense(Resident& resident, const Tile& tile, const Box& stored, const i64* point, size_t rank, bool reversed, u8* value) {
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
            each_cell(*reader, 0, reader->count, tile.item, [&](const i64* coords, size_t pitch, const u8* from) {
                for (size_t a = 0; a < rank; ++a)
                    if (coords[a * pitch] != point[a]) return;
                take(from);
            });
        if (found) return Outcome::found;
    }
    return Outcome::absent;
}

// `probe` is a box, then a box and a reference for each tile that meets it, newest first.
// Returns (value, pool hits), or None if `key` is outside the box or a block must be read first.
nb::object resident_cell(Span<std::int32_t> table, Span<Slot> slots, Span<const u8> arena, i64 now, Span<const i64> probe,
                         nb::tuple key, bool reversed, nb::bytes fill) {
    size_t rank = key.size(), entry = 2 * rank + sizeof(Ref) / sizeof(i64);
    require(rank >= 1 && rank <= MAX_RANK && probe.size >= 2 * rank, "bad probe");
    i64 point[MAX_RANK];
    for (size_t a = 0; a < rank; ++a)
        if (!nb::try_cast(key[a], point[a])) return nb::none();
    if (!contains(Box(probe.data, rank), point, rank)) return nb::none();
    Resident resident({table, slots}, arena, now);
    for (size_t at = 2 * rank; at + entry <= probe.size; at += entry) {
        Box box(probe.data + at, rank);
        if (!contains(box, point, rank)) continue;
        Ref ref = load<Ref>(reinterpret_cast<const u8*>(probe.data + at + 2 * rank));
        auto block = resident(ref);
        if (!block) return nb::none();
        u8 value[16];
        Outcome outcome;
        try {
            Tile tile(ref, *block);
            require(tile.item == fill.size(), "a tile holds another dtype");
            outcome = tile.sparse ? from_sparse(resident, tile, point, rank, value)
                                  : from_dense(resident, tile, box, point, rank, reversed, value);
        } catch (const Malformed&) {
            return nb::none();  // the general path reports it, with the file's name
        }
        if (outcome == Outcome::not_resident) return nb::none();
        if (outcome == Outcome::found) return nb::make_tuple(nb::bytes(value, fill.size()), resident.hits);
    }
    return nb::make_tuple(fill, resident.hits);
}

}  // namespace

KERNELS(m) { m.def("resident_cell", resident_cell); }
