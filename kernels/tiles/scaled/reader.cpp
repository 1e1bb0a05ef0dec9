// Reading scaled pages.
#include "tiles/scaled/values.hpp"
#include "tiles/strips.hpp"

namespace {

using namespace scaled;

template <class T>
[[gnu::always_inline]] inline T converted(double value) {
    if constexpr (std::is_floating_point_v<T>) return T(value);
    else return T(std::bit_cast<u64>(value + ROUNDER) - std::bit_cast<u64>(ROUNDER));
}

class Scaled final : public StripReader {
    Bytes meta;
    Head head;
    const u8* columns;
    size_t checked_from = 0, checked_to = 0;  // a read of one cell checks one column
    bool is_expected = false;
    std::unique_ptr<Doubles> room;
    struct Recipes {
        size_t col = 0;
        std::vector<Recipe> all;
    } kept_recipes[2];

    static constexpr size_t ROWS = 64, COLUMNS = 32, PITCH = ROWS + 8;  // that are turned into rows at once

    Column column(size_t j) const { return load<Column>(columns + j * sizeof(Column)); }

    void check_columns(size_t from, size_t to) {
        if (from >= checked_from && to <= checked_to) return;
        constexpr u16 WIDTHS[] = {0b10110, 0b10110, 0b100010000, 0b111};  // a bit for each that a form allows
        for (size_t j = from; j < to; ++j) {
            Column c = column(j);
            require(c.form <= Form::listed && c.width <= 8 && WIDTHS[u8(c.form)] >> c.width & 1 &&
                        c.power <= MAX_POWER && (c.listed || c.form != Form::listed) &&
                        fits(c.offset, c.width * GROUP_ROWS, head.group_bytes) &&
                        fits(c.list, list_room(c) * sizeof(double), meta.size),
                    "bad scaled column");
        }
        checked_from = from, checked_to = to;
    }

    // Part of one row.
    template <class T>
    void decode_row(const u8* group, size_t lane, size_t col, size_t cols, u8* __restrict out) const {
        const u8 *lists = meta.data, *record = columns + col * sizeof(Column);
        for (const u8* end = out + cols * sizeof(T); out < end; out += sizeof(T), record += sizeof(Column)) {
#define FIELD(name) load<decltype(Column::name)>(record + offsetof(Column, name))
            const u8* at = group + FIELD(offset);
            u8 width = FIELD(width);
            u64 code = width == 1   ? at[lane]
                       : width == 2 ? load<u16>(at + 2 * lane)
                       : width == 4 ? load<u32>(at + 4 * lane)
                       : width      ? load<u64>(at + 8 * lane)
                                    : 0;
            double value;
            if (FIELD(form) == Form::floats)
                value = width == 8 ? std::bit_cast<double>(code) : std::bit_cast<float>(u32(code));
            else {
                value = double(i64(code)) * FIELD(step) + FIELD(base);
                if (FIELD(power)) value /= TENS[FIELD(power)];
                if (FIELD(form) == Form::single) value = float(value);
                if (FIELD(
                        listed)) {  // whether this code is cannot be foreseen, so there is no branch on that
                    u64 is = -u64(code < FIELD(listed)),
                        listed = load<u64>(lists + FIELD(list) + (code * sizeof(double) & is));
                    value = std::bit_cast<double>((listed & is) | (std::bit_cast<u64>(value) & ~is));
                }
            }
#undef FIELD
            store(out, converted<T>(value));
        }
    }

    const Recipe* recipes(bool for_product, size_t col, size_t count) {
        Recipes& own = kept_recipes[for_product];
        if (col < own.col || col + count > own.col + own.all.size()) {
            check_columns(col, col + count);
            own.col = col, own.all.clear();
            for (size_t j = col; j < col + count; ++j)
                own.all.emplace_back(column(j), meta.data, for_product);
        }
        return own.all.data() + (col - own.col);
    }

    // Calls f(j, its codes) for `count` columns. With `ahead`, it asks for as many bytes from there on.
    template <class F>
    void each_column(const u8* first, size_t groups, const Recipe* recipes, size_t count, const u8* ahead,
                     F f) const {
        vectorized([=, meta = meta.data, pitch = head.group_bytes] {
            for (size_t j = 0; j < count; ++j) {
                const Column& c = recipes[j].column;
                if (ahead)
                    for (size_t at = c.offset * groups, end = at + c.width * GROUP_ROWS * groups; at < end;
                         at += 64)
                        __builtin_prefetch(ahead + at);
                f(j, Codes{recipes[j], meta, first + c.offset, pitch, groups});
            }
        });
    }

