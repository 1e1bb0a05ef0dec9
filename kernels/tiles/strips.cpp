// The operators on strips. Lanes and the order of additions follow only the pages and the selection.
#include "tiles/strips.hpp"

#include "tiles/strip_cutter.hpp"

using namespace strips;

namespace {

void add_partials(const double* partial, size_t cols, double* out, const double* factors = nullptr) {
    for (size_t j = 0; j < cols; ++j) out[j] += sum_of(four_at(partial + 4 * j)) * (factors ? factors[j] : 1);
}

// Writes weight(place) for each row of the window, and which rows are its own.
template <class Weight>
void weigh(const Windows& windows, double* u, i64* __restrict kept, Weight weight) {
    vectorized([=, &windows] {
        size_t end = 0, padded = windows.padded();
        std::fill_n(kept, padded, -1);
        auto leave_out = [&](size_t start) {
            if (start > end) u[end] = 0, kept[end] = 0;  // most gaps are one row
            if (start > end + 1) std::fill(u + end, u + start, 0), std::fill(kept + end, kept + start, 0);
        };
        windows.each_stretch([&](size_t start, size_t count, size_t at) {
            leave_out(start);
            for (size_t i = 0; i < count; ++i) u[start + i] = weight(at + i);
            end = start + count;
        });
        leave_out(padded);
    });
}

template <class A>
void multiply_by_one(StripReader& reader, const Product& product, const A* in, double* out) {
    Windows windows(product.rows, tall(product.rows), false);
    size_t cols = width_of(product.rows);
    Doubles own(4 * cols), along(TALL_ROWS);
    i64 kept[TALL_ROWS];
    if (!product.left) std::copy_n(in, cols, own.data);
    while (windows.next()) {
        Window window = windows.window;
        if (product.left) {
            const double* u = along.data;
            if (std::is_same_v<A, double> && windows.is_whole())
                u = reinterpret_cast<const double*>(in) + windows.at;
            else weigh(windows, along.data, kept, [in](size_t place) { return in[place]; });
            reader.left(window, u, windows.is_whole() ? nullptr : kept, own.data);
        } else if (windows.is_whole()) reader.right(window, own.data, out + windows.at);
        else {
            std::fill_n(along.data, windows.padded(), 0);
            reader.right(window, own.data, along.data);
            vectorized([&windows, out, along = along.data] {
                windows.each_stretch([=](size_t start, size_t count, size_t at) {
                    for (size_t i = 0; i < count; ++i) out[at + i] += along[start + i];
                });
            });
        }
    }
    if (product.left) add_partials(own.data, cols, out);
}

template <class A>
void multiply_by(StripReader& reader, const Product& product, Vectors<const A> in) {
    if (in.count == 1) return multiply_by_one(reader, product, in[0], product.out[0]);
    Cutter cutter(reader, product.number, product.rows);
    size_t cols = cutter.strip.cols;
    Doubles own(4 * cols * in.count), along(MOST_ROWS);
    for (size_t k = 0; k < in.count && !product.left; ++k) std::copy_n(in[k], cols, &own[4 * cols * k]);
    while (cutter.next())
        vectorized([&, strip = cutter.strip, along = along.data] {
            for (size_t k = 0; k < in.count; ++k) {
                if (product.left) {
                    strip.take(in[k], along);
                    strip.left(along, &own[4 * cols * k]);
                    continue;
                }
                strip.right(&own[4 * cols * k], along);
                double* __restrict out = product.out[k];
                if (strip.places)
                    for (size_t i = 0; i < strip.count; ++i) out[strip.places[i]] += along[i];
                else
                    for (size_t i = 0; i < strip.count; ++i) out[strip.at + i] += along[i];
            }
        });
    for (size_t k = 0; k < in.count && product.left; ++k)
        add_partials(&own[4 * cols * k], cols, product.out[k]);
}

// NaN wins: `unordered` collects it, so that the comparison itself is one instruction.
template <bool GREATEST>
struct Best {
    Four values;
    FourWords unordered = {};
    [[gnu::always_inline]] void take(Four other) {
        values = (GREATEST ? other > values : other < values) ? other : values;
        unordered |= other != other;
    }
    [[gnu::always_inline]] Four found() const { return unordered ? four_of(NAN) : values; }
};

template <bool GREATEST>
void extremes_of(Cutter& cutter, const Extremes& wanted) {
    size_t cols = cutter.strip.cols;
    Doubles best(std::max(4 * cols, MOST_ROWS));
    std::fill_n(best.data, 4 * cols, GREATEST ? -INFINITY : INFINITY);
    while (cutter.next()) {
        vectorized([strip = cutter.strip, best = best.data, of_columns = wanted.of_columns] {
            for (size_t j = 0; of_columns && j < strip.cols; ++j) {
                std::fill(strip[j] + strip.count, strip[j] + strip.padded, strip[j][0]);
                Best<GREATEST> a{four_at(best + 4 * j)}, b = a;
                for (size_t i = 0; i < strip.padded; i += 8)
                    a.take(four_at(strip[j] + i)), b.take(four_at(strip[j] + i + 4));
                a.take(b.found());
                put_four(best + 4 * j, a.found());
            }
            for (size_t i = 0; !of_columns && i < strip.padded; i += 8) {
                Best<GREATEST> a{four_at(strip[0] + i)}, b{four_at(strip[0] + i + 4)};
                for (size_t j = 1; j < strip.cols; ++j)
                    a.take(four_at(strip[j] + i)), b.take(four_at(strip[j] + i + 4));
                put_four(best + i, a.found()), put_four(best + i + 4, b.found());
            }
        });
        for (size_t i = 0; !wanted.of_columns && i < cutter.strip.count; ++i)
            wanted.take(cutter.strip.place(i), best[i]);
    }
    for (size_t j = 0; wanted.of_columns && j < 4 * cols; ++j) wanted.take(j / 4, best[j]);
}

// The sum over a strip's rows of term(column), without the padding.
template <class Term>
[[gnu::always_inline]] inline double column_sum(const double* column, size_t count, Term term) {
    Four sums[4] = {};
    size_t i = 0;
    for (; i + 16 <= count; i += 16)
        for (size_t k = 0; k < 4; ++k) sums[k] += term(four_at(column + i + 4 * k));
    double sum = sum_of((sums[0] + sums[1]) + (sums[2] + sums[3]));
    for (; i < count; ++i) sum += term(four_of(column[i]))[0];
    return sum;
}

}  // namespace

