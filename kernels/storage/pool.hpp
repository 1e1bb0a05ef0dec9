// The pool's arrays, and blocks held in it, as the loops see them. arraystore/storage/pool.py owns the state.
#pragma once

#include "storage/refs.hpp"

#ifdef ARRAYSTORE_SANITIZE
#include <map>
#include <memory>
#endif

enum SlotState : u16 { FREE, LOADING, READY };

struct Slot {
    u64 nonce, offset;
    i64 start, used;
    u32 checksum, room;
    std::int32_t pins;
    u16 state, swept;
};
static_assert(sizeof(Slot) == 48);

// An open-addressed table of slot numbers, -1 where empty. It is never more than half full.
struct SlotTable {
    Span<std::int32_t> table;
    Span<Slot> slots;

    SlotTable(Span<std::int32_t> table, Span<Slot> slots) : table(table), slots(slots) {
        require(table.size >= 2 * slots.size && table.size && !(table.size & (table.size - 1)),
                "bad pool table");
    }

    size_t home(u64 nonce, u64 offset) const {
        u64 h = (nonce ^ offset) * 0x9E3779B97F4A7C15ull;
        return (h >> 32) & (table.size - 1);
    }

    Slot* find(const Ref& ref) const {
        size_t at = home(ref.nonce, ref.offset);
        for (size_t tries = 0; tries < table.size && size_t(table[at]) < slots.size; ++tries) {
            Slot& slot = slots[table[at]];
            if (slot.nonce == ref.nonce && slot.offset == ref.offset && slot.checksum == ref.checksum &&
                slot.state != FREE && slot.room >= ref.size)
                return &slot;
            at = (at + 1) & (table.size - 1);
        }
        return nullptr;
    }

    void insert(size_t id) const {
        size_t at = home(slots[id].nonce, slots[id].offset);
        for (size_t tries = 0; table[at] >= 0; at = (at + 1) & (table.size - 1))
            require(++tries < table.size, "the pool table is full");
        table[at] = std::int32_t(id);
    }
};

struct Bytes {
    const u8* data = nullptr;
    size_t size = 0;

    Bytes part(u64 start, u64 count) const {
        require(fits(start, count, size), "a block is shorter than its header says");
        return {data + start, count};
    }
    Bytes from(u64 start) const { return part(start, size - start); }
    template <class T>
    T get(u64 start) const {
        return load<T>(part(start, sizeof(T)).data);
    }
};

// The arena is one allocation, so a sanitizer would not see a loop run from a block into its neighbour.
// In a sanitized build the loops therefore get each block as a copy of exactly its size.
struct Fence {
#ifdef ARRAYSTORE_SANITIZE
    struct Free {
        void operator()(u8* copy) const { ::operator delete(copy, std::align_val_t(64)); }
    };
    using Copies = std::map<std::pair<const u8*, size_t>, std::unique_ptr<u8, Free>>;
    std::shared_ptr<Copies> copies = std::make_shared<Copies>();

    Bytes operator()(Bytes block) const {
        auto& copy = (*copies)[{block.data, block.size}];
        if (!copy) {
            copy.reset(static_cast<u8*>(::operator new(block.size, std::align_val_t(64))));
            std::copy_n(block.data, block.size, copy.get());
        }
        return {copy.get(), block.size};
    }
#else
    Bytes operator()(Bytes block) const { return block; }
#endif
};

// `Held.native` of arraystore/storage/blocks.py.
struct Held {
    Span<const u8> arena, spare;
    Span<const i64> starts;
    Span<const Ref> refs;
    Fence fence = {};

    size_t size() const { return refs.size; }
    Bytes operator[](size_t i) const {
        require(i < starts.size && i < refs.size, "no such held block");
        u64 start = starts[i];
        if (start < arena.size) return fence(Bytes{arena.data, arena.size}.part(start, refs[i].size));
        return fence(Bytes{spare.data, spare.size}.part(start - arena.size, refs[i].size));
    }
};

namespace nanobind::detail {
template <>
struct type_caster<Held> {
    NB_TYPE_CASTER(Held, const_name("Held"))
    type_caster<Span<const u8>> arena, spare;
    type_caster<Span<const i64>> starts;
    type_caster<Span<const Ref>> refs;

    bool from_python(handle source, uint8_t flags, cleanup_list* cleanup) noexcept {
        PyObject* parts = source.ptr();
        if (!PyTuple_Check(parts) || PyTuple_GET_SIZE(parts) != 4) return false;
        auto take = [&](auto& caster, int i) {
            return caster.from_python(PyTuple_GET_ITEM(parts, i), flags, cleanup);
        };
        if (!take(arena, 0) || !take(spare, 1) || !take(starts, 2) || !take(refs, 3)) return false;
        value = {arena.value, spare.value, starts.value, refs.value};
        return true;
    }
};
}  // namespace nanobind::detail
