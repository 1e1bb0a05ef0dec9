// Products of cells with vectors.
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

// With several vectors, lines are converted once and arithmetic is what takes the time. So each load serves
// as many multiplications as the registers allow.
template <class A>
class Panel {
    Cells cells;
    const Block& block;
    std::vector<A> converted;

public:
    const u8* lines[4];

    Panel(Cells cells, const Block& block) : cells(cells), block(block) {
        if (cells.number != (sizeof(A) == 4 ? Number::f32 : Number::f64)) converted.resize(4 * block.cols);
    }

    // Makes `lines` those from line `i` on, as A.
    void open(size_t i) {
        std::copy_n(block.lines + i, 4, lines);
        if (converted.empty()) return;
        with_cells<A>(cells, block.cols, [this, cols = block.cols](auto values) {
            for (size_t r = 0; r < 4; ++r) {
                A* to = converted.data() + r * cols;
                each_vector<decltype(values)>(
                    lines[r], cols, false,
                    [=, from = lines[r]](size_t j, size_t, auto) { set_vector(to + j, values(from, j)); });
                lines[r] = reinterpret_cast<const u8*>(to);
            }
        });
    }

    // The line that pass number `pass` over those from `i` on should prefetch.
    const u8* ahead(size_t i, size_t pass) const {
        return block.lines[std::min(i + 4 + pass % 4, block.count - 1)];
    }
};

// Three vectors at a time. Where they run out, the last is taken again.
template <class A>
void multiply_panels(Cells cells, const Block& block, Vectors<const A> in, Vectors<A> found) {
    Panel<A> panel(cells, block);
    size_t item = size_of(cells.number);
    for (size_t i = 0; i < block.count; i += 4) {
        panel.open(i);
        with_loader<A, A>({}, block.cols, [=, &panel, cols = block.cols]<class L>(L values) {
            using V = typename L::Vector;
            const u8* lines[4] = {panel.lines[0], panel.lines[1], panel.lines[2], panel.lines[3]};
            for (size_t v = 0; v < in.count; v += 3) {
                size_t which[3] = {v, std::min(v + 1, in.count - 1), std::min(v + 2, in.count - 1)};
                const A *p = in[which[0]], *q = in[which[1]], *r = in[which[2]];
                const u8* ahead = panel.ahead(i, v / 3);
                V sums[3][4] = {};
                auto step = [&](size_t j, auto fresh) {
                    V weights[3] = {unseen<L>(vector_at<V>(p + j), fresh),
                                    unseen<L>(vector_at<V>(q + j), fresh),
                                    unseen<L>(vector_at<V>(r + j), fresh)};
#pragma GCC unroll 4
                    for (size_t k = 0; k < 4; ++k) {
                        V own = unseen<L>(values(lines[k], j), fresh);
                        sums[0][k] += own * weights[0], sums[1][k] += own * weights[1],
                            sums[2][k] += own * weights[2];
                    }
                };
                size_t j = 0;
                for (; j + L::size <= cols; j += L::size, ahead += L::size * item)
                    __builtin_prefetch(ahead), step(j, std::true_type());
                if (j < cols) step(cols - L::size, cols - j);
#pragma GCC unroll 3
                for (size_t w = 0; w < 3; ++w) L::sums(sums[w], found[which[w]] + i);
            }
        });
    }
}

