// Means of cells, and sums of squared distances from them, in one pass over memory.
#include "tiles/cells/loaders.hpp"

namespace {

// Distances are taken from the first line, and corrected at the end. As that line is among those summed, the
// correction cancels at most a factor of the number of lines, whatever the mean.
template <class L>
[[gnu::always_inline]] inline void of_columns(L values, const Block& block, double* means, double* squares) {
    using V = typename L::Vector;
    size_t count = block.count, cols = block.cols;
    const u8* first = block.lines[0];
    for (size_t i = 0; i < count; i += 4) {
        const u8 *a = block.lines[i], *b = block.lines[i + 1], *c = block.lines[i + 2],
                 *d = block.lines[i + 3];
        each_vector<L>(a, cols, block.adjacent, [=](size_t j, size_t slot, auto) {
            V origin = values(first, j), p = values(a, j) - origin, q = values(b, j) - origin,
              r = values(c, j) - origin, s = values(d, j) - origin;
            set_vector(means + slot, vector_at<V>(means + slot) + ((p + q) + (r + s)));
            set_vector(squares + slot, vector_at<V>(squares + slot) + (p * p + q * q + r * r + s * s));
        });
    }
    each_vector<L>(first, cols, false, [=, share = 1.0 / count](size_t j, size_t slot, auto) {
        V sum = vector_at<V>(means + slot), shift = sum * share, all = vector_at<V>(squares + slot);
        set_vector(means + slot, values(first, j) + shift);
        // Squares that overflow stay infinite. Only an infinite value makes them NaN.
        set_vector(squares + slot, all == HUGE_VAL ? all + (shift - shift) : all - sum * shift);
    });
    close_slots<L>(means, cols);
    close_slots<L>(squares, cols);
}

// Four lines are still in the cache for a second look.
template <class L>
[[gnu::always_inline]] inline void of_lines(L values, const Block& block, double* means, double* squares) {
    using V = typename L::Vector;
    for (size_t i = 0, count = block.count, cols = block.cols; i < count; i += 4) {
        const u8* lines[4] = {block.lines[i], block.lines[i + 1], block.lines[i + 2], block.lines[i + 3]};
        V sums[4] = {}, gaps[4] = {};
        each_vector<L>(lines[0], cols, block.adjacent, [&](size_t j, size_t, auto fresh) {
            for (size_t r = 0; r < 4; ++r) sums[r] += unseen<L>(values(lines[r], j), fresh);
        });
        double mean[4];
        L::sums(sums, mean);
        for (size_t r = 0; r < 4; ++r) means[i + r] = mean[r] /= cols;
        each_vector<L>(lines[0], cols, block.adjacent, [&](size_t j, size_t, auto fresh) {
            for (size_t r = 0; r < 4; ++r) {
                V gap = unseen<L>(values(lines[r], j) - mean[r], fresh);
                gaps[r] += gap * gap;
            }
        });
        L::sums(gaps, squares + i);
    }
}

}  // namespace

void block_moments(Cells cells, const Block& block, bool down, double* means, double* squares) {
    if (down) std::fill_n(means, block.cols + 4, 0.0), std::fill_n(squares, block.cols + 4, 0.0);
    with_cell(cells.number, [&]<class T>(T) {
        with_loader<T, double>(cells, block.cols, [=, &block](auto values) {
            if (down) of_columns(values, block, means, squares);
            else of_lines(values, block, means, squares);
        });
    });
}
