// Cuts selected rows into windows, and decodes each window into a strip for the operators in strips.cpp.
#pragma once

#include <numeric>

#include "tiles/doubles.hpp"
#include "tiles/strips.hpp"

namespace strips {

// Rows that the loops take at once. A strip is padded with zeros to whole blocks.
constexpr size_t BLOCK = 32;
constexpr size_t MOST_ROWS = 256, CACHED_CELLS = 8192;
constexpr size_t TALL_ROWS = Window::MOST_ROWS, CACHED_BYTES = 12 << 10;

// Row i of `count` belongs at place(i) of the vectors along the rows.
struct Strip {
    double* data;
    size_t pitch, cols, count, padded, at;
    const size_t* places;  // null if they are consecutive from `at`

    double* operator[](size_t j) const { return data + j * pitch; }
    size_t place(size_t i) const { return places ? places[i] : at + i; }

    // Copies its rows' entries of a vector, and pads them.
    template <class T>
    [[gnu::always_inline]] void take(const T* __restrict vector, double* __restrict to) const {
        for (size_t i = 0; i < count; ++i) to[i] = vector[place(i)];
        for (size_t i = count; i < padded; ++i) to[i] = 0;
    }

    // to = strip @ v
    [[gnu::always_inline]] void right(const double* v, double* to) const {
        for (size_t i = 0; i < padded; i += BLOCK) {
            Four sums[BLOCK / 4] = {};
            const double* column = data + i;
            for (size_t j = 0; j < cols; ++j, column += pitch)
#pragma GCC unroll 8
                for (size_t k = 0; k < BLOCK / 4; ++k) sums[k] += four_at(column + 4 * k) * v[j];
#pragma GCC unroll 8
            for (size_t k = 0; k < BLOCK / 4; ++k) put_four(to + i + 4 * k, sums[k]);
        }
    }

    // Adds u @ strip to four partial sums for each column.
    [[gnu::always_inline]] void left(const double* u, double* partial) const {
        auto some = [&]<size_t N>(size_t j) {
            Four sums[N][2] = {};
            for (size_t i = 0; i < padded; i += 8)
#pragma GCC unroll 2
                for (size_t k = 0; k < 2; ++k) {
                    Four weights = four_at(u + i + 4 * k);
#pragma GCC unroll 4
                    for (size_t c = 0; c < N; ++c)
                        sums[c][k] += weights * four_at((*this)[j + c] + i + 4 * k);
                }
#pragma GCC unroll 4
            for (size_t c = 0; c < N; ++c)
                put_four(partial + 4 * (j + c), four_at(partial + 4 * (j + c)) + (sums[c][0] + sums[c][1]));
        };
        size_t j = 0;
        for (; j + 4 <= cols; j += 4) some.template operator()<4>(j);
        if (j + 2 <= cols) some.template operator()<2>(j), j += 2;
        if (j < cols) some.template operator()<1>(j);
    }
};

constexpr size_t NONE = ~size_t(0);

inline size_t width_of(std::span<const Rows> rows) { return rows.empty() ? 1 : rows[0].page.cols; }

// Of a window that is never stored: its codes must stay in the first-level cache while each column is taken.
inline size_t tall(std::span<const Rows> rows) {
    size_t row_bytes = rows.empty() ? 1 : rows[0].page.bytes.size / rows[0].page.rows + 1;
    return std::clamp<size_t>(std::bit_floor(CACHED_BYTES / row_bytes), 2 * BLOCK, TALL_ROWS);
}

// Cuts rows into windows. One may take in rows that were not selected, whose place is NONE.
class Windows {
    std::span<const Rows> rows;
    size_t cols, height, done = 0;  // of the first of `rows`
    bool lists_places;
    struct Stretch {
        u32 start, count;  // in the window
        size_t at;
    } stretches[TALL_ROWS];
    size_t stretch_count = 0;

public:
    Window window;
    size_t at;  // the place of its first row, if it has no gaps
    bool has_gaps;
    size_t places[TALL_ROWS];

    // Without `lists_places`, a window with gaps tells of its rows only through `each_stretch`.
    Windows(std::span<const Rows> rows, size_t height, bool lists_places = true)
        : rows(rows), cols(width_of(rows)), height(height), lists_places(lists_places) {}

    // Calls f(first row in the window, count, its place) for each stretch of selected rows.
    template <class F>
    [[gnu::always_inline]] void each_stretch(F&& f) const {
        for (size_t k = 0; k < stretch_count; ++k)
            f(size_t(stretches[k].start), size_t(stretches[k].count), stretches[k].at);
    }

