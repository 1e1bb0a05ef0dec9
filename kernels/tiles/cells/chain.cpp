// The fused chain on long lines of narrow integers, such as pixels. Converting them costs more than either
// product, so it is done once, and two lines wait in the first-level cache for the second product.
#include "tiles/cells/loaders.hpp"
#include "tiles/doubles.hpp"
#include "tiles/strips.hpp"

namespace {

constexpr size_t LEAST_COLUMNS = 64, MOST_COLUMNS = 2048;

template <class T>
void chain_of(Cells cells, const Chain& chain, size_t cols) {
    size_t pitch = (cols + 15) / 8 * 8;
    Doubles room(4 * pitch);
    std::copy_n(chain.vectors[0], cols, room.data);
    const double* weights = chain.weights.count ? chain.weights[0] : nullptr;
    with_loader<T, double>(cells, cols, [=, rows = chain.rows, v = room.data]<class L>(L values) {
        if constexpr (L::size == 4) {
            double *first = v + pitch, *second = first + pitch, *sums = second + pitch;
            for (const Rows& some : rows)
                for (size_t i = 0; i < some.count; i += 2) {
                    bool is_pair = i + 1 < some.count;
                    const u8 *a = Slab::of(some, sizeof(T)).cells + i * cols * sizeof(T),
                             *b = a + is_pair * cols * sizeof(T);
                    Four dots[4] = {};
                    size_t j = 0;
                    for (; j + 8 <= cols; j += 8) {
                        __builtin_prefetch(a + 2 * j * sizeof(T) + 4096);
#pragma GCC unroll 2
                        for (size_t k = 0; k < 2; ++k) {
                            Four e = values(a, j + 4 * k), f = values(b, j + 4 * k),
                                 by = four_at(v + j + 4 * k);
                            put_four(first + j + 4 * k, e), put_four(second + j + 4 * k, f);
                            dots[k] += e * by, dots[2 + k] += f * by;
                        }
                    }
                    double p = sum_of(dots[0] + dots[1]), q = sum_of(dots[2] + dots[3]);
                    for (OneCell<T, double> cell{cells.base}; j < cols; ++j)
                        p += (first[j] = cell(a, j)) * v[j], q += (second[j] = cell(b, j)) * v[j];
                    if (weights) p *= weights[some.at + i], q *= weights[some.at + i + is_pair];
                    if (!is_pair) q = 0;
                    for (j = 0; j < cols; j += 4)
                        put_four(sums + j,
                                 four_at(sums + j) + (four_at(first + j) * p + four_at(second + j) * q));
                }
        }
    });
    for (size_t j = 0; j < cols; ++j) chain.out[0][j] += room[3 * pitch + j];
}

}  // namespace

bool chain_of_cells(DenseReader& reader, const Chain& chain) {
    size_t cols = chain.out.pitch;
    auto* own = dynamic_cast<CellReader*>(&reader);
    if (!own || chain.out.count != 1 || cols < LEAST_COLUMNS || cols > MOST_COLUMNS) return false;
    std::optional<Cells> cells = own->cells(chain.number, chain.rows);
    if (cells && cells->number == Number::u8) return chain_of<u8>(*cells, chain, cols), true;
    if (cells && cells->number == Number::u16) return chain_of<u16>(*cells, chain, cols), true;
    return false;
}
