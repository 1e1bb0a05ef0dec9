// The kernels of sparse matrix products.
// Tiles are squares of 2^shift cells a side. A dense matrix is a flat buffer and the pitch of its rows.
#include <nanobind/stl/pair.h>

#include <bit>

#include "dispatch.hpp"
#include "ops/spgemm.hpp"

namespace {

using namespace spgemm;

template <class T, class B>
T* matrix(Span<B> bytes, size_t rows, size_t columns, size_t pitch) {
    Span<T> cells = viewed<T>(bytes);
    bool inside = columns <= pitch && columns <= cells.size &&
                  rows - 1 <= (cells.size - columns) / std::max<size_t>(pitch, 1);
    require(!rows || !columns || inside, "a dense matrix is larger than its buffer");
    return cells.data;
}

// Adds the entries of each tile to `counts`, which has `across` tiles in a row.
void count_tiles(Span<const i64> starts, Span<const i32> columns, unsigned shift, size_t across,
                 Span<double> counts) {
    nb::gil_scoped_release unlocked;
    Pattern a{starts, columns};
    require(shift < 32 && (!a.rows() || (((a.rows() - 1) >> shift) + 1) * across <= counts.size),
            "the map is too small");
    for (size_t i = 0; i < a.rows(); ++i)
        a.each_tile(i, shift, across, [&](size_t tile, Run run) {
            counts[(i >> shift) * across + tile] += run.end - run.begin;
        });
}

// Copies the entries that lie outside the `dropped` tiles, and returns their number.
size_t drop_tiles(CSR(a), size_t item, unsigned shift, size_t across, Span<const u8> dropped,
                  Span<i64> starts, Span<i32> columns, Span<u8> values) {
    nb::gil_scoped_release unlocked;
    Pattern a{a_starts, a_columns};
    require(shift < 32 && (!a.rows() || (((a.rows() - 1) >> shift) + 1) * across <= dropped.size),
            "the map is too small");
    require(starts.size == a.rows() + 1 && a_values.size == a_columns.size * item &&
                values.size == columns.size * item,
            "lengths differ");
    size_t n = starts[0] = 0;
    for (size_t i = 0; i < a.rows(); starts[++i] = n)
        a.each_tile(i, shift, across, [&](size_t tile, Run run) {
            if (dropped[(i >> shift) * across + tile]) return;
            size_t count = run.end - run.begin;
            require(fits(n, count, columns.size), "the result is too small");
            std::copy_n(a_columns.data + run.begin, count, columns.data + n);
            std::copy_n(a_values.data + run.begin * item, count * item, values.data + n * item);
            n += count;
        });
    return n;
}

// Sets `out` to a[top:bottom, left:right].
void expand_tile(int code, CSR(a), size_t top, size_t bottom, size_t left, size_t right, Span<u8> out,
                 size_t pitch) {
    nb::gil_scoped_release unlocked;
    with_summed(code, [&]<class T>(T) {
        Csr<T> a(a_starts, a_columns, a_values);
        T* row = matrix<T>(out, bottom - top, right - left, pitch);
        for (size_t i = top; i < bottom; ++i, row += pitch) {
            std::fill_n(row, right - left, T());
            for (auto [e, end] = a.window(a.row(i), left, right); e < end; ++e) {
                require(a.columns[e] - left < right - left, "columns do not ascend");
                row[a.columns[e] - left] = a.values[e];
            }
        }
    });
}

// Adds `runs` of a, times W columns of b, to as many rows of c. The sums stay in registers.
template <size_t W, class T>
void add_strip(Csr<T> a, const Run* runs, size_t rows, size_t left, size_t depth, const T* b, size_t b_pitch,
               T* c, size_t c_pitch) {
    for (size_t i = 0; i < rows; ++i, c += c_pitch) {
        if (runs[i].begin == runs[i].end) continue;
        T sums[W];
        for (size_t j = 0; j < W; ++j) sums[j] = c[j];
        for (size_t e = runs[i].begin; e < runs[i].end; ++e) {
            size_t k = a.columns[e] - left;
            require(k < depth, "columns do not ascend");
            const T value = a.values[e], *row = b + k * b_pitch;
#pragma GCC unroll 64
            for (size_t j = 0; j < W; ++j) sums[j] += value * row[j];
        }
        for (size_t j = 0; j < W; ++j) c[j] = sums[j];
    }
}

// c += a[top:bottom, left:right] @ b, where b and c are `width` wide.
void add_sparse_dense(int code, CSR(a), size_t top, size_t bottom, size_t left, size_t right,
                      Span<const u8> b_cells, size_t b_pitch, Span<u8> c_cells, size_t c_pitch,
                      size_t width) {
    nb::gil_scoped_release unlocked;
    with_summed(code, [&]<class T>(T) {
        constexpr size_t ROWS = 128, WIDE = 256 / sizeof(T), NARROW = 32 / sizeof(T);
        Csr<T> a(a_starts, a_columns, a_values);
        size_t depth = right - left;
        const T* b = matrix<const T>(b_cells, depth, width, b_pitch);
        T* c = matrix<T>(c_cells, bottom - top, width, c_pitch);
        for (size_t first = top; first < bottom; first += ROWS, c += ROWS * c_pitch) {
            Run runs[ROWS];
            size_t rows = std::min(ROWS, bottom - first);
            for (size_t i = 0; i < rows; ++i) runs[i] = a.window(a.row(first + i), left, right);
            auto strips = [=, runs = &runs[0]] {
                size_t j = 0;
                for (; j + WIDE <= width; j += WIDE)
                    add_strip<WIDE>(a, runs, rows, left, depth, b + j, b_pitch, c + j, c_pitch);
                for (; j + NARROW <= width; j += NARROW)
                    add_strip<NARROW>(a, runs, rows, left, depth, b + j, b_pitch, c + j, c_pitch);
                for (; j < width; ++j)
                    add_strip<1>(a, runs, rows, left, depth, b + j, b_pitch, c + j, c_pitch);
            };
            if constexpr (std::is_floating_point_v<T>) vectorized(strips);
            else strips();
        }
    });
}

// c += a @ b[top:bottom], where a has `rows` rows, and the columns of b's tile t start at column `places[t]`
// of c.
void add_dense_sparse(int code, Span<const u8> a_cells, size_t a_pitch, size_t rows, CSR(b), size_t top,
                      size_t bottom, unsigned shift, Span<const i64> places, Span<u8> c_cells,
                      size_t c_pitch) {
    nb::gil_scoped_release unlocked;
    require(shift < 32, "tiles are too large");
    with_summed(code, [&]<class T>(T) {
        constexpr size_t BATCH = 1024;
        Csr<T> b(b_starts, b_columns, b_values);
        const T* a = matrix<const T>(a_cells, rows, bottom - top, a_pitch);
        T* c = matrix<T>(c_cells, rows, c_pitch, c_pitch);
        // Rows of b may be very short, so its entries are listed once and then run in one flat loop.
        struct Term {
            size_t k, j;
            T value;
        } terms[BATCH];
        size_t n = 0;
        auto flush = [&] {
            for (size_t i = 0; i < rows; ++i)
                for (size_t t = 0; t < n; ++t)
                    c[i * c_pitch + terms[t].j] += a[i * a_pitch + terms[t].k] * terms[t].value;
            n = 0;
        };
        for (size_t k = top; k < bottom; ++k)
            b.each_tile(k, shift, places.size, [&](size_t tile, Run run) {
                for (size_t e = run.begin; e < run.end; ++e) {
                    size_t j = places[tile] + (b.columns[e] - (tile << shift));
                    require(places[tile] >= 0 && j < c_pitch, "a column has no place in the result");
                    terms[n++] = {k - top, j, b.values[e]};
                    if (n == BATCH) flush();
                }
            });
        flush();
    });
}

// A row of b, and the entry of a that it is multiplied by.
template <class T>
struct Scaled {
    Run run;
    T factor;
};

// One row of a product as it is summed. Everything is zero between rows.
// The loops below take it by value: behind a reference, any store might change its pointers.
template <class T>
struct Accumulator {
    T* sums;
    size_t width;
    u64* bits;  // one for each column
    u8* words;  // one for each word of bits
    i32* columns;
    T* values;

