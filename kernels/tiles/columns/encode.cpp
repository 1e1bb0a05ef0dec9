// Measuring groups of columns, and writing them in the forms that the planner chose.
#include <bit>
#include <cmath>
#include <limits>

#include "tiles/columns/meta.hpp"

namespace {

constexpr u64 GOLDEN = 0x9E3779B97F4A7C15ull;

// Mirrors _FIELDS in arraystore/tiles/columns/survey.py.
struct Survey {
    i64 first, count;
    i64 limit;   // give up on a dictionary beyond this many tuples
    i64 tuples;  // 0 if it gave up
    i64 commonest, runs, singles;
    i64 span;  // greatest less least value, or -1 if they are not all small integers
    u64 base;
    i64 finite;
};

template <class T>
struct Table {
    using Bits = std::conditional_t<
        sizeof(T) == 8, u64,
        std::conditional_t<sizeof(T) == 4, u32, std::conditional_t<sizeof(T) == 2, u16, u8>>>;
    const u8* data;
    size_t rows, cols;
    const u8* at(size_t row, size_t col) const { return data + (row * cols + col) * sizeof(T); }
    T value(size_t row, size_t col) const { return load<T>(at(row, col)); }
    Bits bits(size_t row, size_t col) const { return load<Bits>(at(row, col)); }
};

template <class F>
void with_table(Span<const u8> bytes, size_t cols, int number, Span<const u32> columns, F&& f) {
    for (u32 column : columns) require(column < cols, "no such column");
    with_number(Number(number), [&]<class T>(T) {
        require(cols && bytes.size && bytes.size % (cols * sizeof(T)) == 0, "bad matrix");
        f(Table<T>{bytes.data, bytes.size / sizeof(T) / cols, cols}, T());
    });
}

// Numbers the distinct tuples, the commonest as 0, and gives a row that has each.
// False if there are too many.
template <class T>
bool number_tuples(const Table<T>& table, std::span<const u32> columns, Survey& survey, u16* codes,
                   std::vector<u32>& examples) {
    size_t limit = std::min<size_t>({size_t(survey.limit), table.rows, 65536});
    int bits = std::bit_width(2 * limit);
    std::vector<std::int32_t> slots(size_t(1) << bits, -1);
    std::vector<u32> counts;
    // Each column has its own multiplier, so a tuple's products do not wait for one another.
    std::vector<u64> factors(columns.size());
    for (u64 state = 0; u64& factor : factors) factor = (state = (state ^ state >> 29) * GOLDEN + GOLDEN) | 1;
    bool adjoining = columns.size() > 4 && std::ranges::adjacent_find(columns, [](u32 a, u32 b) {
                                               return b != a + 1;
                                           }) == columns.end();
    auto same = [&](size_t a, size_t b) {
        if (adjoining)
            return !std::memcmp(table.at(a, columns[0]), table.at(b, columns[0]), columns.size() * sizeof(T));
        u64 differs = 0;
        for (u32 column : columns) differs |= table.bits(a, column) ^ table.bits(b, column);
        return !differs;
    };
    survey.runs = 0;
    for (size_t row = 0; row < table.rows; ++row) {
        if (row && same(row, row - 1)) {
            ++counts[codes[row] = codes[row - 1]];
            continue;
        }
        u64 hash = 0;
        for (size_t j = 0; j < columns.size(); ++j) {
            u64 value = table.bits(row, columns[j]);
            hash += (value ^ value >> 32) * factors[j];
        }
        size_t at = (hash ^ hash >> 32) * GOLDEN >> (64 - bits);
        while (slots[at] >= 0 && !same(row, examples[slots[at]])) at = (at + 1) & (slots.size() - 1);
        if (slots[at] < 0) {
            if (examples.size() == limit) return false;
            slots[at] = examples.size();
            examples.push_back(row);
            counts.push_back(0);
        }
        ++counts[codes[row] = slots[at]];
        ++survey.runs;
    }
    u16 top = std::max_element(counts.begin(), counts.end()) - counts.begin();
    for (size_t row = 0; row < table.rows; ++row)
        codes[row] = codes[row] == top ? 0 : codes[row] == 0 ? top : codes[row];
    std::swap(examples[0], examples[top]);
    survey.tuples = examples.size();
    survey.commonest = counts[top];
    survey.singles = std::count(counts.begin(), counts.end(), 1u);
    return true;
}

template <class T, class Row>
void find_range(const Table<T>& table, std::span<const u32> columns, size_t rows, Row&& row, Survey& survey) {
    T least = table.value(row(0), columns[0]), greatest = least;
    bool whole = true, finite = true;
    for (size_t i = 0; i < rows; ++i)
        for (u32 column : columns) {
            T value = table.value(row(i), column);
            least = std::min(least, value), greatest = std::max(greatest, value);
            if constexpr (std::is_floating_point_v<T>) {
                constexpr T EXACT = T(1ull << (std::numeric_limits<T>::digits - 2));
                finite &= std::isfinite(value);
                whole &= std::abs(value) <= EXACT &&
                         std::bit_cast<typename Table<T>::Bits>(T(i64(value))) == table.bits(row(i), column);
            }
        }
    u64 span = ~u64(0);
    if constexpr (std::is_integral_v<T>) span = u64(greatest) - u64(least);
    else if (whole) span = u64(i64(greatest) - i64(least));
    survey.span = span >> 62 ? -1 : i64(span);
    survey.base = 0;
    std::memcpy(&survey.base, &least, sizeof least);
    survey.finite = finite;
}

// Fills in each survey, and row i of `codes` for group i.
// Returns an example row for every tuple, group by group.
nb::bytes survey_columns(Span<const u8> matrix, size_t cols, int number, Span<const u32> columns,
                         Span<Survey> surveys, Span<u16> codes) {
    std::vector<u32> all;
    {
        nb::gil_scoped_release unlocked;
        with_table(matrix, cols, number, columns, [&](const auto& table, auto) {
            require(codes.size == surveys.size * table.rows, "lengths differ");
            std::vector<u32> examples;
            for (size_t k = 0; k < surveys.size; ++k) {
                Survey& survey = surveys[k];
                require(survey.count > 0 && fits(survey.first, survey.count, columns.size), "bad group");
                std::span<const u32> own(columns.data + survey.first, survey.count);
                examples.clear();
                survey.tuples = 0;
                if (survey.limit > 0 &&
                    number_tuples(table, own, survey, codes.data + k * table.rows, examples)) {
                    find_range(table, own, examples.size(), [&](size_t i) { return examples[i]; }, survey);
                    all.insert(all.end(), examples.begin(), examples.end());
                } else {
                    find_range(table, own, table.rows, [](size_t i) { return i; }, survey);
                }
            }
        });
    }
    return as_bytes(all);
}

template <class T>
u32 offset_from(u64 base, T value) {
    T least = load<T>(reinterpret_cast<const u8*>(&base));
    if constexpr (std::is_integral_v<T>) return u32(u64(value) - u64(least));
    else return u32(i64(value) - i64(least));
}

void put(std::vector<u8>& out, u64 value, size_t bytes) {
    for (size_t k = 0; k < bytes; ++k) out.push_back(u8(value >> 8 * k));
}

template <class Code>
void write_planes(const Code* __restrict codes, size_t rows, size_t planes, u8* __restrict to) {
    for (size_t plane = 0; plane < planes; ++plane)
        for (size_t i = 0; i < rows; ++i) to[plane * rows + i] = u8(codes[i] >> 8 * plane);
}

void write_list(const Group& g, const u16* codes, size_t rows, std::vector<u8>& out) {
    std::vector<u16> listed;
    for (size_t i = 0; i < rows; ++i)
        if (g.kind == Kind::runs ? i + 1 == rows || codes[i + 1] != codes[i] : codes[i] != 0)
            listed.push_back(i);
    if (g.kind == Kind::offsets) {
        std::stable_sort(listed.begin(), listed.end(), [&](u16 a, u16 b) { return codes[a] < codes[b]; });
        for (size_t tuple = 1, end = 0; tuple < g.tuples; ++tuple) {
            while (end < listed.size() && codes[listed[end]] == tuple) ++end;
            put(out, end, 2);
        }
    }
    for (u16 row : listed) put(out, row, 2);
    if (g.kind != Kind::offsets)
        for (u16 row : listed) put(out, codes[row], g.width);
}

// Returns (dictionaries, pages), and fills in where each page ends.
// `examples` has those of the groups with dictionaries.
nb::tuple write_columns(Span<const u8> matrix, size_t cols, int number, Span<const u32> columns,
                        Span<const Group> groups, Span<const u16> codes, Span<const u32> examples,
                        size_t page_rows, Span<i64> bounds) {
    std::vector<u8> dictionaries, pages;
    {
        nb::gil_scoped_release unlocked;
        with_table(matrix, cols, number, columns, [&]<class T>(const auto& table, T) {
            require(codes.size == groups.size * table.rows && page_rows && page_rows <= MAX_PAGE_ROWS,
                    "lengths differ");
            require(bounds.size == (table.rows - 1) / page_rows + 2, "lengths differ");
            size_t next = 0, row_bytes = 0, lists = 0;
            for (const Group& g : groups) {
                require(g.count && fits(g.first, g.count, columns.size) && g.value_width <= 2, "bad group");
                require(g.kind == Kind::raw ? g.width == sizeof(T) : g.width <= 3, "bad group");
                row_bytes += g.row_bytes(), lists += g.is_listed();
                for (size_t t = 0; g.has_dictionary() && t < g.tuples; ++t, ++next) {
                    require(next < examples.size && examples[next] < table.rows, "bad example");
                    for (u32 column : std::span(columns.data + g.first, g.count)) {
                        if (g.value_width)
                            put(dictionaries, offset_from(g.base, table.value(examples[next], column)),
                                g.value_width);
                        else put(dictionaries, table.bits(examples[next], column), sizeof(T));
                    }
                }
            }
            std::vector<u32> offsets(std::min(page_rows, table.rows));
            pages.reserve(table.rows * row_bytes);
            bounds[0] = 0;
            for (size_t page = 0, start = 0; start < table.rows;
                 start += page_rows, bounds[++page] = pages.size()) {
                size_t rows = std::min(page_rows, table.rows - start), at = pages.size(),
                       ends = at + rows * row_bytes;
                pages.resize(ends + 4 * lists);
                size_t lists_start = pages.size();
                for (size_t k = 0; k < groups.size; at += rows * groups[k++].row_bytes()) {
                    const Group g = groups[k];
                    const u16* own = codes.data + k * table.rows + start;
                    size_t column = columns[g.first];
                    u8* to = pages.data() + at;
                    if (g.is_listed()) {
                        write_list(g, own, rows, pages);
                        store(&pages[ends], u32(pages.size() - lists_start));
                        ends += 4;
                    } else if (g.kind == Kind::raw) {
                        for (size_t i = 0; i < rows; ++i)
                            store(to + i * sizeof(T), table.bits(start + i, column));
                    } else if (g.kind == Kind::frame) {
                        const Table<T> cells = table;  // a copy, which the stores cannot change
                        u32* __restrict found = offsets.data();
                        for (size_t i = 0; i < rows; ++i)
                            found[i] = offset_from(g.base, cells.value(start + i, column));
                        write_planes(found, rows, g.width, to);
                    } else {
                        write_planes(own, rows, g.width, to);
                    }
                }
            }
        });
    }
    return nb::make_tuple(as_bytes(dictionaries), as_bytes(pages));
}

}  // namespace

KERNELS(m) {
    m.def("survey_columns", survey_columns, "matrix"_a, "cols"_a, "number"_a, "columns"_a, "surveys"_a,
          "codes"_a);
    m.def("write_columns", write_columns, "matrix"_a, "cols"_a, "number"_a, "columns"_a, "groups"_a,
          "codes"_a, "examples"_a, "page_rows"_a, "bounds"_a);
}
