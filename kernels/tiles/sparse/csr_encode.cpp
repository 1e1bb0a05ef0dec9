// Measuring a matrix's cells, indexing their values, and writing the pages that tiles/sparse/csr.hpp reads.
#include <bit>
#include <limits>

#include "dispatch.hpp"
#include "tiles/sparse/csr.hpp"

namespace {

// Of the steps from each cell to the next.
struct Steps {
    i64 backward = 0, new_lines = 0, over_byte = 0, over_two = 0, over_four = 0;
    i64 least, greatest;  // index
};

// How many of the next `most` steps from cell i stay in its line and have gaps from 1 to `limit`.
[[gnu::always_inline]] inline size_t short_steps(const i64* lines, const i64* indices, size_t i, size_t most,
                                                 u64 limit) {
    typedef u64 Four __attribute__((vector_size(32)));
    auto four = [](const i64* at) { return load<Four>(reinterpret_cast<const u8*>(at)); };
    size_t n = 0;
    for (; n + 8 <= most; n += 8) {
        Four bad = {};
        for (size_t at = i + n; at < i + n + 8; at += 4) {
            Four gaps = four(indices + at + 1) - four(indices + at);
            bad |= ((gaps | (gaps - 1)) & ~limit) | (four(lines + at + 1) ^ u64(lines[i]));
        }
        if (bad[0] | bad[1] | bad[2] | bad[3]) break;
    }
    while (n < most && lines[i + n + 1] == lines[i] && u64(indices[i + n + 1] - indices[i + n] - 1) < limit)
        ++n;
    return n;
}

Steps survey(const i64* lines, const i64* indices, size_t n) {
    Steps result;
    vectorized([=, &result] {
        Steps s{.least = indices[0], .greatest = indices[n - 1]};
        for (size_t i = 0; !s.backward && (i += short_steps(lines, indices, i, n - 1 - i, 0xFF) + 1) < n;) {
            i64 same = -i64(lines[i] == lines[i - 1]), gap = (indices[i] - indices[i - 1]) & same;
            s.backward = (lines[i] < lines[i - 1]) | (gap < -same);
            s.new_lines += 1 + same;
            s.over_byte += gap > 0xFF, s.over_two += gap > 0xFFFF, s.over_four += gap > 0xFFFFFFFF;
            s.least = std::min(s.least, indices[i]), s.greatest = std::max(s.greatest, indices[i - 1]);
        }
        result = s;
    });
    return result;
}

struct Plan {
    size_t gap_width, units, bytes;  // of indices. Units, and so bytes, are bounds
};

Plan plan(const Steps& s, size_t n, size_t unit_bytes) {
    Plan best{0, 0, SIZE_MAX};
    size_t least = SIZE_MAX;
    for (auto [width, over] : {std::pair{1, s.over_byte}, {2, s.over_two}, {4, s.over_four}}) {
        size_t breaks = 1 + s.new_lines + over, units = std::min(n, breaks + n / UNIT_CELLS);
        // A unit also costs a mispredicted branch, which is worth a few bytes.
        size_t bytes = units * unit_bytes + (n - breaks) * width, cost = bytes + 4 * units;
        if (cost < least) least = cost, best = {size_t(width), units, bytes};
    }
    return best;
}

// For cells in the order of their lines: (lines, units, bytes of indices, bytes that COO's would take).
// Else None.
nb::object measure_lines(Span<const i64> lines, Span<const i64> indices, size_t page_cells) {
    size_t n = lines.size;
    require(n && indices.size == n && page_cells, "lengths differ");
    Steps s;
    {
        nb::gil_scoped_release unlocked;
        s = survey(lines.data, indices.data, n);
    }
    if (s.backward) return nb::none();
    u64 line_span = u64(lines[n - 1] - lines[0]) / ((n - 1) / page_cells + 1) + 1;
    size_t offsets = offset_width(line_span) + offset_width(s.greatest - s.least + 1);
    Plan best = plan(s, n, 2 + offsets);
    return nb::make_tuple(s.new_lines + 1, best.units, best.bytes, n * offsets);
}

// Distinct values in order of first appearance, by open addressing on their bits.
template <class Bits>
struct ValueTable {
    struct Entry {
        Bits bits;
        u32 number;  // the code plus one; 0 if free
    };
    std::vector<Entry> entries = std::vector<Entry>(1 << 11);
    std::vector<Bits> values;

