// The delta and shuffle filters of the block codecs. Bytes past the last whole item pass through.
#include "binding.hpp"
#include "dispatch.hpp"

namespace {

// Width is a std::integral_constant for the usual widths, which lets the loops vectorize.
template <class Width>
void transpose(const u8* __restrict from, u8* __restrict to, size_t items, Width width, bool undo) {
    vectorized([=] {
        const u8* __restrict source = from;
        u8* __restrict target = to;
        const size_t count = items, step = width;
        if (undo) {
            for (size_t i = 0; i < count; i++)
                for (size_t k = 0; k < step; k++) target[i * step + k] = source[k * count + i];
        } else {
            for (size_t k = 0; k < step; k++)
                for (size_t i = 0; i < count; i++) target[k * count + i] = source[i * step + k];
        }
    });
}

void shuffle_bytes(Span<const u8> source, Span<u8> target, size_t width, bool undo) {
    require(source.size == target.size && width > 0, "a shuffle needs buffers of one size and a width");
    if (!source.size) return;
    nb::gil_scoped_release released;
    size_t items = source.size / width, whole = items * width;
    if (width == 2) transpose(source.data, target.data, items, std::integral_constant<size_t, 2>(), undo);
    else if (width == 4)
        transpose(source.data, target.data, items, std::integral_constant<size_t, 4>(), undo);
    else if (width == 8)
        transpose(source.data, target.data, items, std::integral_constant<size_t, 8>(), undo);
    else transpose(source.data, target.data, items, width, undo);
    std::memcpy(target.data + whole, source.data + whole, source.size - whole);
}

template <class T>
void difference(Span<u8> data, bool undo) {
    T last = 0;
    for (size_t at = 0; at + sizeof(T) <= data.size; at += sizeof(T)) {
        T item = load<T>(data.data + at), result = undo ? T(item + last) : T(item - last);
        std::memcpy(data.data + at, &result, sizeof(T));
        last = undo ? result : item;
    }
}

// In place, on unsigned items, wrapping around.
void delta_bytes(Span<u8> data, size_t width, bool undo) {
    require(width == 1 || width == 2 || width == 4 || width == 8, "a delta needs a width of 1, 2, 4 or 8");
    nb::gil_scoped_release released;
    if (width == 1) difference<u8>(data, undo);
    else if (width == 2) difference<u16>(data, undo);
    else if (width == 4) difference<u32>(data, undo);
    else difference<u64>(data, undo);
}

}  // namespace

KERNELS(m) {
    m.def("shuffle_bytes", shuffle_bytes, "source"_a, "target"_a, "width"_a, "undo"_a);
    m.def("delta_bytes", delta_bytes, "data"_a, "width"_a, "undo"_a);
}
