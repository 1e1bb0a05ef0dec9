// Steps of stochastic gradient descent over one window of rows, in a given order.
//
// The weights are `scale * model`, where the scale is the L2 penalty's decay since the epoch began. It
// follows from the clock alone, so a step touches only its row's entries, and workers need not share it.
// Steps may instead see standardized columns. The penalty then differs by column, and `Columns` says how it
// is applied. Lock-free workers share the model and the clock. Single weights go through relaxed atomics.
// Dense rows use plain vector loads and stores of aligned doubles, because C++ has no atomic vectors. By the
// standard that is a data race. On x86-64 and AArch64 it may lose an update but never tears a weight, and no
// address depends on a weight.
#include "read/dense.hpp"
#include "tiles/matvec.hpp"

namespace {

using L = Lanes<double>;
constexpr u8 QUANTIZED = 14;
constexpr size_t TURN = 64;  // steps claimed from the clock at a time
constexpr size_t AHEAD = 8;  // rows between a prefetch and its use

enum Loss { SQUARED, LOGISTIC, HINGE, SOFTMAX };

// Mirrors Pace in arraystore/algorithms/descent/steps.py. Step t of the epoch has size first - t * slope.
struct Pace {
    double loss, outputs, intercept, penalty, first, slope;
};

// Builtins, because libc++ has std::atomic_ref only from release 19.
double peek(double& cell) {
    double value;
    __atomic_load(&cell, &value, __ATOMIC_RELAXED);
    return value;
}
void nudge(double& cell, double by) {
    double value = peek(cell) + by;
    __atomic_store(&cell, &value, __ATOMIC_RELAXED);
}

struct Outcome {
    double loss = 0;      // each row's, before its step
    i64 not_finite = -1;  // the row that stopped the work
};

struct Descent {
    Pace pace;
    Span<double> model;  // for each output: the weights, zeros up to `padded`, and the intercept
    size_t outputs, padded;
    i64* clock;
    Span<const u32> order;
    Span<const double> labels;

    Descent(Span<const double> settings, Span<double> model, Span<i64> clock, Span<const u32> order,
            Span<const double> labels)
        : model(model), clock(clock.data), order(order), labels(labels) {
        require(settings.size * sizeof(double) == sizeof(Pace) && clock.size == 1, "bad descent");
        require(std::ranges::all_of(order, [&](u32 row) { return row < labels.size; }), "no such row");
        pace = load<Pace>(reinterpret_cast<const u8*>(settings.data));
        require(pace.outputs >= 1 && pace.outputs <= double(model.size), "bad descent");
        outputs = size_t(pace.outputs), padded = model.size / outputs - 1;
        require(model.size % outputs == 0 && padded % L::size == 0, "bad descent");
    }

    template <class Source>
    Outcome run(Source rows) const {
        return pace.loss == double(SOFTMAX) ? run_softmax(rows) : run_single(rows);
    }

    template <class Source>
    Outcome run_softmax(Source rows) const {
        std::vector<double> odds(outputs);
        return steps(rows, outputs, [&](double y, double norm, double size, double scale, double&) {
            auto weights = [&](size_t c) { return model.data + c * (padded + 1); };
            double top = -INFINITY, own = 0, total = 0;
            for (size_t c = 0; c < outputs; ++c) {
                odds[c] = scale * rows.dot(weights(c)) + peek(weights(c)[padded]);
                top = std::max(top, odds[c]), own = double(c) == y ? odds[c] : own;
            }
            for (double& each : odds) total += each = std::exp(each - top);
            for (size_t c = 0; c < outputs; ++c) {
                double move = ((double(c) == y) - odds[c] / total) * (size / (1 + size * norm / 2));
                rows.add(move / scale, weights(c));
                if (pace.intercept != 0) nudge(weights(c)[padded], move * pace.intercept);
            }
            return top - own + std::log(total);
        });
    }

