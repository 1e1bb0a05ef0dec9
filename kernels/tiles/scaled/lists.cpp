// A meta under which the same pages are positions in lists, so that a function need only be applied to those.
#include "tiles/scaled/meta.hpp"

namespace {

using namespace scaled;

// Returns None if a column's codes are its values, or the lists would have over `most` entries in all.
nb::object list_scaled(Span<const u8> given, size_t cols, size_t most) {
    Bytes meta{given.data, given.size};
    Bytes records = meta.part(0, sizeof(Head) + cols * sizeof(Column));
    auto room_of = [](const Column& c) {
        return c.form == Form::listed ? list_room(c) : u64(1) << (c.bits & 63);
    };
    size_t total = 0;
    for (size_t j = 0; j < cols; ++j) {
        Column c = meta.get<Column>(sizeof(Head) + j * sizeof(Column));
        if (c.form == Form::floats || c.width > 2 || room_of(c) > most - total) return nb::none();
        require(c.power <= MAX_POWER && c.listed <= room_of(c), "bad scaled column");
        total += room_of(c);
    }
    std::vector<u8> out(records.size + total * sizeof(double));
    {
        nb::gil_scoped_release unlocked;
        std::memcpy(out.data(), records.data, records.size);
        for (size_t j = 0, at = records.size; j < cols; ++j) {
            Column c = meta.get<Column>(sizeof(Head) + j * sizeof(Column));
            int count = room_of(c);
            u8* list = &out[at];
            for (int code = 0; code < count && c.form != Form::listed; ++code) {
                double value = code * c.step + c.base;
                if (c.power) value /= TENS[c.power];
                store(list + code * sizeof(double), c.form == Form::single ? float(value) : value);
            }
            std::memcpy(list, meta.part(c.list, c.listed * sizeof(double)).data, c.listed * sizeof(double));
            store(&out[sizeof(Head) + j * sizeof(Column)],
                  Column{c.width, Form::listed, 0, 0, c.offset, u32(count), u32(at), 0, 0});
            at += count * sizeof(double);
        }
    }
    return as_bytes(out);
}

}  // namespace

KERNELS(m) { m.def("list_scaled", list_scaled, "given"_a, "cols"_a, "most"_a); }
