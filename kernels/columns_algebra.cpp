// Products, extremes and Gram matrices on column groups. A dictionary is touched once for each tuple, not each row.
#include <cmath>

#include "columns.hpp"
#include "matvec.hpp"

namespace {

using Placed = Columns::Placed;
constexpr size_t CHUNK = 1024;  // rows; a vector of them stays in the first-level cache
constexpr size_t LANES = 16;

// A group's dictionary as doubles or, for a frame, its base.
std::vector<double> values_of(const Columns& tile, const Placed& g) {
    std::vector<double> values(g.has_dictionary() ? size_t(g.tuples) * g.count : 1);
    with_number(tile.header.number, [&]<class T>(T) {
        if (!g.has_dictionary()) values[0] = double(load<T>(reinterpret_cast<const u8*>(&g.base)));
        else Columns::with_values<T>(g, [&](auto value) { for (size_t i = 0; i < values.size(); ++i) values[i] = double(value(i)); });
    });
    return values;
}

[[gnu::noinline]] void widen_raw(const Columns& tile, const Placed& g, const Page& page, size_t row, size_t n, double* out) {
    with_number(tile.header.number, [&]<class T>(T) {
        const u8* from = tile.stream(g, page) + row * sizeof(T);
        vectorized([=] { for (size_t i = 0; i < n; ++i) out[i] = double(load<T>(from + i * sizeof(T))); });
    });
}

// Calls f with a function that gives the value of a frame or raw group in each row from `row` on.
template <class F>
[[gnu::always_inline]] inline void with_column(const Columns& tile, const Placed& g, double base, const Page& page, size_t row, size_t n, F&& f) {
    if (g.kind == Kind::frame) return tile.with_offsets(g, page, row, [&](auto offset) { f([=](size_t i) { return base + offset(i); }); });
    double values[CHUNK];
    widen_raw(tile, g, page, row, n, values);
    f([&](size_t i) { return values[i]; });
}

using L = Lanes<double>;

constexpr size_t BLOCK = 32;  // rows

bool in_blocks(const Placed& g) { return g.kind == Kind::frame && g.width <= 2; }

// Calls f(j, the values of rows j, 8 + j, 16 + j and 24 + j) for j below 8. In this order each lane takes its
// codes from its own eight bytes, with masks and no shuffles. A code laid in the mantissa of a power of two
// needs no conversion: one addition removes that power and adds the base, exactly.
template <class F>
[[gnu::always_inline]] inline void each_of_block(const u8* low, const u8* high, double base, F&& f) {
    using W = L::Words;
    constexpr u64 LOW_BYTES = 0x00FF00FF00FF00FF;
    W bytes = load<W>(low), pairs[2] = {bytes & LOW_BYTES, bytes >> 8 & LOW_BYTES};
    if (high) bytes = load<W>(high), pairs[0] |= bytes << 8 & ~LOW_BYTES, pairs[1] |= bytes & ~LOW_BYTES;
    auto value = [=](W code) { return (L::Vector)(code | 0x4330000000000000) + (base - 0x1p52); };
#pragma GCC unroll 2
    for (size_t j = 0; j < 2; ++j) {
        f(j, value(pairs[j] & 0xFFFF));
        f(j + 2, value(pairs[j] >> 16 & 0xFFFF));
        f(j + 4, value(pairs[j] >> 32 & 0xFFFF));
        f(j + 6, value(pairs[j] >> 48));
    }
}

struct Planes {
    const u8 *low, *high;
    double base, weight;

    Planes(const Columns& tile, const Placed& g, const Page& page, size_t row, double base, double weight)
        : low(tile.stream(g, page) + row), high(g.width == 2 ? low + page.rows : nullptr), base(base), weight(weight) {}

    template <class F>
    [[gnu::always_inline]] void each(size_t i, F&& f) const { each_of_block(low + i, high ? high + i : nullptr, base, f); }
};

// Calls f(page, first row, rows, position in the vectors) for cache-sized parts.
template <class F>
[[gnu::always_inline]] inline void each_chunk(std::span<const Rows> all, F&& f, size_t chunk = CHUNK) {
    for (const Rows& rows : all)
        for (size_t done = 0; done < rows.count; done += chunk)
            f(rows.page, rows.row + done, std::min(chunk, rows.count - done), rows.at + done);
}

// A page is too many short streams for the processor to follow, so the next is fetched while one is used.
class NextPage {
    std::span<const Rows> all;
    const u8 *at = nullptr, *end = nullptr;

public:
    explicit NextPage(std::span<const Rows> all) : all(all) {}

