// Reading column groups.
#include "tiles/columns/meta.hpp"
#include "tiles/strips.hpp"

namespace {

class ColumnsReader final : public ColumnReader {
    Columns tile;

    static constexpr size_t CHUNK = 64;  // rows; their part of the result stays in the first-level cache

    template <class T>
    [[gnu::always_inline]] void decode_group(const Columns::Placed& g, const Page& page, size_t row,
                                             size_t rows, size_t col, size_t cols, u8* __restrict out,
                                             size_t pitch) {
        size_t first = g.column(0) - col, count = g.count;
        if (!g.has_dictionary()) {
            if (first >= cols) return;
            u8* to = out + first * sizeof(T);
            const u8* raw = tile.stream(g, page) + row * sizeof(T);
            T base = load<T>(reinterpret_cast<const u8*>(&g.base));
            if (g.kind == Kind::raw)
                for (size_t i = 0; i < rows; ++i) store(to + i * pitch, load<T>(raw + i * sizeof(T)));
            else
                tile.with_offsets(g, page, row, [&](auto offset) {
                    for (size_t i = 0; i < rows; ++i) store(to + i * pitch, Columns::plus(base, offset(i)));
                });
            return;
        }
        bool whole = g.consecutive && fits(first, count, cols), wanted = whole;
        for (size_t j = 0; j < count && !wanted; ++j) wanted = g.column(j) - col < cols;
        if (!wanted) return;
        u16 codes[CHUNK];
        tile.codes(g, page, row, rows, codes);
        Columns::with_values<T>(g, [&](auto value) {
            if (whole && count > 3) {
                for (size_t i = 0; i < rows; ++i) {
                    u8* __restrict to = out + i * pitch + first * sizeof(T);
                    for (size_t j = 0, at = codes[i] * count; j < count; ++j)
                        store(to + j * sizeof(T), value(at + j));
                }
                return;
            }
            for (size_t j = 0; j < count; ++j)
                if (size_t c = g.column(j) - col; c < cols)
                    for (size_t i = 0; i < rows; ++i)
                        store(out + i * pitch + c * sizeof(T), value(codes[i] * count + j));
        });
    }

    bool computable(Number number) const { return tile.header.finite && number == tile.header.number; }

    // Summing weights before multiplying by a tuple is only sound if none is infinite.
    bool finite_operand(const Product& product) const {
        bool finite = true;
        product.each_vector([&](const auto* in, double*) {
            auto scan = [&](size_t first, size_t count) {
                vectorized([&] {
                    int bad = 0;
                    for (size_t i = first; i < first + count; ++i) bad |= in[i] - in[i] != 0;
                    finite &= !bad;
                });
            };
            if (!product.left) scan(0, tile.cols);
            else
                for (const Rows& rows : product.rows) scan(rows.at, rows.count);
        });
        return finite;
    }

    // Each stretch costs a pass over the groups, so the short gaps that patches leave are multiplied too. The
    // values are finite, so a weight of zero leaves a row out exactly. False if there is no such gap.
    bool multiply_across_gaps(const Product& product) const {
        constexpr size_t LONGEST_GAP = 32;
        auto follows = [](const Rows& before, const Rows& rows) {
            return rows.page.row == before.page.row && rows.row - (before.row + before.count) <= LONGEST_GAP;
        };
        if (std::ranges::adjacent_find(product.rows, follows) == product.rows.end()) return false;
        std::vector<Rows> joined;
        std::vector<size_t> places;  // of each stretch among the joined rows
        for (const Rows& rows : product.rows) {
            if (joined.empty() || !follows(joined.back(), rows))
                joined.push_back(
                    {rows.page, rows.row, 0, joined.empty() ? 0 : joined.back().at + joined.back().count});
            places.push_back(joined.back().at + rows.row - joined.back().row);
            joined.back().count = rows.row + rows.count - joined.back().row;
        }
        size_t length = joined.back().at + joined.back().count, count = product.out.count, k = 0;
        std::vector<double> along(count * length);
        auto each_stretch = [&](auto f) {
            product.each_vector([&](const auto* in, double* out) {
                for (size_t i = 0; i < places.size(); ++i)
                    f(in, out, product.rows[i].at, product.rows[i].count, &along[k * length + places[i]]);
                ++k;
            });
        };
        Product own = product;
        own.rows = joined;
        if (product.left) {
            each_stretch(
                [](auto in, double*, size_t at, size_t n, double* to) { std::copy_n(in + at, n, to); });
            own.single = {}, own.twice = {along.data(), count, length};
        } else own.out = {along.data(), count, length};
        multiply_columns(tile, own);
        if (!product.left)
            each_stretch([](auto, double* out, size_t at, size_t n, const double* from) {
                std::transform(from, from + n, out + at, out + at, std::plus());
            });
        return true;
    }

public:
    explicit ColumnsReader(const Tile& header) : tile(header) {}

    void check(const Page& page) override { tile.check(page); }

    void expect(const Page& page, size_t row) override {
        for (const auto& g : tile.groups) {
            if (g.kind == Kind::raw) __builtin_prefetch(tile.stream(g, page) + row * g.width);
            else
                for (size_t k = 0; k < g.row_bytes(); ++k)
                    __builtin_prefetch(tile.stream(g, page) + k * page.rows + row);
        }
    }

    void decode(const Page& page, size_t row, size_t rows, size_t col, size_t cols, u8* out,
                size_t pitch) override {
        with_arithmetic(tile.header.number, [&]<class T>(T) {
            vectorized([&] {
                for (size_t done = 0; done < rows; done += CHUNK)
                    for (const auto& g : tile.groups)
                        decode_group<T>(g, page, row + done, std::min(CHUNK, rows - done), col, cols,
                                        out + done * pitch, pitch);
            });
        });
    }

    bool multiply(const Product& product) override {
        if (!computable(product.number) || !finite_operand(product)) return false;
        if (!multiply_across_gaps(product)) multiply_columns(tile, product);
        return true;
    }

    bool extremes(const Extremes& extremes) override {
        if (!computable(extremes.number)) return false;
        extremes_of_columns(tile, extremes);
        return true;
    }

    bool gram(Number number, std::span<const Rows> rows, Vectors<double> out) override {
        return computable(number) && gram_of_columns(tile, rows, out);
    }
};

const bool added = Readers<DenseReader>::add<ColumnsReader>(4);

}  // namespace
