// Products and Gram matrices of the selected rows of dense tiles, in whatever encoding each has.
#include "ops/tile_rows.hpp"
#include "tiles/cells/cells.hpp"
#include "tiles/strips.hpp"

namespace {

constexpr size_t FEW_VECTORS = 8;

// Adds the product with `count` vectors to `result`. Returns how many tiles had to be decoded.
size_t multiply(Held tiles, Span<const i64> bounds, Held pages, Span<const Task> tasks,
                Span<const i64> packed, int number, bool left, Span<const u8> operand, size_t operand_item,
                size_t count, Span<double> result) {
    nb::gil_scoped_release unlocked;
    require(count && (operand_item == 4 || operand_item == 8), "bad product");
    size_t in_length = operand.size / operand_item / count, out_length = result.size / count, decoded = 0;
    each_tiles_rows(tiles, bounds, pages, tasks, packed, Number(number), left ? in_length : out_length,
                    left ? out_length : in_length,
                    [&](const Tile& tile, DenseReader& reader, size_t col, std::span<const Rows> rows) {
                        Product product{left, Number(number),
                                        rows, {},
                                        {},   {result.data + (left ? col : 0), count, out_length}};
                        const u8* in = operand.data + (left ? 0 : col) * operand_item;
                        if (operand_item == 4)
                            product.single = {reinterpret_cast<const float*>(in), count, in_length};
                        else product.twice = {reinterpret_cast<const double*>(in), count, in_length};
                        // Other encodings take a pass for each vector.
                        bool suits = count <= FEW_VECTORS || dynamic_cast<CellReader*>(&reader) ||
                                     reader.strips(product.number);
                        if (suits && reader.multiply(product)) return;
                        ++decoded;
                        each_decoded(tile, reader, rows, [&](DenseReader& plain, std::span<const Rows> part) {
                            product.rows = part;
                            plain.multiply(product);
                        });
                    });
    return decoded;
}

// Adds the Gram matrix of the tiles that have a kernel for it to `result`, which is `cols` square.
// Returns the places of the other rows, which are better decoded for BLAS, as pairs of start and stop.
nb::bytes gram(Held tiles, Span<const i64> bounds, Held pages, Span<const Task> tasks, Span<const i64> packed,
               int number, size_t cols, Span<double> result) {
    std::vector<i64> others;
    {
        nb::gil_scoped_release unlocked;
        require(cols && result.size / cols == cols, "lengths differ");
        each_tiles_rows(
            tiles, bounds, pages, tasks, packed, Number(number), ~size_t(0), cols,
            [&](const Tile& tile, DenseReader& reader, size_t, std::span<const Rows> rows) {
                if (tile.cols == cols && reader.gram(Number(number), rows, {result.data, cols, cols})) return;
                if (tile.page_cols == cols && (reader.strips(Number(number)) || cols <= 16 * tile.item))
                    return strips::gram(reader, Number(number), rows, {result.data, cols, cols});
                for (const Rows& part : rows)
                    if (!part.page.col)
                        others.insert(others.end(), {i64(part.at), i64(part.at + part.count)});
            });
    }
    return as_bytes(others);
}

}  // namespace

KERNELS(m) {
    m.def("multiply", multiply, "tiles"_a, "bounds"_a, "pages"_a, "tasks"_a, "packed"_a, "number"_a, "left"_a,
          "operand"_a, "operand_item"_a, "count"_a, "result"_a);
    m.def("gram", gram, "tiles"_a, "bounds"_a, "pages"_a, "tasks"_a, "packed"_a, "number"_a, "cols"_a,
          "result"_a);
}
