// Blocks that are already in the pool, for reads that take one call.
#pragma once

#include <optional>

#include "tiles/tile.hpp"

// The caller holds the pool's lock throughout, so nothing needs pinning.
class Resident {
    SlotTable index;
    Bytes arena;
    i64 now;
    Fence fence;

public:
    size_t hits = 0;
    std::vector<Ref>* missed = nullptr;  // if set, it gets the blocks that were not there

    Resident(SlotTable index, Span<const u8> arena, i64 now)
        : index(index), arena{arena.data, arena.size}, now(now) {}

    // Starts fetching the table entry that a lookup will need or, once that is there, its slot.
    void expect(const Ref& ref, bool slot) const {
        const std::int32_t* entry = &index.table[index.home(ref.nonce, ref.offset)];
        __builtin_prefetch(slot ? static_cast<const void*>(index.slots.data + std::max(*entry, 0)) : entry);
    }

    std::optional<Bytes> operator()(const Ref& ref) {
        Slot* slot = index.find(ref);
        if (!slot || slot->state != READY) {
            if (missed) missed->push_back(ref);
            return std::nullopt;
        }
        slot->used = now;
        slot->swept = 0;
        ++hits;
        return fence(arena.part(slot->start, ref.size));
    }

    // The block to give to `Page` or `Tile::page_in`. A tile's only page lies in the tile's own block.
    std::optional<Bytes> page(const Tile& tile, u64 number) {
        return tile.ref.children ? (*this)(tile.page_ref(number)) : Bytes();
    }
};

// Newer values for `size` bytes of a row, from `offset` on. They lie at `start` in the block of a sparse
// page. Mirrors PATCH in arraystore/read/patches.py.
struct Patch {
    i64 row;
    u32 offset, size, page, start;
};

// These copy the cells that an outer selection takes from one tile. They return false if a page is not in
// the pool. The first is in dense.cpp, and the second in sparse.cpp.
bool gather_resident(Resident& resident, const Tile& tile, const Box& box, const Selection& s,
                     const Result& out);
bool paint_resident(Resident& resident, const Tile& tile, const Selection& s, const Result& out);
