// Minima and maxima of cells. Integers are compared as they are, and floats as floats or doubles.
#include "tiles/cells/loaders.hpp"

namespace {

// Loads a register of integers as they are.
template <class T>
struct Integers {
    static constexpr size_t size = 32 / sizeof(T), item = sizeof(T);
    typedef T Vector __attribute__((vector_size(32)));

    [[gnu::always_inline]] Vector operator()(const u8* line, size_t j) const {
        return load<Vector>(line + j * item);
    }
};

template <bool GREATEST, class V>
[[gnu::always_inline]] inline V better(V best, V value) {
    if constexpr (GREATEST) best = value > best ? value : best;
    else best = value < best ? value : best;
    // No value compares above or below NaN, so a lane that is all ones stays that way.
    if constexpr (std::is_arithmetic_v<V>) return value != value ? value : best;
    else return V(decltype(value != value)(best) | (value != value));
}

// The extreme of a vector's lanes, by folding it in half again and again.
template <bool GREATEST, class A, class V>
[[gnu::always_inline]] inline A best_lane(V values) {
    if constexpr (std::is_arithmetic_v<V>) return values;
    else {
        typedef u64 Words __attribute__((vector_size(32)));
        values = better<GREATEST>(values, V(shuffled<2, 3, 0, 1>(Words(values), Words(values))));
        values = better<GREATEST>(values, V(shuffled<1, 0, 3, 2>(Words(values), Words(values))));
        for (size_t bits = 32; bits >= 8 * sizeof(A); bits /= 2)
            values = better<GREATEST>(values, V(Words(values) >> bits));
        return values[0];
    }
}

// `best` has room for the columns' slots.
template <bool GREATEST, class A, class L>
[[gnu::always_inline]] inline void find(L values, const Block& block, bool down, A* best, double* found) {
    using V = typename L::Vector;
    size_t count = block.count, cols = block.cols;
    const u8* first = block.lines[0];
    if (down)
        each_vector<L>(first, cols, false,
                       [=](size_t j, size_t slot, auto) { set_vector(best + slot, values(first, j)); });
    for (size_t i = 0; i < count; i += 4) {
        const u8 *a = block.lines[i], *b = block.lines[i + 1], *c = block.lines[i + 2],
                 *d = block.lines[i + 3];
        if (down) {
            each_vector<L>(a, cols, block.adjacent, [=](size_t j, size_t slot, auto) {
                V p = better<GREATEST>(values(a, j), values(b, j)),
                  q = better<GREATEST>(values(c, j), values(d, j));
                set_vector(best + slot, better<GREATEST>(vector_at<V>(best + slot), better<GREATEST>(p, q)));
            });
            continue;
        }
        V four[4] = {values(a, 0), values(b, 0), values(c, 0), values(d, 0)};
        each_vector<L>(a, cols, block.adjacent, [&](size_t j, size_t, auto) {
            four[0] = better<GREATEST>(four[0], values(a, j)),
            four[1] = better<GREATEST>(four[1], values(b, j));
            four[2] = better<GREATEST>(four[2], values(c, j)),
            four[3] = better<GREATEST>(four[3], values(d, j));
        });
        for (size_t r = 0; r < 4; ++r) found[i + r] = best_lane<GREATEST, A>(four[r]);
    }
    if (!down) return;
    close_slots<L>(best, cols);
    std::copy_n(best, cols, found);
}

template <bool GREATEST, class T>
void find_in(Cells cells, const Block& block, bool down, double* found) {
    constexpr bool IS_NARROW = std::is_integral_v<T> && sizeof(T) < 8;
    using A = std::conditional_t<IS_NARROW, T, std::conditional_t<sizeof(T) == 8, double, float>>;
    auto best = std::make_unique_for_overwrite<A[]>(down ? block.cols + SLACK : 0);
    auto loop = [=, &block, best = best.get()](auto values) {
        find<GREATEST>(values, block, down, best, found);
    };
    if constexpr (!IS_NARROW) with_loader<T, A>({cells.number}, block.cols, loop);
    else if (block.cols < Integers<T>::size) loop(OneCell<T, T>{0});
    else vectorized([=] { loop(Integers<T>()); });
}

}  // namespace

void block_extremes(Cells cells, const Block& block, bool of_columns, bool greatest, double* found) {
    with_cell(cells.number, [&]<class T>(T) {
        if (greatest) find_in<true, T>(cells, block, of_columns, found);
        else find_in<false, T>(cells, block, of_columns, found);
    });
    if (cells.base)
        for (size_t i = 0, n = of_columns ? block.cols : block.count; i < n; ++i) found[i] += cells.base;
}