    void mark(size_t j) const { bits[j >> 6] |= u64(1) << (j & 63), words[j >> 6] = 1; }

    void mark_all(Run run) const {
        for (size_t j = run.begin; j < run.end;)
            if (j % 64 || j + 64 > run.end) mark(j++);
            else bits[j >> 6] = ~u64(0), words[j >> 6] = 1, j += 64;
    }

    // Moves a sum to the result. It writes one place past the entries, rather than branch.
    void take(size_t j, size_t& count) const {
        T sum = sums[j];
        sums[j] = T();
        columns[count] = i32(j), values[count] = sum;
        count += !(sum == T());
    }
};

template <class T, class F>
[[gnu::noinline]] void scatter(Accumulator<T> row, const Scaled<T>* parts, size_t used, const i32* columns,
                               const T* values, F note) {
    for (size_t p = 0; p < used; ++p) {
        const auto [run, factor] = parts[p];
        size_t e = run.begin;
        // A row's columns differ, so several sums can be loaded before any is stored, and no load waits for a
        // store.
        for (constexpr size_t GROUP = 8; e + GROUP <= run.end; e += GROUP) {
            size_t at[GROUP];
            T sums[GROUP];
            for (size_t g = 0; g < GROUP; ++g) {
                at[g] = u32(columns[e + g]);
                require(at[g] < row.width, "a column lies outside its matrix");
                sums[g] = row.sums[at[g]];
                sums[g] += factor * values[e + g];
            }
            for (size_t g = 0; g < GROUP; ++g) row.sums[at[g]] = sums[g];
            for (size_t g = 0; g < GROUP; ++g) note(row, at[g]);
        }
        for (; e < run.end; ++e) {
            size_t j = u32(columns[e]);
            require(j < row.width, "a column lies outside its matrix");
            row.sums[j] += factor * values[e];
            note(row, j);
        }
    }
}

template <class T>
[[gnu::noinline]] size_t take_all(Accumulator<T> row, size_t lo, size_t hi, size_t count) {
    for (; lo + 8 <= hi; lo += 8) {
        u64 any = 0;
        for (size_t w = 0; w < sizeof(T); ++w)
            any |= load<u64>(reinterpret_cast<const u8*>(row.sums + lo) + 8 * w);
        if (any)
            for (size_t j = 0; j < 8; ++j) row.take(lo + j, count);
    }
    for (; lo < hi; ++lo) row.take(lo, count);
    return count;
}

template <class T>
[[gnu::noinline]] size_t take_marked(Accumulator<T> row, size_t lo, size_t hi, size_t count) {
    for (size_t group = lo >> 9; group << 9 < hi; ++group) {
        for (u64 set = load<u64>(row.words + group * 8); set; set &= set - 1) {
            size_t word = group * 8 + std::countr_zero(set) / 8;
            for (u64 left = row.bits[word]; left; left &= left - 1)
                row.take(word * 64 + std::countr_zero(left), count);
            row.bits[word] = 0;
        }
        std::memset(row.words + group * 8, 0, 8);
    }
    return count;
}

// Gustavson's algorithm: rows `top` on of a @ b, one for each of `lengths`, sorted and without zeros.
// Entries of a in `skipped` tiles are left out. `dense` is added: the result's tiles `stripes`, side by side.
// `sums` and `marks` are zero before and after.
// Stops before a row that may not fit, and returns (rows, entries).
std::pair<size_t, size_t> multiply_rows(int code, CSR(a), CSR(b), size_t top, unsigned shift,
                                        Span<const u8> skipped, Span<const i64> stripes, Span<const u8> dense,
                                        size_t pitch, Span<u8> sums, Span<u64> marks, Span<i64> lengths,
                                        Span<i32> columns, Span<u8> values) {
    nb::gil_scoped_release unlocked;
    size_t done = 0, entries = 0;
    with_summed(code, [&]<class T>(T) {
        const Csr<T> a(a_starts, a_columns, a_values), b(b_starts, b_columns, b_values);
        const size_t width = sums.size / sizeof(T), groups = (width + 511) / 512;
        require(shift < 32 && marks.size >= groups * 9 && values.size / sizeof(T) == columns.size,
                "lengths differ");
        const Accumulator<T> row{viewed<T>(sums).data, width,
                                 marks.data,           reinterpret_cast<u8*>(marks.data + groups * 8),
                                 columns.data,         viewed<T>(values).data};
        const T* given = matrix<const T>(dense, lengths.size, pitch, pitch);
        auto stripe = [&](size_t s) {
            return Run{size_t(stripes[s]) << shift, std::min(size_t(stripes[s] + 1) << shift, width)};
        };
        size_t given_lo = width, given_hi = 0, given_cells = 0;
        for (size_t s = 0; s < stripes.size; ++s) {
            auto [lo, hi] = stripe(s);
            require(lo < hi && lo >= given_hi, "stripes do not ascend");
            given_lo = std::min(given_lo, lo), given_hi = hi, given_cells += hi - lo;
        }
        require(given_cells == pitch, "lengths differ");

        std::vector<Scaled<T>> parts;
        std::vector<u32> touched;
        for (; done < lengths.size; ++done, given += pitch) {
            size_t lo = given_lo, hi = given_hi, terms = pitch, used = 0;
            Run whole = a.row(top + done);
            if (parts.size() < whole.end - whole.begin) parts.resize(whole.end - whole.begin);
            auto list = [&](Run run) {
                for (size_t e = run.begin; e < run.end; ++e) {
                    Run of_b = b.row(a.columns[e]);
                    if (of_b.begin == of_b.end) continue;
                    parts[used++] = {of_b, a.values[e]};
                    lo = std::min(lo, size_t(b.columns[of_b.begin]));
                    hi = std::max(hi, size_t(u32(b.columns[of_b.end - 1])) + 1);
                    terms += of_b.end - of_b.begin;
                }
            };
            if (!skipped.size) list(whole);
            else
                a.each_tile(top + done, shift, skipped.size, [&](size_t tile, Run run) {
                    if (!skipped[tile]) list(run);
                });
            lengths[done] = 0;
            if (!terms) continue;
            require(lo < hi && hi <= width, "a column lies outside its matrix");
            if (entries + std::min(terms, hi - lo) >= columns.size) break;

            for (size_t s = 0, at = 0; s < stripes.size; at += stripe(s).end - stripe(s).begin, ++s)
                std::copy_n(given + at, stripe(s).end - stripe(s).begin, row.sums + stripe(s).begin);
            auto add = [&](auto note) { scatter(row, parts.data(), used, b.columns.data, b.values, note); };
            size_t before = entries;
            if (hi - lo <= 4 * terms) {  // looking at every sum costs less than noting which are used
                add([](const Accumulator<T>&, size_t) {});
                entries = take_all(row, lo, hi, entries);
            } else if (pitch || (hi - lo) >> 13 < terms) {
                add([](const Accumulator<T>& sums, size_t j) { sums.mark(j); });
                for (size_t s = 0; s < stripes.size; ++s) row.mark_all(stripe(s));
                entries = take_marked(row, lo, hi, entries);
            } else {  // so few terms in so wide a row that even the marks take too long to search
                touched.clear();
                add([&](const Accumulator<T>&, size_t j) { touched.push_back(u32(j)); });
                std::sort(touched.begin(), touched.end());
                for (u32 j : touched) row.take(j, entries);  // a repeat finds zero
            }
            lengths[done] = entries - before;
        }
    });
    return {done, entries};
}

}  // namespace