    size_t place(size_t i) const { return i >= window.count ? NONE : has_gaps ? places[i] : at + i; }
    size_t padded() const { return (window.count + 7) / 8 * 8; }
    bool is_whole() const { return !has_gaps && window.count == padded(); }

    bool next() {
        if (rows.empty()) return false;
        const Page& page = rows[0].page;
        require(page.cols == cols, "a page cuts its rows");
        size_t first = (rows[0].row + done) / 8 * 8, end = first, limit = first + height;
        at = rows[0].at + done, has_gaps = false, stretch_count = 0;
        do {
            size_t from = rows[0].row + done, to = std::min(rows[0].row + rows[0].count, limit);
            has_gaps |= from != first;
            stretches[stretch_count++] = {u32(from - first), u32(to - from), rows[0].at + done};
            end = to, done = to - rows[0].row;
            if (done == rows[0].count) rows = rows.subspan(1), done = 0;
        } while (!done && !rows.empty() && rows[0].page.row == page.row && rows[0].row >= end &&
                 rows[0].row < limit);
        window = {&page, first, end - first};
        if (has_gaps && lists_places) {
            std::fill_n(places, window.count, NONE);
            each_stretch([&](size_t start, size_t count, size_t at) {
                std::iota(places + start, places + start + count, at);
            });
        }
        return true;
    }
};

// Decodes each window into a strip, whose last rows then fill its gaps.
class Cutter {
    DenseReader& reader;
    Number number;
    size_t height;
    Windows windows;
    Doubles room;
    std::vector<u8> decoded;

    void turn(const Page& page, size_t first, size_t count) {
        size_t cols = strip.cols, pitch = cols * size_of(number);
        decoded.resize(height * pitch);
        reader.decode(page, first, count, 0, cols, decoded.data(), pitch);
        with_cell(number, [&]<class T>(T) {
            vectorized([=, to = strip, from = decoded.data()] {
                size_t j = 0;
                if constexpr (std::is_same_v<T, double>)
                    for (; j + 4 <= cols; j += 4)
                        for (size_t i = 0; i < count; i += 4) {
                            auto columns = turned(from + i * pitch + j * sizeof(T), pitch);
                            for (size_t k = 0; k < 4; ++k) put_four(to[j + k] + i, columns[k]);
                        }
                for (; j < cols; ++j)
                    for (size_t i = 0; i < count; ++i) to[j][i] = load<T>(from + i * pitch + j * sizeof(T));
            });
        });
    }

    void close_gaps() {
        size_t count = strip.count, *places = windows.places;
        for (size_t i = 0; i < count; ++i) {
            if (places[i] != NONE) continue;
            places[i] = places[--count];
            for (size_t j = 0; j < strip.cols; ++j) strip[j][i] = strip[j][count];
            while (count > i && places[count - 1] == NONE) --count;
        }
        strip.count = count;
    }

public:
    Strip strip{};
    std::vector<double> factors;

    Cutter(DenseReader& reader, Number number, std::span<const Rows> rows, size_t least_rows = 2 * BLOCK)
        : reader(reader), number(number),
          height(std::clamp(CACHED_CELLS / width_of(rows) / BLOCK * BLOCK, least_rows, MOST_ROWS)),
          windows(rows, height),
          room((height + 8) * (width_of(rows) + 3)) {  // the Gram loop reads a few columns of zeros
        strip.data = room.data, strip.pitch = height + 8, strip.cols = width_of(rows);
        factors.assign(strip.cols, 1);
    }

    // For operators that are linear in each column, which then apply `factors` themselves.
    bool next_factored() { return next(factors.data()); }

    bool next(double* factors = nullptr) {
        if (!windows.next()) return false;
        Window window = windows.window;
        strip.count = window.count, strip.at = windows.at,
        strip.places = windows.has_gaps ? windows.places : nullptr;
        if (StripReader* own = reader.strips(number))
            own->strip(window, {strip.data, strip.cols, strip.pitch}, factors);
        else turn(*window.page, window.row, window.count);
        if (strip.places) close_gaps();
        strip.padded = (strip.count + BLOCK - 1) / BLOCK * BLOCK;
        for (size_t j = 0; j < strip.cols && strip.count < strip.padded; ++j)
            std::fill(strip[j] + strip.count, strip[j] + strip.padded, 0);
        return true;
    }
};

}  // namespace strips
