// Sums, extremes and moments of a box of dense tiles, along any axes and in whatever encoding each tile has.
//
// Neighbouring axes that are both reduced, or both kept, count as one. The last two then make matrices, whose
// columns or rows are reduced into totals for the one tile. Those are merged into the result.
#include "dispatch.hpp"
#include "read/dense.hpp"
#include "tiles/cells/cells.hpp"
#include "tiles/strips.hpp"

namespace {

// The codes are those of arraystore/ops/reductions/reducers.py.
// The last two leave out NaN. Like `moments`, they count what they take.
enum class Kind { sum, least, greatest, moments, known_sum, known_moments };

constexpr size_t DECODED_BYTES = 128 << 10, MOST_SLABS = 4096, SHORT_LINE = 32, WIDEST_FOLD = 256;

// A state for each cell of a result: one double, or the three of `Moments`. In the final result a sum has a
// second, for what adding up the tiles has rounded away. A known sum has a count before those two.
struct Totals {
    Kind kind;
    double* data;

    bool counts() const { return kind >= Kind::moments; }
    size_t width() const { return counts() ? 3 : 1; }
    double identity() const {
        return kind == Kind::least ? HUGE_VAL : kind == Kind::greatest ? -HUGE_VAL : 0;
    }

    // Merges values[i] into state place(i), for each i below `count`. It is not for those that count.
    template <class Place>
    void take(const double* values, size_t count, Place place) const {
        vectorized([=, kind = kind, data = data] {
            auto each = [&](auto merge) {
                for (size_t i = 0; i < count; ++i) data[place(i)] = merge(data[place(i)], values[i]);
            };
            if (kind == Kind::sum) each([](double a, double b) { return a + b; });
            else if (kind == Kind::least)
                each([](double a, double b) { return b != b ? NAN : b < a ? b : a; });
            else each([](double a, double b) { return b != b ? NAN : b > a ? b : a; });
        });
    }

    // Knuth's two-sum.
    static void take_compensated(double* own, double term) {
        double sum = own[0] + term, taken = sum - own[0];
        double lost = (own[0] - (sum - taken)) + (term - taken);
        own[0] = sum, own[1] += std::isfinite(lost) ? lost : 0;
    }

    void take_moments(size_t at, double count, double mean, double squares) const {
        double* own = data + 3 * at;
        if (kind == Kind::known_sum) own[0] += count, take_compensated(own + 1, mean), own[2] += squares;
        else if (!own[0]) own[0] = count, own[1] = mean, own[2] = squares;
        else if (count) Moments{{}, {}, {}, data}.take(at, count, mean, squares);
    }
};

// One or more axes of a tile, of which [lo, hi) is selected. `stride` is in the tile's totals.
struct Side {
    size_t length, lo, hi;
    bool reduced;
    size_t stride = 0;
    bool whole() const { return hi - lo == length; }
};

// A side of the tile's totals, and its stride in the result.
struct Kept {
    size_t length, stride;
};

class Reduction {
public:
    Reduction(Totals result, Number number) : result(result), own{result.kind, nullptr}, number(number) {}

    // `rows` are placed from 0 to `axes[0].length`. The tile's first result is `first`.
    // Returns whether the tile had to be decoded.
    bool add(const Tile& tile, DenseReader& reader, std::span<const Rows> rows, std::span<const Side> axes,
             const i64* strides, size_t first) {
        auto* has_cells = dynamic_cast<CellReader*>(&reader);
        std::optional<Cells> stored = has_cells ? has_cells->cells(number, rows) : std::nullopt;
        bool decoded = false;
        if (stored || !by_encoding(tile, reader, rows, axes, strides)) {
            open(axes, strides, [&](size_t a) { return axes[a].reduced; });
            join_sides(axes);
            cells = stored.value_or(Cells{number}), item = size_of(cells.number);
            if ((decoded = !stored)) decode(tile, reader, rows);
            else
                for (const Rows& part : rows) cut(Slab::of(part, item), tile.cols);
            flush();
        }
        const double* from = totals.data();
        hand_over(0, first, from);
        return decoded;
    }

private:
    Totals result, own;
    Number number;
    Cells cells;
    size_t item;
    std::vector<Kept> kept;
    std::vector<Side> sides;
    std::vector<Slab> slabs;
    std::vector<double> totals, found, doubles;
    std::vector<float> floats, narrow;
    std::vector<u8> zeros, buffer;

