// Gram matrices of column groups.
#include "tiles/columns/values.hpp"

namespace {

using namespace column_values;

// Builds a Gram matrix. Lone columns are multiplied pair by pair. Against a group of several columns they are
// summed for each tuple, and two such groups meet through counts of their pairs of tuples.
class Gram {
    static constexpr size_t ROWS = 256, MOST_PAIRS = 1 << 16, MOST_LONE = 64;

    const Columns& tile;
    Vectors<double> out;
    std::vector<Prepared> groups;
    std::vector<size_t> coded;                    // groups
    std::vector<std::pair<size_t, size_t>> lone;  // (group, column within it)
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
            for (size_t other : coded)
                by_tuple = by_tuple && size_t(g.tuples) * tile.groups[other].tuples <= MOST_PAIRS;
            if (by_tuple && coded.size() < 8) coded.push_back(k);
            else
                for (size_t j = 0; j < g.count; ++j) lone.emplace_back(k, j);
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
            each_chunk(
                rows,
                [&](const Page& page, size_t row, size_t n, size_t) {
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
                        for (size_t other = 0; other <= l; ++other)
                            add(column(l), column(other), sum_of(to, &columns[other * ROWS], n));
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
                            for (size_t i = 0; i < n; ++i)
                                pairs[pair][own[i] * tile.groups[coded[b]].tuples + codes[b * ROWS + i]] += 1;
                    }
                },
                ROWS);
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
                    for (size_t k = 0; k <= j; ++k)
                        add(g.column(j), g.column(k), tuple[j] * tuple[k] * sum[m]);
                }
                for (size_t b = 0; b < a; ++b)
                    cross(g, tuple, coded[b], &pairs[pair + b][t * tile.groups[coded[b]].tuples]);
            }
        }
    }

    void cross(const Placed& g, const double* tuple, size_t other, const double* counts) {
        const Placed& h = tile.groups[other];
        std::vector<double> sum(h.count);
        for (size_t t = 0; t < h.tuples; ++t)
            for (size_t k = 0; counts[t] && k < h.count; ++k)
                sum[k] += counts[t] * groups[other].values[t * h.count + k];
        for (size_t j = 0; j < g.count; ++j)
            for (size_t k = 0; tuple[j] && k < h.count; ++k) add(g.column(j), h.column(k), tuple[j] * sum[k]);
    }
};

}  // namespace

bool gram_of_columns(const Columns& tile, std::span<const Rows> rows, Vectors<double> out) {
    Gram gram(tile, out);
    if (gram.pays()) gram.run(rows);
    return gram.pays();
}
