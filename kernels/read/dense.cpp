// Reading dense tiles of any encoding: finding the pages a selection needs, and copying its cells out.
#include "read/dense.hpp"

#include "read/resident.hpp"
#include "tiles/strips.hpp"

namespace {

// Selected columns col, col + step, ... of a tile's matrix view, bound for out, out + out_step, ...
struct Run {
    i64 col, count, step, out, out_step;
    i64 last() const { return col + (count - 1) * step; }
    bool direct() const { return count == 1 || (step == 1 && out_step == 1); }

    // The part in columns [lo, hi).
    Run clipped(i64 lo, i64 hi) const {
        if (col >= lo && last() < hi) return *this;
        i64 begin = lo > col ? (lo - col - 1) / step + 1 : 0;
        i64 end = hi > col ? std::min(count, (hi - col - 1) / step + 1) : 0;
        return {col + begin * step, end - begin, step, out + begin * out_step, out_step};
    }
};

// The runs that an outer selection takes from each row of a tile. Tiles in one band share them.
class Columns {
public:
    std::vector<Run> runs;
    bool ascending = true;

    explicit Columns(const Selection& selection) : s(selection) {}

    void fit(const Box& box) {
        bool same = fitted;
        for (size_t a = 1; a < s.rank; ++a) same = same && lo[a] == box.lo[a] && hi[a] == box.hi[a];
        if (same) return;
        std::copy_n(box.lo, s.rank, lo.begin());
        std::copy_n(box.hi, s.rank, hi.begin());
        fitted = ascending = true;
        runs.clear();
        if (s.rank == 1) return add({0, 1, 1, 0, 1});
        descend(1, 0, 0);
    }

    // Calls f with each non-empty part of a run in columns [begin, end).
    template <class F>
    void each(i64 begin, i64 end, F&& f) const {
        auto run = runs.begin();
        if (ascending)
            run = std::partition_point(run, runs.end(), [&](const Run& r) { return r.last() < begin; });
        for (; run != runs.end() && (!ascending || run->col < end); ++run)
            if (Run part = run->clipped(begin, end); part.count > 0) f(part);
    }

private:
    const Selection& s;
    std::array<i64, MAX_RANK> lo, hi;
    bool fitted = false;

    void descend(size_t a, i64 col, i64 out) {
        const Axis& axis = s.axes[a];
        Positions span = axis.within(lo[a], hi[a]);
        col *= hi[a] - lo[a];
        bool last = a + 1 == s.rank;
        if (last && !axis.index && span.size())
            return add({col + axis.at(span.begin) - lo[a], span.size(), axis.step, out + axis.out(span.begin),
                        axis.stride});
        for (i64 p = span.begin; p < span.end; ++p) {
            if (last) add({col + axis.at(p) - lo[a], 1, 1, out + axis.out(p), 1});
            else descend(a + 1, col + axis.at(p) - lo[a], out + axis.out(p));
        }
    }

