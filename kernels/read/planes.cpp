// Reading and multiplying tiles of bit planes.
// A task names a band, and its pages are `Precision::pages` in a row.
#include "read/dense.hpp"
#include "tiles/dense/planes_product.hpp"

namespace planes {
namespace {

// Returns (references, tasks) for each band that holds a selected cell.
nb::tuple locate(Held tiles, Span<const i64> bounds, Span<const i64> packed, size_t bits) {
    Selection s(packed);
    Boxes boxes{bounds, s.rank};
    Precision precision(bits);
    const Axis& first = s.axes[0];
    std::vector<Ref> refs;
    std::vector<Task> tasks;
    for (size_t t = 0; t < tiles.size(); ++t) {
        Box box = boxes[t];
        PlaneTile tile(tiles, t, box, s.rank);
        Positions span = first.within(box.lo[0], box.hi[0]);
        for (i64 p = span.begin, end; p < span.end; p = end) {
            end = p + 1;
            if (s.points && !s.point_in(box, p)) continue;
            u64 band = u64(first.at(p) - box.lo[0]) / tile.page_rows;
            require(band < tile.bands, "bad selection");
            end = std::clamp(first.lower(box.lo[0] + (band + 1) * tile.page_rows), end, span.end);
            tasks.push_back({i64(t), i64(band), p, end});
            for (size_t page = 0; page < precision.pages(); ++page) refs.push_back(tile.page_ref(band, page));
        }
    }
    return nb::make_tuple(as_bytes(refs), as_bytes(tasks));
}

// Calls f(its scales, band, box, task) for each task.
template <class F>
void each_band(const Held& tiles, const Boxes& boxes, const Held& pages, Span<const Task> tasks,
               Precision precision, size_t item, F&& f) {
    Scales scales;
    for (size_t i = 0; i < tasks.size;) {
        i64 index = tasks[i].tile;
        Box box = boxes[index];
        PlaneTile tile(tiles, index, box, boxes.rank);
        require(tile.item == item, "a tile holds another dtype");
        if (item == 4) scales.fit<float>(tile.meta.data, tile.cols);
        else scales.fit<double>(tile.meta.data, tile.cols);
        for (; i < tasks.size && tasks[i].tile == index; ++i)
            f(scales, Band(tile, tasks[i].number, pages, i * precision.pages(), precision), box, tasks[i]);
    }
}

class Gatherer {
public:
    Gatherer(const Selection& s, const Result& out) : s(s), out(out) {}

    void points(const Scales& scales, const Band& band, const Box& box, const Task& task) {
        require(task.begin >= 0 && task.end <= s.axes[0].count, "bad task");
        for (i64 p = task.begin; p < task.end; ++p) {
            if (!s.point_in(box, p)) continue;
            size_t cell = s.axes[0].index[p] - box.lo[0] - band.shape.row;
            require(cell < band.shape.rows, "a point falls outside its page");
            for (size_t a = 1; a < s.rank; ++a)
                cell = cell * (box.hi[a] - box.lo[a]) + s.axes[a].index[p] - box.lo[a];
            band.decode(scales, cell, 1, out.at(s.axes[0].out(p)));
        }
    }

    void outer(const Scales& scales, const Band& band, const Box& box, const Task& task) {
        fit(box);
        if (picks.empty()) return;
        const Axis& axis = s.axes[0];
        size_t cols = band.shape.cols, item = out.item;
        // Decoding across the gaps between short rows' selections is cheaper than starting a block for each
        // row.
        size_t chunk = cols - width < BLOCK ? std::max<size_t>(CHUNK_BYTES / (cols * item), 1) : 1;
        each_stretch(axis, task, band.shape, box.lo[0], [&](size_t row, size_t rows, i64 p) {
            i64 offset = axis.out(p);
            if (direct && width == cols && (rows == 1 || size_t(axis.stride) == cols))
                return band.decode(scales, row * cols, rows * cols,
                                   out.at(offset + picks[0].out, rows * cols));
            for (size_t done = 0; done < rows; done += chunk) {
                size_t n = std::min(chunk, rows - done), cells = (n - 1) * cols + width;
                decoded.resize(std::max(decoded.size(), cells * item));
                band.decode(scales, (row + done) * cols + least, cells, decoded.data());
                for (size_t i = 0; i < n; ++i)
                    copy(decoded.data() + i * cols * item, offset + (done + i) * axis.stride);
            }
        });
    }

private:
    struct Pick {
        size_t col;
        i64 out;
    };
    const Selection& s;
    const Result& out;
    std::vector<Pick> picks;  // from each row of a tile
    std::vector<i64> fitted;
    std::vector<u8> decoded;
    size_t least = 0, width = 0;
    bool direct = false;  // whether the picks are consecutive, in the tile and in the result

