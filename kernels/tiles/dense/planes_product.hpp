// Products with a band of bit planes.
#pragma once

#include "tiles/dense/planes_band.hpp"
#include "tiles/matvec.hpp"

namespace planes {

constexpr size_t CHUNK_BYTES = 16384;  // of codes or values, which stay in the first-level cache

// Rows of codes. Loops take whole lanes, running on into the next row with weights of zero or sums that are
// ignored, since a remainder would cost a narrow table more than all its lanes. Rows come in fours likewise,
// so there must be `slack` readable codes at the end.
template <class T, class A>
struct Codes {
    using L = Lanes<A>;
    const u8* data;
    size_t rows, cols;

    static size_t padded(size_t cols) { return (cols + L::size - 1) / L::size * L::size; }
    static size_t slack(size_t cols) { return 3 * cols + L::size; }

    [[gnu::always_inline]] typename L::Vector lanes(size_t i, size_t j) const {
        const u8* at = data + (i * cols + j) * sizeof(T);
        if constexpr (sizeof(A) == 8) return L::template plus<T>(at, 0);
        else return L::template of<T>(at);
    }

    void right(const A* weights, double base, double* out) const {
        vectorized([=, m = *this] {
            for (size_t i = 0; i < m.rows; i += 4) {
                typename L::Vector sums[4] = {};
                for (size_t j = 0; j < m.cols; j += L::size) {
                    auto weight = L::template of<A>(weights + j);
#pragma GCC unroll 4
                    for (size_t r = 0; r < 4; ++r) sums[r] += m.lanes(i + r, j) * weight;
                }
                auto totals = four_sums(sums) + base;
                if (i + 4 <= m.rows)
                    store(reinterpret_cast<u8*>(out + i), Lanes<double>::of<double>(out + i) + totals);
                else
                    for (size_t r = 0; i + r < m.rows; ++r) out[i + r] += totals[r];
            }
        });
    }

    // `sums` is padded. A chunk has few enough rows to be summed in A.
    void left(const A* u, A* sums, double* out) const {
        vectorized([=, m = *this] {
            std::fill_n(sums, padded(m.cols), A(0));
            for (size_t i = 0; i < m.rows; i += 4) {
                A weights[4];
#pragma GCC unroll 4
                for (size_t r = 0; r < 4; ++r) weights[r] = i + r < m.rows ? u[i + r] : 0;
                for (size_t j = 0; j < m.cols; j += L::size) {
                    auto first = m.lanes(i, j) * weights[0] + m.lanes(i + 1, j) * weights[1];
                    auto second = m.lanes(i + 2, j) * weights[2] + L::template of<A>(sums + j);
                    store(reinterpret_cast<u8*>(sums + j), m.lanes(i + 3, j) * weights[3] + second + first);
                }
            }
            for (size_t j = 0; j < m.cols; ++j) out[j] += sums[j];
        });
    }

private:
    [[gnu::always_inline]] static Lanes<double>::Vector four_sums(const typename L::Vector (&v)[4]) {
        typedef A Four __attribute__((vector_size(4 * sizeof(A))));
        Four f[4];
#pragma GCC unroll 4
        for (size_t r = 0; r < 4; ++r) {
            if constexpr (L::size == 4) f[r] = v[r];
            else f[r] = Four{v[r][0], v[r][1], v[r][2], v[r][3]} + Four{v[r][4], v[r][5], v[r][6], v[r][7]};
        }
        Four a = Four{f[0][0], f[1][0], f[0][2], f[1][2]} + Four{f[0][1], f[1][1], f[0][3], f[1][3]};
        Four b = Four{f[2][0], f[3][0], f[2][2], f[3][2]} + Four{f[2][1], f[3][1], f[2][3], f[3][3]};
        return __builtin_convertvector((Four{a[0], a[1], b[0], b[1]} + Four{a[2], a[3], b[2], b[3]}),
                                       Lanes<double>::Vector);
    }
};

// Up to 16 bits a cell is base + code * size, so the columns' scales fold into the vectors, or into the sums,
// and no value is ever formed.
// A is the type of the vectors, and those along the columns start at the band's first.
template <class A>
class Multiplier {
public:
    Multiplier(bool left, Number number) : left(left), number(number) {}

    // Returns whether it had to decode values.
    bool add(const Scales& scales, const Band& band, std::span<const Rows> stretches, Vectors<const A> in,
             Vectors<double> out) {
        if (band.precision.bits <= 16 && !band.kept.count &&
            (left ? add_left(scales, band, stretches, in, out) : add_right(scales, band, stretches, in, out)))
            return false;
        add_decoded(scales, band, stretches, in, out);
        return true;
    }

private:
    bool left;
    Number number;
    std::vector<u8> buffer;
    std::vector<A> lanes;
    std::vector<double> sums;

    // Whether sums of codes times this weight can neither overflow nor lose it to underflow. NaN cannot pass.
    template <class W>
    static bool moderate(W weight) {
        constexpr W most = W(sizeof(A) == 4 ? 1e25 : 1e290);
        return (std::abs(weight) <= most) & ((std::abs(weight) >= 1 / most) | (weight == 0));
    }