bool StripReader::multiply(const Product& product) {
    if (!strips(product.number)) return false;
    if (product.twice.data) multiply_by(*this, product, product.twice);
    else multiply_by(*this, product, product.single);
    return true;
}

void strips::chain(StripReader& reader, const Chain& chain) {
    Cutter cutter(reader, chain.number, chain.rows);
    size_t cols = cutter.strip.cols, count = chain.out.count;
    Doubles partial(4 * cols * count), along(2 * MOST_ROWS), vectors(cols * count);
    for (bool is_first = true; cutter.next_factored(); is_first = false) {
        for (size_t at = 0; is_first && at < cols * count; ++at)
            vectors[at] = chain.vectors[at / cols][at % cols] * cutter.factors[at % cols];
        vectorized([=, strip = cutter.strip, inner = along.data, weights = along.data + MOST_ROWS,
                    given = chain.weights, vectors = vectors.data, partial = partial.data] {
            for (size_t k = 0; k < count; ++k) {
                strip.right(vectors + k * cols, inner);
                if (k < given.count) strip.take(given[k], weights);
                for (size_t i = 0; given.count && i < strip.padded; i += 4)
                    put_four(inner + i, four_at(inner + i) * four_at(weights + i));
                std::fill(inner + strip.count, inner + strip.padded, 0);  // 0 * inf would be NaN
                strip.left(inner, partial + 4 * cols * k);
            }
        });
    }
    for (size_t k = 0; k < count; ++k)
        add_partials(&partial[4 * cols * k], cols, chain.out[k], cutter.factors.data());
}

void strips::masked_sums(StripReader& reader, std::span<const Rows> rows, const u8* mask, double* out) {
    Windows windows(rows, tall(rows), false);
    Doubles partial(4 * width_of(rows));
    std::int8_t kept[TALL_ROWS];
    while (windows.next()) {
        std::uint16_t count = 0;
        vectorized([&, mask] {
            std::uint16_t found = 0;
            if (!windows.is_whole()) std::fill_n(kept, windows.padded(), 0);
            windows.each_stretch([&](size_t start, size_t length, size_t at) {
                std::int8_t* __restrict to = kept + start;
                for (size_t i = 0; i < length; ++i) found -= to[i] = -(mask[at + i] != 0);
            });
            count = found;
        });
        if (count) reader.sums(windows.window, kept, count, partial.data);
    }
    add_partials(partial.data, width_of(rows), out);
}

