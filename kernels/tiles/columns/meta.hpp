// Column groups: the meta, and finding a group's codes in a page. The layout is in docs/format.md.
#pragma once

#include "dispatch.hpp"
#include "tiles/tile.hpp"

enum class Kind : u8 { constant, coded, frame, raw, exceptions, offsets, runs };

// Mirrors GROUP in arraystore/tiles/columns/meta.py.
struct Group {
    Kind kind;
    u8 width;        // of a code; for raw groups, of a value
    u8 value_width;  // of a dictionary value, as an offset from the base; 0 if it is stored as it is
    u8 unused;
    u32 first, count;  // in the list of columns
    u32 tuples;
    u64 dictionary;  // where it starts in the meta
    u64 base;

    bool has_dictionary() const { return kind != Kind::frame && kind != Kind::raw; }
    bool is_listed() const { return kind >= Kind::exceptions; }
    size_t row_bytes() const { return is_listed() ? 0 : width; }
};
static_assert(sizeof(Group) == 32);

struct ColumnsHeader {
    u32 groups;
    Number number;
    u8 finite;
    u16 unused;
};

constexpr size_t MAX_PAGE_ROWS = 1 << 15;

// Calls f with the type in which base + offset is taken. Integers wrap, so signed ones count as unsigned.
template <class F>
void with_arithmetic(Number number, F&& f) {
    with_number(number, [&]<class T>(T) {
        if constexpr (std::is_integral_v<T>) f(std::make_unsigned_t<T>());
        else f(T());
    });
}

// A sparse group's list in one page: rows, and for all but offset lists a code for each.
struct Listed {
    const u8 *rows, *codes;
    size_t count, width;

    size_t row(size_t i) const { return load<u16>(rows + 2 * i); }
    u16 code(size_t i) const { return width == 1 ? codes[i] : load<u16>(codes + 2 * i); }
    // The first entry in [begin, end) whose row is at least `bound`.
    size_t lower(size_t bound, size_t begin, size_t end) const {
        while (begin < end) {
            size_t middle = (begin + end) / 2;
            if (row(middle) < bound) begin = middle + 1;
            else end = middle;
        }
        return begin;
    }
};

class Columns {
public:
    struct Placed : Group {
        size_t place;  // bytes in a row before this group's or, for a listed group, lists before its own
        const u8 *columns, *values;
        bool consecutive;
        size_t column(size_t j) const { return load<u32>(columns + 4 * j); }
    };

    ColumnsHeader header;
    size_t item, cols, row_bytes = 0, lists = 0;
    std::vector<Placed> groups;

    explicit Columns(const Tile& tile)
        : header(tile.meta.get<ColumnsHeader>(0)), item(tile.item), cols(tile.cols) {
        require(size_of(header.number) == item && tile.page_cols == cols && tile.page_rows <= MAX_PAGE_ROWS,
                "bad column groups");
        Bytes table = tile.meta.part(sizeof header, u64(header.groups) * sizeof(Group));
        Bytes columns = tile.meta.part(sizeof header + table.size, 4 * cols);
        groups.reserve(header.groups);
        std::vector<bool> named(cols);
        size_t listed = 0;
        for (size_t i = 0; i < header.groups; ++i) {
            Placed g{table.get<Group>(i * sizeof(Group)), 0, nullptr, nullptr, true};
            require(g.kind <= Kind::runs && g.count && g.first == listed, "bad column group");
            g.columns = columns.part(4 * listed, 4 * u64(g.count)).data;
            listed += g.count;
            for (size_t j = 0; j < g.count; ++j) {
                require(g.column(j) < cols, "a group names a column that is not there");
                require(!named[g.column(j)], "a column is in two groups");
                named[g.column(j)] = true;
                g.consecutive &= g.column(j) == g.column(0) + j;
            }
            if (g.has_dictionary()) {
                bool coded = g.kind == Kind::constant ? g.width == 0 : g.width == 1 || g.width == 2;
                require(coded && g.tuples && g.tuples <= 65536 && g.value_width <= 2, "bad dictionary");
                g.values =
                    tile.meta
                        .part(g.dictionary, u64(g.tuples) * g.count * (g.value_width ? g.value_width : item))
                        .data;
            } else {
                require(
                    g.count == 1 && (g.kind == Kind::raw ? g.width == item : g.width >= 1 && g.width <= 3),
                    "bad column group");
            }
            g.place = g.is_listed() ? lists++ : row_bytes;
            row_bytes += g.row_bytes();
            groups.push_back(g);
        }
        require(listed == cols, "the groups do not cover the columns");
    }

    void check(const Page& page) const {
        require(page.bytes.size >= page.rows * row_bytes + 4 * lists, "a page of column groups is too short");
    }

    // A raw group's values, or the first of the byte planes that hold other groups' codes.
    const u8* stream(const Placed& g, const Page& page) const {
        return page.bytes.data + g.place * page.rows;
    }

