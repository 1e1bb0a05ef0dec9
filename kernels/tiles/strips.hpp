// Strips: a few rows of a page as doubles, column by column, small enough for the first-level cache.
// An encoding that can decode into one gets every operator here, so there is one loop for each operator.
#pragma once

#include <functional>

#include "tiles/tile.hpp"

// Some rows of a page. `row` is a multiple of 8, and the loops round `count` up to one.
struct Window {
    static constexpr size_t MOST_ROWS = 512;
    const Page* page;
    size_t row, count;
};

// It decodes one column for much less than a whole row costs.
class ColumnReader : public DenseReader {};

class StripReader : public ColumnReader {
public:
    // Writes each column to a vector of `out`. Given `factors`, it may leave out a factor of each column,
    // which is the same for every window, and writes those there.
    virtual void strip(Window, Vectors<double> out, double* factors) = 0;
    // A product with one vector costs less than storing the strip would. This adds window @ v to `out`.
    virtual void right(Window, const double* v, double* out) = 0;
    // Adds u @ window to four partial sums for each column. With `kept`, rows where it is 0 do not count,
    // and it is -1 for the others.
    virtual void left(Window, const double* u, const i64* kept, double* partial) = 0;
    // Likewise for the sums of `count` kept rows. `kept` is -1 for those, and 0 for the others.
    virtual void sums(Window, const std::int8_t* kept, size_t count, double* partial) = 0;

    bool multiply(const Product&) final;
    bool extremes(const Extremes&) final;
    bool moments(const Moments&) final;
};

// `out` += x.T @ (weights * (x @ vectors)). There are no weights, one vector of them, or one for each vector.
struct Chain {
    Number number;
    std::span<const Rows> rows;
    Vectors<const double> vectors, weights;
    Vectors<double> out;
};

// For pages of whole rows. False if it has no faster way than two products.
bool chain_of_cells(DenseReader&, const Chain&);

namespace strips {

void chain(StripReader&, const Chain&);
// Adds the rows whose byte in `mask` is not zero to `out`. The others do not count, even if they hold NaN.
void masked_sums(StripReader&, std::span<const Rows>, const u8* mask, double* out);
// Calls take(column, count, sum, 0) for the cells of each strip that are not NaN. `with_squares`, the last
// two are their mean and the squared distances from it.
void known(StripReader&, Number, std::span<const Rows>, bool with_squares,
           const std::function<void(size_t, double, double, double)>& take);
// Also for encodings without strips, whose pages must hold whole rows: turning those costs little beside
// this.
void gram(DenseReader&, Number, std::span<const Rows>, Vectors<double> out);

}  // namespace strips
