// Sums of the rows that a mask keeps, and making that mask from the rows' own columns.
#include <functional>

#include "ops/add_rows.hpp"
#include "tiles/cells/cells.hpp"
#include "tiles/strips.hpp"

namespace {

constexpr size_t LONG_ROW = 32;  // columns that are worth listing each kept row for

// Decodes some columns, each into a row of `out`. Returns the least place of the rows, and the greatest plus
// one, or None if a page does not hold whole rows.
nb::object take_columns(Held tiles, Span<const i64> bounds, Held pages, Span<const Task> tasks,
                        Span<const i64> packed, int number, Span<const i64> columns, Span<u8> out) {
    require(columns.size, "no columns");
    size_t item = size_of(Number(number)), height = out.size / item / columns.size, lo = height, hi = 0;
    bool whole = true;
    {
        nb::gil_scoped_release unlocked;
        each_tiles_rows(tiles, bounds, pages, tasks, packed, Number(number), height, ~size_t(0),
                        [&](const Tile& tile, DenseReader& reader, size_t, std::span<const Rows> rows) {
                            if (!(whole = whole && tile.page_cols == tile.cols)) return;
                            for (size_t k = 0; k < columns.size; ++k)
                                for (const Rows& some : rows) {
                                    require(u64(columns[k]) < tile.cols, "no such column");
                                    reader.decode(some.page, some.row, some.count, columns[k], 1,
                                                  out.data + (k * height + some.at) * item, item);
                                    lo = std::min(lo, some.at), hi = std::max(hi, some.at + some.count);
                                }
                        });
    }
    return whole ? nb::object(nb::make_tuple(lo, hi)) : nb::none();
}

// A column against a number. It mirrors COMPARISON in arraystore/engine/sources/row_functions.py.
struct Comparison {
    i64 column, relation;
    double limit;
};

class Comparer {
    std::vector<u8> cells;
    std::vector<double> values;

public:
    // Sets the mask where every comparison holds.
    void operator()(DenseReader& reader, Number number, const Rows& rows, Span<const Comparison> all,
                    u8* mask) {
        size_t item = size_of(number), count = rows.count;
        cells.resize(std::max(cells.size(), count * item)), values.resize(std::max(values.size(), count));
        u8* decoded = number == Number::f64 ? reinterpret_cast<u8*>(values.data()) : cells.data();
        std::fill_n(mask, count, 1);
        for (const Comparison& each : all) {
            require(u64(each.column) < rows.page.cols && u64(each.relation) < 6, "no such comparison");
            reader.decode(rows.page, rows.row, count, each.column, 1, decoded, item);
            if (number != Number::f64)
                with_cell(number, [=, to = values.data()]<class T>(T) {
                    for (size_t i = 0; i < count; ++i) to[i] = load<T>(decoded + i * sizeof(T));
                });
            vectorized([=, from = values.data(), limit = each.limit, relation = each.relation] {
                auto keep = [=](auto holds) {
                    u8* __restrict to = mask;
                    for (size_t i = 0; i < count; ++i) to[i] &= holds(from[i], limit);
                };
                if (relation == 0) keep(std::less());
                else if (relation == 1) keep(std::less_equal());
                else if (relation == 2) keep(std::equal_to());
                else if (relation == 3) keep(std::not_equal_to());
                else if (relation == 4) keep(std::greater_equal());
                else keep(std::greater());
            });
        }
    }
};

class Adder {
    std::vector<double> weights, sums;
    std::vector<Rows> kept;

    // A product spares the decoding, but 0 * inf is NaN.
    bool by_weights(DenseReader& reader, std::span<const Rows> rows, size_t cols, double* out) {
        weights.resize(mask.size), sums.assign(cols, 0);
        for (const Rows& some : rows)
            for (size_t i = some.at; i < some.at + some.count; ++i) weights[i] = mask[i] != 0;
        if (!reader.multiply({true, number, rows, {}, {weights.data(), 1, 0}, {sums.data(), 1, 0}}) ||
            !std::ranges::all_of(sums, [](double sum) { return std::isfinite(sum); }))
            return false;
        for (size_t j = 0; j < cols; ++j) out[j] += sums[j];
        return true;
    }

