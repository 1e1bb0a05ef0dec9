// Strips: a few rows of a page as doubles, column by column, small enough for the first-level cache.
// An encoding that can decode into one gets every operator here, so there is one loop for each operator.
#pragma once

#include "tiles/tile.hpp"

// `out` += x.T @ (weights * (x @ vectors)). There are no weights, one vector of them, or one for each vector.
struct Chain {
    Number number;
    std::span<const Rows> rows;
    Vectors<const double> vectors, weights;
    Vectors<double> out;
};

namespace strips {

void multiply(DenseReader&, const Product&);
void chain(DenseReader&, const Chain&);
void extremes(DenseReader&, const Extremes&);
void moments(DenseReader&, const Moments&);
// Adds the rows whose byte in `mask` is not zero to `out`. The others do not count, even if they hold NaN.
void masked_sums(DenseReader&, Number, std::span<const Rows>, const u8* mask, double* out);
// Also for encodings without strips, whose pages must hold whole rows: turning those costs little beside
// this.
void gram(DenseReader&, Number, std::span<const Rows>, Vectors<double> out);

}  // namespace strips
