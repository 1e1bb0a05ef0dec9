// What the solvers sum over a block of float64 rows, less a `shift`. BLAS is slow on shapes this narrow.
#include <cfloat>

#include "tiles/matvec.hpp"

namespace {

using Doubles = Lanes<double>;
using Floats = Lanes<float>;

// Zeros that start on a cache line.
template <class A>
struct Scratch {
    std::vector<A> room;
    A* data;
    explicit Scratch(size_t size)
        : room(size + 16), data(room.data() + -reinterpret_cast<uintptr_t>(room.data()) % 64 / sizeof(A)) {}
};

// For each of M rows m of `out`, two registers: out[m] += sum over t of left[m][t] * right[t].
template <size_t M, class A>
[[gnu::always_inline]] inline void multiply(const A* left, size_t left_m, size_t left_t, const A* right,
                                            size_t right_t, size_t terms, A* out, size_t out_m) {
    using L = Lanes<A>;
    typename L::Vector low[M], high[M];
#pragma GCC unroll 8
    for (size_t m = 0; m < M; ++m) low[m] = high[m] = typename L::Vector{};
    for (size_t t = 0; t < terms; ++t) {
        auto a = L::template of<A>(right + t * right_t), b = L::template of<A>(right + t * right_t + L::size);
#pragma GCC unroll 8
        for (size_t m = 0; m < M; ++m) {
            A weight = left[m * left_m + t * left_t];
            low[m] += weight * a, high[m] += weight * b;
        }
    }
#pragma GCC unroll 8
    for (size_t m = 0; m < M; ++m) {
        A* to = out + m * out_m;
        store(reinterpret_cast<u8*>(to), L::template of<A>(to) + low[m]);
        store(reinterpret_cast<u8*>(to + L::size), L::template of<A>(to + L::size) + high[m]);
    }
}

// Calls `whole(j)` for each four columns from j on, and `single(j)` for the rest.
[[gnu::always_inline]] inline void by_fours(size_t cols, auto whole, auto single) {
    size_t j = 0;
    for (; j + 4 <= cols; j += 4) whole(j);
    for (size_t left = 3; left-- && j < cols; ++j) single(j);
}

[[gnu::always_inline]] inline Doubles::Vector shifted(const double* row, const double* shift, size_t j) {
    return Doubles::of<double>(row + j) - Doubles::of<double>(shift + j);
}

size_t count_rows(Span<const double> values, size_t cols) {
    require(cols && values.size % cols == 0, "lengths differ");
    return values.size / cols;
}

// `out` has a row for each column: its products with the columns, with the targets, and with ones.
void column_products(Span<const double> values, Span<const double> shift, Span<const double> targets,
                     Span<double> out) {
    nb::gil_scoped_release unlocked;
    constexpr size_t RUN = 64, M = 4;
    size_t cols = shift.size, rows = count_rows(values, cols), width = out.size / cols;
    require(out.size % cols == 0 && width > cols && targets.size == rows * (width - cols - 1),
            "lengths differ");
    size_t count = width - cols - 1, pitch = (width + 15) / 16 * 16 + 8;
    Scratch<double> run(RUN * pitch), sums((cols + M) * pitch);
    vectorized([=, run = run.data, sums = sums.data] {
        for (size_t first = 0; first < rows; first += RUN) {
            size_t n = std::min(RUN, rows - first);
            for (size_t i = 0; i < n; ++i) {
                const double* from = &values[(first + i) * cols];
                double* row = run + i * pitch;
                by_fours(
                    cols,
                    [&](size_t j) { store(reinterpret_cast<u8*>(row + j), shifted(from, shift.data, j)); },
                    [&](size_t j) { row[j] = from[j] - shift[j]; });
                row[width - 1] = 1;
            }
            for (size_t j = 0; j < count; ++j)
                for (size_t i = 0; i < n; ++i) run[i * pitch + cols + j] = targets[(first + i) * count + j];
            for (size_t i = 0; i < cols; i += M)
                for (size_t j = i; j < width; j += 2 * Doubles::size)
                    multiply<M>(run + i, 1, pitch, run + j, pitch, n, sums + i * pitch + j, pitch);
        }
    });
    for (size_t i = 0; i < cols; ++i)
        for (size_t j = 0; j < width; ++j)
            out[i * width + j] = sums.data[std::min(i, j) * pitch + std::max(i, j)];
}

// Finds the nearest centers of a run of rows. Each lane scores one row in single precision, and a row whose
// best two scores lie within rounding of each other is scored again in double. A tie goes to the first
// center.
struct Scorer {
    static constexpr size_t RUN = 2 * Floats::size, COLUMNS = 128;
    size_t k, cols;
    const double *shift, *centers, *half_norms;
    const float* rounded;  // the centers
    float reach;           // their greatest squared norm
    float *turned, *scores;

