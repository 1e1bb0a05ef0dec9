// Products of a sparse matrix's pages with vectors. The order of additions depends only on the pages.
#include <cmath>
#include <numeric>

#include "tiles/matvec.hpp"
#include "tiles/sparse/csr.hpp"
#include "tiles/sparse/search.hpp"

namespace {

constexpr const char* OUTSIDE = "a cell lies outside its tile's box";

// Rows [lo, lo + length) of a matrix with a column for each vector.
template <class T>
struct Side {
    T* data;
    u64 lo, length;

    // The place of row `start`, if `span` rows from there on are all here.
    T* at(u64 start, u64 span, size_t vectors) const {
        require(fits(start - lo, span, length), OUTSIDE);
        return data + (start - lo) * vectors;
    }
    T* row(u64 number, size_t vectors) const {
        require(number - lo < length, OUTSIDE);
        return data + (number - lo) * vectors;
    }
};

// A page's values as A: stored so, looked up by codes of one byte, or equal to those codes.
template <class A>
struct Direct {
    const u8* data;
    A operator[](size_t i) const { return load<A>(data + i * sizeof(A)); }
};
template <class A>
struct Coded {
    const u8* codes;
    const A* table;
    A operator[](size_t i) const { return table[codes[i]]; }
};

template <class A>
struct Counts {
    const u8* codes;
    A operator[](size_t i) const { return codes[i]; }
};

template <class A>
[[gnu::noinline]] void convert(Number number, const u8* from, size_t n, A* __restrict to) {
    with_number(number, [=](auto value) {
        for (size_t i = 0; i < n; ++i) to[i] = A(load<decltype(value)>(from + i * sizeof(value)));
    });
}

// Rows, or columns, that are left out because newer writes have changed them.
class Skipped {
    Span<const i64> lines;  // ascending
    i64 lo = 0, hi = 0;     // the last gap between them that was asked about

public:
    size_t axis;

    Skipped(Span<const i64> lines, size_t axis) : lines(lines), axis(axis) {}

    std::span<const i64> within(const Box& box) const {
        const i64* begin = std::lower_bound(lines.begin(), lines.end(), box.lo[axis]);
        return {begin, std::lower_bound<const i64*>(begin, lines.end(), box.hi[axis])};
    }
    bool has(i64 line) {
        if (line >= lo && line < hi) return false;
        const i64* next = std::lower_bound(lines.begin(), lines.end(), line);
        if (next != lines.end() && *next == line) return true;
        lo = next == lines.begin() ? 0 : next[-1] + 1, hi = next == lines.end() ? INT64_MAX : *next;
        return false;
    }
};

// A page's units, but for those of `skipped` lines. They come roughly by their first index if a vector of
// `bytes` a place would not stay in the nearest cache. Neighbours in that order use the same part of it. The
// processor cannot foresee such reads, so each step also fetches a little of the next page.
class UnitOrder {
    static constexpr size_t MOST = 1024, BUCKETS = 16;
    u16 sorted[MOST];
    const u16* order = nullptr;
    Bytes next;
    size_t stride = 0;

public:
    size_t size;