    void fit(const Box& box) {
        std::vector<i64> bounds(box.lo, box.hi + s.rank);
        bounds[0] = bounds[s.rank] = 0;
        if (bounds == fitted) return;
        fitted = bounds;
        picks.clear();
        descend(box, 1, 0, 0);
        if (picks.empty()) return;
        auto [lo, hi] =
            std::minmax_element(picks.begin(), picks.end(), [](Pick a, Pick b) { return a.col < b.col; });
        least = lo->col, width = hi->col + 1 - least, direct = true;
        for (size_t k = 0; k < picks.size(); ++k)
            direct = direct && picks[k].col == least + k && picks[k].out == picks[0].out + i64(k);
    }

    void descend(const Box& box, size_t a, size_t col, i64 place) {
        if (a == s.rank) return picks.push_back({col, place});
        const Axis& axis = s.axes[a];
        Positions span = axis.within(box.lo[a], box.hi[a]);
        for (i64 p = span.begin; p < span.end; ++p) {
            require(axis.at(p) >= box.lo[a] && axis.at(p) < box.hi[a], "bad selection");
            descend(box, a + 1, col * (box.hi[a] - box.lo[a]) + axis.at(p) - box.lo[a], place + axis.out(p));
        }
    }

    void copy(const u8* from, i64 offset) const {
        if (direct) std::memcpy(out.at(offset + picks[0].out, width), from, width * out.item);
        else if (out.item == 4)
            for (Pick pick : picks) std::memcpy(out.at(offset + pick.out), from + (pick.col - least) * 4, 4);
        else
            for (Pick pick : picks) std::memcpy(out.at(offset + pick.out), from + (pick.col - least) * 8, 8);
    }
};

// Copies the selected cells of the tasks' bands into `result`.
void gather(Held tiles, Span<const i64> bounds, Held pages, Span<const Task> tasks, Span<const i64> packed,
            size_t bits, Span<u8> result, size_t item) {
    nb::gil_scoped_release unlocked;
    Selection s(packed);
    Result out(result, item);
    Gatherer gatherer(s, out);
    each_band(tiles, {bounds, s.rank}, pages, tasks, Precision(bits), item,
              [&](const Scales& scales, const Band& band, const Box& box, const Task& task) {
                  if (s.points) gatherer.points(scales, band, box, task);
                  else gatherer.outer(scales, band, box, task);
              });
}

// As `multiply` in ops/dense_products.cpp. Returns how many bands had to be decoded.
size_t multiply(Held tiles, Span<const i64> bounds, Held pages, Span<const Task> tasks,
                Span<const i64> packed, size_t bits, int code, bool left, Span<const u8> operand,
                size_t operand_item, size_t count, Span<double> result) {
    nb::gil_scoped_release unlocked;
    Selection s(packed);
    Number number = Number(code);
    require(s.rank <= 2 && !s.points, "not a matrix");
    require(count && is_float(number) && (operand_item == 4 || operand_item == 8), "bad product");
    size_t in_length = operand.size / operand_item / count, out_length = result.size / count, decoded = 0;
    Axis axis = s.axes[0];
    axis.stride = 1;
    Multiplier<float> single(left, number);
    Multiplier<double> twice(left, number);
    std::vector<Rows> stretches;
    each_band(tiles, {bounds, s.rank}, pages, tasks, Precision(bits), size_of(number),
              [&](const Scales& scales, const Band& band, const Box& box, const Task& task) {
                  size_t col = s.rank == 2 ? box.lo[1] - s.axes[1].start : 0;
                  require(fits(col, band.shape.cols, left ? out_length : in_length),
                          "a tile is wider than the vector");
                  stretches.clear();
                  each_stretch(axis, task, band.shape, box.lo[0], [&](size_t row, size_t n, i64 p) {
                      require(fits(axis.out(p), n, left ? in_length : out_length),
                              "a tile is taller than the vector");
                      stretches.push_back({band.shape, row, n, size_t(axis.out(p))});
                  });
                  if (stretches.empty()) return;
                  Vectors<double> out{result.data + (left ? col : 0), count, out_length};
                  const u8* in = operand.data + (left ? 0 : col) * operand_item;
                  decoded += operand_item == 4
                                 ? single.add(scales, band, stretches,
                                              {reinterpret_cast<const float*>(in), count, in_length}, out)
                                 : twice.add(scales, band, stretches,
                                             {reinterpret_cast<const double*>(in), count, in_length}, out);
              });
    return decoded;
}

}  // namespace
}  // namespace planes

KERNELS(m) {
    nb::module_ inner = m.def_submodule("planes");
    inner.def("locate", planes::locate, "tiles"_a, "bounds"_a, "packed"_a, "bits"_a);
    inner.def("gather", planes::gather, "tiles"_a, "bounds"_a, "pages"_a, "tasks"_a, "packed"_a, "bits"_a,
              "result"_a, "item"_a);
    inner.def("multiply", planes::multiply, "tiles"_a, "bounds"_a, "pages"_a, "tasks"_a, "packed"_a, "bits"_a,
              "code"_a, "left"_a, "operand"_a, "operand_item"_a, "count"_a, "result"_a);
}