    // Columns [start, start + terms) of the rows, each as two registers.
    void turn(const double* const* rows, size_t start, size_t terms) const {
        typedef float Half __attribute__((vector_size(16)));
        auto four = [&](size_t j) {
            for (size_t i = 0; i < RUN; i += Floats::size) {
                auto half = [&](size_t r) {
                    return __builtin_convertvector(shifted(rows[i + r], shift, start + j), Half);
                };
                auto pair = [&](size_t r) {
                    return __builtin_shufflevector(half(r), half(r + 4), 0, 1, 2, 3, 4, 5, 6, 7);
                };
                auto low = [](auto a, auto b) {
                    return __builtin_shufflevector(a, b, 0, 8, 1, 9, 4, 12, 5, 13);
                };
                auto high = [](auto a, auto b) {
                    return __builtin_shufflevector(a, b, 2, 10, 3, 11, 6, 14, 7, 15);
                };
                auto put = [&](size_t c, Floats::Vector v) {
                    store(reinterpret_cast<u8*>(turned + (j + c) * RUN + i), v);
                };
                Floats::Vector a = pair(0), b = pair(1), c = pair(2), d = pair(3);
                put(0, low(low(a, c), low(b, d))), put(1, high(low(a, c), low(b, d)));
                put(2, low(high(a, c), high(b, d))), put(3, high(high(a, c), high(b, d)));
            }
        };
        by_fours(terms, four, [&](size_t j) {
            for (size_t i = 0; i < RUN; ++i)
                turned[j * RUN + i] = float(rows[i][start + j] - shift[start + j]);
        });
    }

    size_t exactly(const double* row) const {
        size_t label = 0;
        double best = -INFINITY;
        for (size_t c = 0; c < k; ++c) {
            const double* center = centers + c * cols;
            Doubles::Vector sums{};
            double score = -half_norms[c];
            by_fours(
                cols, [&](size_t j) { sums += shifted(row, shift, j) * Doubles::of<double>(center + j); },
                [&](size_t j) { score += (row[j] - shift[j]) * center[j]; });
            if ((score += Doubles::sum(sums)) > best) best = score, label = c;
        }
        return label;
    }