    UnitOrder(const CompressedPage& page, size_t bytes, Bytes next, std::span<const i64> skipped,
              std::vector<u16>& kept)
        : next(next), size(page.units) {
        if (!skipped.empty()) {
            kept.resize(std::max(kept.size(), page.units));
            size_t u = size = 0;
            auto keep = [&](size_t end) {
                std::iota(&kept[0] + size, &kept[0] + size + (end - u), u16(u));
                size += end - u, u = end;
            };
            for (i64 line : skipped) {
                keep(page.search(u, [&](size_t v) { return page.line(v) < line - page.line_lo; }));
                while (u < page.units && page.line(u) == line - page.line_lo) ++u;
            }
            keep(page.units);
            order = kept.data();
        }
        if (page.units > MOST || page.units * 32 > page.count || page.index_span <= (16 << 10) / bytes)
            return;
        u8 buckets[MOST];
        u16 starts[BUCKETS + 1] = {};
        int shift = std::bit_width((page.index_span - 1) / BUCKETS);
        for (size_t u = 0; u < size; ++u)
            ++starts[1 + (buckets[u] = page.first((*this)[u]) >> shift & (BUCKETS - 1))];
        for (size_t b = 0; b < BUCKETS; ++b) starts[b + 1] += starts[b];
        for (size_t u = 0; u < size; ++u) sorted[starts[buckets[u]]++] = u16((*this)[u]);
        order = sorted, stride = next.size / page.units;
    }
    size_t operator[](size_t u) const {
        if (!order) return u;
        for (size_t at = 0; at < stride; at += 64) __builtin_prefetch(next.data + u * stride + at, 0, 2);
        return order[u];
    }
};

// Each line's product with `in`.
// Four sums keep additions in flight; the short units bound their rounding error.
template <class Gap, class Values, class A>
void dot_lines(const CompressedPage page, const UnitOrder& order, Values values, const A* in, double* out) {
    const u64 span = page.index_span;
    for (size_t u = 0, units = order.size; u < units; ++u) {
        Unit unit = page.unit(order[u]);
        auto gap = [&](size_t i) { return load<Gap>(unit.gaps + i * sizeof(Gap)); };
        u64 at = unit.first;
        size_t i = 0, n = unit.size - 1, cell = unit.begin + 1;
        A a = values[unit.begin] * in[at], b = 0, c = 0, d = 0;
        if constexpr (std::is_same_v<Values, Counts<A>>) {
            // With no lookups, whole vectors of values convert at once. Gather instructions would be slower.
            using L = Lanes<A>;
            typename L::Vector sums{};
            for (; i + L::size <= n; i += L::size) {
                u64 p[L::size];
                for (size_t l = 0; l < L::size; ++l) {
                    p[l] = at += gap(i + l);
                    asm("" : "+r"(at));  // keeps the sums in scalar registers, where the loads need them
                }
                require(at < span, OUTSIDE);
                auto weights = L::template of<u8>(values.codes + cell + i);
                if constexpr (L::size == 4)
                    sums += weights * typename L::Vector{in[p[0]], in[p[1]], in[p[2]], in[p[3]]};
                else
                    sums += weights * typename L::Vector{in[p[0]], in[p[1]], in[p[2]], in[p[3]],
                                                         in[p[4]], in[p[5]], in[p[6]], in[p[7]]};
            }
            c = L::sum(sums);
        }
        for (; i + 4 <= n; i += 4) {
            u64 p = at + gap(i), q = p + gap(i + 1), r = q + gap(i + 2);
            require((at = r + gap(i + 3)) < span, OUTSIDE);
            a += values[cell + i] * in[p], b += values[cell + i + 1] * in[q];
            c += values[cell + i + 2] * in[r], d += values[cell + i + 3] * in[at];
        }
        for (; i < n; ++i) {
            require((at += gap(i)) < span, OUTSIDE);
            b += values[cell + i] * in[at];
        }
        out[unit.line] += (a + b) + (c + d);
    }
}

// Adds each line in [begin, end), times its weight, to `out`.
template <class Gap, class Values, class A>
void spread_lines(const CompressedPage page, const UnitOrder& order, Values values, const A* in, double* out,
                  u64 begin, u64 end) {
    const u64 span = page.index_span;
    for (size_t u = 0, units = order.size; u < units; ++u) {
        Unit unit = page.unit(order[u]);
        if (unit.line < begin || unit.line >= end) continue;
        double weight = in[unit.line];
        u64 at = unit.first;
        out[at] += weight * values[unit.begin];
#pragma GCC unroll 4
        for (size_t i = 1; i < unit.size; ++i) {
            require((at += load<Gap>(unit.gaps + (i - 1) * sizeof(Gap))) < span, OUTSIDE);
            out[at] += weight * values[unit.begin + i];
        }
    }
}

template <class T, size_t BYTES>
struct VectorOf {
    typedef T type __attribute__((vector_size(BYTES)));
};

// One unit's product with BYTES' worth of the vectors from j on, summed in registers. Returns the next j.
template <size_t BYTES, size_t COUNT, class A>
[[gnu::always_inline]] inline size_t dot_block(const u64* at, Direct<A> values, size_t n, const A* in,
                                               size_t k, size_t j, double* out) {
    using Vector = typename VectorOf<A, BYTES>::type;
    constexpr size_t LANES = BYTES / sizeof(A);
    for (; j + COUNT * LANES <= k; j += COUNT * LANES) {
        Vector sums[COUNT] = {};
        size_t i = 0;
        if constexpr (COUNT == 1) {  // one sum would wait for each addition
            auto term = [&](size_t e) {
                return load<Vector>(reinterpret_cast<const u8*>(in + at[e] * k + j)) * values[e];
            };
            Vector b{}, c{}, d{};
            for (; i + 4 <= n; i += 4)
                sums[0] += term(i), b += term(i + 1), c += term(i + 2), d += term(i + 3);
            sums[0] = (sums[0] + b) + (c + d);
        }
        for (; i < n; ++i) {
            const u8* row = reinterpret_cast<const u8*>(in + at[i] * k + j);
#pragma GCC unroll 4
            for (size_t c = 0; c < COUNT; ++c) sums[c] += load<Vector>(row + c * BYTES) * values[i];
        }
        A lanes[COUNT * LANES];
        std::memcpy(lanes, sums, sizeof(lanes));
        for (size_t l = 0; l < COUNT * LANES; ++l) out[j + l] += lanes[l];
    }
    return j;
}

// Likewise adds one unit, times its line's weights, to `out`.
template <size_t BYTES, size_t COUNT, class A>
[[gnu::always_inline]] inline size_t spread_block(const u64* at, Direct<A> values, size_t n, const A* in,
                                                  size_t k, size_t j, double* out) {
    using Vector = typename VectorOf<double, BYTES>::type;
    constexpr size_t LANES = BYTES / sizeof(double);
    for (; j + COUNT * LANES <= k; j += COUNT * LANES) {
        double lanes[COUNT * LANES];
        std::copy_n(in + j, COUNT * LANES, lanes);
        Vector weights[COUNT];
        std::memcpy(weights, lanes, sizeof(lanes));
#pragma GCC unroll 2
        for (size_t i = 0; i < n; ++i) {
            u8* row = reinterpret_cast<u8*>(out + at[i] * k + j);
            double value = values[i];
#pragma GCC unroll 4
            for (size_t c = 0; c < COUNT; ++c)
                store(row + c * BYTES, load<Vector>(row + c * BYTES) + weights[c] * value);
        }
    }
    return j;
}

template <class A>
void several_vectors(const CompressedPage& page, const UnitOrder& order, Direct<A> all, bool dot, size_t k,
                     const A* in, double* out, u64 begin, u64 end) {
    u64 at[UNIT_CELLS];
    for (size_t u = 0, units = order.size; u < units; ++u) {
        Unit unit = page.unit(order[u]);
        if (unit.line < begin || unit.line >= end) continue;
        page.indices(unit, 0, at);
        Direct<A> values{all.data + unit.begin * sizeof(A)};
        if (dot) {
            double* to = out + unit.line * k;
            size_t j = dot_block<32, 4>(at, values, unit.size, in, k, 0, to);
            j = dot_block<32, 2>(at, values, unit.size, in, k, j, to);
            j = dot_block<32, 1>(at, values, unit.size, in, k, j, to);
            j = dot_block<16, 1>(at, values, unit.size, in, k, j, to);
            dot_block<sizeof(A), 1>(at, values, unit.size, in, k, j, to);
            continue;
        }
        const A* weights = in + unit.line * k;
        size_t j = spread_block<32, 4>(at, values, unit.size, weights, k, 0, out);
        j = spread_block<32, 2>(at, values, unit.size, weights, k, j, out);
        j = spread_block<32, 1>(at, values, unit.size, weights, k, j, out);
        j = spread_block<16, 1>(at, values, unit.size, weights, k, j, out);
        spread_block<8, 1>(at, values, unit.size, weights, k, j, out);
    }
}

template <class A>
struct Multiplier {
    Number number;
    size_t axis, k;  // the axis summed over, and the count of vectors
    Side<const A> in;
    Side<double> out;
    u64 row_begin, row_end;  // other rows are left out
    Skipped skipped;
    std::vector<u16> kept{};
    std::vector<u8> looked_up{};
    std::vector<A> converted{};
    A table[256] = {};
    bool counts = false;  // whether each value in the table is its own position

