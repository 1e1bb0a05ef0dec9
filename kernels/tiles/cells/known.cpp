// Sums and moments of the cells that are not NaN.
#include "tiles/cells/loaders.hpp"

namespace {

// What one pass adds up: a count and a sum or, once there are means, squared distances from them.
template <bool SQUARES, class V>
[[gnu::always_inline]] inline void take(V value, V mean, V& count, V& sum) {
    V zero = {}, gap = value - mean;
    if (SQUARES) sum += value == value ? gap * gap : zero;
    else sum += value == value ? value : zero, count += value == value ? zero + 1 : zero;
}

template <bool SQUARES, class L>
[[gnu::always_inline]] inline void of_columns(L values, const Block& block, Known found) {
    using V = typename L::Vector;
    double* sums = SQUARES ? found.squares : found.sums;
    for (size_t i = 0; i < block.count; i += 4) {
        size_t n = std::min<size_t>(block.count - i, 4);
        const u8* const* lines = block.lines + i;
        each_vector<L>(lines[0], block.cols, block.adjacent && !SQUARES, [=](size_t j, size_t slot, auto) {
            V count = vector_at<V>(found.counts + slot), sum = vector_at<V>(sums + slot),
              mean = SQUARES ? vector_at<V>(found.sums + slot) : V{};
            for (size_t r = 0; r < n; ++r) take<SQUARES>(values(lines[r], j), mean, count, sum);
            set_vector(found.counts + slot, count), set_vector(sums + slot, sum);
        });
    }
}

template <bool SQUARES, class L>
[[gnu::always_inline]] inline void of_lines(L values, const Block& block, Known found) {
    using V = typename L::Vector;
    for (size_t i = 0; i < block.count; ++i) {
        V count = {}, sum = {}, mean = V{} + (SQUARES ? found.sums[i] : 0);
        each_vector<L>(block.lines[i], block.cols, false, [&](size_t j, size_t, auto fresh) {
            V is_new = unseen<L>(V{} + 1, fresh);
            take<SQUARES>(is_new != 0 ? values(block.lines[i], j) : V{} + NAN, mean, count, sum);
        });
        for (size_t l = 0; l < L::size; ++l)
            found.counts[i] += L::lane(count, l),
                (SQUARES ? found.squares : found.sums)[i] += L::lane(sum, l);
    }
}

}  // namespace

void block_known(Cells cells, const Block& block, bool down, bool with_squares, Known found) {
    size_t room = down ? block.cols + 4 : block.count;
    for (double* each : {found.counts, found.sums, found.squares}) std::fill_n(each, room, 0.0);
    with_cell(cells.number, [&]<class T>(T) {
        if constexpr (std::is_integral_v<T>) fail("integers hold no NaN");
        else
            with_loader<T, double>(cells, block.cols, [=, &block]<class L>(L values) {
                down ? of_columns<false>(values, block, found) : of_lines<false>(values, block, found);
                if (with_squares) {
                    for (size_t i = 0; i < room; ++i) found.sums[i] /= std::max(found.counts[i], 1.0);
                    down ? of_columns<true>(values, block, found) : of_lines<true>(values, block, found);
                }
                if (down)
                    for (double* each : {found.counts, found.sums, found.squares})
                        close_slots<L>(each, block.cols);
            });
    });
}
