// Products of cells with a few vectors.
#include "tiles/cells/loaders.hpp"

namespace {

template <class A, class F>
void with_cells(Cells cells, size_t cols, F loop) {
    with_cell(cells.number, [&]<class T>(T) {
        if constexpr (sizeof(A) == 8 || sizeof(T) < 4 || std::is_same_v<T, float>)
            with_loader<T, A>(cells, cols, loop);
        else fail("these values need double precision");
    });
}

template <class A>
void multiply_as(const Product& product, Cells cells, Vectors<const A> in) {
    size_t item = size_of(cells.number), count = in.count, cols = 0;
    std::vector<Patch> patches;
    for (const Rows& rows : product.rows) {
        patches.push_back(Patch::of(rows, item));
        cols = std::max(cols, rows.page.cols);
    }
    size_t pitch = product.left ? cols + SLACK : 0;
    auto scratch = std::make_unique_for_overwrite<A[]>(count * (Block::MOST + pitch));
    Vectors<A> by_line{scratch.get(), count, Block::MOST}, by_column{by_line[count], count, pitch};
    std::vector<u8> zeros;
    each_block(patches, item, [&](Block& block) {
        if (!product.left) {
            multiply_lines<A>(cells, block, {in.data + block.col, count, in.pitch}, by_line);
            for (size_t v = 0; v < count; ++v)
                for (size_t i = 0; i < block.count; ++i) product.out[v][block.at[i]] += by_line[v][i];
            return;
        }
        pad_with_zeros(block, item, zeros);
        for (size_t v = 0; v < count; ++v)
            for (size_t i = 0; i < block.padded(); ++i)
                by_line[v][i] = i < block.count ? in[v][block.at[i]] : 0;
        combine_lines<A>(cells, block, {by_line.data, count, by_line.pitch}, by_column);
        for (size_t v = 0; v < count; ++v)
            for (size_t j = 0; j < block.cols; ++j) product.out[v][block.col + j] += by_column[v][j];
    });
}

}  // namespace

template <class A>
void multiply_lines(Cells cells, const Block& block, Vectors<const A> in, Vectors<A> found) {
    with_cells<A>(cells, block.cols, [=, &block]<class L>(L values) {
        using V = typename L::Vector;
        for (size_t i = 0, count = block.count, cols = block.cols; i < count; i += 4)
            for (size_t v = 0; v < in.count; ++v) {
                const u8 *a = block.lines[i], *b = block.lines[i + 1], *c = block.lines[i + 2],
                         *d = block.lines[i + 3];
                V sums[4] = {};
                each_vector<L>(a, cols, [&, vector = in[v]](size_t j, size_t, auto fresh) {
                    V weights = unseen<L>(vector_at<V>(vector + j), fresh);
                    sums[0] += unseen<L>(values(a, j), fresh) * weights;
                    sums[1] += unseen<L>(values(b, j), fresh) * weights;
                    sums[2] += unseen<L>(values(c, j), fresh) * weights;
                    sums[3] += unseen<L>(values(d, j), fresh) * weights;
                });
                L::sums(sums, found[v] + i);
            }
    });
}

template <class A>
void combine_lines(Cells cells, const Block& block, Vectors<const A> weights, Vectors<A> found) {
    for (size_t v = 0; v < found.count; ++v) std::fill_n(found[v], block.cols + 8, A(0));
    with_cells<A>(cells, block.cols, [=, &block]<class L>(L values) {
        using V = typename L::Vector;
        size_t count = block.count, cols = block.cols;
        for (size_t i = 0; i < count; i += 4)
            for (size_t v = 0; v < found.count; ++v) {
                const u8 *a = block.lines[i], *b = block.lines[i + 1], *c = block.lines[i + 2],
                         *d = block.lines[i + 3];
                A *sums = found[v], p = weights[v][i], q = weights[v][i + 1], r = weights[v][i + 2],
                  s = weights[v][i + 3];
                each_vector<L>(a, cols, [=](size_t j, size_t slot, auto) {
                    V terms = values(a, j) * p + values(b, j) * q + values(c, j) * r + values(d, j) * s;
                    set_vector(sums + slot, vector_at<V>(sums + slot) + terms);
                });
            }
        for (size_t v = 0; v < found.count; ++v) close_slots<L>(found[v], cols);
    });
}

template void multiply_lines(Cells, const Block&, Vectors<const float>, Vectors<float>);
template void multiply_lines(Cells, const Block&, Vectors<const double>, Vectors<double>);
template void combine_lines(Cells, const Block&, Vectors<const float>, Vectors<float>);
template void combine_lines(Cells, const Block&, Vectors<const double>, Vectors<double>);

bool CellReader::multiply(const Product& product) {
    std::optional<Cells> own = cells(product.number, product.rows);
    if (own && product.twice.data) multiply_as(product, *own, product.twice);
    else if (own) multiply_as(product, *own, product.single);
    return own.has_value();
}
