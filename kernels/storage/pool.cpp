// Batch loops over the pool's arrays. The caller holds the pool's lock.
#include "storage/pool.hpp"

#include <sys/mman.h>

namespace {

using Table = Span<std::int32_t>;

// Pins the blocks that are ready. Returns how many are not.
size_t pool_find(Table table, Span<Slot> slots, Span<const Ref> refs, Span<i64> ids, Span<i64> starts,
                 i64 now, bool swept) {
    require(ids.size == refs.size && starts.size == refs.size, "lengths differ");
    SlotTable index(table, slots);
    size_t missed = 0;
    for (size_t i = 0; i < refs.size; ++i) {
        Slot* slot = index.find(refs[i]);
        if (!slot || slot->state != READY) {
            ids[i] = starts[i] = -1;
            ++missed;
            continue;
        }
        ++slot->pins;
        slot->used = now;
        slot->swept &= u16(swept);
        ids[i] = slot - slots.data;
        starts[i] = slot->start;
    }
    return missed;
}

struct Gap {
    i64 start, end;
};

// Gives a slot and arena space, next-fit, to each block that has none.
// Returns the bytes that found no room, and the highest arena offset given out.
nb::tuple pool_place(Table table, Span<Slot> slots, Span<const i64> free, Span<Gap> gaps, Span<i64> cursor,
                     Span<const Ref> refs, Span<i64> ids, Span<i64> starts, i64 now, bool swept) {
    require(ids.size == refs.size && starts.size == refs.size && cursor.size == 2, "lengths differ");
    SlotTable index(table, slots);
    i64 lacking = 0, top = 0;
    for (size_t i = 0; i < refs.size; ++i) {
        const Ref& ref = refs[i];
        if (ids[i] >= 0 || ref.size > (1u << 26) || index.find(ref)) continue;
        // Rounding up bounds the bookkeeping of tiny blocks, and keeps pages on cache lines.
        i64 room = std::max<i64>((ref.size + 63) & ~63u, 512);
        while (size_t(cursor[1]) < gaps.size && gaps[cursor[1]].end - gaps[cursor[1]].start < room)
            ++cursor[1];
        if (size_t(cursor[0]) >= free.size || size_t(cursor[1]) >= gaps.size) {
            lacking += room;
            continue;
        }
        size_t id = free[cursor[0]++];
        require(id < slots.size, "no such slot");
        Gap& gap = gaps[cursor[1]];
        slots[id] = {ref.nonce, ref.offset, gap.start, now, ref.checksum, u32(room), 1, LOADING, swept};
        index.insert(id);
        ids[i] = id;
        starts[i] = gap.start;
        top = gap.start += room;
    }
    return nb::make_tuple(lacking, top);
}

nb::bytes pool_absent(Table table, Span<Slot> slots, Span<const Ref> refs) {
    SlotTable index(table, slots);
    std::vector<i64> absent;
    for (size_t i = 0; i < refs.size; ++i)
        if (!index.find(refs[i])) absent.push_back(i);
    return as_bytes(absent);
}

void pool_index(Table table, Span<Slot> slots) {
    SlotTable index(table, slots);
    std::fill(table.begin(), table.end(), -1);
    for (size_t id = 0; id < slots.size; ++id)
        if (slots[id].state != FREE) index.insert(id);
}

}  // namespace

KERNELS(m) {
    m.def("pool_find", pool_find, "table"_a, "slots"_a, "refs"_a, "ids"_a, "starts"_a, "now"_a, "swept"_a);
    m.def("pool_place", pool_place, "table"_a, "slots"_a, "free"_a, "gaps"_a, "cursor"_a, "refs"_a, "ids"_a,
          "starts"_a, "now"_a, "swept"_a);
    m.def("pool_absent", pool_absent, "table"_a, "slots"_a, "refs"_a);
    m.def("pool_index", pool_index, "table"_a, "slots"_a);
    m.def(
        "pool_settle",
        [](Span<Slot> slots, Span<const i64> ids, u16 state) {
            for (i64 id : ids)
                if (size_t(id) < slots.size) slots[id].state = state;
        },
        "slots"_a, "ids"_a, "state"_a);
    m.def(
        "pool_release",
        [](Span<Slot> slots, Span<const i64> ids) {
            for (i64 id : ids)
                if (size_t(id) < slots.size) --slots[id].pins;
        },
        "slots"_a, "ids"_a);
#ifdef MADV_HUGEPAGE
    // Only a hint: kernels built without huge pages refuse it.
    m.def(
        "prefer_huge_pages", [](Span<u8> arena) { madvise(arena.data, arena.size, MADV_HUGEPAGE); },
        "arena"_a);
#endif
}