    void add(const Run& run) {
        if (!runs.empty()) {
            Run& back = runs.back();
            ascending = ascending && run.col >= back.last();
            if (back.direct() && run.direct() && run.col == back.last() + 1 &&
                run.out == back.out + back.count) {
                back = {back.col, back.count + run.count, 1, back.out, 1};
                return;
            }
        }
        runs.push_back(run);
    }
};

i64 column_of_point(const Selection& s, const Box& box, i64 position) {
    i64 col = 0;
    for (size_t a = 1; a < s.rank; ++a)
        col = col * (box.hi[a] - box.lo[a]) + s.axes[a].index[position] - box.lo[a];
    return col;
}

// Calls add(page number, begin, end) for each page of a tile that an outer selection needs, in storage order,
// with the positions on its `first` axis that the page serves.
template <class F>
void each_needed_page(const Tile& tile, const Box& box, const Axis& first, Columns& columns, F&& add) {
    i64 across = tile.pages_across();
    Positions span = first.within(box.lo[0], box.hi[0]);
    std::vector<i64> wanted(across == 1, 0);
    if (across > 1) {
        columns.fit(box);
        for (i64 k = 0; k < across; ++k) {
            bool any = false;
            columns.each(k * tile.page_cols, (k + 1) * tile.page_cols, [&](const Run&) { any = true; });
            if (any) wanted.push_back(k);
        }
    }
    for (i64 p = span.begin, end; p < span.end; p = end) {
        i64 band = u32(first.at(p) - box.lo[0]) / tile.page_rows;
        i64 limit = box.lo[0] + (band + 1) * tile.page_rows;
        end = p + 1;
        if (first.index)
            while (end < span.end && first.index[end] < limit) ++end;
        else end = std::min(first.lower(limit), span.end);
        for (i64 k : wanted) add(band * across + k, p, end);
    }
}

// Returns (references, tasks): each page that the selection needs, once, in storage order.
nb::tuple locate(Held tiles, Span<const i64> bounds, Span<const i64> packed) {
    Selection s(packed);
    Boxes boxes{bounds, s.rank};
    const Axis& first = s.axes[0];
    Columns columns(s);
    std::vector<Ref> refs;
    std::vector<Task> tasks;
    for (size_t t = 0; t < tiles.size(); ++t) {
        Tile tile = held_tile(tiles, t);
        Box box = boxes[t];
        check_shape(tile, box, s.rank);
        i64 across = tile.pages_across();
        auto add = [&](i64 number, i64 begin, i64 end) {
            refs.push_back(tile.page_ref(number));
            tasks.push_back({i64(t), number, begin, end});
        };
        if (s.points) {
            Positions span = first.within(box.lo[0], box.hi[0]);
            for (i64 p = span.begin; p < span.end; ++p) {
                if (!s.point_in(box, p)) continue;
                i64 number = u32(first.index[p] - box.lo[0]) / tile.page_rows * across;
                if (across > 1) number += column_of_point(s, box, p) / tile.page_cols;
                if (!tasks.empty() && tasks.back().tile == i64(t) && tasks.back().number == number)
                    tasks.back().end = p + 1;
                else add(number, p, p + 1);
            }
        } else each_needed_page(tile, box, first, columns, add);
    }
    return nb::make_tuple(as_bytes(refs), as_bytes(tasks));
}

// Where each task's page lies in the result, in bytes, if all of it is wanted just as it is stored; otherwise
// -1.
nb::bytes verbatim(Held tiles, Span<const i64> bounds, Span<const Ref> refs, Span<const Task> tasks,
                   Span<const i64> packed) {
    Selection s(packed);
    Boxes boxes{bounds, s.rank};
    const Axis& first = s.axes[0];
    Columns columns(s);
    require(refs.size == tasks.size && !s.points && first.consecutive(), "bad tasks");
    std::vector<i64> offsets(tasks.size, -1);
    for (size_t i = 0; i < tasks.size; ++i) {
        const Task& task = tasks[i];
        Tile tile = held_tile(tiles, task.tile);
        if (tile.encoding != PLAIN || !tile.ref.children) continue;
        Page page(tile, task.number, {});
        columns.fit(boxes[task.tile]);
        if (columns.runs.size() != 1 || !columns.runs[0].direct() || columns.runs[0].count != tile.cols)
            continue;
        bool whole =
            size_t(task.end - task.begin) == page.rows && refs[i].size == page.rows * page.cols * tile.item;
        if (whole && (page.rows == 1 || first.stride == tile.cols))
            offsets[i] = (first.out(task.begin) + columns.runs[0].out + page.col) * tile.item;
    }
    return as_bytes(offsets);
}

class Gatherer {
public:
    Gatherer(const Selection& s, const Result& out) : s(s), out(out), columns(s) {}

    void points(DenseReader& reader, const Page& page, const Box& box, const Task& task) {
        require(task.begin >= 0 && task.end <= s.axes[0].count, "bad task");
        for (i64 p = task.begin; p < task.end; ++p) {
            if (!s.point_in(box, p)) continue;
            size_t row = s.axes[0].index[p] - box.lo[0] - page.row,
                   col = column_of_point(s, box, p) - page.col;
            require(row < page.rows && col < page.cols, "a point falls outside its page");
            reader.decode(page, row, 1, col, 1, out.at(s.axes[0].out(p)), out.item);
        }
    }

    void outer(DenseReader& reader, const Page& page, const Box& box, const Task& task) {
        columns.fit(box);
        parts.clear();
        i64 lo = page.cols, hi = 0, wanted = 0;
        bool direct = true;
        columns.each(page.col, page.col + page.cols, [&](Run run) {
            run.col -= page.col;
            lo = std::min(lo, run.col), hi = std::max(hi, run.last() + 1);
            direct = direct && run.direct(), wanted += run.count;
            parts.push_back(run);
        });
        if (parts.empty()) return;
        // Many short runs cost more in calls than decoding the columns between them does.
        direct = direct && (parts.size() == 1 || i64(parts.size()) * 16 < hi - lo);
        const Axis& axis = s.axes[0];
        bool apart = !direct && 2 * wanted <= hi - lo && dynamic_cast<ColumnReader*>(&reader);
        each_stretch(axis, task, page, box.lo[0], [&](size_t row, size_t rows, i64 p) {
            if (apart) return each_alone(reader, page, row, rows, axis.out(p));
            if (!direct) return pick(reader, page, row, rows, lo, hi - lo, axis.out(p));
            for (const Run& run : parts) {
                u8* to = out.at(axis.out(p) + run.out, (rows - 1) * axis.stride + run.count);
                reader.decode(page, row, rows, run.col, run.count, to, axis.stride * out.item);
            }
        });
    }

private:
    const Selection& s;
    const Result& out;
    Columns columns;
    std::vector<Run> parts;
    std::vector<u8> decoded;

