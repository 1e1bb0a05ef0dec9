// The values of column groups as doubles, for products and Gram matrices.
#pragma once

#include "tiles/columns/meta.hpp"
#include "tiles/matvec.hpp"

namespace column_values {

using Placed = Columns::Placed;
constexpr size_t CHUNK = 1024;  // rows; a vector of them stays in the first-level cache
constexpr size_t LANES = 16;

// A group's dictionary as doubles or, for a frame, its base.
inline std::vector<double> values_of(const Columns& tile, const Placed& g) {
    std::vector<double> values(g.has_dictionary() ? size_t(g.tuples) * g.count : 1);
    with_number(tile.header.number, [&]<class T>(T) {
        if (!g.has_dictionary()) values[0] = double(load<T>(reinterpret_cast<const u8*>(&g.base)));
        else
            Columns::with_values<T>(g, [&](auto value) {
                for (size_t i = 0; i < values.size(); ++i) values[i] = double(value(i));
            });
    });
    return values;
}

[[gnu::noinline]] inline void widen_raw(const Columns& tile, const Placed& g, const Page& page, size_t row,
                                        size_t n, double* out) {
    with_number(tile.header.number, [&]<class T>(T) {
        const u8* from = tile.stream(g, page) + row * sizeof(T);
        vectorized([=] {
            for (size_t i = 0; i < n; ++i) out[i] = double(load<T>(from + i * sizeof(T)));
        });
    });
}

// Calls f with a function that gives the value of a frame or raw group in each row from `row` on.
template <class F>
[[gnu::always_inline]] inline void with_column(const Columns& tile, const Placed& g, double base,
                                               const Page& page, size_t row, size_t n, F&& f) {
    if (g.kind == Kind::frame)
        return tile.with_offsets(g, page, row,
                                 [&](auto offset) { f([=](size_t i) { return base + offset(i); }); });
    double values[CHUNK];
    widen_raw(tile, g, page, row, n, values);
    f([&](size_t i) { return values[i]; });
}

using L = Lanes<double>;

// Calls f(page, first row, rows, position in the vectors) for cache-sized parts.
template <class F>
[[gnu::always_inline]] inline void each_chunk(std::span<const Rows> all, F&& f, size_t chunk = CHUNK) {
    for (const Rows& rows : all)
        for (size_t done = 0; done < rows.count; done += chunk)
            f(rows.page, rows.row + done, std::min(chunk, rows.count - done), rows.at + done);
}

// The lanes are fixed, so that the result does not depend on alignment.
[[gnu::always_inline]] inline double sum_of(const double* __restrict a, const double* __restrict b,
                                            size_t n) {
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

inline bool only_exceptions_count(const Placed& g, const std::vector<double>& values) {
    bool listed = g.kind == Kind::exceptions || g.kind == Kind::offsets || g.kind == Kind::constant;
    return listed && std::all_of(values.begin(), values.begin() + g.count, [](double v) { return v == 0; });
}

struct Prepared {
    std::vector<double> values, table;
    bool sparse;
};

inline std::vector<Prepared> prepare(const Columns& tile) {
    std::vector<Prepared> all;
    for (const Placed& g : tile.groups) {
        std::vector<double> values = values_of(tile, g);
        bool sparse = only_exceptions_count(g, values);
        all.push_back({std::move(values), {}, sparse});
    }
    return all;
}

}  // namespace column_values
