// Walking the selected rows of dense tiles, for the kernels that compute on pages.
// The selection takes whole rows of each tile. Its places and columns index the vectors.
#pragma once

#include "read/dense.hpp"

// Calls f(tile, reader, its first column, its selected rows) for each tile of a batch.
template <class F>
void each_tiles_rows(const Held& tiles, Span<const i64> bounds, const Held& pages, Span<const Task> tasks,
                     Span<const i64> packed, Number number, size_t most_rows, size_t most_cols, F&& f) {
    Selection s(packed);
    require(s.rank <= 2 && !s.points, "not a matrix");
    Axis axis = s.axes[0];
    axis.stride = 1;
    std::vector<Rows> rows;
    rows.reserve(tasks.size + axis.runs.size + (axis.places ? axis.count : 0));
    each_tile(tiles, {bounds, s.rank}, tasks,
              [&](const Tile& tile, DenseReader& reader, const Box& box, size_t begin, size_t end) {
                  require(tile.item == size_of(number), "a tile holds another dtype");
                  size_t col = s.rank == 2 ? box.lo[1] - s.axes[1].start : 0;
                  require(fits(col, tile.cols, most_cols), "a tile is wider than the vector");
                  rows.clear();
                  for (size_t i = begin; i < end; ++i) {
                      Page page(tile, tasks[i].number, pages[i]);
                      reader.check(page);
                      each_stretch(axis, tasks[i], page, box.lo[0], [&](size_t row, size_t n, i64 p) {
                          require(fits(axis.out(p), n, most_rows), "a tile is taller than the vector");
                          rows.push_back({page, row, n, size_t(axis.out(p))});
                      });
                  }
                  if (!rows.empty()) f(tile, reader, col, std::span<const Rows>(rows));
              });
}

// For pages with no kernel of their own: calls f(a reader of plain pages, one such page) for cache-sized
// parts.
template <class F>
void each_decoded(Tile tile, DenseReader& reader, std::span<const Rows> all, F&& f) {
    tile.encoding = PLAIN;
    auto plain = Readers<DenseReader>::of(tile);
    std::vector<u8> decoded;
    for (const Rows& rows : all) {
        size_t pitch = rows.page.cols * tile.item, chunk = std::max<size_t>(32768 / pitch, 1);
        decoded.resize(std::max(decoded.size(), std::min(rows.count, chunk) * pitch));
        for (size_t done = 0; done < rows.count; done += chunk) {
            Rows part{rows.page, 0, std::min(chunk, rows.count - done), rows.at + done};
            reader.decode(rows.page, rows.row + done, part.count, 0, rows.page.cols, decoded.data(), pitch);
            part.page.bytes = {decoded.data(), part.count * pitch};
            f(*plain, std::span<const Rows>(&part, 1));
        }
    }
}