bool StripReader::extremes(const Extremes& wanted) {
    if (!strips(wanted.number)) return false;
    Cutter cutter(*this, wanted.number, wanted.rows);
    if (wanted.greatest) extremes_of<true>(cutter, wanted);
    else extremes_of<false>(cutter, wanted);
    return true;
}

bool StripReader::moments(const Moments& wanted) {
    if (!strips(wanted.number)) return false;
    Cutter cutter(*this, wanted.number, wanted.rows, MOST_ROWS / 2);
    while (cutter.next())
        vectorized([=, strip = cutter.strip] {
            for (size_t j = 0; wanted.of_columns && j < strip.cols; ++j) {
                double mean = column_sum(strip[j], strip.count, [](Four v) { return v; }) / strip.count;
                auto squared = [=](Four v) { return (v - mean) * (v - mean); };
                wanted.take(j, strip.count, mean, column_sum(strip[j], strip.count, squared));
            }
            for (size_t i = 0; !wanted.of_columns && i < strip.count; i += 4) {
                Four mean = {}, squares = {};
                for (size_t j = 0; j < strip.cols; ++j) mean += four_at(strip[j] + i);
                mean /= double(strip.cols);
                for (size_t j = 0; j < strip.cols; ++j)
                    squares += (four_at(strip[j] + i) - mean) * (four_at(strip[j] + i) - mean);
                for (size_t k = 0; k < 4 && i + k < strip.count; ++k)
                    wanted.take(strip.place(i + k), strip.cols, mean[k], squares[k]);
            }
        });
    return true;
}

void strips::known(StripReader& reader, Number number, std::span<const Rows> rows, bool with_squares,
                   const std::function<void(size_t, double, double, double)>& take) {
    Cutter cutter(reader, number, rows, MOST_ROWS / 2);
    while (cutter.next())
        vectorized([=, &take, strip = cutter.strip] {
            for (size_t j = 0; j < strip.cols; ++j) {
                auto add = [&](auto term) { return column_sum(strip[j], strip.count, term); };
                double sum = add([](Four v) { return v; }), count = strip.count;
                bool has_nan = sum != sum;
                if (has_nan) {
                    sum = add([](Four v) { return v == v ? v : Four{}; });
                    count = add([](Four v) { return v == v ? four_of(1) : Four{}; });
                }
                double mean = sum / std::max(count, 1.0);
                auto squared = [=](Four v) { return (v - mean) * (v - mean); };
                if (!with_squares) take(j, count, sum, 0);
                else if (!has_nan) take(j, count, mean, add(squared));
                else take(j, count, mean, add([=](Four v) { return v == v ? squared(v) : Four{}; }));
            }
        });
}

void strips::gram(DenseReader& reader, Number number, std::span<const Rows> rows, Vectors<double> out) {
    // Blocks of 3 by 4 sums fill the registers. Those that reach above the diagonal are worked out.
    Cutter cutter(reader, number, rows, MOST_ROWS);
    size_t cols = cutter.strip.cols, side = cols + 3;
    Doubles upper(side * side);
    while (cutter.next_factored())
        vectorized([=, strip = cutter.strip, upper = upper.data] {
            for (size_t a = 0; a < cols; a += 3)
                for (size_t b = a; b < cols; b += 4) {
                    Four sums[3][4] = {};
                    const double *p = strip[a], *q = strip[b];
                    constexpr size_t PITCH = MOST_ROWS + 8;
                    for (const double* end = p + strip.padded; p < end; p += 4, q += 4) {
                        Four first[3] = {four_at(p), four_at(p + PITCH), four_at(p + 2 * PITCH)};
#pragma GCC unroll 4
                        for (size_t j = 0; j < 4; ++j) {
                            Four second = four_at(q + j * PITCH);
#pragma GCC unroll 3
                            for (size_t i = 0; i < 3; ++i) sums[i][j] += first[i] * second;
                        }
                    }
#pragma GCC unroll 3
                    for (size_t i = 0; i < 3; ++i) {
                        double* to = upper + (a + i) * side + b;
                        put_four(to, four_at(to) + sums_of(sums[i][0], sums[i][1], sums[i][2], sums[i][3]));
                    }
                }
        });
    for (size_t a = 0; a < cols && !rows.empty(); ++a)
        for (size_t b = 0; b < cols; ++b)
            out[a][b] +=
                upper[std::min(a, b) * side + std::max(a, b)] * (cutter.factors[a] * cutter.factors[b]);
}