    static Entry& place(Entry* entries, size_t mask, Bits bits) {
        u64 h = u64(bits);
        if constexpr (sizeof(Bits) > 8) h ^= u64(bits >> 64) * 0xC2B2AE3D27D4EB4F;
        size_t at = (h ^ h >> 32) * 0x9E3779B97F4A7C15 >> 32 & mask;
        while (entries[at].bits != bits && entries[at].number) [[unlikely]]
            at = (at + 1) & mask;
        return entries[at];
    }
    Entry& place(Bits bits) { return place(entries.data(), entries.size() - 1, bits); }
    [[gnu::noinline]] u32 add(Bits bits) {
        values.push_back(bits);
        if (values.size() * 4 > entries.size()) {
            entries.assign(entries.size() * 4, {});
            for (size_t i = 0; i < values.size(); ++i) place(values[i]) = {values[i], u32(i + 1)};
        }
        return (place(bits) = {bits, u32(values.size())}).number;
    }
};

// Writes each value's code, in the width that their count needs, and returns the distinct values.
// The answer is empty if there are more than `limit`. `codes` has room for four bytes a value.
nb::bytes tabulate_values(Span<const u8> values, size_t item, size_t limit, Span<u8> codes) {
    require(item && values.size % item == 0 && codes.size == values.size / item * 4, "lengths differ");
    size_t n = values.size / item;
    std::vector<u8> distinct;
    {
        nb::gil_scoped_release unlocked;
        with_item_size(item, [&](auto size) {
            using Bits = std::conditional_t<(size() > 8), unsigned __int128, u64>;
            ValueTable<Bits> table;
            const u8* from = values.data;
            u8* to = codes.data;
            auto* entries = table.entries.data();
            size_t width = 1, mask = table.entries.size() - 1;
            for (size_t i = 0, count = n; i < count; ++i) {
                Bits bits = 0;
                std::memcpy(&bits, from + i * size, size);
                u32 number = table.place(entries, mask, bits).number;
                if (!number) [[unlikely]] {
                    if ((number = table.add(bits)) > limit) return;
                    entries = table.entries.data(), mask = table.entries.size() - 1;
                    if (size_t wider = code_width(number); wider > width) {
                        for (size_t j = i; j-- > 0;) {
                            u32 code = width == 1 ? to[j] : load<u16>(to + 2 * j);
                            std::memcpy(to + j * wider, &code, wider);
                        }
                        width = wider;
                    }
                }
                store(to + i * width, number - 1);  // the next code overwrites the excess
            }
            distinct.resize(table.values.size() * size);
            for (size_t i = 0; i < table.values.size(); ++i)
                std::memcpy(&distinct[i * size], &table.values[i], size);
        });
    }
    return as_bytes(distinct);
}

// 0 unless it is a whole number from 1 to 255.
template <class T>
u8 as_count(T value) {
    if constexpr (std::is_floating_point_v<T>) {
        // This sum has the nearest integer in its lowest bits. A cast would be undefined for large values.
        constexpr T SHIFT = T(u64(1) << (std::numeric_limits<T>::digits - 1));
        using Bits = std::conditional_t<sizeof(T) == 4, u32, u64>;
        int code = std::bit_cast<Bits>(value + SHIFT) & 0xFF;
        return code & -int(T(code) == value);
    } else {
        return u8(value) & -int(u64(value) <= 0xFF);
    }
}

// Writes each value as a byte, and returns the greatest.
// It is 0 unless they are all whole numbers from 1 to 255.
unsigned tabulate_counts(u8 number, Span<const u8> values, Span<u8> codes) {
    require(values.size == codes.size * size_of(Number(number)), "lengths differ");
    nb::gil_scoped_release unlocked;
    u8 least = 1, greatest = 0;
    with_number(Number(number), [&]<class T>(T) {
        constexpr size_t GLANCE = 1024;
        for (size_t first = 0; first < codes.size && least; first += GLANCE)
            vectorized([=, &least, &greatest] {
                const u8* __restrict from = values.data + first * sizeof(T);
                u8* __restrict to = codes.data + first;
                u8 low = least, high = greatest;
                for (size_t i = 0, n = std::min(GLANCE, codes.size - first); i < n; ++i) {
                    u8 code = as_count(load<T>(from + i * sizeof(T)));
                    to[i] = code, low = std::min(low, code), high = std::max(high, code);
                }
                least = low, greatest = high;
            });
    });
    return least ? greatest : 0;
}

// Appends a page, but for its values, and gives its box as lines and then indices, lows before highs.
void append_indices(const i64* lines, const i64* indices, size_t n, std::vector<u8>& data, i64* box) {
    Steps s = survey(lines, indices, n);
    require(!s.backward, "cells are out of order");
    box[0] = lines[0], box[1] = s.least, box[2] = lines[n - 1] + 1, box[3] = s.greatest + 1;
    size_t line_width = offset_width(box[2] - box[0]), index_width = offset_width(box[3] - box[1]);
    Plan best = plan(s, n, 2 + line_width + index_width);
    std::vector<u16> starts;
    starts.reserve(best.units + 1);
    std::vector<u8> gaps(n * best.gap_width);
    with_width(best.gap_width, [&](auto narrow) {
        vectorized([=, &starts, to = gaps.data()]() mutable {
            using Gap = decltype(narrow);
            for (size_t i = 0; i < n;) {
                starts.push_back(u16(i));
                size_t steps = short_steps(lines, indices, i, std::min(n - i, UNIT_CELLS) - 1, Gap(-1));
                u8* __restrict out = to;
                const i64* from = indices + i;
                for (size_t j = 0; j < steps; ++j) store(out + j * sizeof(Gap), Gap(from[j + 1] - from[j]));
                i += steps + 1, to += steps * sizeof(Gap);
            }
        });
    });
    size_t units = starts.size(), at = data.size();
    starts.push_back(u16(n));
    data.resize(at + 16 + units * (2 + line_width + index_width));
    auto put = [&](u64 value, size_t width) { store(&data[at], value), at += width; };
    put(n, 2), put(units, 2), put(best.gap_width, 4);
    for (size_t u = 0; u < units; ++u) put(starts[u + 1], 2);
    for (size_t u = 0; u < units; ++u) put(lines[starts[u]] - box[0], line_width);
    for (size_t u = 0; u < units; ++u) put(indices[starts[u]] - box[1], index_width);
    data.resize(at);
    data.insert(data.end(), gaps.begin(), gaps.begin() + (n - units) * best.gap_width);
}

// Returns (pages, their boxes, their bounds).
// A page has about `page_cells`, and ends with a line if one ends near.
nb::tuple encode_lines(Span<const i64> lines, Span<const i64> indices, Span<const u8> cells, size_t major,
                       size_t page_cells) {
    size_t n = lines.size;
    require(n && indices.size == n && cells.size % n == 0 && major < 2, "lengths differ");
    require(page_cells && page_cells * 3 / 2 <= MOST_PAGE_CELLS, "bad page size");
    size_t width = cells.size / n;
    std::vector<u8> data;
    std::vector<i64> boxes, bounds{0};
    {
        nb::gil_scoped_release unlocked;
        data.reserve(cells.size + 2 * n + 64);
        for (size_t first = 0, stop; first < n; first = stop) {
            stop = n - first <= page_cells * 3 / 2 ? n : first + page_cells;
            if (stop < n) {
                size_t start = std::lower_bound(&lines[first], &lines[stop], lines[stop]) - lines.data;
                size_t end = std::upper_bound(&lines[stop], &lines[first + page_cells * 3 / 2], lines[stop]) -
                             lines.data;
                if (start > first + page_cells / 2) stop = start;
                else if (end < first + page_cells * 3 / 2) stop = end;
            }
            i64 box[4];
            append_indices(&lines[first], &indices[first], stop - first, data, box);
            data.insert(data.end(), cells.data + first * width, cells.data + stop * width);
            for (size_t i = 0; i < 4; ++i) boxes.push_back(box[i ^ major]);
            bounds.push_back(data.size());
        }
    }
    return nb::make_tuple(as_bytes(data), as_bytes(boxes), as_bytes(bounds));
}

// Lists the coordinates of SciPy's compressed form, whose two arrays have integers of `item` bytes, for the
// entries from `first` on. Returns whether every index is below `length`.
bool expand_lines(Span<const u8> pointers, Span<const u8> indices, size_t item, size_t first, u64 length,
                  Span<i64> lines, Span<i64> out) {
    size_t n = out.size;
    require((item == 4 || item == 8) && lines.size == n && fits(first, n, indices.size / item),
            "lengths differ");
    nb::gil_scoped_release unlocked;
    bool inside = false;
    auto expand = [&]<class T>(T) {
        auto pointer = [&](size_t line) { return u64(load<T>(pointers.data + line * sizeof(T))); };
        size_t count = pointers.size / sizeof(T), next = 0;  // the first line that starts after `first`
        for (size_t step = std::bit_floor(count); step; step /= 2)
            if (next + step <= count && pointer(next + step - 1) <= first) next += step;
        for (size_t done = 0; done < n; ++next) {
            require(next && next < count && pointer(next) >= first + done,
                    "a matrix's pointers do not ascend");
            size_t end = std::min<u64>(pointer(next) - first, n);
            std::fill(lines.data + done, lines.data + end, next - 1);
            done = end;
        }
        vectorized([=, &inside] {
            u64 signs = 0;
            for (size_t i = 0; i < n; ++i) {
                u64 index = out[i] = load<T>(indices.data + (first + i) * sizeof(T));
                signs |= index | (length - 1 - index);
            }
            inside = !(signs >> 63);
        });
    };
    item == 4 ? expand(std::int32_t()) : expand(i64());
    return inside;
}

}  // namespace

KERNELS(m) {
    m.def("measure_lines", measure_lines, "lines"_a, "indices"_a, "page_cells"_a);
    m.def("tabulate_values", tabulate_values, "values"_a, "item"_a, "limit"_a, "codes"_a);
    m.def("tabulate_counts", tabulate_counts, "number"_a, "values"_a, "codes"_a);
    m.def("expand_lines", expand_lines, "pointers"_a, "indices"_a, "item"_a, "first"_a, "length"_a, "lines"_a,
          "out"_a);
    m.def("encode_lines", encode_lines, "lines"_a, "indices"_a, "cells"_a, "major"_a, "page_cells"_a);
}
