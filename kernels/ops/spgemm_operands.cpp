// Bringing the operands of sparse matrix products into CSR, from pages, dense tiles and lists of cells.
#include "ops/spgemm.hpp"
#include "tiles/sparse/search.hpp"

namespace {

using namespace spgemm;

// Decodes whole pages into `coords`, of two rows, and `values`, from cell `at` on. Returns where they end.
size_t list_pages(Held tiles, Held pages, Span<const Task> tasks, size_t item, size_t at, Span<i64> coords,
                  Span<u8> values) {
    nb::gil_scoped_release unlocked;
    size_t room = coords.size / 2;
    require(values.size == room * item, "lengths differ");
    each_page(tiles, pages, tasks, 2, item, [&](SparseReader& reader, const Box&) {
        require(fits(at, reader.count, room), "tiles have more cells than their index says");
        for (size_t first = 0; first < reader.count; first += CELL_CHUNK) {
            size_t n = std::min(CELL_CHUNK, reader.count - first);
            std::memcpy(values.data + at * item, reader.decode(first, n, coords.data + at, room), n * item);
            at += n;
        }
    });
    return at;
}

// Joins `a` and the entries of dense tiles. Their `boxes` are disjoint, and `cells` holds one tile
// after another. The result needs one spare place. Returns its entries, or -1 if `a` has one in a box.
i64 merge_tiles(int code, CSR(a), Span<const i64> boxes, Span<const u8> cells, Span<i64> starts,
                Span<i32> columns, Span<u8> values) {
    nb::gil_scoped_release unlocked;
    i64 result = -1;
    with_summed(code, [&]<class T>(T) {
        struct Dense {
            size_t top, left, bottom, right;
            const T* cells;
        };
        const Csr<T> a(a_starts, a_columns, a_values);
        require(starts.size == a.rows() + 1 && values.size / sizeof(T) == columns.size, "lengths differ");
        std::vector<Dense> all, met;
        Span<const T> unused = viewed<const T>(cells);
        for (const i64* box = boxes.data; box + 4 <= boxes.end(); box += 4) {
            Dense tile{size_t(box[0]), size_t(box[1]), size_t(box[2]), size_t(box[3]), unused.data};
            require(tile.top < tile.bottom && tile.left < tile.right && !((tile.bottom | tile.right) >> 31),
                    "not a box");
            size_t size = (tile.bottom - tile.top) * (tile.right - tile.left);
            require(size <= unused.size, "a dense matrix is larger than its buffer");
            unused = {unused.data + size, unused.size - size};
            all.push_back(tile);
        }
        std::sort(all.begin(), all.end(), [](const Dense& x, const Dense& y) { return x.left < y.left; });
        i32* const to_columns = columns.data;
        T* const to = viewed<T>(values).data;
        size_t n = starts[0] = 0, change = 0, room = columns.size;
        for (size_t i = 0; i < a.rows(); starts[++i] = n) {
            if (i == change) {
                met.clear(), change = a.rows();
                for (const Dense& tile : all) {
                    if (tile.top <= i && i < tile.bottom) met.push_back(tile);
                    if (i < tile.bottom) change = std::min(change, i < tile.top ? tile.top : tile.bottom);
                }
            }
            Run run = a.row(i);
            auto copy_before = [&](size_t bound) {
                size_t count = a.window(run, 0, bound).end - run.begin;
                require(n + count < room, "tiles have more entries than their index says");
                std::copy_n(a.columns.data + run.begin, count, to_columns + n);
                std::copy_n(a.values + run.begin, count, to + n);
                n += count, run.begin += count;
            };
            for (const Dense tile : met) {
                copy_before(tile.left);
                if (run.begin < run.end && size_t(a.columns[run.begin]) < tile.right) return;
                const T *from = tile.cells + (i - tile.top) * (tile.right - tile.left), zero = T();
                for (size_t j = tile.left; j < tile.right; ++j, ++from) {
                    require(n < room, "tiles have more entries than their index says");
                    to_columns[n] = i32(j), to[n] = *from;
                    n += std::memcmp(from, &zero, sizeof(T)) != 0;
                }
            }
            copy_before(size_t(1) << 31);
        }
        result = n;
    });
    return result;
}

// A counting sort of cells by row, which keeps their order within a row. Returns whether the columns ascend.
bool compress_rows(int code, Span<const i64> rows, Span<const i64> columns, Span<const u8> values,
                   Span<i64> starts, Span<i32> out_columns, Span<u8> out_values) {
    nb::gil_scoped_release unlocked;
    size_t n = rows.size;
    require(starts.size && columns.size == n && out_columns.size == n && out_values.size == values.size,
            "lengths differ");
    std::fill(starts.begin(), starts.end(), 0);
    // Cells of one row mostly come together, and a run of them needs its counter only once.
    auto each_run = [&](auto f) {
        for (size_t e = 0, end = 0; e < n; e = end) {
            i64 row = rows[e];
            require(size_t(row) < starts.size - 1, "a row lies outside its matrix");
            while (end < n && rows[end] == row) ++end;
            f(starts[row + 1], e, end);
        }
    };
    each_run([](i64& count, size_t begin, size_t end) { count += end - begin; });
    i64 total = 0;
    for (i64& start : starts) total += start, start = total - start;  // each row's start, one place late
    with_summed(code, [&]<class T>(T) {
        require(values.size == n * sizeof(T), "lengths differ");
        const T* from = viewed<const T>(values).data;
        T* to = viewed<T>(out_values).data;
        each_run([=](i64& next, size_t begin, size_t end) {
            size_t at = next;
            next += end - begin;
            for (size_t e = begin; e < end; ++e, ++at) out_columns[at] = i32(columns[e]), to[at] = from[e];
        });
    });
    for (size_t i = 0; i + 1 < starts.size; ++i)
        if (!std::is_sorted(out_columns.data + starts[i], out_columns.data + starts[i + 1])) return false;
    return true;
}

}  // namespace

KERNELS(m) {
    nb::module_ inner = m.def_submodule("spgemm");
    inner.def("list_pages", list_pages, "tiles"_a, "pages"_a, "tasks"_a, "item"_a, "at"_a, "coords"_a,
              "values"_a);
    inner.def("merge_tiles", merge_tiles, "code"_a, "a_starts"_a, "a_columns"_a, "a_values"_a, "boxes"_a,
              "cells"_a, "starts"_a, "columns"_a, "values"_a);
    inner.def("compress_rows", compress_rows, "code"_a, "rows"_a, "columns"_a, "values"_a, "starts"_a,
              "out_columns"_a, "out_values"_a);
}