    template <class F>
    void each_column(Window window, F f) {
        size_t groups = groups_of(window.count), cols = window.page->cols;
        const u8 *first = start_of(window), *ahead = first + groups * head.group_bytes;
        require(groups * GROUP_ROWS <= COLUMNS * PITCH, "a window is too tall");
        each_column(first, groups, recipes(true, 0, cols), cols, ahead, f);
    }

    void decode_columns(const u8* first, size_t groups, const Recipe* recipes, Vectors<double> out,
                        const u8* ahead) const {
        each_column(first, groups, recipes, out.count, ahead, [out](size_t j, const Codes& codes) {
            double* to = out[j];
            codes.each_group<false>(
                to, [to](size_t i, Four a, Four b, int) { put_four(to + i, a), put_four(to + i + 4, b); });
        });
    }

    const u8* start_of(Window window) {
        return window.page->bytes.data + window.row / GROUP_ROWS * head.group_bytes;
    }

    double* scratch() {
        if (!room) room = std::make_unique<Doubles>(COLUMNS * PITCH);
        return room->data;
    }

    template <bool MASKED>
    void add_left(Window window, const double* u, const i64* kept, double* partial,
                  bool skips_summed = false) {
        each_column(window, [=, room = scratch()](size_t j, const Codes& codes) {
            if (skips_summed && codes.recipe.sums_codes()) return;
            Four sums[2][2] = {};
            codes.each_group<true>(room, [=, &sums](size_t i, Four a, Four b, int turn) {
                if (MASKED) {
                    a = Four(FourWords(a) & FourWords(four_at(kept + i)));
                    b = Four(FourWords(b) & FourWords(four_at(kept + i + 4)));
                }
                sums[turn][0] += a * four_at(u + i), sums[turn][1] += b * four_at(u + i + 4);
            });
            Four all = (sums[0][0] + sums[0][1]) + (sums[1][0] + sums[1][1]);
            put_four(partial + 4 * j, four_at(partial + 4 * j) + all * codes.recipe.factor);
        });
    }

    template <class T>
    void decode_as(const Page& page, size_t row, size_t rows, size_t col, size_t cols, u8* out,
                   size_t pitch) {
        auto group = [&](size_t i) { return page.bytes.data + i / GROUP_ROWS * head.group_bytes; };
        if (rows < GROUP_ROWS) {
            for (size_t i = 0; i < rows; ++i)
                decode_row<T>(group(row + i), (row + i) % GROUP_ROWS, col, cols, out + i * pitch);
            return;
        }
        const Recipe* own = recipes(false, col, cols);
        size_t height = cols == 1 ? ROWS * COLUMNS / 2 : ROWS;
        for (size_t done = 0, n; done < rows; done += n) {
            size_t skipped = (row + done) % GROUP_ROWS;
            n = std::min(rows - done, height - skipped);
            const u8 *first = group(row + done),
                     *ahead = 2 * cols > page.cols ? group(row + done + n) : nullptr;
            if (std::is_same_v<T, double> && pitch == sizeof(T) && !skipped && n >= GROUP_ROWS) {
                n -= n % GROUP_ROWS;  // one column of doubles needs no turning
                auto* to = reinterpret_cast<double*>(out + done * pitch);
                decode_columns(first, n / GROUP_ROWS, own, {to, 1, n}, ahead);
                continue;
            }
            for (size_t from = 0; from < cols; from += COLUMNS) {
                size_t width = std::min(cols - from, COLUMNS);
                decode_columns(first, groups_of(skipped + n), own + from, {scratch(), width, PITCH}, ahead);
                vectorized([=, values = room->data + skipped, to = out + done * pitch + from * sizeof(T)] {
                    if (pitch == sizeof(T) && width == 1) {
                        for (size_t i = 0; i < n; ++i) store(to + i * sizeof(T), converted<T>(values[i]));
                        return;
                    }
                    size_t i = 0;
                    for (; width >= 4 && i + 4 <= n; i += 4)
                        for (size_t next = 0; next < width; next += 4) {
                            size_t j = std::min(next, width - 4);  // the last four may overlap the others
                            auto turn = turned(values + j * PITCH + i, PITCH * sizeof(double));
#pragma GCC unroll 4
                            for (size_t k = 0; k < 4; ++k)
                                if constexpr (std::is_same_v<T, double>)
                                    put_four(to + (i + k) * pitch + j * sizeof(T), turn[k]);
                                else {
                                    T four[4] = {converted<T>(turn[k][0]), converted<T>(turn[k][1]),
                                                 converted<T>(turn[k][2]), converted<T>(turn[k][3])};
                                    std::memcpy(to + (i + k) * pitch + j * sizeof(T), four, sizeof four);
                                }
                        }
                    for (size_t j = 0; j < width; ++j)
                        for (size_t k = i; k < n; ++k)
                            store(to + k * pitch + j * sizeof(T), converted<T>(values[j * PITCH + k]));
                });
            }
        }
    }

public:
    explicit Scaled(const Tile& tile)
        : meta(tile.meta), head(meta.get<Head>(0)),
          columns(meta.part(sizeof(Head), tile.cols * sizeof(Column)).data) {
        require(size_of(head.number) == tile.item && tile.page_cols == tile.cols, "bad scaled tile");
    }