    template <class Source>
    Outcome run_single(Source rows) const {
        const Loss loss = Loss(pace.loss);
        const double gain = pace.intercept;
        double *weights = model.data, &intercept = model[padded];
        return steps(rows, 1, [&](double y, double norm, double size, double scale, double& odds) {
            double inverse = 1 / scale, z = scale * rows.dot(weights) + peek(intercept), move, lost;
            if (loss == SQUARED) {
                lost = (y - z) * (y - z) / 2;
                move = (y - z) * (size / (1 + size * norm));
            } else {
                y = std::copysign(1.0, y - 0.5);  // signs are random, so a branch would be mispredicted
                double margin = y * z;
                if (loss == LOGISTIC) {
                    double e = std::exp(-std::abs(margin)), wrong = 0.5 - std::copysign(0.5, margin);
                    lost = -wrong * margin;
                    odds *= 1 + e;
                    move = y * size / (1 + size * norm / 4) * (wrong + (1 - wrong) * e) / (1 + e);
                } else {
                    lost = std::max(1 - margin, 0.0);
                    move = lost > 0 ? y * std::min(size, lost / norm) : 0;
                }
            }
            if (move != 0) {
                rows.add(move * inverse, weights);
                if (gain != 0) nudge(intercept, move * gain);
            }
            return lost;
        });
    }

    // `rows.open(i)` makes row i the current one and returns its squared norm. `step` moves the model and
    // returns the row's loss. It damps each move by that norm, so that an outlier cannot overshoot.
    template <class Source>
    Outcome steps(Source& rows, size_t count, auto step) const {
        Outcome outcome;
        const Pace p = pace;
        const double easing = std::exp(p.penalty * p.slope);
        for (size_t begin = 0; begin < order.size; begin += TURN) {
            size_t end = std::min(begin + TURN, order.size);
            double t = double(__atomic_fetch_add(clock, i64(end - begin), __ATOMIC_RELAXED));
            double size = p.first - t * p.slope, decay = std::exp(-p.penalty * size);
            double scale = std::exp(-p.penalty * t * (p.first - p.slope * (t - 1) / 2));
            double sizes = 0;
            double odds = 1;  // one logarithm serves a turn's logistic losses
            for (size_t i = begin; i < end; ++i) {
                if (i + 2 * AHEAD < order.size) rows.expect_place(order[i + 2 * AHEAD]);
                if (i + AHEAD < order.size)
                    rows.expect(order[i + AHEAD]), __builtin_prefetch(&labels[order[i + AHEAD]]);
                double norm = rows.open(order[i]) + p.intercept;
                if (!std::isfinite(norm)) [[unlikely]]
                    return {outcome.loss, order[i]};
                outcome.loss += step(labels[order[i]], norm, size, scale, odds);
                for (size_t c = 0; c < count; ++c) rows.after_step(size, model.data + c * (padded + 1));
                sizes += size, scale *= decay, decay *= easing, size -= p.slope;
            }
            for (size_t c = 0; c < count; ++c) rows.after_turn(sizes, model.data + c * (padded + 1));
            outcome.loss += std::log(odds);
        }
        return outcome;
    }
};

// Where a row's cells lie: in a page, or among the decoded rows.
struct Place {
    const u8* cells;
    // For 8-bit codes: the columns' lowest levels, then their steps, then their highest levels.
    const double* levels;
};

template <class T>
struct DenseRows {
    const Place* places;
    size_t cols, padded;
    double* row;  // the current one, with zeros after it

