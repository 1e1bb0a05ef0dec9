// Dictionary pages (D-VI): each cell is a 1- or 2-byte position in the tile's table of distinct values.
#include <bit>
#include <cmath>

#include "dispatch.hpp"
#include "tiles/tile.hpp"

namespace {

// The meta is the count of values (u32), four zero bytes, and the values.
class Dictionary final : public DenseReader {
    size_t count, item, width;
    const u8* values;

    // Calls f with a function that gives the checked code of cell i, counted from the start of `row`.
    template <class F>
    void with_codes(const Page& page, size_t row, F&& f) const {
        const u8* codes = page.bytes.data + row * page.cols * width;
        auto checked = [count = count](size_t code) {
            require(code < count, "a code is not in its dictionary");
            return code;
        };
        if (width == 1) f([=](size_t i) { return checked(codes[i]); });
        else f([=](size_t i) { return checked(load<u16>(codes + 2 * i)); });
    }

    std::vector<double> table(Number number) const {
        std::vector<double> table(count);
        with_number(number, [&]<class T>(T) {
            for (size_t i = 0; i < count; ++i) table[i] = double(load<T>(values + i * sizeof(T)));
        });
        return table;
    }

public:
    explicit Dictionary(const Tile& tile)
        : count(tile.meta.get<u32>(0)), item(tile.item), width(count > 256 ? 2 : 1) {
        require(count && count <= 65536, "bad dictionary");
        values = tile.meta.part(8, count * item).data;
    }

    void check(const Page& page) override {
        require(page.bytes.size == page.rows * page.cols * width, "a dictionary page has the wrong size");
    }

    void decode(const Page& page, size_t row, size_t rows, size_t col, size_t cols, u8* out,
                size_t pitch) override {
        with_item_size(item, [&](auto size) {
            with_codes(page, row, [=, values = values, across = page.cols](auto code) {
                for (size_t i = 0; i < rows; ++i)
                    for (size_t j = 0; j < cols; ++j)
                        std::memcpy(out + i * pitch + j * size, values + code(i * across + col + j) * size,
                                    size);
            });
        });
    }

    bool multiply(const Product& product) override {
        if (is_half(product.number)) return false;
        std::vector<double> numbers = table(product.number);
        const double* value = numbers.data();
        product.each_vector([&](const auto* in, double* out) {
            for (const Rows& rows : product.rows)
                with_codes(rows.page, rows.row,
                           [=, cols = rows.page.cols, col = rows.page.col, left = product.left](auto code) {
                               for (size_t i = 0; i < rows.count; ++i) {
                                   if (left) {
                                       double weight = in[rows.at + i];
                                       for (size_t j = 0; j < cols; ++j)
                                           out[col + j] += weight * value[code(i * cols + j)];
                                       continue;
                                   }
                                   double sums[4] = {};
                                   size_t j = 0;
                                   for (; j + 4 <= cols; j += 4)
                                       for (size_t l = 0; l < 4; ++l)
                                           sums[l] += value[code(i * cols + j + l)] * in[col + j + l];
                                   for (; j < cols; ++j) sums[0] += value[code(i * cols + j)] * in[col + j];
                                   out[rows.at + i] += (sums[0] + sums[1]) + (sums[2] + sums[3]);
                               }
                           });
        });
        return true;
    }

    bool extremes(const Extremes& wanted) override {
        std::vector<double> value = table(wanted.number);
        for (const Rows& rows : wanted.rows)
            with_codes(rows.page, rows.row, [&](auto code) {
                for (size_t i = 0, cols = rows.page.cols; i < rows.count; ++i)
                    for (size_t j = 0; j < cols; ++j)
                        wanted.take(wanted.of_columns ? rows.page.col + j : rows.at + i,
                                    value[code(i * cols + j)]);
            });
        return true;
    }
};

const bool added = Readers<DenseReader>::add<Dictionary>(5);

// Writes each value's position among the distinct ones, which it returns; or none if there are more than
// `limit`.
nb::bytes index_values(Span<const u8> bytes, size_t item, size_t limit, Span<u16> codes) {
    require(limit && limit <= 65536 && bytes.size == codes.size * item, "lengths differ");
    std::vector<u8> values;
    {
        nb::gil_scoped_release unlocked;
        with_item_size(item, [&](auto size) {
            int bits = std::bit_width(2 * limit);
            std::vector<std::int32_t> slots(size_t(1) << bits, -1);
            for (size_t i = 0, count = 0; i < codes.size; ++i) {
                const u8* value = bytes.data + i * size;
                u64 words[2] = {};
                std::memcpy(words, value, size);
                u64 key = words[0] ^ std::rotl(words[1], 17);
                size_t at = (key ^ key >> 32) * 0x9E3779B97F4A7C15ull >> (64 - bits);
                while (slots[at] >= 0 && std::memcmp(&values[slots[at] * size], value, size))
                    at = (at + 1) & (slots.size() - 1);
                if (slots[at] < 0) {
                    if (count == limit) return values.clear();
                    slots[at] = count++;
                    values.insert(values.end(), value, value + size);
                }
                codes[i] = slots[at];
            }
        });
    }
    return as_bytes(values);
}

}  // namespace

KERNELS(m) { m.def("index_values", index_values, "bytes"_a, "item"_a, "limit"_a, "codes"_a); }
