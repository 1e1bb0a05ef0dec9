// The least value, the greatest and the count of NaN in each column of a tile, and in each zone of its rows.
// Values are compared as signed integer keys, so one loop for each width serves every ordered dtype.
#include <limits>

#include "dispatch.hpp"
#include "tiles/numbers.hpp"

namespace {

constexpr size_t AHEAD_BYTES = 8192;
constexpr size_t LANE_BYTES = 256;  // narrow rows are taken several at a time, to fill the vectors

// `fold` turns sign and magnitude into two's complement, and `flip` makes an unsigned number signed.
// Keys outside [low, high] are NaN.
template <class T>
struct Order {
    T fold, flip, low, high;
    T key(T bits) const { return bits ^ (T(bits >> (8 * sizeof(T) - 1)) & fold) ^ flip; }
    T bits(T key) const { return key ^ (T(key >> (8 * sizeof(T) - 1)) & fold) ^ flip; }
};

// Keys and counts, side by side. Where there is no number, the least is above the greatest.
template <class T>
struct Figures {
    static constexpr T TOP = std::numeric_limits<T>::max(), BOTTOM = std::numeric_limits<T>::min();
    std::vector<T> least, greatest;
    std::vector<u32> nans;

    void reset(size_t count) {
        least.assign(count, TOP);
        greatest.assign(count, BOTTOM);
        nans.assign(count, 0);
    }
    void merge(size_t at, const Figures& other, size_t from, size_t count) {
        T* __restrict lo = least.data() + at, * __restrict hi = greatest.data() + at;
        u32* __restrict counts = nans.data() + at;
        const T *own_lo = other.least.data() + from, *own_hi = other.greatest.data() + from;
        const u32* own_counts = other.nans.data() + from;
        auto loop = [=] {
            for (size_t j = 0; j < count; ++j) lo[j] = std::min(lo[j], own_lo[j]);
            for (size_t j = 0; j < count; ++j) hi[j] = std::max(hi[j], own_hi[j]);
            for (size_t j = 0; j < count; ++j) counts[j] += own_counts[j];
        };
        count < 8 ? loop() : vectorized(loop);
    }
};

// Calls add(a cell of the first row, its lane) for each lane of `ROWS` rows, `times` over. Rows that advance
// side by side defeat the processor's own prefetching, and a burst of hints stalls it, so they are spread
// out.
template <class T, size_t ROWS, class F>
[[gnu::always_inline]] inline void each_lane(const u8* cells, size_t times, size_t width, F add) {
    constexpr size_t LINE = 64 / sizeof(T);
    for (size_t i = 0; i < times; ++i, cells += ROWS * width * sizeof(T)) {
        size_t start = 0;
        for (; ROWS > 1 && start + LINE <= width; start += LINE) {
            for (size_t r = 0; r < ROWS; ++r)
                __builtin_prefetch(cells + AHEAD_BYTES + (start * ROWS + r * LINE) * sizeof(T));
#pragma GCC unroll 1
#pragma GCC ivdep
            for (size_t j = 0; j < LINE; ++j) add(cells + (start + j) * sizeof(T), start + j);
        }
#pragma GCC ivdep
        for (size_t j = start; j < width; ++j) add(cells + j * sizeof(T), j);
    }
}

// Unless `CAREFUL`, NaN counts as a number beyond the others.
template <class T, bool CAREFUL, size_t ROWS>
void add_rows(const u8* cells, size_t times, size_t width, Order<T> order, Figures<T>& to) {
    T *least = to.least.data(), *greatest = to.greatest.data();
    u32* nans = to.nans.data();
    vectorized([=] {
        each_lane<T, ROWS>(cells, times, width, [=](const u8* cell, size_t j) {
            T lo = least[j], hi = greatest[j], count = 0;
            for (size_t r = 0; r < ROWS; ++r) {
                T key = order.key(load<T>(cell + r * width * sizeof(T)));
                T nan = CAREFUL ? -T((key < order.low) | (key > order.high)) : 0;
                lo = std::min<T>(lo, (key & ~nan) | (Figures<T>::TOP & nan));
                hi = std::max<T>(hi, (key & ~nan) | (Figures<T>::BOTTOM & nan));
                count -= nan;
            }
            least[j] = lo;
            greatest[j] = hi;
            if (CAREFUL) nans[j] += u32(count);
        });
    });
}

template <class T>
class Survey {
public:
    Survey(Order<T> order, size_t cols)
        : order_(order), cols_(cols), width_(cols * std::max<size_t>(LANE_BYTES / sizeof(T) / cols, 1)) {}