    void label(const double* const* rows, size_t* labels) const {
        Floats::Vector norms[2] = {};
        for (size_t c = 0; c < k; ++c) std::fill_n(scores + c * RUN, RUN, float(-half_norms[c]));
        for (size_t start = 0; start < cols; start += COLUMNS) {
            size_t terms = std::min(COLUMNS, cols - start), c = 0;
            turn(rows, start, terms);
            for (size_t j = 0; j < terms; ++j) {
                auto a = Floats::of<float>(turned + j * RUN),
                     b = Floats::of<float>(turned + j * RUN + Floats::size);
                norms[0] += a * a, norms[1] += b * b;
            }
            auto score = [&]<size_t M>(std::integral_constant<size_t, M>) {
                for (; c + M <= k; c += M)
                    multiply<M>(rounded + c * cols + start, cols, 1, turned, RUN, terms, scores + c * RUN,
                                RUN);
            };
            score(std::integral_constant<size_t, 6>());
            score(std::integral_constant<size_t, 4>());
            score(std::integral_constant<size_t, 2>());
            score(std::integral_constant<size_t, 1>());
        }
        // A score's terms add up to at most norm / 2 + reach, and each is rounded at most this many times.
        float roundings = float(std::min(cols, COLUMNS) + cols / COLUMNS + 4);
        for (size_t half = 0; half < 2; ++half) {
            const float* own = scores + half * Floats::size;
            Floats::Vector best = Floats::of<float>(own), second = Floats::Vector{} - INFINITY;
            Floats::Integers found{}, label{};
            for (size_t c = 1; c < k; ++c) {
                Floats::Vector score = Floats::of<float>(own + c * RUN), lesser = score < best ? score : best;
                label += 1;
                found = score > best ? label : found;
                second = lesser > second ? lesser : second, best = score > best ? score : best;
            }
            // Overflow makes the doubt infinite, and its last term covers underflow.
            Floats::Vector doubt = (norms[half] + 2 * reach) * roundings * FLT_EPSILON + 1e-30f;
            found = best - second > doubt ? found : -1;
            for (size_t i = 0, at = half * Floats::size; i < Floats::size; ++i, ++at)
                labels[at] = found[i] < 0 ? exactly(rows[at]) : size_t(found[i]);
        }
    }
};

// Calls `take(i, row, label)` for each row, in order.
void each_nearest(Span<const double> values, Span<const double> shift, Span<const double> centers,
                  Span<const double> half_norms, auto take) {
    constexpr size_t RUN = Scorer::RUN;
    size_t k = half_norms.size, cols = shift.size, rows = count_rows(values, cols);
    require(k && k <= INT32_MAX && count_rows(centers, cols) == k, "lengths differ");
    std::vector<float> rounded(centers.begin(), centers.end());
    Scratch<float> turned(Scorer::COLUMNS * RUN), scores(k * RUN);
    float reach = float(2 * std::ranges::max(half_norms));
    Scorer scorer{k,     cols,        shift.data, centers.data, half_norms.data, rounded.data(),
                  reach, turned.data, scores.data};
    vectorized([=] {
        for (size_t first = 0; first < rows; first += RUN) {
            const double* run[RUN];
            size_t labels[RUN];
            for (size_t i = 0; i < RUN; ++i) run[i] = &values[std::min(first + i, rows - 1) * cols];
            scorer.label(run, labels);
            for (size_t i = 0; i < std::min(RUN, rows - first); ++i) take(first + i, run[i], labels[i]);
        }
    });
}

void add_to_nearest(Span<const double> values, Span<const double> shift, Span<const double> centers,
                    Span<const double> half_norms, Span<double> sums, Span<double> counts) {
    nb::gil_scoped_release unlocked;
    require(counts.size == half_norms.size && sums.size == centers.size, "lengths differ");
    each_nearest(values, shift, centers, half_norms, [=](size_t, const double* row, size_t label) {
        double* sum = &sums[label * shift.size];
        by_fours(
            shift.size,
            [&](size_t j) {
                store(reinterpret_cast<u8*>(sum + j),
                      Doubles::of<double>(sum + j) + shifted(row, shift.data, j));
            },
            [&](size_t j) { sum[j] += row[j] - shift[j]; });
        ++counts[label];
    });
}

void find_nearest(Span<const double> values, Span<const double> shift, Span<const double> centers,
                  Span<const double> half_norms, Span<i64> labels, Span<double> distances) {
    nb::gil_scoped_release unlocked;
    require(labels.size == count_rows(values, shift.size) && distances.size == labels.size, "lengths differ");
    each_nearest(values, shift, centers, half_norms, [=](size_t i, const double* row, size_t label) {
        const double* center = &centers[label * shift.size];
        Doubles::Vector squares{};
        double rest = 0;
        by_fours(
            shift.size,
            [&](size_t j) {
                auto gap = shifted(row, shift.data, j) - Doubles::of<double>(center + j);
                squares += gap * gap;
            },
            [&](size_t j) {
                double gap = row[j] - shift[j] - center[j];
                rest += gap * gap;
            });
        labels[i] = i64(label), distances[i] = Doubles::sum(squares) + rest;
    });
}

}  // namespace

KERNELS(m) {
    m.def("column_products", column_products, "values"_a, "shift"_a, "targets"_a, "out"_a);
    m.def("add_to_nearest", add_to_nearest, "values"_a, "shift"_a, "centers"_a, "half_norms"_a, "sums"_a,
          "counts"_a, "Adds each row to the sum and the count of its nearest center.");
    m.def("find_nearest", find_nearest, "values"_a, "shift"_a, "centers"_a, "half_norms"_a, "labels"_a,
          "distances"_a, "Each row's nearest center, and its squared distance.");
}