    // Makes the tile's totals, with a cell for each place on the axes that are not `dropped`.
    template <class F>
    void open(std::span<const Side> axes, const i64* strides, F dropped) {
        size_t size = 1;
        kept.clear();
        for (size_t a = 0; a < axes.size(); ++a) {
            Kept side{axes[a].hi - axes[a].lo, size_t(strides[a])};
            if (dropped(a) || side.length == 1) continue;
            size *= side.length;
            if (kept.size() && kept.back().stride == side.stride * side.length)
                kept.back() = {kept.back().length * side.length, side.stride};
            else kept.push_back(side);
        }
        if (kept.empty()) kept.push_back({1, 1});
        totals.assign(size * own.width(), own.identity());
        own.data = totals.data();
    }

    void hand_over(size_t level, size_t at, const double*& from) {
        auto [length, stride] = kept[level];
        if (level + 1 < kept.size()) {
            for (size_t i = 0; i < length; ++i) hand_over(level + 1, at + i * stride, from);
        } else if (own.counts()) {
            for (size_t i = 0; i < length; ++i, from += 3)
                result.take_moments(at + i * stride, from[0], from[1], from[2]);
        } else if (own.kind == Kind::sum) {
            for (size_t i = 0; i < length; ++i)
                Totals::take_compensated(result.data + 2 * (at + i * stride), *from++);
        } else {
            if (stride == 1) result.take(from, length, [=](size_t i) { return at + i; });
            else result.take(from, length, [at, stride = stride](size_t i) { return at + i * stride; });
            from += length;
        }
    }

    template <class A>
    static Vectors<const A> ones(std::vector<A>& kept, size_t count) {
        kept.resize(std::max(kept.size(), count), 1);
        return {kept.data(), 1, count};
    }

    // An encoding's own kernels reduce the tile's rows, or all the other axes.
    bool by_encoding(const Tile& tile, DenseReader& reader, std::span<const Rows> rows,
                     std::span<const Side> axes, const i64* strides) {
        auto others = axes.subspan(1);
        bool down = axes[0].reduced;
        auto suits = [=](const Side& side) {
            return side.whole() && (down || side.reduced || side.length == 1);
        };
        if (is_half(number) || !std::ranges::all_of(others, suits) || tile.cols > 1 << 16) return false;
        open(axes, strides, [=](size_t a) { return down == !a; });
        if (own.kind == Kind::moments) return reader.moments({down, number, rows, own.data});
        if (own.counts()) {
            StripReader* strips = down ? reader.strips(number) : nullptr;
            auto take = [this](size_t j, double count, double first, double second) {
                own.take_moments(j, count, first, second);
            };
            return strips &&
                   (strips::known(*strips, number, rows, own.kind == Kind::known_moments, take), true);
        }
        if (own.kind != Kind::sum)
            return reader.extremes({down, own.kind == Kind::greatest, number, rows, own.data});
        auto weights = ones(doubles, down ? axes[0].length : tile.cols);
        return reader.multiply({down, number, rows, {}, weights, {own.data, 1, totals.size()}});
    }

    // Leaves at least two sides. If the last is whole, just one of the last two is reduced.
    void join_sides(std::span<const Side> axes) {
        sides.clear();
        for (const Side& axis : axes) {
            if (axis.length == 1) continue;
            if (sides.empty() || sides.back().reduced != axis.reduced || !axis.whole()) sides.push_back(axis);
            else
                sides.back().length *= axis.length, sides.back().lo *= axis.length,
                    sides.back().hi *= axis.length;
        }
        if (sides.empty() || (sides.size() == 1 && sides[0].reduced && sides[0].whole()))
            sides.push_back({1, 0, 1, false});
        if (sides.size() == 1) sides.insert(sides.begin(), {1, 0, 1, !sides[0].reduced});
        size_t stride = 1;
        for (auto side = sides.rbegin(); side != sides.rend(); ++side)
            if (!side->reduced) side->stride = stride, stride *= side->hi - side->lo;
    }