    // Merges some rows into `cols` figures.
    void add(const u8* cells, size_t rows, Figures<T>& to, size_t at) {
        if (!careful_) {
            scan<false>(cells, rows * cols_);
            const T *least = lanes_.least.data(), *greatest = lanes_.greatest.data();
            bool* found = &careful_;
            vectorized([=, order = order_, width = width_] {
                T nan = 0;
                for (size_t j = 0; j < width; ++j) nan |= (least[j] < order.low) | (greatest[j] > order.high);
                *found = nan;
            });
        }
        if (careful_) scan<true>(cells, rows * cols_);
        for (size_t j = 0; j < width_; j += cols_) to.merge(at, lanes_, j, cols_);
    }

private:
    template <bool CAREFUL>
    void scan(const u8* cells, size_t count) {
        lanes_.reset(width_);
        size_t rows = count / width_, pitch = width_ * sizeof(T);
        add_rows<T, CAREFUL, 4>(cells, rows / 4, width_, order_, lanes_);
        add_rows<T, CAREFUL, 1>(cells + rows / 4 * 4 * pitch, rows % 4, width_, order_, lanes_);
        add_rows<T, CAREFUL, 1>(cells + rows * pitch, 1, count % width_, order_, lanes_);
    }

    Order<T> order_;
    size_t cols_, width_;
    Figures<T> lanes_;
    bool careful_ = false;  // once a NaN has been met
};

// How well each column's zones tell its rows apart. Half is the share of far zones with no value in common,
// and half is for a sorted column.
template <class T>
void score(const Figures<T>& found, size_t zones, size_t cols, float* scores) {
    std::vector<u32> counts(3 * cols);
    u32 *apart = counts.data(), *falls = apart + cols, *rises = falls + cols;
    const T *lo = found.least.data(), *hi = found.greatest.data();
    size_t far = std::max<size_t>(zones * 3 / 8, 1);
    vectorized([=] {
        for (size_t z = 0; z + 1 < zones; ++z) {
            size_t own = z * cols, next = own + cols, other = (z + far) % zones * cols;
#pragma GCC ivdep
            for (size_t j = 0; j < cols; ++j) {
                apart[j] += (hi[own + j] < lo[other + j]) | (hi[other + j] < lo[own + j]);
                falls[j] += hi[own + j] > lo[next + j];
                rises[j] += lo[own + j] < hi[next + j];
            }
        }
    });
    for (size_t j = 0; j < cols; ++j)
        scores[j] = zones < 2 ? 0 : (float(apart[j]) / (zones - 1) + (!falls[j] != !rises[j])) / 2;
}

struct Outputs {
    u8 *least, *greatest;
    u32* nans;
    float* scores;
};

template <class T>
void survey(const u8* cells, size_t rows, size_t cols, bool by_column, size_t zone_rows, const i64* given,
            Outputs out) {
    Order<T> order{T(given[0]), T(given[1]), T(given[2]), T(given[3])};
    size_t zones = (rows - 1) / zone_rows + 1, across = by_column ? 1 : cols, count = (zones + 1) * cols + 1;
    Figures<T> found;
    found.reset(count);
    Survey<T> own(order, across);
    for (size_t j = 0; j < cols; j += across)
        for (size_t z = 0; z < zones; ++z)
            own.add(cells + (j * rows + z * zone_rows * across) * sizeof(T),
                    std::min(zone_rows, rows - z * zone_rows), found, z * cols + j);
    for (size_t z = 0; z < zones; ++z) found.merge(zones * cols, found, z * cols, cols);
    for (size_t j = 0; j < cols; ++j) found.merge(count - 1, found, zones * cols + j, 1);
    score(found, zones, cols, out.scores);
    const T *least = found.least.data(), *greatest = found.greatest.data();
    vectorized([=] {
        T nan = order.bits(order.fold ? Figures<T>::TOP : Figures<T>::BOTTOM);
#pragma GCC ivdep
        for (size_t i = 0; i < count; ++i) {
            bool none = least[i] > greatest[i];
            store<T>(out.least + i * sizeof(T), none ? nan : order.bits(least[i]));
            store<T>(out.greatest + i * sizeof(T), none ? nan : order.bits(greatest[i]));
        }
    });
    std::copy(found.nans.begin(), found.nans.end(), out.nans);
}

}  // namespace

KERNELS(m) {
    // The outputs have a row for each zone, a row for all of them, and then one figure for the whole tile.
    m.def(
        "survey_zones",
        [](Span<const u8> values, size_t item, size_t cols, bool by_column, size_t zone_rows,
           Span<const i64> order, Span<u8> least, Span<u8> greatest, Span<u32> nans, Span<float> scores) {
            require(item && item <= 8 && !(item & (item - 1)) && order.size == 4, "not an ordered type");
            require(cols && cols == scores.size && zone_rows, "no zones");
            require(values.size && values.size % (cols * item) == 0, "not whole rows");
            size_t rows = values.size / item / cols, count = ((rows - 1) / zone_rows + 2) * cols + 1;
            require(nans.size == count && least.size == count * item && greatest.size == count * item,
                    "the outputs do not fit the zones");
            nb::gil_scoped_release unlocked;
            auto run = item == 1   ? survey<std::int8_t>
                       : item == 2 ? survey<std::int16_t>
                       : item == 4 ? survey<std::int32_t>
                                   : survey<i64>;
            run(values.data, rows, cols, by_column, zone_rows, order.data,
                {least.data, greatest.data, nans.data, scores.data});
        },
        "values"_a, "item"_a, "cols"_a, "by_column"_a, "zone_rows"_a, "order"_a, "least"_a, "greatest"_a,
        "nans"_a, "scores"_a);
}