    void begin(const Page& page) {
        if (all.empty() || &page != &all[0].page) return;
        all = all.subspan(1);
        if (!all.empty()) at = all[0].page.bytes.data, end = at + all[0].page.bytes.size;
    }
    [[gnu::always_inline]] void fetch_line() {
        if (end - at >= 64) __builtin_prefetch(at, 0, 2), at += 64;
    }
};

// The lanes are fixed, so that the result does not depend on alignment.
[[gnu::always_inline]] inline double sum_of(const double* __restrict a, const double* __restrict b, size_t n) {
    using V = L::Vector;
    auto at = [](const double* p) { return L::of<double>(p); };
    V sums[LANES / 4] = {};
    size_t i = 0;
    for (; i + LANES <= n; i += LANES)
#pragma GCC unroll 4
        for (size_t l = 0; l < LANES / 4; ++l) sums[l] += at(a + i + 4 * l) * at(b + i + 4 * l);
    V all = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    double sum = (all[0] + all[1]) + (all[2] + all[3]);
    for (; i < n; ++i) sum += a[i] * b[i];
    return sum;
}

bool only_exceptions_count(const Placed& g, const std::vector<double>& values) {
    bool listed = g.kind == Kind::exceptions || g.kind == Kind::offsets || g.kind == Kind::constant;
    return listed && std::all_of(values.begin(), values.begin() + g.count, [](double v) { return v == 0; });
}

struct Prepared {
    std::vector<double> values, table;
    bool sparse;
};

std::vector<Prepared> prepare(const Columns& tile) {
    std::vector<Prepared> all;
    for (const Placed& g : tile.groups) {
        std::vector<double> values = values_of(tile, g);
        bool sparse = only_exceptions_count(g, values);
        all.push_back({std::move(values), {}, sparse});
    }
    return all;
}

// Each tuple's product with the vector is found once, and each row adds its tuple's.
template <class A>
void right(const Columns& tile, std::vector<Prepared>& groups, std::span<const Rows> rows, const A* v, double* result) {
    vectorized([&] {
        double constant = 0;
        std::vector<double> weights;
        for (size_t k = 0; k < groups.size(); ++k) {
            const Placed& g = tile.groups[k];
            if (!g.has_dictionary()) continue;
            weights.resize(g.count);
            for (size_t j = 0; j < g.count; ++j) weights[j] = v[g.column(j)];
            groups[k].table.resize(g.tuples);
            for (size_t t = 0; t < g.tuples; ++t) groups[k].table[t] = sum_of(&groups[k].values[t * g.count], weights.data(), g.count);
            if (g.kind == Kind::constant) constant += groups[k].table[0];
        }
        std::vector<Planes> frames;
        NextPage next(rows);
        each_chunk(rows, [&](const Page& page, size_t row, size_t n, size_t at) {
            alignas(32) double sums[CHUNK];
            u16 codes[CHUNK];
            next.begin(page);
            frames.clear();
            for (size_t k = 0; k < groups.size(); ++k)
                if (const Placed& g = tile.groups[k]; in_blocks(g)) frames.emplace_back(tile, g, page, row, groups[k].values[0], v[g.column(0)]);
            size_t whole = n / BLOCK * BLOCK;
            for (size_t i = 0; i < whole; i += BLOCK) {
                L::Vector block[8] = {};
                for (const Planes& frame : frames) {
                    next.fetch_line();
                    frame.each(i, [&](size_t j, L::Vector values) { block[j] += values * frame.weight; });
                }
#pragma GCC unroll 8
                for (size_t k = 0; k < 8; ++k) {
                    const L::Vector* from = block + k % 2 * 4;
                    *reinterpret_cast<L::Vector*>(sums + i + 4 * k) = L::Vector{from[0][k / 2], from[1][k / 2], from[2][k / 2], from[3][k / 2]};
                }
            }
            std::fill(sums + whole, sums + n, 0);
            for (size_t k = 0; k < groups.size(); ++k) {
                const Placed& g = tile.groups[k];
                const double* table = groups[k].table.data();
                if (g.kind == Kind::constant) continue;
                if (!g.has_dictionary()) {
                    double weight = v[g.column(0)];
                    size_t done = in_blocks(g) ? whole : 0;
                    with_column(tile, g, groups[k].values[0], page, row + done, n - done, [&](auto value) {
                        for (size_t i = done; i < n; ++i) sums[i] += value(i - done) * weight;
                    });
                } else if (groups[k].sparse) {
                    tile.each_exception(g, page, row, n, [&](size_t i, u16 code) { sums[i] += table[code]; });
                } else if (g.kind == Kind::runs) {
                    tile.each_run(g, page, row, n, [&](size_t first, size_t count, u16 code) {
                        for (size_t i = first; i < first + count; ++i) sums[i] += table[code];
                    });
                } else {
                    tile.codes(g, page, row, n, codes);
                    size_t i = 0;
                    for (; i + 4 <= n; i += 4)
                        *reinterpret_cast<L::Vector*>(sums + i) +=
                            L::Vector{table[codes[i]], table[codes[i + 1]], table[codes[i + 2]], table[codes[i + 3]]};
                    for (; i < n; ++i) sums[i] += table[codes[i]];
                }
            }
            std::transform(sums, sums + n, result + at, result + at, [constant](double sum, double before) { return before + (sum + constant); });
        });
    });
}

// The vector is summed for each tuple, and those sums meet the dictionary once.
template <class A>
void left(const Columns& tile, std::vector<Prepared>& groups, std::span<const Rows> rows, const A* u, double* result) {
    constexpr size_t COPIES = 4;  // neighbouring rows often share a tuple, and would wait for one another's sums
    vectorized([&] {
        for (size_t k = 0; k < groups.size(); ++k) groups[k].table.assign(tile.groups[k].has_dictionary() ? COPIES * tile.groups[k].tuples : 1, 0);
        std::vector<double> ones(CHUNK, 1);
        NextPage next(rows);
        each_chunk(rows, [&](const Page& page, size_t row, size_t n, size_t at) {
            alignas(32) double weights[CHUNK], column[CHUNK];
            L::Vector by_block[CHUNK / 4];
            u16 codes[CHUNK];
            next.begin(page);
            std::copy_n(u + at, n, weights);
            size_t whole = n / BLOCK * BLOCK;
            for (size_t i = 0; i < whole; i += BLOCK)
#pragma GCC unroll 8
                for (size_t j = 0; j < 8; ++j) by_block[i / 4 + j] = L::Vector{weights[i + j], weights[i + j + 8], weights[i + j + 16], weights[i + j + 24]};
            double total = sum_of(weights, ones.data(), n);
            for (size_t k = 0; k < groups.size(); ++k) {
                const Placed& g = tile.groups[k];
                double* table = groups[k].table.data();
                if (g.kind == Kind::constant) {
                    table[0] += total;
                } else if (!g.has_dictionary()) {
                    L::Vector sums[4] = {};
                    size_t done = in_blocks(g) ? whole : 0;
                    Planes frame(tile, g, page, row, groups[k].values[0], 0);
                    for (size_t i = 0; i < done; i += BLOCK) {
                        const L::Vector* own = by_block + i / 4;
                        next.fetch_line();
                        frame.each(i, [&](size_t j, L::Vector values) { sums[j / 2] += values * own[j]; });
                    }
                    with_column(tile, g, groups[k].values[0], page, row + done, n - done, [&](auto value) {
                        for (size_t i = 0; i < n - done; ++i) column[i] = value(i);
                    });
                    table[0] += L::sum((sums[0] + sums[1]) + (sums[2] + sums[3])) + sum_of(column, weights + done, n - done);
                } else if (groups[k].sparse) {
                    tile.each_exception(g, page, row, n, [&](size_t i, u16 code) { table[COPIES * code + i % COPIES] += weights[i]; });
                } else if (g.kind == Kind::runs) {
                    tile.each_run(g, page, row, n, [&](size_t first, size_t count, u16 code) {
                        table[COPIES * code] += sum_of(weights + first, ones.data(), count);
                    });
                } else {
                    tile.codes(g, page, row, n, codes);
                    size_t i = 0;
                    for (; i + COPIES <= n; i += COPIES)
#pragma GCC unroll 4
                        for (size_t c = 0; c < COPIES; ++c) table[COPIES * codes[i + c] + c] += weights[i + c];
                    for (; i < n; ++i) table[COPIES * codes[i]] += weights[i];
                }
            }
        });
        for (size_t k = 0; k < groups.size(); ++k) {
            const Placed& g = tile.groups[k];
            const double* table = groups[k].table.data();
            if (!g.has_dictionary()) result[g.column(0)] += table[0];
            for (size_t t = 0; g.has_dictionary() && t < g.tuples; ++t, table += COPIES) {
                double weight = (table[0] + table[1]) + (table[2] + table[3]);
                for (size_t j = 0; j < g.count; ++j) result[g.column(j)] += weight * groups[k].values[t * g.count + j];
            }
        }
    });
}

// Builds a Gram matrix. Lone columns are multiplied pair by pair. Against a group of several columns they are
// summed for each tuple, and two such groups meet through counts of their pairs of tuples.
class Gram {
    static constexpr size_t ROWS = 256, MOST_PAIRS = 1 << 16, MOST_LONE = 64;