    const u8* as_computed(const u8* values, size_t n) {
        if (is_float(number) && size_of(number) == sizeof(A)) return values;
        converted.resize(std::max(converted.size(), n));
        convert(number, values, n, converted.data());
        return reinterpret_cast<const u8*>(converted.data());
    }

    void any_page(SparseReader& reader, bool skipping) {
        i64 coords[2 * CELL_CHUNK];
        for (size_t first = 0; first < reader.count; first += CELL_CHUNK) {
            size_t n = std::min(CELL_CHUNK, reader.count - first);
            Direct<A> values{as_computed(reader.decode(first, n, coords, CELL_CHUNK), n)};
            const i64 *along = coords + axis * CELL_CHUNK, *across = coords + (1 - axis) * CELL_CHUNK;
            const i64* lines = coords + skipped.axis * CELL_CHUNK;
            auto each = [&, in = in, out = out, begin = row_begin,
                         rows = row_end - std::min(row_begin, row_end)](auto count) {
                for (size_t i = 0; i < n; ++i) {
                    if (coords[i] - begin >= rows || (skipping && skipped.has(lines[i]))) continue;
                    const A* __restrict weights = in.row(along[i], count);
                    double value = values[i], *__restrict to = out.row(across[i], count);
                    for (size_t j = 0; j < count; ++j) to[j] += value * weights[j];
                }
            };
            if (k == 1) each(std::integral_constant<size_t, 1>());
            else each(k);
        }
    }