    void decode(const Tile& tile, DenseReader& reader, std::span<const Rows> all) {
        size_t used = 0;
        buffer.resize(std::max<size_t>({buffer.size(), DECODED_BYTES, tile.page_cols * item}));
        for (const Rows& rows : all)
            for (size_t done = 0, pitch = rows.page.cols * item; done < rows.count;) {
                if (used + pitch > buffer.size()) flush(), used = 0;
                size_t n = std::min(rows.count - done, (buffer.size() - used) / pitch);
                reader.decode(rows.page, rows.row + done, n, 0, rows.page.cols, &buffer[used], pitch);
                cut({&buffer[used], n, rows.page.cols, rows.at + done, rows.page.col}, tile.cols);
                done += n, used += n * pitch;
            }
    }

    // Lists the selected cells of some of a tile's rows as slabs of the last two sides.
    void cut(const Slab& rows, size_t tile_cols) {
        const Side &inner = sides.back(), &outer = sides.end()[-2];
        size_t begin = rows.at * tile_cols + rows.col, end = begin + rows.rows * rows.cols;
        for (size_t cell = begin, n; cell < end; cell += n) {
            size_t line = cell / inner.length, col = cell % inner.length, row = line % outer.length, at = 0;
            bool selected = true;
            for (size_t a = sides.size() - 1; a--; line /= sides[a].length) {
                size_t index = line % sides[a].length;
                selected = selected && index >= sides[a].lo && index < sides[a].hi;
                at += (index - sides[a].lo) * sides[a].stride;
            }
            const u8* first = rows.cells + (cell - begin) * item;
            n = std::min(inner.length - col, end - cell);
            if (!selected) continue;
            if (n == inner.length && inner.whole()) {
                size_t lines = std::min((end - cell) / n, outer.hi - row);
                note(first, lines, n, at);
                n *= lines;
            } else if (size_t lo = std::max(col, inner.lo), hi = std::min(col + n, inner.hi); lo < hi) {
                note(first + (lo - col) * item, 1, hi - lo, at + (lo - inner.lo) * inner.stride);
            }
        }
    }

    void note(const u8* first, size_t lines, size_t cols, size_t at) {
        if (sides.back().reduced) {
            slabs.push_back({first, lines, cols, at, 0});
        } else {
            // Short lines are laid side by side, so that they fill the registers.
            size_t fold = 1;
            while (cols < SHORT_LINE && 2 * fold * cols <= WIDEST_FOLD && 32 * fold <= lines) fold *= 2;
            size_t rest = lines % fold;
            slabs.push_back({first, lines / fold, fold * cols, 0, at});
            if (rest) slabs.push_back({first + (lines - rest) * cols * item, rest, cols, 0, at});
        }
        if (slabs.size() >= MOST_SLABS) flush();
    }

    void flush() {
        each_block(slabs, item, [&](Block& block) {
            bool down = !sides.back().reduced;
            size_t room = std::max(block.cols * down, Block::MOST) + SLACK;
            found.resize(std::max(found.size(), 3 * room));
            Known each{found.data(), found.data() + room, found.data() + 2 * room};
            if (own.counts()) return take_counted(block, down, each);
            if (own.kind == Kind::sum) block_sums(block, down, each.sums);
            else block_extremes(cells, block, down, own.kind == Kind::greatest, each.sums);
            if (down) take_columns(block, each.sums);
            else own.take(each.sums, block.count, [&](size_t i) { return block.at[i]; });
        });
        slabs.clear();
    }

    void take_counted(Block& block, bool down, Known each) {
        size_t count = down ? block.cols : block.count, period = std::min(block.cols, sides.back().length);
        bool with_squares = own.kind != Kind::known_sum;
        if (own.kind != Kind::moments && (is_float(cells.number) || is_half(cells.number))) {
            block_known(cells, block, down, with_squares, each);
        } else {
            std::fill_n(each.counts, count, down ? block.count : block.cols);
            if (with_squares) block_moments(cells, block, down, each.sums, each.squares);
            else block_sums(block, down, each.sums), std::fill_n(each.squares, count, 0);
        }
        for (size_t i = 0, k = 0; i < count; ++i, k = k + 1 == period ? 0 : k + 1)
            own.take_moments(down ? block.col + k : block.at[i], each.counts[i], each.sums[i],
                             each.squares[i]);
    }