    // Unless they are inlined early, GCC drops calls that only prefetch.
    [[gnu::always_inline]] void expect_place(size_t i) const { __builtin_prefetch(places + i); }
    [[gnu::always_inline]] void expect(size_t i) const {
        size_t bytes = std::min<size_t>(cols * (places[i].levels ? 1 : sizeof(T)), 512);
        for (size_t at = 0; at < bytes + 63; at += 64) __builtin_prefetch(places[i].cells + at);
    }
    double open(size_t i) const {
        auto [cells, levels] = places[i];
        if (!levels)
            return fill([=](size_t j) { return L::of<T>(cells + j * sizeof(T)); },
                        [=](size_t j) { return double(load<T>(cells + j * sizeof(T))); });
        const double *steps = levels + cols, *highest = steps + cols;
        auto lanes = [=](size_t j) {
            L::Vector x = L::of<double>(levels + j) + L::plus<u8>(cells + j, 0) * L::of<double>(steps + j),
                      top = L::of<double>(highest + j);
            return x < top ? x : top;
        };
        return fill(lanes, [=](size_t j) { return std::min(levels[j] + cells[j] * steps[j], highest[j]); });
    }
    double fill(auto lanes, auto cell) const {
        L::Vector squares{}, last{};
        size_t j = 0;
        for (; j + L::size <= cols; j += L::size) {
            L::Vector x = lanes(j);
            store(reinterpret_cast<u8*>(row + j), x);
            squares += x * x;
        }
        // The tail is stored whole: loading a vector from separate stores would stall.
        if (j < cols) {
            last = L::Vector{cell(j), j + 1 < cols ? cell(j + 1) : 0, j + 2 < cols ? cell(j + 2) : 0, 0};
            store(reinterpret_cast<u8*>(row + j), last);
        }
        return L::sum(squares + last * last);
    }
    double dot(const double* model) const {
        L::Vector sums[4] = {};
        size_t j = 0;
        auto term = [&](size_t at) { return L::of<double>(row + at) * L::of<double>(model + at); };
        for (; j + 4 * L::size <= padded; j += 4 * L::size)
            for (size_t k = 0; k < 4; ++k) sums[k] += term(j + k * L::size);
        for (; j < padded; j += L::size) sums[0] += term(j);
        return L::sum(sums[0] + (sums[1] + (sums[2] + sums[3])));
    }
    void add(double times, double* model) const {
        for (size_t j = 0; j < padded; j += L::size)
            store(reinterpret_cast<u8*>(model + j),
                  L::of<double>(model + j) + times * L::of<double>(row + j));
    }
    void after_step(double, double*) const {}
    void after_turn(double, double*) const {}
};

struct SparseRows {
    const i64 *pointers, *columns;
    const double* values;
    i64 begin = 0, end = 0;

    [[gnu::always_inline]] void expect_place(size_t i) const { __builtin_prefetch(pointers + i); }
    [[gnu::always_inline]] void expect(size_t i) const {
        for (i64 at = pointers[i]; at < std::min(pointers[i + 1], pointers[i] + 32); at += 8)
            __builtin_prefetch(columns + at), __builtin_prefetch(values + at);
    }
    double open(size_t i) {
        begin = pointers[i], end = pointers[i + 1];
        double norm = 0;
        for (i64 at = begin; at < end; ++at) norm += values[at] * values[at];
        return norm;
    }
    double dot(double* model) const {
        double sum = 0;
        for (i64 at = begin; at < end; ++at) sum += values[at] * peek(model[columns[at]]);
        return sum;
    }
    void add(double times, double* model) const {
        for (i64 at = begin; at < end; ++at) nudge(model[columns[at]], times * values[at]);
    }
    void after_step(double, double*) const {}
    void after_turn(double, double*) const {}
};

// Mirrors Columns in arraystore/algorithms/descent/columns.py. Steps see (x[j] - unit * shifts[j]) *
// scales[j], where `unit` is 1 or, if there is a pivot, that column over its mean. With no scales, they see
// the columns as they are.
struct Columns {
    Span<const double> shifts, scales;
    Span<const double> rates;  // a step of size s that meets column j divides its weight by 1 + s * rates[j]
    Span<const i64> shifted;   // ascending: the columns that have a shift, and the pivot
    i64 pivot;
    double pivot_mean;
    Span<const double> tie;  // for each of `shifted`: the pivot's penalty is (tie . model)^2 / 2

