// The items of text and ragged arrays, as runs of one array of values.
#include "binding.hpp"

namespace {

// Given each run's start and stop, fills in the starts, and where each run goes if they are put one after
// another. Returns how many of them begin where the last one ended, or -1 if one is not within `length`.
i64 run_bounds(Span<const i64> pairs, i64 length, Span<i64> starts, Span<i64> bounds) {
    require(pairs.size == 2 * starts.size && bounds.size == starts.size + 1, "lengths differ");
    i64 joined = bounds[0] = 0;
    for (size_t i = 0; i < starts.size; ++i) {
        i64 start = starts[i] = pairs[2 * i], stop = pairs[2 * i + 1];
        if (start < 0 || start > stop || stop > length) return -1;
        if (__builtin_add_overflow(bounds[i], stop - start, &bounds[i + 1])) return -1;
        joined += i && start == pairs[2 * i - 1];
    }
    return joined;
}

template <class F>
nb::object list_of(Span<const i64> bounds, F&& item) {
    require(bounds.size, "bad bounds");
    auto list = nb::steal(PyList_New(bounds.size - 1));
    if (!list) throw nb::python_error();
    for (size_t i = 0; i + 1 < bounds.size; ++i) {
        PyObject* made = item(bounds[i], bounds[i + 1]);
        if (!made) throw nb::python_error();
        PyList_SET_ITEM(list.ptr(), i, made);
    }
    return list;
}

nb::object cut_sequences(nb::handle values, Span<const i64> bounds) {
    return list_of(bounds,
                   [&](i64 start, i64 stop) { return PySequence_GetSlice(values.ptr(), start, stop); });
}

nb::object cut_texts(Span<const u8> utf8, Span<const i64> bounds) {
    return list_of(bounds, [&](i64 start, i64 stop) {
        require(0 <= start && start <= stop && size_t(stop) <= utf8.size, "bad bounds");
        return PyUnicode_DecodeUTF8(reinterpret_cast<const char*>(utf8.data) + start, stop - start, nullptr);
    });
}

}  // namespace

KERNELS(m) {
    m.def("run_bounds", run_bounds, "pairs"_a, "length"_a, "starts"_a, "bounds"_a);
    m.def("cut_sequences", cut_sequences, "values"_a, "bounds"_a);
    m.def("cut_texts", cut_texts, "utf8"_a, "bounds"_a);
}
