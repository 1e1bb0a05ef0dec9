// Sums of the selected rows of dense tiles: by label, and weighted by a product with those rows.
#include <utility>

#include "ops/add_rows.hpp"
#include "tiles/strips.hpp"

namespace {

// Adds each row to the row of `result` that its label names. `result` has `cols` columns.
void group_sums(Held tiles, Span<const i64> bounds, Held pages, Span<const Task> tasks,
                Span<const i64> packed, int number, Span<const i64> labels, size_t cols,
                Span<double> result) {
    nb::gil_scoped_release unlocked;
    require(cols, "lengths differ");
    each_tiles_rows(tiles, bounds, pages, tasks, packed, Number(number), labels.size, cols,
                    [&](const Tile& tile, DenseReader& reader, size_t col, std::span<const Rows> rows) {
                        auto group = [labels](size_t at) { return labels[at]; };
                        add_rows(tile, reader, Number(number), rows, group,
                                 {result.data + col, result.size / cols, cols});
                    });
}

// The chain as two products in A, on rows that are few enough to be still in the cache for the second.
template <class A>
class TwoProducts {
    std::vector<A> vectors, weighted;
    std::vector<double> inner;
    std::vector<Rows> own;

    static Product product(bool left, Number number, std::span<const Rows> rows, Vectors<const A> in,
                           Vectors<double> out) {
        if constexpr (std::is_same_v<A, float>) return {left, number, rows, in, {}, out};
        else return {left, number, rows, {}, in, out};
    }

public:
    // False, with nothing added, if the reader has no kernel for them.
    bool operator()(DenseReader& reader, const Chain& chain, std::span<const Rows> rows) {
        size_t count = chain.out.count, cols = chain.out.pitch, height = 0;
        if (vectors.empty()) vectors.assign(chain.vectors.data, chain.vectors.data + count * cols);
        own.assign(rows.begin(), rows.end());
        for (Rows& some : own) some.at = std::exchange(height, height + some.count);
        inner.assign(count * height, 0), weighted.resize(count * height);
        if (!reader.multiply(product(false, chain.number, own, {vectors.data(), count, cols},
                                     {inner.data(), count, height})))
            return false;
        for (size_t k = 0; k < count; ++k)
            for (size_t r = 0; r < own.size(); ++r) {
                const double* from = &inner[k * height + own[r].at];
                const double* weights =
                    chain.weights.count ? chain.weights[k % chain.weights.count] + rows[r].at : nullptr;
                vectorized([=, to = &weighted[k * height + own[r].at], n = own[r].count] {
                    for (size_t i = 0; i < n; ++i) to[i] = weights ? A(from[i]) * A(weights[i]) : A(from[i]);
                });
            }
        return reader.multiply(product(true, chain.number, own, {weighted.data(), count, height}, chain.out));
    }
};

template <class A>
void chain_in(TwoProducts<A>& both, const Tile& tile, DenseReader& reader, const Chain& chain) {
    // A reader with dictionaries multiplies them once for each call, so it gets the whole tile.
    bool by_pages = tile.meta.size <= 64;
    for (std::span<const Rows> left = chain.rows; !left.empty();) {
        size_t taken = by_pages ? 1 : left.size();
        while (taken < left.size() && left[taken].page.row == left[0].page.row) ++taken;
        if (!both(reader, chain, left.first(taken)))
            each_decoded(tile, reader, left.first(taken),
                         [&](DenseReader& plain, std::span<const Rows> part) { both(plain, chain, part); });
        left = left.subspan(taken);
    }
}

// Adds x.T @ (weights * (x @ vectors)) to `result`, for `count` vectors. With `single`, products may be taken
// in float32. Returns false, and stops, at a page that does not hold whole rows.
bool chain(Held tiles, Span<const i64> bounds, Held pages, Span<const Task> tasks, Span<const i64> packed,
           int number, Span<const double> vectors, size_t count, Span<const double> weights, size_t height,
           bool single, Span<double> result) {
    nb::gil_scoped_release unlocked;
    require(count && height && result.size == vectors.size, "lengths differ");
    size_t cols = vectors.size / count;
    Chain wanted{Number(number),
                 {},
                 {vectors.data, count, cols},
                 {weights.data, weights.size / height, height},
                 {result.data, count, cols}};
    require(wanted.weights.count <= 1 || wanted.weights.count == count, "lengths differ");
    TwoProducts<float> in_singles;
    TwoProducts<double> in_doubles;
    bool whole = true;
    each_tiles_rows(tiles, bounds, pages, tasks, packed, Number(number), height, cols,
                    [&](const Tile& tile, DenseReader& reader, size_t, std::span<const Rows> rows) {
                        wanted.rows = rows;
                        if (!(whole = whole && tile.page_cols == cols)) return;
                        if (StripReader* own = reader.strips(wanted.number)) strips::chain(*own, wanted);
                        else if (single) chain_in(in_singles, tile, reader, wanted);
                        else if (!chain_of_cells(reader, wanted)) chain_in(in_doubles, tile, reader, wanted);
                    });
    return whole;
}

}  // namespace

KERNELS(m) {
    m.def("group_sums", group_sums, "tiles"_a, "bounds"_a, "pages"_a, "tasks"_a, "packed"_a, "number"_a,
          "labels"_a, "cols"_a, "result"_a);
    m.def("chain", chain, "tiles"_a, "bounds"_a, "pages"_a, "tasks"_a, "packed"_a, "number"_a, "vectors"_a,
          "count"_a, "weights"_a, "height"_a, "single"_a, "result"_a);
}