    Columns(nb::tuple given, size_t padded)
        : shifts(nb::cast<Span<const double>>(given[0])), scales(nb::cast<Span<const double>>(given[1])),
          rates(nb::cast<Span<const double>>(given[2])), shifted(nb::cast<Span<const i64>>(given[3])),
          pivot(nb::cast<i64>(given[4])), pivot_mean(nb::cast<double>(given[5])),
          tie(nb::cast<Span<const double>>(given[6])) {
        require(!scales.size || (scales.size == padded && shifts.size == padded && rates.size == padded),
                "bad columns");
        require(std::ranges::all_of(shifted, [&](i64 j) { return u64(j) < padded; }), "no such column");
        require(
            pivot < 0 ? !tie.size : tie.size == shifted.size && std::ranges::binary_search(shifted, pivot),
            "bad pivot");
    }
    // The pivot's penalty for steps whose sizes add up to `sizes`.
    // The step is implicit, so it cannot overshoot.
    void pull(double sizes, double* model) const {
        double weight = 0, norm = 0;
        for (size_t k = 0; k < tie.size; ++k)
            weight += tie[k] * peek(model[shifted[k]]), norm += tie[k] * tie[k];
        for (size_t k = 0; k < tie.size; ++k)
            nudge(model[shifted[k]], -tie[k] * weight * sizes / (1 + sizes * norm));
    }
};

// Every step meets every column, so the penalty can wait for the end of a turn.
template <class T>
struct StandardDenseRows : DenseRows<T> {
    Columns columns;

    double open(size_t i) const {
        DenseRows<T>::open(i);
        double *row = this->row, unit = columns.pivot < 0 ? 1 : row[columns.pivot] / columns.pivot_mean;
        L::Vector squares{};
        for (size_t j = 0; j < this->padded; j += L::size) {
            L::Vector x = (L::of<double>(row + j) - unit * L::of<double>(columns.shifts.data + j)) *
                          L::of<double>(columns.scales.data + j);
            store(reinterpret_cast<u8*>(row + j), x);
            squares += x * x;
        }
        return L::sum(squares);
    }
    void after_turn(double sizes, double* model) const {
        for (size_t j = 0; j < this->padded; j += L::size)
            store(reinterpret_cast<u8*>(model + j),
                  L::of<double>(model + j) / (1 + sizes * L::of<double>(columns.rates.data + j)));
        columns.pull(sizes, model);
    }
};

// The current row is copied, with an entry for every shifted column first. A step pays the penalty only for
// the columns that it meets, whose rates make up for the rows that lack them.
struct StandardSparseRows {
    SparseRows stored;
    Columns columns;
    i64* places;  // room for the shifted columns, which are already there, and the longest row
    double* cells;
    SparseRows row{nullptr, places, cells};