    bool by_listing(DenseReader& reader, std::span<const Rows> rows, double* out) {
        size_t count = 0;
        kept.clear();
        for (const Rows& some : rows)
            for (size_t i = 0; i < some.count; ++i)
                if (mask[some.at + i]) kept.push_back({some.page, some.row + i, 1, count++});
        weights.assign(count, 1);
        return !count || reader.multiply({true, number, kept, {}, {weights.data(), 1, 0}, {out, 1, 0}});
    }

public:
    Number number;
    Span<const u8> mask;

    Adder(Number number, Span<const u8> mask) : number(number), mask(mask) {}

    void operator()(const Tile& tile, DenseReader& reader, std::span<const Rows> rows, double* out) {
        if (StripReader* own = reader.strips(number)) return strips::masked_sums(*own, rows, mask.data, out);
        bool is_done = tile.cols >= LONG_ROW && dynamic_cast<CellReader*>(&reader)
                           ? by_listing(reader, rows, out)
                           : tile.encoding != PLAIN && by_weights(reader, rows, tile.cols, out);
        auto group = [mask = mask](size_t at) { return mask[at] ? 0 : -1; };
        if (!is_done) add_rows(tile, reader, number, rows, group, {out, 1, 0});
    }
};

size_t count_kept(const u8* mask, size_t rows) {
    size_t count = 0;
    vectorized([=, &count] {
        u32 own = 0;
        for (size_t i = 0; i < rows; ++i) own += mask[i] != 0;
        count = own;
    });
    return count;
}

// Adds the rows that `mask` keeps to `result`, and returns their number. The others do not count, even if
// they hold NaN. Given comparisons, it first makes the mask from them, or returns None if a page does not
// hold whole rows.
nb::object masked_sums(Held tiles, Span<const i64> bounds, Held pages, Span<const Task> tasks,
                       Span<const i64> packed, int code, Span<const Comparison> comparisons, Span<u8> mask,
                       Span<double> result) {
    Number number = Number(code);
    size_t kept = 0;
    bool whole = true;
    {
        nb::gil_scoped_release unlocked;
        Comparer compare;
        Adder add(number, {mask.data, mask.size});
        each_tiles_rows(tiles, bounds, pages, tasks, packed, number, mask.size, result.size,
                        [&](const Tile& tile, DenseReader& reader, size_t col, std::span<const Rows> all) {
                            if (comparisons.size && !(whole = whole && tile.page_cols == tile.cols)) return;
                            // Strips are added a page at a time, while comparing has it in the cache.
                            size_t step = comparisons.size && reader.strips(number) ? 1 : all.size();
                            for (size_t from = 0; from < all.size(); from += step) {
                                for (const Rows& some : all.subspan(from, step)) {
                                    if (comparisons.size)
                                        compare(reader, number, some, comparisons, &mask[some.at]);
                                    if (!col && !some.page.col)
                                        kept += count_kept(&mask[some.at], some.count);
                                }
                                add(tile, reader, all.subspan(from, step), result.data + col);
                            }
                        });
    }
    return whole ? nb::object(nb::int_(kept)) : nb::none();
}

}  // namespace

KERNELS(m) {
    m.def("take_columns", take_columns, "tiles"_a, "bounds"_a, "pages"_a, "tasks"_a, "packed"_a, "number"_a,
          "columns"_a, "out"_a);
    m.def("masked_sums", masked_sums, "tiles"_a, "bounds"_a, "pages"_a, "tasks"_a, "packed"_a, "number"_a,
          "comparisons"_a, "mask"_a, "result"_a);
}