    const Columns& tile;
    Vectors<double> out;
    std::vector<Prepared> groups;
    std::vector<size_t> coded;                        // groups
    std::vector<std::pair<size_t, size_t>> lone;      // (group, column within it)
    std::vector<std::vector<double>> sums, pairs;

    void add(size_t a, size_t b, double value) {
        out[a][b] += value;
        if (a != b) out[b][a] += value;
    }
    size_t column(size_t l) const { return tile.groups[lone[l].first].column(lone[l].second); }

public:
    Gram(const Columns& tile, Vectors<double> out) : tile(tile), out(out) {
        for (size_t k = 0; k < tile.groups.size(); ++k) {
            const Placed& g = tile.groups[k];
            bool by_tuple = g.has_dictionary() && g.count > 2;
            for (size_t other : coded) by_tuple = by_tuple && size_t(g.tuples) * tile.groups[other].tuples <= MOST_PAIRS;
            if (by_tuple && coded.size() < 8) coded.push_back(k);
            else for (size_t j = 0; j < g.count; ++j) lone.emplace_back(k, j);
        }
    }

    // Many lone columns are better decoded for BLAS.
    bool pays() const { return lone.size() <= MOST_LONE; }

    void run(std::span<const Rows> rows) {
        groups = prepare(tile);
        for (size_t a = 0; a < coded.size(); ++a) {
            size_t tuples = tile.groups[coded[a]].tuples;
            sums.emplace_back(tuples * (lone.size() + 1));  // the last of each row counts the tuple
            for (size_t b = 0; b < a; ++b) pairs.emplace_back(tuples * tile.groups[coded[b]].tuples);
        }
        size_t m = lone.size();
        std::vector<double> columns(m * ROWS);
        std::vector<u16> codes((coded.size() + 1) * ROWS);
        vectorized([&] {
            each_chunk(rows, [&](const Page& page, size_t row, size_t n, size_t) {
                for (size_t l = 0; l < m; ++l) {
                    auto [k, j] = lone[l];
                    const Placed& g = tile.groups[k];
                    double* to = &columns[l * ROWS];
                    u16* spare = &codes[coded.size() * ROWS];
                    if (!g.has_dictionary()) {
                        with_column(tile, g, groups[k].values[0], page, row, n, [&](auto value) {
                            for (size_t i = 0; i < n; ++i) to[i] = value(i);
                        });
                    } else {
                        if (j == 0) tile.codes(g, page, row, n, spare);
                        for (size_t i = 0; i < n; ++i) to[i] = groups[k].values[spare[i] * g.count + j];
                    }
                    for (size_t other = 0; other <= l; ++other) add(column(l), column(other), sum_of(to, &columns[other * ROWS], n));
                }
                for (size_t a = 0, pair = 0; a < coded.size(); ++a) {
                    u16* own = &codes[a * ROWS];
                    tile.codes(tile.groups[coded[a]], page, row, n, own);
                    for (size_t i = 0; i < n; ++i) {
                        double* sum = &sums[a][own[i] * (m + 1)];
                        for (size_t l = 0; l < m; ++l) sum[l] += columns[l * ROWS + i];
                        sum[m] += 1;
                    }
                    for (size_t b = 0; b < a; ++b, ++pair)
                        for (size_t i = 0; i < n; ++i) pairs[pair][own[i] * tile.groups[coded[b]].tuples + codes[b * ROWS + i]] += 1;
                }
            }, ROWS);
        });
        finish();
    }

private:
    void finish() {
        size_t m = lone.size();
        for (size_t a = 0, pair = 0; a < coded.size(); pair += a++) {
            const Placed& g = tile.groups[coded[a]];
            for (size_t t = 0; t < g.tuples; ++t) {
                const double *tuple = &groups[coded[a]].values[t * g.count], *sum = &sums[a][t * (m + 1)];
                if (sum[m] == 0) continue;
                for (size_t j = 0; j < g.count; ++j) {
                    if (tuple[j] == 0) continue;
                    for (size_t l = 0; l < m; ++l) add(g.column(j), column(l), tuple[j] * sum[l]);
                    for (size_t k = 0; k <= j; ++k) add(g.column(j), g.column(k), tuple[j] * tuple[k] * sum[m]);
                }
                for (size_t b = 0; b < a; ++b) cross(g, tuple, coded[b], &pairs[pair + b][t * tile.groups[coded[b]].tuples]);
            }
        }
    }

