// Adding whole rows to rows of a result, for sums under a mask and by label.
#pragma once

#include "ops/tile_rows.hpp"
#include "tiles/doubles.hpp"

// Adds each row to the row of `out` that `group`(its place) names, or to none if that is negative.
template <class Group>
void add_rows(const Tile& tile, DenseReader& reader, Number number, std::span<const Rows> all, Group group,
              Vectors<double> out) {
    auto add = [&](DenseReader&, std::span<const Rows> plain) {
        for (const Rows& rows : plain)
            with_cell(number, [&]<class T>(T) {
                vectorized([=, cols = rows.page.cols] {
                    for (size_t i = 0; i < rows.count; ++i) {
                        i64 own = group(rows.at + i);
                        if (own < 0) continue;
                        require(size_t(own) < out.count, "a label is too large");
                        const u8* from = rows.page.bytes.data + (rows.row + i) * cols * sizeof(T);
                        double* to = out[own] + rows.page.col;
                        size_t j = 0;
                        for (; j + 4 <= cols; j += 4) {
                            T four[4];
                            std::memcpy(four, from + j * sizeof(T), sizeof four);
                            put_four(to + j, four_at(to + j) + Four{double(four[0]), double(four[1]),
                                                                    double(four[2]), double(four[3])});
                        }
                        for (; j < cols; ++j) to[j] += load<T>(from + j * sizeof(T));
                    }
                });
            });
    };
    if (tile.encoding == PLAIN) add(reader, all);
    else each_decoded(tile, reader, all, add);
}
