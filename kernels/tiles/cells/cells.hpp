// Loops over cells that lie row by row, each a number of one type. They serve every encoding whose pages are
// such cells, and any other once a few of its rows are decoded.
// Lanes and the order of additions are fixed, so results do not depend on alignment or threads.
#pragma once

#include <optional>

#include "tiles/tile.hpp"

// A cell's value is its number plus `base`, which is whole, and zero unless the number is an integer.
struct Cells {
    Number number;
    double base = 0;
};

// A contiguous matrix of cells. Its first row and column are entries `at` and `col` of vectors along them.
struct Slab {
    const u8* cells;
    size_t rows, cols, at, col;

    static Slab of(const Rows& rows, size_t item) {
        const Page& page = rows.page;
        return {page.bytes.data + rows.row * page.cols * item, rows.count, page.cols, rows.at, page.col};
    }
};

// Rows with the same columns, from any pages. Loops take four lines at a time, so the first line is repeated
// after the last, and results have room for `padded()` lines.
struct Block {
    static constexpr size_t MOST = 256;  // it bounds the rounding error of a sum down the lines
    size_t count, cols, col;
    bool adjacent;  // whether lines that follow one another mostly do so in memory too
    const u8* lines[MOST];
    size_t at[MOST];

    size_t padded() const { return (count + 3) & ~size_t(3); }

    // Makes each four lines come from the four quarters of the block. Memory then sees four long streams,
    // which the processor prefetches better than one.
    void interleave() {
        Block old = *this;
        for (size_t i = 0, quarter = count / 4; i < 4 * quarter; ++i)
            lines[i] = old.lines[i % 4 * quarter + i / 4], at[i] = old.at[i % 4 * quarter + i / 4];
    }
};

// Calls f with blocks that hold every row of the slabs, which it may reorder.
template <class F>
void each_block(std::span<Slab> slabs, size_t item, F&& f) {
    auto before = [](const Slab& a, const Slab& b) {
        return a.col != b.col ? a.col < b.col : a.cols < b.cols;
    };
    if (!std::is_sorted(slabs.begin(), slabs.end(), before))
        std::stable_sort(slabs.begin(), slabs.end(), before);
    Block block;
    block.count = 0;
    auto flush = [&] {
        block.adjacent = block.count * block.cols * item < 64 << 10;
        if (!block.adjacent) block.interleave();
        std::fill(block.lines + block.count, block.lines + block.padded(), block.lines[0]);
        f(block);
        block.count = 0;
    };
    for (const Slab& slab : slabs) {
        if (block.count && (slab.col != block.col || slab.cols != block.cols)) flush();
        block.col = slab.col, block.cols = slab.cols;
        for (size_t done = 0, pitch = slab.cols * item; done < slab.rows;) {
            size_t first = block.count, n = std::min(slab.rows - done, Block::MOST - first);
            const u8* line = slab.cells + done * pitch;
            for (size_t i = 0, at = slab.at + done; i < n; ++i, line += pitch)
                block.lines[first + i] = line, block.at[first + i] = at + i;
            done += n;
            if ((block.count += n) == Block::MOST) flush();
        }
    }
    if (block.count) flush();
}

// Loops down a block may write this many items beyond its columns.
constexpr size_t SLACK = 32;

// Each line's product with each vector. A is float or double.
template <class A>
void multiply_lines(Cells cells, const Block& block, Vectors<const A> in, Vectors<A> found);
// The sum of the lines, weighted by each vector. The padding must add nothing: see `pad_with_zeros`.
template <class A>
void combine_lines(Cells cells, const Block& block, Vectors<const A> weights, Vectors<A> found);
// The extreme of each column, or each line. NaN wins.
void block_extremes(Cells cells, const Block& block, bool of_columns, bool greatest, double* found);
// The mean of each column, or each line, and the sum of squared distances from it.
void block_moments(Cells cells, const Block& block, bool of_columns, double* means, double* squares);

// Of the cells that are not NaN in each column, or each line: their count and their sum or, `with_squares`,
// their mean and the squared distances from it. The cells must be floats.
struct Known {
    double *counts, *sums, *squares;
};
void block_known(Cells cells, const Block& block, bool of_columns, bool with_squares, Known found);

// Points a block's padding at zeros, for `combine_lines`.
inline void pad_with_zeros(Block& block, size_t item, std::vector<u8>& zeros) {
    if (block.count == block.padded()) return;
    zeros.resize(std::max(zeros.size(), block.cols * item));
    std::fill(block.lines + block.count, block.lines + block.padded(), zeros.data());
}

// A reader whose pages may open with their cells.
class CellReader : public DenseReader {
public:
    // What the cells are in the pages of these rows, in an array of `number`. None if they must be decoded.
    virtual std::optional<Cells> cells(Number number, std::span<const Rows> rows) = 0;
    bool multiply(const Product& product) override;
};