    Listed listed(const Placed& g, const Page& page) const {
        Bytes rest = page.bytes.from(page.rows * row_bytes);
        u32 begin = g.place ? rest.get<u32>(4 * g.place - 4) : 0;
        Bytes list = rest.from(4 * lists).part(begin, u64(rest.get<u32>(4 * g.place)) - begin);
        if (g.kind == Kind::offsets) {
            Bytes rows = list.from(2 * (g.tuples - 1));
            return {rows.data, list.data, rows.size / 2, 2};  // its "codes" are where each tuple's rows end
        }
        size_t count = list.size / (2 + g.width);
        return {list.data, list.data + 2 * count, count, g.width};
    }

    // Calls f(row less `row`, code) for the rows of an exceptions or offsets group that lack the first tuple.
    template <class F>
    void each_exception(const Placed& g, const Page& page, size_t row, size_t count, F&& f) const {
        Listed list = listed(g, page);
        auto span = [&](size_t begin, size_t end, auto code) {
            for (size_t i = row ? list.lower(row, begin, end) : begin; i < end && list.row(i) - row < count;
                 ++i)
                f(list.row(i) - row, code(i));
        };
        if (g.kind == Kind::exceptions)
            return span(0, list.count, [&](size_t i) {
                require(list.code(i) < g.tuples, "a code is not in its dictionary");
                return list.code(i);
            });
        for (size_t tuple = 1, begin = 0; tuple < g.tuples; begin = list.code(tuple++ - 1)) {
            require(list.code(tuple - 1) <= list.count, "an offset list is too long");
            span(begin, list.code(tuple - 1), [=](size_t) { return u16(tuple); });
        }
    }

    // Calls f(first row less `row`, rows, code) for each run.
    template <class F>
    void each_run(const Placed& g, const Page& page, size_t row, size_t count, F&& f) const {
        Listed list = listed(g, page);
        for (size_t i = list.lower(row, 0, list.count), done = 0; done < count; ++i) {
            require(i < list.count && list.row(i) >= row + done && list.code(i) < g.tuples, "bad run");
            size_t end = std::min(list.row(i) + 1 - row, count);
            f(done, end - done, list.code(i));
            done = end;
        }
    }

    // Writes the tuple numbers of some rows of a group that has a dictionary.
    [[gnu::always_inline]] void codes(const Placed& g, const Page& page, size_t row, size_t count,
                                      u16* __restrict out) const {
        if (g.kind == Kind::coded) {
            const u8* __restrict low = stream(g, page) + row;
            const u8* __restrict high = low + page.rows;
            u16 greatest = 0;
            if (g.width == 1)
                for (size_t i = 0; i < count; ++i) greatest = std::max(greatest, out[i] = low[i]);
            else
                for (size_t i = 0; i < count; ++i)
                    greatest = std::max(greatest, out[i] = u16(low[i] | high[i] << 8));
            return require(greatest < g.tuples, "a code is not in its dictionary");
        }
        listed_codes(g, page, row, count, out);
    }

    // Calls f with a function that gives a frame group's offset in each row from `row` on.
    template <class F>
    [[gnu::always_inline]] void with_offsets(const Placed& g, const Page& page, size_t row, F&& f) const {
        const u8* p = stream(g, page) + row;
        size_t n = page.rows;
        if (g.width == 1) f([=](size_t i) -> std::int32_t { return p[i]; });
        else if (g.width == 2) f([=](size_t i) -> std::int32_t { return p[i] | p[n + i] << 8; });
        else f([=](size_t i) -> std::int32_t { return p[i] | p[n + i] << 8 | p[2 * n + i] << 16; });
    }

    // Calls f with a function that gives value i of a group's dictionary, whose tuples lie one after another.
    template <class T, class F>
    [[gnu::always_inline]] static void with_values(const Placed& g, F&& f) {
        const u8* p = g.values;
        T base = load<T>(reinterpret_cast<const u8*>(&g.base));
        if (g.value_width == 0) f([=](size_t i) { return load<T>(p + i * sizeof(T)); });
        else if (g.value_width == 1) f([=](size_t i) { return plus(base, p[i]); });
        else f([=](size_t i) { return plus(base, load<u16>(p + 2 * i)); });
    }

    template <class T>
    [[gnu::always_inline]] static T plus(T base, std::int32_t offset) {
        if constexpr (std::is_integral_v<T>) return T(u64(base) + u64(offset));
        else return base + T(offset);
    }

private:
    [[gnu::noinline]] void listed_codes(const Placed& g, const Page& page, size_t row, size_t count,
                                        u16* out) const {
        if (g.kind == Kind::runs)
            return each_run(g, page, row, count,
                            [=](size_t i, size_t n, u16 code) { std::fill_n(out + i, n, code); });
        std::fill_n(out, count, 0);
        if (g.kind != Kind::constant)
            each_exception(g, page, row, count, [=](size_t i, u16 code) { out[i] = code; });
    }
};

// In tiles/columns/algebra.cpp and tiles/columns/gram.cpp. They need finite values.
void multiply_columns(const Columns& tile, const Product& product);
void extremes_of_columns(const Columns& tile, const Extremes& extremes);
bool gram_of_columns(const Columns& tile, std::span<const Rows> rows, Vectors<double> out);
