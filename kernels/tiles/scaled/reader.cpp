// Reading scaled pages. Every value is worked out as a double, which holds it exactly.
#include "tiles/doubles.hpp"
#include "tiles/scaled/meta.hpp"
#include "tiles/strips.hpp"

namespace {

using namespace scaled;

// Division by a constant with few bits is exactly fma(n, high, n * low): Brisebarre, Muller and Raina,
// "Accelerating correctly rounded floating-point division when the divisor is known in advance".
struct Inverse {
    double high, low;
};
const std::array<Inverse, MAX_POWER + 1> INVERSES = [] {
    std::array<Inverse, MAX_POWER + 1> inverses;
    for (int k = 0; k <= MAX_POWER; ++k)
        inverses[k] = {1 / TENS[k], std::fma(-TENS[k], 1 / TENS[k], 1) / TENS[k]};
    return inverses;
}();

bool has_fma() {
#ifdef __FP_FAST_FMA
    return true;
#else
    return active_isa != Isa::portable;
#endif
}

// Four codes, each laid in the mantissa of its lane of `OFFSETS`, which needs no conversion.
template <class C>
constexpr Four OFFSETS =
    sizeof(C) == 1 ? Four{0x1p52, 0x1p44, 0x1p36, 0x1p28} : Four{0x1p52, 0x1p52, 0x1p52, 0x1p52};

template <class C>
[[gnu::always_inline]] inline Four offset_codes(const u8* at) {
    if constexpr (sizeof(C) == 1) {
        typedef u32 Halves __attribute__((vector_size(32)));
        FourWords codes = FourWords(Halves{} + load<u32>(at)) & FourWords{0xff, 0xff00, 0xff0000, 0xff000000};
        return Four(codes | FourWords(OFFSETS<C>));
    } else {
        constexpr size_t W = sizeof(C);
        FourWords codes{load<C>(at), load<C>(at + W), load<C>(at + 2 * W), load<C>(at + 3 * W)};
        return Four(codes | FourWords(OFFSETS<C>));
    }
}

// One column of some groups.
struct Codes {
    Column column;
    const u8 *list, *first;
    size_t pitch, groups;

    template <class F>
    [[gnu::always_inline]] void each_four(size_t width, double* out, F&& values) const {
        const u8* at = first;
        for (double* end = out + groups * GROUP_ROWS; out < end; out += GROUP_ROWS, at += pitch)
            put_four(out, values(at)), put_four(out + 4, values(at + 4 * width));
    }
    [[gnu::always_inline]] double listed(size_t code) const {
        return load<double>(list + code * sizeof(double));
    }

    template <class C>
    [[gnu::always_inline]] void look_up(double* out) const {
        size_t last = column.listed - 1;
        const u8* at = first;
        for (double* end = out + groups * GROUP_ROWS; out < end; out += GROUP_ROWS, at += pitch)
#pragma GCC unroll 8
            for (size_t i = 0; i < GROUP_ROWS; ++i)
                out[i] = listed(std::min<size_t>(load<C>(at + i * sizeof(C)), last));
    }

    // `value` of offset codes, or the list's. Its first entry is blended in, and the others are looked for.
    template <class C, class F>
    [[gnu::always_inline]] void with_list(double* out, F&& value) const {
        if (!column.listed)
            return each_four(sizeof(C), out, [&](const u8* at) { return value(offset_codes<C>(at)); });
        Four commonest = four_of(listed(0)), limit = OFFSETS<C> + double(column.listed);
        if (column.listed == 1)
            return each_four(sizeof(C), out, [&](const u8* at) {
                Four codes = offset_codes<C>(at);
                return codes == OFFSETS<C> ? commonest : value(codes);
            });
        FourWords rare = {};
        each_four(sizeof(C), out, [&](const u8* at) {
            Four codes = offset_codes<C>(at);
            rare |= (codes < limit) ^ (codes == OFFSETS<C>);
            return codes == OFFSETS<C> ? commonest : value(codes);
        });
        if (!(rare[0] | rare[1] | rare[2] | rare[3])) return;
        for (size_t g = 0; g < groups; ++g)
            for (size_t i = 0; i < GROUP_ROWS; ++i)
                if (C code = load<C>(first + g * pitch + i * sizeof(C)); u32(code - 1) < column.listed - 1)
                    out[g * GROUP_ROWS + i] = listed(code);
    }