    void check(const Page& page) override {
        require(page.bytes.size == groups_of(page.rows) * head.group_bytes,
                "a scaled page has the wrong size");
    }

    void expect(const Page& page, size_t row) override {
        auto fetch = [](const u8* from, size_t size) {
            for (size_t at = 0; at < std::min<size_t>(size + 56, 2048); at += 64)
                __builtin_prefetch(from + at);
        };
        if (!is_expected) fetch(columns, page.cols * sizeof(Column)), is_expected = true;
        fetch(page.bytes.data + row / GROUP_ROWS * head.group_bytes, head.group_bytes);
    }

    void decode(const Page& page, size_t row, size_t rows, size_t col, size_t cols, u8* out,
                size_t pitch) override {
        check_columns(col, col + cols);
        if (head.number == Number::f64) decode_as<double>(page, row, rows, col, cols, out, pitch);
        else if (head.number == Number::f32) decode_as<float>(page, row, rows, col, cols, out, pitch);
        else if (size_t item = size_of(head.number); item == 8)
            decode_as<u64>(page, row, rows, col, cols, out, pitch);
        else if (item == 4) decode_as<u32>(page, row, rows, col, cols, out, pitch);
        else if (item == 2) decode_as<u16>(page, row, rows, col, cols, out, pitch);
        else decode_as<u8>(page, row, rows, col, cols, out, pitch);
    }

    StripReader* strips(Number number) override { return number == head.number ? this : nullptr; }

    void strip(Window window, Vectors<double> out, double* factors) override {
        const Recipe* own = recipes(factors, 0, out.count);
        for (size_t j = 0; factors && j < out.count; ++j) factors[j] = own[j].factor;
        const u8* first = start_of(window);
        decode_columns(first, groups_of(window.count), own, out,
                       first + groups_of(window.count) * head.group_bytes);
    }

    void right(Window window, const double* v, double* out) override {
        each_column(window, [=, room = scratch()](size_t j, const Codes& codes) {
            codes.each_group<true>(room,
                                   [=, weight = v[j] * codes.recipe.factor](size_t i, Four a, Four b, int) {
                                       put_four(out + i, four_at(out + i) + a * weight),
                                           put_four(out + i + 4, four_at(out + i + 4) + b * weight);
                                   });
        });
    }

    void left(Window window, const double* u, const i64* kept, double* partial) override {
        if (kept) add_left<true>(window, u, kept, partial);
        else add_left<false>(window, u, kept, partial);
    }

    void sums(Window window, const std::int8_t* kept, size_t count, double* partial) override {
        static const std::vector<double> ones(Window::MOST_ROWS, 1);
        alignas(32) std::int16_t twos[Window::MOST_ROWS];
        alignas(32) std::int32_t fours[Window::MOST_ROWS];
        alignas(32) i64 eights[Window::MOST_ROWS];
        size_t cols = window.page->cols, widths = 0;  // of the masks that are needed
        for (const Recipe& own : std::span(recipes(true, 0, cols), cols))
            widths |= own.sums_codes() ? own.column.width : 8;
        vectorized([&, kept, widths, padded = groups_of(window.count) * GROUP_ROWS] {
            if (widths & 2) std::copy_n(kept, padded, twos);
            if (widths & 4) std::copy_n(kept, padded, fours);
            if (widths & 8) std::copy_n(kept, padded, eights);
        });
        each_column(window, [&, kept, count, partial](size_t j, const Codes& codes) {
            if (!codes.recipe.sums_codes()) return;
            size_t width = codes.recipe.column.width;
            partial[4 * j] += codes.recipe.factor * (width == 1   ? codes.sum<u8>(kept, count)
                                                     : width == 2 ? codes.sum<u16>(twos, count)
                                                                  : codes.sum<u32>(fours, count));
        });
        if (widths & 8) add_left<true>(window, ones.data(), eights, partial, true);
    }
};

const bool added = Readers<DenseReader>::add<Scaled>(ID);

}  // namespace