    // Calls f(a few rows).
    template <class F>
    static void each_chunk(std::span<const Rows> stretches, size_t item, F&& f) {
        for (const Rows& rows : stretches) {
            size_t chunk = std::clamp<size_t>(CHUNK_BYTES / (rows.page.cols * item) / 4 * 4, 4, 256);
            for (size_t done = 0; done < rows.count; done += chunk)
                f(Rows{rows.page, rows.row + done, std::min(chunk, rows.count - done), rows.at + done});
        }
    }

    // Calls f(the codes of a few rows, their place in a vector along the rows).
    template <class F>
    void each_codes(const Band& band, std::span<const Rows> stretches, F&& f) {
        size_t item = band.precision.bits <= 8 ? 1 : 2, cols = band.shape.cols;
        each_chunk(stretches, item, [&](const Rows& rows) {
            size_t skip = rows.row * cols % BLOCK, blocks = blocks_of(skip + rows.count * cols);
            buffer.resize(std::max(buffer.size(), (blocks * BLOCK + Codes<u8, A>::slack(cols)) * item));
            band.codes(rows.row * cols / BLOCK, blocks, buffer.data());
            if (item == 1) f(Codes<u8, A>{buffer.data() + skip, rows.count, cols}, rows.at);
            else f(Codes<u16, A>{buffer.data() + 2 * skip, rows.count, cols}, rows.at);
        });
    }

    bool add_right(const Scales& scales, const Band& band, std::span<const Rows> stretches,
                   Vectors<const A> in, Vectors<double> out) {
        size_t cols = band.shape.cols, pitch = Codes<u8, A>::padded(cols);
        double unit = band.precision.unit(), middle = band.precision.middle();
        lanes.assign(in.count * pitch, 0);
        sums.assign(in.count, 0);
        for (size_t k = 0; k < in.count; ++k)
            for (size_t j = 0; j < cols; ++j) {
                double weight = in[k][j] * (unit * scales.step[j]);
                if (!moderate(weight)) return false;
                lanes[k * pitch + j] = weight;
                sums[k] += in[k][j] * (scales.low[j] + middle * scales.step[j]);
            }
        each_codes(band, stretches, [&](auto codes, size_t at) {
            for (size_t k = 0; k < in.count; ++k) codes.right(lanes.data() + k * pitch, sums[k], out[k] + at);
        });
        return true;
    }

    bool add_left(const Scales& scales, const Band& band, std::span<const Rows> stretches,
                  Vectors<const A> in, Vectors<double> out) {
        size_t cols = band.shape.cols;
        lanes.resize(Codes<u8, A>::padded(cols));
        sums.assign(in.count * (cols + 1), 0);
        double* totals = sums.data() + in.count * cols;
        for (size_t k = 0; k < in.count; ++k)
            for (const Rows& rows : stretches)
                if (!add_up(in[k] + rows.at, rows.count, totals[k])) return false;
        each_codes(band, stretches, [&](auto codes, size_t at) {
            for (size_t k = 0; k < in.count; ++k)
                codes.left(in[k] + at, lanes.data(), sums.data() + k * cols);
        });
        double unit = band.precision.unit(), middle = band.precision.middle();
        for (size_t k = 0; k < in.count; ++k)
            for (size_t j = 0; j < cols; ++j)
                out[k][j] += sums[k * cols + j] * (unit * scales.step[j]) +
                             totals[k] * (scales.low[j] + middle * scales.step[j]);
        return true;
    }

    // Returns whether all the weights are moderate.
    static bool add_up(const A* u, size_t count, double& total) {
        size_t passed = 0;
        vectorized([=, passed = &passed, total = &total] {
            size_t n = 0, i = 0;
            for (size_t k = 0; k < count; ++k) n += moderate(u[k]);
            Lanes<double>::Vector sum{};
            for (; i + 4 <= count; i += 4) sum += Lanes<double>::of<A>(u + i);
            for (; i < count; ++i) *total += u[i];
            *total += Lanes<double>::sum(sum), *passed = n;
        });
        return passed == count;
    }

    // The loops of plain pages serve decoded values.
    void add_decoded(const Scales& scales, const Band& band, std::span<const Rows> stretches,
                     Vectors<const A> in, Vectors<double> out) {
        TileHeader header{PLAIN, u8(band.item), 0, 1, 1, 1, 1, 0};
        auto plain =
            Readers<DenseReader>::of(Tile(Ref{}, {reinterpret_cast<const u8*>(&header), sizeof header}));
        each_chunk(stretches, band.item, [&](Rows rows) {
            size_t cells = rows.count * band.shape.cols;
            buffer.resize(std::max(buffer.size(), cells * band.item));
            band.decode(scales, rows.row * band.shape.cols, cells, buffer.data());
            rows.row = 0, rows.page.bytes = {buffer.data(), cells * band.item};
            Product product{left, number, {&rows, 1}, {}, {}, out};
            if constexpr (sizeof(A) == 4) product.single = in;
            else product.twice = in;
            plain->multiply(product);
        });
    }
};

}  // namespace planes