    void cross(const Placed& g, const double* tuple, size_t other, const double* counts) {
        const Placed& h = tile.groups[other];
        std::vector<double> sum(h.count);
        for (size_t t = 0; t < h.tuples; ++t)
            for (size_t k = 0; counts[t] && k < h.count; ++k) sum[k] += counts[t] * groups[other].values[t * h.count + k];
        for (size_t j = 0; j < g.count; ++j)
            for (size_t k = 0; tuple[j] && k < h.count; ++k) add(g.column(j), h.column(k), tuple[j] * sum[k]);
    }
};

}  // namespace

void multiply_columns(const Columns& tile, const Product& product) {
    std::vector<Prepared> groups = prepare(tile);
    product.each_vector([&](const auto* in, double* out) {
        if (product.left) left(tile, groups, product.rows, in, out);
        else right(tile, groups, product.rows, in, out);
    });
}

bool gram_of_columns(const Columns& tile, std::span<const Rows> rows, Vectors<double> out) {
    Gram gram(tile, out);
    if (gram.pays()) gram.run(rows);
    return gram.pays();
}

// Minima are found as maxima of the negated values.
void extremes_of_columns(const Columns& tile, const Extremes& wanted) {
    double sign = wanted.greatest ? 1 : -1;
    for (const Placed& g : tile.groups) {
        std::vector<double> values = values_of(tile, g), best(g.has_dictionary() ? g.tuples : 0, -INFINITY);
        std::vector<u8> used(best.size());
        for (size_t t = 0; t < best.size() && !wanted.of_columns; ++t)
            for (size_t j = 0; j < g.count; ++j) best[t] = std::max(best[t], sign * values[t * g.count + j]);
        vectorized([&] {
            each_chunk(wanted.rows, [&](const Page& page, size_t row, size_t n, size_t at) {
                if (g.kind == Kind::frame && wanted.of_columns)
                    return tile.with_offsets(g, page, row, [&](auto offset) {
                        std::int32_t least = offset(0), greatest = least;
                        for (size_t i = 0; i < n; ++i) least = std::min(least, offset(i)), greatest = std::max(greatest, offset(i));
                        wanted.take(g.column(0), values[0] + (wanted.greatest ? greatest : least));
                    });
                if (!g.has_dictionary())
                    return with_column(tile, g, values[0], page, row, n, [&](auto value) {
                        for (size_t i = 0; i < n; ++i) wanted.take(wanted.of_columns ? g.column(0) : at + i, value(i));
                    });
                u16 codes[CHUNK];
                tile.codes(g, page, row, n, codes);
                for (size_t i = 0; i < n; ++i) {
                    if (wanted.of_columns) used[codes[i]] = 1;
                    else wanted.take(at + i, sign * best[codes[i]]);
                }
            });
        });
        for (size_t t = 0; t < used.size(); ++t)
            for (size_t j = 0; used[t] && j < g.count; ++j) wanted.take(g.column(j), values[t * g.count + j]);
    }
}