// Two vectors at a time, of which there must be an even number.
template <class A>
void combine_panels(Cells cells, const Block& block, Vectors<const A> weights, Vectors<A> found) {
    Panel<A> panel(cells, block);
    size_t item = size_of(cells.number);
    for (size_t i = 0; i < block.count; i += 4) {
        panel.open(i);
        with_loader<A, A>({}, block.cols, [=, &panel, &block, cols = block.cols]<class L>(L values) {
            using V = typename L::Vector;
            const u8 *a = panel.lines[0], *b = panel.lines[1], *c = panel.lines[2], *d = panel.lines[3];
            for (size_t v = 0; v < found.count; v += 2) {
                std::array<A, 4> p = vector_at<std::array<A, 4>>(weights[v] + i),
                                 q = vector_at<std::array<A, 4>>(weights[v + 1] + i);
                A *first = found[v], *second = found[v + 1];
                const u8* ahead = panel.ahead(i, v / 2);
                auto step = [=](size_t j, size_t slot) {
                    V e = values(a, j), f = values(b, j), g = values(c, j), h = values(d, j);
                    set_vector(first + slot,
                               vector_at<V>(first + slot) + e * p[0] + f * p[1] + g * p[2] + h * p[3]);
                    set_vector(second + slot,
                               vector_at<V>(second + slot) + e * q[0] + f * q[1] + g * q[2] + h * q[3]);
                };
                size_t j = 0;
                for (; j + L::size <= cols; j += L::size, ahead += L::size * item)
                    __builtin_prefetch(ahead), step(j, j);
                if (j < cols) step(cols - L::size, j);
            }
            for (size_t v = 0; v < found.count && i + 4 >= block.count; ++v) close_slots<L>(found[v], cols);
        });
    }
}

template <class A>
void multiply_as(const Product& product, Cells cells, Vectors<const A> in) {
    size_t item = size_of(cells.number), count = in.count, cols = 0;
    std::vector<Slab> slabs;
    for (const Rows& rows : product.rows) {
        slabs.push_back(Slab::of(rows, item));
        cols = std::max(cols, rows.page.cols);
    }
    size_t pitch = product.left ? cols + SLACK : 0,
           height = Block::MOST + 16;  // not a power of two, for the cache
    auto scratch = std::make_unique_for_overwrite<A[]>(count * (height + pitch));
    Vectors<A> by_line{scratch.get(), count, height}, by_column{by_line[count], count, pitch};
    std::vector<u8> zeros;
    each_block(slabs, item, [&](Block& block) {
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
    if (in.count > 1) return multiply_panels(cells, block, in, found);
    with_cells<A>(cells, block.cols, [=, &block]<class L>(L values) {
        using V = typename L::Vector;
        for (size_t i = 0, count = block.count, cols = block.cols; i < count; i += 4) {
            const u8 *a = block.lines[i], *b = block.lines[i + 1], *c = block.lines[i + 2],
                     *d = block.lines[i + 3];
            V sums[4] = {};
            each_vector<L>(a, cols, block.adjacent, [&, vector = in.data](size_t j, size_t, auto fresh) {
                V weights = unseen<L>(vector_at<V>(vector + j), fresh);
                sums[0] += unseen<L>(values(a, j), fresh) * weights;
                sums[1] += unseen<L>(values(b, j), fresh) * weights;
                sums[2] += unseen<L>(values(c, j), fresh) * weights;
                sums[3] += unseen<L>(values(d, j), fresh) * weights;
            });
            L::sums(sums, found.data + i);
        }
    });
}

template <class A>
void combine_lines(Cells cells, const Block& block, Vectors<const A> weights, Vectors<A> found) {
    for (size_t v = 0; v < found.count; ++v) std::fill_n(found[v], block.cols + 8, A(0));
    size_t paired = found.count & ~size_t(1);
    if (paired) combine_panels<A>(cells, block, weights, {found.data, paired, found.pitch});
    if (paired == found.count) return;
    with_cells<A>(
        cells, block.cols, [&block, own = weights[paired], sums = found[paired]]<class L>(L values) {
            using V = typename L::Vector;
            size_t count = block.count, cols = block.cols;
            for (size_t i = 0; i < count; i += 4) {
                const u8 *a = block.lines[i], *b = block.lines[i + 1], *c = block.lines[i + 2],
                         *d = block.lines[i + 3];
                A p = own[i], q = own[i + 1], r = own[i + 2], s = own[i + 3];
                each_vector<L>(a, cols, block.adjacent, [=](size_t j, size_t slot, auto) {
                    V terms = values(a, j) * p + values(b, j) * q + values(c, j) * r + values(d, j) * s;
                    set_vector(sums + slot, vector_at<V>(sums + slot) + terms);
                });
            }
            close_slots<L>(sums, cols);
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