    // Of a page of columns, all rows must be wanted.
    void compressed_page(const CompressedPage& page, Bytes next, std::span<const i64> lines) {
        bool dot = axis != page.major;
        const A* from =
            dot ? in.at(page.index_lo, page.index_span, k) : in.at(page.line_lo, page.line_span, k);
        double* to =
            dot ? out.at(page.line_lo, page.line_span, k) : out.at(page.index_lo, page.index_span, k);
        u64 begin = page.major ? 0 : row_begin - std::min(row_begin, page.line_lo);
        u64 end = page.major ? page.line_span : row_end - std::min(row_end, page.line_lo);
        bool single = k == 1 && (!dot || (!begin && end >= page.line_span));
        UnitOrder order(page, k * (dot ? sizeof(A) : sizeof(double)), next, lines, kept);
        auto one_vector = [&](auto values) {
            with_width(page.gap_width, [&](auto gap) {
                if (dot)
                    vectorized(
                        [=, &page, &order] { dot_lines<decltype(gap)>(page, order, values, from, to); });
                else spread_lines<decltype(gap)>(page, order, values, from, to, begin, end);
            });
        };
        const u8* stored = page.cells;
        if (page.distinct && page.cell_width == 1 && single) {
            u8 greatest = 0;
            for (size_t i = 0, n = page.count; i < n; ++i) greatest = std::max(greatest, stored[i]);
            require(greatest < page.distinct, "a code lies outside its table");
            if (counts && dot && page.gap_width == 1)
                return vectorized(
                    [=, &page, &order] { dot_lines<u8>(page, order, Counts<A>{stored}, from, to); });
            return one_vector(Coded<A>{stored, table});
        }
        if (page.distinct) {
            looked_up.resize(std::max(looked_up.size(), page.count * page.item));
            page.copy_values(0, page.count, looked_up.data());
            stored = looked_up.data();
        }
        Direct<A> values{as_computed(stored, page.count)};
        if (single) one_vector(values);
        else
            vectorized([=, &page, &order, k = k] {
                several_vectors(page, order, values, dot, k, from, to, begin, end);
            });
    }