    template <class C>
    [[gnu::always_inline]] void decimals(double* out, bool fused) const {
        double base = column.base, step = column.step, ten = TENS[column.power];
        auto [high, low] = INVERSES[column.power];
        Four shift = base - OFFSETS<C>;
        auto whole = [=](Four codes) { return (codes - OFFSETS<C>)*step + base; };
        auto divided = [high = high, low = low](Four n) {
            Four rest = n * low, quotient;
            for (int l = 0; l < 4; ++l) quotient[l] = __builtin_fma(n[l], high, rest[l]);
            return quotient;
        };
        if (column.form == Form::single || !fused) {
            typedef float Floats __attribute__((vector_size(16)));
            with_list<C>(out, [=, single = column.form == Form::single](Four codes) {
                Four v = fused ? divided(whole(codes)) : whole(codes) / ten;
                return single ? __builtin_convertvector(__builtin_convertvector(v, Floats), Four) : v;
            });
        } else if (step == 1 && !column.power) with_list<C>(out, [=](Four codes) { return codes + shift; });
        else if (step == 1) with_list<C>(out, [=](Four codes) { return divided(codes + shift); });
        else with_list<C>(out, [=](Four codes) { return divided(whole(codes)); });
    }

    [[gnu::always_inline]] void decode(double* out, bool fused) const {
        if (column.form == Form::floats) {
            if (column.width == 8) return each_four(8, out, [](const u8* at) { return four_at(at); });
            return each_four(4, out, [](const u8* at) {
                return Four{load<float>(at), load<float>(at + 4), load<float>(at + 8), load<float>(at + 12)};
            });
        }
        if (column.form == Form::listed) {
            if (column.width == 1) return look_up<u8>(out);
            if (column.width == 2) return look_up<u16>(out);
            return each_four(0, out, [v = four_of(listed(0))](const u8*) { return v; });
        }
        if (column.width == 1) decimals<u8>(out, fused);
        else if (column.width == 2) decimals<u16>(out, fused);
        else decimals<u32>(out, fused);
    }
};

template <class T>
[[gnu::always_inline]] inline T converted(double value) {
    if constexpr (std::is_floating_point_v<T>) return T(value);
    else return T(std::bit_cast<u64>(value + ROUNDER) - std::bit_cast<u64>(ROUNDER));
}

class Scaled final : public DenseReader {
    Bytes meta;
    Head head;
    const u8* columns;
    size_t checked_from = 0, checked_to = 0;  // a read of one cell checks one column
    std::unique_ptr<Doubles> room;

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
                        fits(c.list, c.listed * sizeof(double), meta.size),
                    "bad scaled column");
        }
        checked_from = from, checked_to = to;
    }

    [[gnu::always_inline]] double value(const u8* group, size_t lane, size_t j) const {
        Column c = column(j);
        const u8* at = group + c.offset + lane * c.width;
        if (c.form == Form::floats) return c.width == 8 ? load<double>(at) : load<float>(at);
        u32 code = c.width == 1 ? *at : c.width == 2 ? load<u16>(at) : c.width ? load<u32>(at) : 0;
        if (c.form == Form::listed) code = std::min(code, c.listed - 1);
        if (code < c.listed) return load<double>(meta.data + c.list + code * sizeof(double));
        double found = code * c.step + c.base;
        if (c.power) found /= TENS[c.power];
        return c.form == Form::single ? float(found) : found;
    }

    // With `ahead`, it also asks for as many bytes as it decodes, from there on.
    void decode_columns(const u8* first, size_t groups, size_t col, Vectors<double> out,
                        const u8* ahead) const {
        vectorized([=, fused = has_fma(), columns = columns, meta = meta.data, pitch = head.group_bytes] {
            for (size_t j = 0; j < out.count; ++j) {
                Column c = load<Column>(columns + (col + j) * sizeof(Column));
                if (ahead)
                    for (size_t at = c.offset * groups, end = at + c.width * GROUP_ROWS * groups; at < end;
                         at += 64)
                        __builtin_prefetch(ahead + at);
                Codes{c, meta + c.list, first + c.offset, pitch, groups}.decode(out[j], fused);
            }
        });
    }

    template <class T>
    void decode_as(const Page& page, size_t row, size_t rows, size_t col, size_t cols, u8* out,
                   size_t pitch) {
        auto group = [&](size_t i) { return page.bytes.data + i / GROUP_ROWS * head.group_bytes; };
        if (rows < GROUP_ROWS) {
            for (size_t i = 0; i < rows; ++i)
                for (size_t j = 0; j < cols; ++j)
                    store(out + i * pitch + j * sizeof(T),
                          converted<T>(value(group(row + i), (row + i) % GROUP_ROWS, col + j)));
            return;
        }
        if (!room) room = std::make_unique<Doubles>(COLUMNS * PITCH);
        size_t height = cols == 1 ? ROWS * COLUMNS / 2 : ROWS;
        for (size_t done = 0, n; done < rows; done += n) {
            size_t skipped = (row + done) % GROUP_ROWS;
            n = std::min(rows - done, height - skipped);
            const u8 *first = group(row + done),
                     *ahead = 2 * cols > page.cols ? group(row + done + n) : nullptr;
            for (size_t from = 0; from < cols; from += COLUMNS) {
                size_t width = std::min(cols - from, COLUMNS);
                decode_columns(first, groups_of(skipped + n), col + from, {room->data, width, PITCH}, ahead);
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
        require(size_of(head.number) == tile.item && tile.item > 1 && tile.page_cols == tile.cols,
                "bad scaled tile");
    }

    void check(const Page& page) override {
        require(page.bytes.size == groups_of(page.rows) * head.group_bytes,
                "a scaled page has the wrong size");
    }

    void expect(const Page& page, size_t row) override {
        const u8* group = page.bytes.data + row / GROUP_ROWS * head.group_bytes;
        for (size_t at = 0; at < std::min<size_t>(head.group_bytes + 56, 2048); at += 64)
            __builtin_prefetch(group + at);
    }

    void decode(const Page& page, size_t row, size_t rows, size_t col, size_t cols, u8* out,
                size_t pitch) override {
        check_columns(col, col + cols);
        if (head.number == Number::f64) decode_as<double>(page, row, rows, col, cols, out, pitch);
        else if (head.number == Number::f32) decode_as<float>(page, row, rows, col, cols, out, pitch);
        else if (size_t item = size_of(head.number); item == 8)
            decode_as<u64>(page, row, rows, col, cols, out, pitch);
        else if (item == 4) decode_as<u32>(page, row, rows, col, cols, out, pitch);
        else decode_as<u16>(page, row, rows, col, cols, out, pitch);
    }

    bool has_strips(Number number) const override { return number == head.number; }

    void strip(const Page& page, size_t row, size_t rows, Vectors<double> out) override {
        check_columns(0, out.count);
        const u8* first = page.bytes.data + row / GROUP_ROWS * head.group_bytes;
        decode_columns(first, groups_of(rows), 0, out, first + groups_of(rows) * head.group_bytes);
    }

    bool multiply(const Product& product) override {
        return has_strips(product.number) && (strips::multiply(*this, product), true);
    }
    bool extremes(const Extremes& wanted) override {
        return has_strips(wanted.number) && (strips::extremes(*this, wanted), true);
    }
    bool moments(const Moments& wanted) override {
        return has_strips(wanted.number) && (strips::moments(*this, wanted), true);
    }
};

const bool added = Readers<DenseReader>::add<Scaled>(ID);

}  // namespace