    void take_columns(const Block& block, double* values) {
        size_t period = std::min(block.cols, sides.back().length);
        auto same = [](size_t j) { return j; };
        for (size_t half = block.cols / 2; half >= period; half /= 2)
            Totals{own.kind, values}.take(values + half, half, same);
        Totals{own.kind, own.data + block.col}.take(values, period, same);
    }

    // Floats add up twice as many narrow integers at a time, and hold their sums exactly.
    void block_sums(Block& block, bool down, double* sums) {
        size_t terms = down ? block.count : block.cols, count = down ? block.cols : block.count;
        auto add_up = [&]<class A>(std::vector<A>& weights, A* out) {
            if (down) pad_with_zeros(block, item, zeros);
            if (down) combine_lines<A>({cells.number}, block, ones(weights, Block::MOST), {out, 1, 0});
            else multiply_lines<A>({cells.number}, block, ones(weights, terms), {out, 1, 0});
        };
        double bases = cells.base * terms;
        if (item > 2 || is_half(cells.number) || terms << 8 * item > 1 << 24) {
            add_up(doubles, sums);
            for (size_t i = 0; i < count && bases; ++i) sums[i] += bases;
            return;
        }
        narrow.resize(std::max(narrow.size(), count + SLACK));
        add_up(floats, narrow.data());
        for (size_t i = 0; i < count; ++i) sums[i] = narrow[i] + bases;
    }
};

// Merges the selected cells into `result`. Each axis has a stride there, which is 0 if it is reduced. The
// first axis may list its rows, and the others are ranges. Returns how many tiles had to be decoded.
size_t reduce(Held tiles, Span<const i64> bounds, Held pages, Span<const Task> tasks, Span<const i64> packed,
              int number, int kind, Span<const i64> strides, Span<double> result) {
    nb::gil_scoped_release unlocked;
    Selection s(packed);
    require(!s.points && strides.size == s.rank && kind >= 0 && kind <= int(Kind::known_moments),
            "bad reduction");
    Axis first = s.axes[0];
    first.stride = 1;
    Totals totals{Kind(kind), result.data};
    Reduction reduction(totals, Number(number));
    std::vector<Rows> rows;
    std::vector<Side> axes(s.rank);
    size_t decoded = 0, size = result.size / (totals.kind == Kind::sum ? 2 : totals.width());
    each_tile(
        tiles, {bounds, s.rank}, tasks,
        [&](const Tile& tile, DenseReader& reader, const Box& box, size_t begin, size_t end) {
            require(tile.item == size_of(Number(number)), "a tile holds another dtype");
            size_t top = ~size_t(0), bottom = 0;
            rows.clear();
            for (size_t i = begin; i < end; ++i) {
                Page page(tile, tasks[i].number, pages[i]);
                reader.check(page);
                each_stretch(first, tasks[i], page, box.lo[0], [&](size_t row, size_t n, i64 p) {
                    require(fits(first.out(p), n, 1ull << 32), "bad selection");
                    rows.push_back({page, row, n, size_t(first.out(p))});
                    top = std::min(top, rows.back().at), bottom = std::max(bottom, rows.back().at + n);
                });
            }
            if (rows.empty()) return;
            for (Rows& part : rows) part.at -= top;
            size_t corner = 0, last = 0;
            for (size_t a = 0; a < s.rank; ++a) {
                const Axis& axis = s.axes[a];
                Positions span = a ? axis.within(box.lo[a], box.hi[a]) : Positions{i64(top), i64(bottom)};
                require((!a || axis.consecutive()) && span.size(), "bad selection");
                size_t lo = a ? axis.at(span.begin) - box.lo[a] : 0, stride = strides[a];
                axes[a] = {size_t(a ? box.hi[a] - box.lo[a] : span.size()), lo, lo + span.size(), !stride};
                require(!stride || size_t(span.end - 1) <= size / stride, "a tile lies outside the result");
                corner += span.begin * stride, last += (span.end - 1) * stride;
            }
            require(last < size, "a tile lies outside the result");
            decoded += reduction.add(tile, reader, rows, axes, strides.data, corner);
        });
    return decoded;
}

}  // namespace

KERNELS(m) {
    m.def("reduce", reduce, "tiles"_a, "bounds"_a, "pages"_a, "tasks"_a, "packed"_a, "number"_a, "kind"_a,
          "strides"_a, "result"_a);
}