    void run(const Held& tiles, const Held& pages, Span<const Task> tasks) {
        for (size_t i = 0; i < tasks.size;) {
            i64 t = tasks[i].tile;
            Tile tile = held_tile(tiles, t);
            auto reader = Readers<SparseReader>::of(tile);
            require(tile.cols == 2 && tile.item == size_of(number), "a tile does not fit its array");
            bool compressed = is_compressed(tile.encoding);
            size_t listed = compressed ? std::min<size_t>(tile.meta.size / tile.item, 256) : 0;
            convert(number, tile.meta.data, listed, table);
            counts = true;
            for (size_t code = 0; code < listed; ++code)
                counts &= table[code] == A(code) && !std::signbit(table[code]);
            for (; i < tasks.size && tasks[i].tile == t; ++i) {
                Box box = tile.page_box(tasks[i].number);
                Bytes bytes = tile.page_in(pages[i]);
                auto lines = skipped.within(box);
                if (compressed && (lines.empty() || skipped.axis == (tile.encoding == CSC)) &&
                    (tile.encoding != CSC || (u64(box.lo[0]) >= row_begin && u64(box.hi[0]) <= row_end))) {
                    CompressedPage page(tile);
                    page.open(bytes, box);
                    compressed_page(page, i + 1 < tasks.size ? pages[i + 1] : Bytes(), lines);
                } else {
                    reader->open(bytes, box);
                    any_page(*reader, !lines.empty());
                }
            }
        }
    }
};

// Sums the cells of rows [row_begin, row_end) along `axis`, weighted by each of `k` vectors, into `out`.
// `weights` and `out` have a column for each vector, and start at the given coordinates.
// Cells whose index on `skipped_axis` is among the ascending `skipped` are left out.
template <class A>
void multiply_sparse(Held tiles, Held pages, Span<const Task> tasks, u8 number, size_t axis, size_t k,
                     Span<const A> weights, u64 weights_lo, Span<double> out, u64 out_lo, u64 row_begin,
                     u64 row_end, Span<const i64> skipped, size_t skipped_axis) {
    nb::gil_scoped_release unlocked;
    require(axis < 2 && skipped_axis < 2 && k && weights.size % k == 0 && out.size % k == 0,
            "lengths differ");
    Multiplier<A>{Number(number),
                  axis,
                  k,
                  {weights.data, weights_lo, weights.size / k},
                  {out.data, out_lo, out.size / k},
                  row_begin,
                  row_end,
                  {skipped, skipped_axis}}
        .run(tiles, pages, tasks);
}

}  // namespace

KERNELS(m) {
    m.def("multiply_sparse", multiply_sparse<float>, "tiles"_a, "pages"_a, "tasks"_a, "number"_a, "axis"_a,
          "k"_a, "weights"_a, "weights_lo"_a, "out"_a, "out_lo"_a, "row_begin"_a, "row_end"_a, "skipped"_a,
          "skipped_axis"_a);
    m.def("multiply_sparse", multiply_sparse<double>, "tiles"_a, "pages"_a, "tasks"_a, "number"_a, "axis"_a,
          "k"_a, "weights"_a, "weights_lo"_a, "out"_a, "out_lo"_a, "row_begin"_a, "row_end"_a, "skipped"_a,
          "skipped_axis"_a);
}
