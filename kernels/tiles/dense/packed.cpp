// Bit-packed pages. Each column has a base and a number of bits, and every row takes the same bits.
// In delta pages base + code is the step from the row before, and every 128th row is kept whole.
#include "tiles/tile.hpp"

namespace {

constexpr size_t RESTART = 128, MAX_BITS = 56;

size_t anchor_bytes(bool delta, size_t rows, size_t cols) {
    return delta ? ((rows - 1) / RESTART + 1) * cols * 8 : 0;
}

// A code is read with one 8-byte load, so a page ends with 8 spare bytes.
size_t code_bytes(size_t rows, size_t row_bits) { return (rows * row_bits + 7) / 8 + 8; }

// The meta is the number type, 7 zero bytes, each column's base (i64), and each column's bits (u8).
template <bool DELTA>
class Packed final : public DenseReader {
    Number number;
    const u8 *bases, *bits;
    std::vector<u32> starts;
    size_t row_bits = 0;
    std::vector<u64> current;

    // Calls f(i, j, value) for a rectangle, row by row.
    template <class F>
    void each(const Page& page, size_t row, size_t rows, size_t col, size_t cols, F&& f) {
        const u8* codes = page.bytes.data + anchor_bytes(DELTA, page.rows, page.cols);
        auto field = [=, bases = bases, bits = bits, starts = starts.data(), row_bits = row_bits](size_t i,
                                                                                                  size_t j) {
            size_t bit = i * row_bits + starts[j];
            return load<u64>(bases + 8 * j) +
                   (load<u64>(codes + bit / 8) >> bit % 8 & ((u64(1) << bits[j]) - 1));
        };
        if constexpr (!DELTA) {
            for (size_t i = 0; i < rows; ++i)
                for (size_t j = 0; j < cols; ++j) f(i, j, field(row + i, col + j));
            return;
        }
        current.resize(cols);
        for (size_t i = row - row % RESTART; i < row + rows; ++i)
            for (size_t j = 0; j < cols; ++j) {
                if (i % RESTART) current[j] += field(i, col + j);
                else current[j] = load<u64>(page.bytes.data + (i / RESTART * page.cols + col + j) * 8);
                if (i >= row) f(i - row, j, current[j]);
            }
    }

    double real(u64 value) const { return number == Number::u64 ? double(value) : double(i64(value)); }

public:
    explicit Packed(const Tile& tile)
        : number(tile.meta.get<Number>(0)), bases(tile.meta.part(8, 8 * u64(tile.cols)).data),
          bits(tile.meta.part(8 + 8 * u64(tile.cols), tile.cols).data), starts(tile.cols) {
        require(size_of(number) == tile.item && tile.page_cols == tile.cols && tile.cols <= 1 << 16,
                "bad packed tile");
        for (size_t j = 0; j < tile.cols; row_bits += bits[j++]) {
            require(bits[j] <= MAX_BITS, "a packed column is too wide");
            starts[j] = row_bits;
        }
    }

    void check(const Page& page) override {
        size_t size = anchor_bytes(DELTA, page.rows, page.cols) + code_bytes(page.rows, row_bits);
        require(page.bytes.size == size, "a packed page has the wrong size");
    }

    void decode(const Page& page, size_t row, size_t rows, size_t col, size_t cols, u8* out,
                size_t pitch) override {
        with_number(number, [&]<class T>(T) {
            each(page, row, rows, col, cols, [=](size_t i, size_t j, u64 value) {
                store(out + i * pitch + j * sizeof(T), T(i64(value)));
            });
        });
    }

    bool multiply(const Product& product) override {
        if (product.number != number) return false;
        product.each_vector([&](const auto* in, double* out) {
            for (const Rows& r : product.rows) {
                auto all = [&](auto f) { each(r.page, r.row, r.count, 0, r.page.cols, f); };
                if (product.left)
                    all([&](size_t i, size_t j, u64 value) { out[j] += in[r.at + i] * real(value); });
                else all([&](size_t i, size_t j, u64 value) { out[r.at + i] += in[j] * real(value); });
            }
        });
        return true;
    }

    bool extremes(const Extremes& wanted) override {
        if (wanted.number != number) return false;
        for (const Rows& r : wanted.rows)
            each(r.page, r.row, r.count, 0, r.page.cols, [&](size_t i, size_t j, u64 value) {
                wanted.take(wanted.of_columns ? j : r.at + i, real(value));
            });
        return true;
    }
};

const bool added = Readers<DenseReader>::add<Packed<false>>(6) && Readers<DenseReader>::add<Packed<true>>(7);

// Returns the pages, and fills in where each ends.
nb::bytes pack_bits(Span<const i64> values, Span<const i64> bases, Span<const u8> bits, bool delta,
                    size_t page_rows, Span<i64> bounds) {
    size_t cols = bases.size, row_bits = 0;
    require(cols && bits.size == cols && values.size && values.size % cols == 0 && page_rows,
            "lengths differ");
    size_t total = values.size / cols;
    require(bounds.size == (total - 1) / page_rows + 2, "lengths differ");
    for (u8 count : bits) require(count <= MAX_BITS, "a packed column is too wide"), row_bits += count;
    std::vector<u8> pages;
    {
        nb::gil_scoped_release unlocked;
        bounds[0] = 0;
        for (size_t page = 0, start = 0; start < total; start += page_rows, bounds[++page] = pages.size()) {
            size_t rows = std::min(page_rows, total - start), at = pages.size(),
                   anchors = anchor_bytes(delta, rows, cols);
            pages.resize(at + anchors + code_bytes(rows, row_bits));
            u8* out = &pages[at + anchors];
            u64 pending = 0;
            size_t filled = 0;
            for (size_t i = 0; i < rows; ++i)
                for (size_t j = 0; j < cols; ++j) {
                    const i64* value = &values[(start + i) * cols + j];
                    u64 code = u64(*value) - u64(bases[j]);
                    if (delta && i % RESTART) code -= u64(value[-i64(cols)]);
                    else if (delta) code = 0, store(&pages[at + (i / RESTART * cols + j) * 8], *value);
                    require(!(code >> bits[j]), "a value does not fit its bits");
                    pending |= code << filled;
                    filled += bits[j];
                    store(out, pending);
                    out += filled / 8, pending >>= filled & ~size_t(7), filled %= 8;
                }
        }
    }
    return as_bytes(pages);
}

}  // namespace

KERNELS(m) {
    m.def("pack_bits", pack_bits, "values"_a, "bases"_a, "bits"_a, "delta"_a, "page_rows"_a, "bounds"_a);
}
