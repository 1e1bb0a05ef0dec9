// Products and extremes on column groups. A dictionary is touched once for each tuple, not each row.
#include <cmath>

#include "tiles/columns/values.hpp"

namespace {

using namespace column_values;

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
        : low(tile.stream(g, page) + row), high(g.width == 2 ? low + page.rows : nullptr), base(base),
          weight(weight) {}

    template <class F>
    [[gnu::always_inline]] void each(size_t i, F&& f) const {
        each_of_block(low + i, high ? high + i : nullptr, base, f);
    }
};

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

// Each tuple's product with the vector is found once, and each row adds its tuple's.
template <class A>
void right(const Columns& tile, std::vector<Prepared>& groups, std::span<const Rows> rows, const A* v,
           double* result) {
    vectorized([&] {
        double constant = 0;
        std::vector<double> weights;
        for (size_t k = 0; k < groups.size(); ++k) {
            const Placed& g = tile.groups[k];
            if (!g.has_dictionary()) continue;
            weights.resize(g.count);
            for (size_t j = 0; j < g.count; ++j) weights[j] = v[g.column(j)];
            groups[k].table.resize(g.tuples);
            for (size_t t = 0; t < g.tuples; ++t)
                groups[k].table[t] = sum_of(&groups[k].values[t * g.count], weights.data(), g.count);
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
                if (const Placed& g = tile.groups[k]; in_blocks(g))
                    frames.emplace_back(tile, g, page, row, groups[k].values[0], v[g.column(0)]);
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
                    *reinterpret_cast<L::Vector*>(sums + i + 4 * k) =
                        L::Vector{from[0][k / 2], from[1][k / 2], from[2][k / 2], from[3][k / 2]};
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
                        *reinterpret_cast<L::Vector*>(sums + i) += L::Vector{
                            table[codes[i]], table[codes[i + 1]], table[codes[i + 2]], table[codes[i + 3]]};
                    for (; i < n; ++i) sums[i] += table[codes[i]];
                }
            }
            std::transform(sums, sums + n, result + at, result + at,
                           [constant](double sum, double before) { return before + (sum + constant); });
        });
    });
}

// The vector is summed for each tuple, and those sums meet the dictionary once.
template <class A>
void left(const Columns& tile, std::vector<Prepared>& groups, std::span<const Rows> rows, const A* u,
          double* result) {
    // Neighbouring rows often share a tuple, and would wait for one another's sums.
    constexpr size_t COPIES = 4;
    vectorized([&] {
        for (size_t k = 0; k < groups.size(); ++k)
            groups[k].table.assign(tile.groups[k].has_dictionary() ? COPIES * tile.groups[k].tuples : 1, 0);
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
                for (size_t j = 0; j < 8; ++j)
                    by_block[i / 4 + j] = L::Vector{weights[i + j], weights[i + j + 8], weights[i + j + 16],
                                                    weights[i + j + 24]};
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
                    table[0] += L::sum((sums[0] + sums[1]) + (sums[2] + sums[3])) +
                                sum_of(column, weights + done, n - done);
                } else if (groups[k].sparse) {
                    tile.each_exception(g, page, row, n, [&](size_t i, u16 code) {
                        table[COPIES * code + i % COPIES] += weights[i];
                    });
                } else if (g.kind == Kind::runs) {
                    tile.each_run(g, page, row, n, [&](size_t first, size_t count, u16 code) {
                        table[COPIES * code] += sum_of(weights + first, ones.data(), count);
                    });
                } else {
                    tile.codes(g, page, row, n, codes);
                    size_t i = 0;
                    for (; i + COPIES <= n; i += COPIES)
#pragma GCC unroll 4
                        for (size_t c = 0; c < COPIES; ++c)
                            table[COPIES * codes[i + c] + c] += weights[i + c];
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
                for (size_t j = 0; j < g.count; ++j)
                    result[g.column(j)] += weight * groups[k].values[t * g.count + j];
            }
        }
    });
}

}  // namespace

void multiply_columns(const Columns& tile, const Product& product) {
    std::vector<Prepared> groups = prepare(tile);
    product.each_vector([&](const auto* in, double* out) {
        if (product.left) left(tile, groups, product.rows, in, out);
        else right(tile, groups, product.rows, in, out);
    });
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
                        for (size_t i = 0; i < n; ++i)
                            least = std::min(least, offset(i)), greatest = std::max(greatest, offset(i));
                        wanted.take(g.column(0), values[0] + (wanted.greatest ? greatest : least));
                    });
                if (!g.has_dictionary())
                    return with_column(tile, g, values[0], page, row, n, [&](auto value) {
                        for (size_t i = 0; i < n; ++i)
                            wanted.take(wanted.of_columns ? g.column(0) : at + i, value(i));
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