    [[gnu::always_inline]] void expect_place(size_t i) const { stored.expect_place(i); }
    [[gnu::always_inline]] void expect(size_t i) const { stored.expect(i); }
    double open(size_t i) {
        size_t first = columns.shifted.size, count = first;
        auto slot = [&](i64 j) { return size_t(std::lower_bound(places, places + first, j) - places); };
        std::fill_n(cells, first, 0.0);
        for (i64 at = stored.pointers[i]; at < stored.pointers[i + 1]; ++at) {
            i64 j = stored.columns[at];
            if (first && (columns.shifts[j] != 0 || j == columns.pivot)) cells[slot(j)] = stored.values[at];
            else places[count] = j, cells[count++] = stored.values[at];
        }
        double unit = columns.pivot < 0 ? 1 : cells[slot(columns.pivot)] / columns.pivot_mean, norm = 0;
        for (size_t k = 0; k < first; ++k) cells[k] -= unit * columns.shifts[places[k]];
        for (size_t k = 0; k < count; ++k) cells[k] *= columns.scales[places[k]], norm += cells[k] * cells[k];
        row.end = i64(count);
        return norm;
    }
    double dot(double* model) const { return row.dot(model); }
    void add(double times, double* model) const { row.add(times, model); }
    void after_step(double size, double* model) {
        for (i64 k = 0; k < row.end; ++k)
            if (double rate = size * columns.rates[places[k]])
                nudge(model[places[k]], -peek(model[places[k]]) * rate / (1 + rate));
    }
    void after_turn(double sizes, double* model) const { columns.pull(sizes, model); }
};

// `Batch` of arraystore/layouts/tiles.py.
struct Batch {
    Held tiles;
    Span<const i64> bounds;
    Held pages;
    Span<const Task> tasks;
    Span<const i64> packed;
};

// The levels of a tile quantized to 8 bits by column or as a whole, whose meta is in tiles/lossy/pages.cpp;
// otherwise nothing.
std::vector<double> byte_levels(const Tile& tile) {
    if (tile.encoding != QUANTIZED || tile.meta.get<u8>(0) != 8) return {};
    size_t period = tile.meta.get<u32>(16), repeat = tile.meta.get<u32>(20);
    // A large tile lists its columns' levels several times over.
    if (period != 1 && (period % tile.cols || repeat != 1)) return {};
    std::vector<double> levels;
    for (size_t table = 0; table < 3; ++table)
        for (size_t j = 0; j < tile.cols; ++j) {
            size_t at = 24 + (table * period + (period == 1 ? 0 : j)) * tile.item;
            levels.push_back(tile.item == 4 ? tile.meta.get<float>(at) : tile.meta.get<double>(at));
        }
    return levels;
}

// Points each of a batch's rows at its page if steps can read that as it is, and otherwise decodes the row.
void place_rows(const Batch& batch, size_t cols, size_t item, u8* decoded, std::vector<Place>& places,
                std::vector<std::vector<double>>& all_levels) {
    Selection s(batch.packed);
    require(s.rank == 2 && !s.points, "not a matrix");
    Axis axis = s.axes[0];
    axis.stride = 1;
    each_tile(batch.tiles, {batch.bounds, 2}, batch.tasks,
              [&](const Tile& tile, DenseReader& reader, const Box& box, size_t begin, size_t end) {
                  require(tile.item == item && tile.cols == cols, "a tile does not hold whole rows");
                  bool whole = tile.page_cols == cols;
                  const double* levels = nullptr;
                  if (auto found = whole ? byte_levels(tile) : std::vector<double>(); !found.empty())
                      levels = all_levels.emplace_back(std::move(found)).data();
                  size_t pitch = cols * item, page_pitch = levels ? cols : pitch;
                  for (size_t i = begin; i < end; ++i) {
                      Page page(tile, batch.tasks[i].number, batch.pages[i]);
                      reader.check(page);
                      // A longer page of codes has exceptions, which only its reader knows how to apply.
                      bool direct = (levels || (whole && tile.encoding == PLAIN)) &&
                                    page.bytes.size == page.rows * page_pitch;
                      each_stretch(axis, batch.tasks[i], page, box.lo[0], [&](size_t row, size_t n, i64 p) {
                          size_t at = axis.out(p);
                          require(fits(at, n, places.size()), "a row falls outside the window");
                          if (!direct)
                              return reader.decode(page, row, n, 0, page.cols,
                                                   decoded + at * pitch + page.col * item, pitch);
                          for (size_t k = 0; k < n; ++k)
                              places[at + k] = {page.bytes.data + (row + k) * page_pitch, levels};
                      });
                  }
              });
}

// `decoded` has room for the whole window, and already holds the rows that no batch supplies.
nb::tuple descend_dense(nb::list held, Span<u8> decoded, int number, size_t cols, nb::tuple standard,
                        Span<const double> settings, Span<double> model, Span<i64> clock,
                        Span<const u32> order, Span<const double> labels) {
    std::vector<Batch> batches;
    for (nb::handle b : held)
        batches.push_back({nb::cast<Held>(b[0]), nb::cast<Span<const i64>>(b[1]), nb::cast<Held>(b[2]),
                           nb::cast<Span<const Task>>(b[3]), nb::cast<Span<const i64>>(b[4])});
    Descent descent(settings, model, clock, order, labels);
    Columns columns(standard, descent.padded);
    Outcome outcome;
    {
        nb::gil_scoped_release unlocked;
        size_t item = size_of(Number(number)), padded = descent.padded;
        require(cols && cols <= padded && decoded.size / item / cols == labels.size, "lengths differ");
        std::vector<Place> places(labels.size);
        for (size_t i = 0; i < places.size(); ++i) places[i] = {decoded.data + i * cols * item, nullptr};
        std::vector<std::vector<double>> levels;
        for (const Batch& batch : batches) place_rows(batch, cols, item, decoded.data, places, levels);
        std::vector<double> room(padded + L::size);
        double* row =
            room.data() + -reinterpret_cast<uintptr_t>(room.data()) % sizeof(L::Vector) / sizeof(double);
        auto run = [&]<class T>(T) {
            DenseRows<T> rows{places.data(), cols, padded, row};
            if (columns.scales.size)
                vectorized([=, out = &outcome] { *out = descent.run(StandardDenseRows<T>{rows, columns}); });
            else vectorized([=, out = &outcome] { *out = descent.run(rows); });
        };
        switch (Number(number)) {
            case Number::f32: run(float()); break;
            case Number::f64: run(double()); break;
            case Number::u8: run(u8()); break;
            default: fail("steps take float32, float64 or uint8");
        }
    }
    return nb::make_tuple(outcome.loss, outcome.not_finite);
}

nb::tuple descend_sparse(Span<const i64> pointers, Span<const i64> columns, Span<const double> values,
                         nb::tuple standard, Span<const double> settings, Span<double> model, Span<i64> clock,
                         Span<const u32> order, Span<const double> labels) {
    Descent descent(settings, model, clock, order, labels);
    Columns seen(standard, descent.padded);
    Outcome outcome;
    {
        nb::gil_scoped_release unlocked;
        require(pointers.size == labels.size + 1 && columns.size == values.size && pointers[0] == 0 &&
                    u64(pointers[labels.size]) == values.size && std::ranges::is_sorted(pointers),
                "bad row pointers");
        require(std::ranges::all_of(columns, [&](i64 column) { return u64(column) < descent.padded; }),
                "no such column");
        SparseRows rows{pointers.data, columns.data, values.data};
        if (seen.scales.size) {
            i64 longest = 0;
            for (size_t i = 0; i < labels.size; ++i)
                longest = std::max(longest, pointers[i + 1] - pointers[i]);
            std::vector<i64> places(seen.shifted.begin(), seen.shifted.end());
            // One more, where a column missing from `shifted` would land.
            places.resize(places.size() + size_t(longest) + 1);
            std::vector<double> cells(places.size());
            outcome = descent.run(StandardSparseRows{rows, seen, places.data(), cells.data()});
        } else {
            outcome = descent.run(rows);
        }
    }
    return nb::make_tuple(outcome.loss, outcome.not_finite);
}

}  // namespace

KERNELS(m) {
    m.def("descend_dense", descend_dense, "held"_a, "decoded"_a, "number"_a, "cols"_a, "standard"_a,
          "settings"_a, "model"_a, "clock"_a, "order"_a, "labels"_a,
          "Returns the sum of the rows' losses, and a row that is not finite or -1.");
    m.def("descend_sparse", descend_sparse, "pointers"_a, "columns"_a, "values"_a, "standard"_a, "settings"_a,
          "model"_a, "clock"_a, "order"_a, "labels"_a, "The same, for rows in CSR.");
}