    void each_alone(DenseReader& reader, const Page& page, size_t row, size_t rows, i64 offset) {
        i64 stride = s.axes[0].stride;
        for (const Run& run : parts)
            for (i64 j = 0; j < run.count; ++j) {
                u8* to = out.at(offset + run.out + j * run.out_step, (rows - 1) * stride + 1);
                reader.decode(page, row, rows, run.col + j * run.step, 1, to, stride * out.item);
            }
    }

    void pick(DenseReader& reader, const Page& page, size_t row, size_t rows, size_t col, size_t cols,
              i64 offset) {
        size_t pitch = cols * out.item, chunk = std::max<size_t>(32768 / pitch, 1);
        i64 stride = s.axes[0].stride;
        decoded.resize(std::max(decoded.size(), std::min(rows, chunk) * pitch));
        for (size_t done = 0; done < rows; done += chunk) {
            size_t n = std::min(chunk, rows - done);
            reader.decode(page, row + done, n, col, cols, decoded.data(), pitch);
            with_item_size(out.item, [&](auto item) {
                for (const Run& run : parts) {
                    u8* to = out.at(offset + done * stride + run.out,
                                    (n - 1) * stride + (run.count - 1) * run.out_step + 1);
                    const u8* from = decoded.data() + (run.col - col) * item;
                    auto copy = [&, run](size_t i, i64 j) {
                        std::memcpy(to + (i * stride + j * run.out_step) * item,
                                    from + i * pitch + j * run.step * item, item);
                    };
                    // The inner loop follows the result's memory.
                    if (stride < run.out_step)
                        for (i64 j = 0; j < run.count; ++j)
                            for (size_t i = 0; i < n; ++i) copy(i, j);
                    else
                        for (size_t i = 0; i < n; ++i)
                            for (i64 j = 0; j < run.count; ++j) copy(i, j);
                }
            });
        }
    }
};

// Copies the selected cells of the tasks' pages into `result`. Page i serves task i.
void gather(Held tiles, Span<const i64> bounds, Held pages, Span<const Task> tasks, Span<const i64> packed,
            Span<u8> result, size_t item) {
    nb::gil_scoped_release unlocked;
    Selection s(packed);
    Result out(result, item);
    Gatherer gatherer(s, out);
    each_tile(tiles, {bounds, s.rank}, tasks,
              [&](const Tile& tile, DenseReader& reader, const Box& box, size_t begin, size_t end) {
                  require(tile.item == item, "a tile holds another dtype");
                  for (size_t i = begin; i < end; ++i) {
                      Page page(tile, tasks[i].number, pages[i]);
                      reader.check(page);
                      if (s.points) gatherer.points(reader, page, box, tasks[i]);
                      else gatherer.outer(reader, page, box, tasks[i]);
                  }
              });
}

// Each row of `table`, `pitch` numbers long, opens with a box.
// Returns (the rows whose boxes hold selected cells, how many such cells they hold in all).
nb::tuple overlapping(Span<const i64> table, size_t pitch, Span<const i64> packed, bool counting) {
    Selection s(packed);
    require(pitch >= 2 * s.rank, "bad table");
    std::vector<i64> found;
    u64 cells = 0;
    const Axis& first = s.axes[0];
    i64 lo = first.count ? first.at(0) : 0, hi = first.count ? first.at(first.count - 1) : -1;
    for (size_t i = 0, n = table.size / pitch; i < n; ++i) {
        Box box(table.data + pitch * i, s.rank);
        if (box.hi[0] <= lo || box.lo[0] > hi || !s.touches(box)) continue;
        found.push_back(i);
        if (counting) cells += s.count_in(box);
    }
    return nb::make_tuple(as_bytes(found), cells);
}

}  // namespace

bool gather_resident(Resident& resident, const Tile& tile, const Box& box, const Selection& s,
                     const Result& out) {
    check_shape(tile, box, s.rank);
    auto reader = Readers<DenseReader>::of(tile);
    Columns columns(s);
    Gatherer gatherer(s, out);
    bool found = true;
    each_needed_page(tile, box, s.axes[0], columns, [&](i64 number, i64 begin, i64 end) {
        auto block = found || resident.missed ? resident.page(tile, number) : std::nullopt;
        if (!(found = found && block)) return;
        Page page(tile, number, *block);
        reader->check(page);
        gatherer.outer(*reader, page, box, {0, number, begin, end});
    });
    return found;
}

KERNELS(m) {
    m.def("locate", locate, "tiles"_a, "bounds"_a, "packed"_a);
    m.def("verbatim", verbatim, "tiles"_a, "bounds"_a, "refs"_a, "tasks"_a, "packed"_a);
    m.def("gather", gather, "tiles"_a, "bounds"_a, "pages"_a, "tasks"_a, "packed"_a, "result"_a, "item"_a);
    m.def("overlapping", overlapping, "table"_a, "pitch"_a, "packed"_a, "counting"_a);
}