KERNELS(m) {
    nb::module_ inner = m.def_submodule("spgemm");
    inner.def("count_tiles", count_tiles, "starts"_a, "columns"_a, "shift"_a, "across"_a, "counts"_a);
    inner.def("drop_tiles", drop_tiles, "a_starts"_a, "a_columns"_a, "a_values"_a, "item"_a, "shift"_a,
              "across"_a, "dropped"_a, "starts"_a, "columns"_a, "values"_a);
    inner.def("expand_tile", expand_tile, "code"_a, "a_starts"_a, "a_columns"_a, "a_values"_a, "top"_a,
              "bottom"_a, "left"_a, "right"_a, "out"_a, "pitch"_a);
    inner.def("add_sparse_dense", add_sparse_dense, "code"_a, "a_starts"_a, "a_columns"_a, "a_values"_a,
              "top"_a, "bottom"_a, "left"_a, "right"_a, "b_cells"_a, "b_pitch"_a, "c_cells"_a, "c_pitch"_a,
              "width"_a);
    inner.def("add_dense_sparse", add_dense_sparse, "code"_a, "a_cells"_a, "a_pitch"_a, "rows"_a,
              "b_starts"_a, "b_columns"_a, "b_values"_a, "top"_a, "bottom"_a, "shift"_a, "places"_a,
              "c_cells"_a, "c_pitch"_a);
    inner.def("multiply_rows", multiply_rows, "code"_a, "a_starts"_a, "a_columns"_a, "a_values"_a,
              "b_starts"_a, "b_columns"_a, "b_values"_a, "top"_a, "shift"_a, "skipped"_a, "stripes"_a,
              "dense"_a, "pitch"_a, "sums"_a, "marks"_a, "lengths"_a, "columns"_a, "values"_a);
}
