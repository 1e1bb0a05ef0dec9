// The values of one scaled column, four at a time. Each is worked out as a double, which holds it exactly.
#pragma once

#include "tiles/doubles.hpp"
#include "tiles/scaled/meta.hpp"
#include "tiles/strips.hpp"

namespace scaled {

// Division by a constant with few bits is exactly fma(n, high, n * low): Brisebarre, Muller and Raina,
// "Accelerating correctly rounded floating-point division when the divisor is known in advance".
struct Inverse {
    double high, low;
};
inline const std::array<Inverse, MAX_POWER + 1> INVERSES = [] {
    std::array<Inverse, MAX_POWER + 1> inverses;
    for (int k = 0; k <= MAX_POWER; ++k)
        inverses[k] = {1 / TENS[k], std::fma(-TENS[k], 1 / TENS[k], 1) / TENS[k]};
    return inverses;
}();

inline bool has_fma() {
#ifdef __FP_FAST_FMA
    return true;
#else
    return active_isa != Isa::portable;
#endif
}

// Four codes, each laid in the mantissa of its lane of `offsets`, which needs no conversion. With these
// offsets a code's unit is 1, and with a power of two times them it is that power.
template <class C>
constexpr Four OFFSETS =
    sizeof(C) == 1 ? Four{0x1p52, 0x1p44, 0x1p36, 0x1p28} : Four{0x1p52, 0x1p52, 0x1p52, 0x1p52};

template <class C>
[[gnu::always_inline]] inline Four offset_codes(const u8* at, Four offsets) {
    if constexpr (sizeof(C) == 1) {
        typedef u32 Halves __attribute__((vector_size(32)));
        FourWords codes = FourWords(Halves{} + load<u32>(at)) & FourWords{0xff, 0xff00, 0xff0000, 0xff000000};
        return Four(codes | FourWords(offsets));
    } else {
        constexpr size_t W = sizeof(C);
        FourWords codes{load<C>(at), load<C>(at + W), load<C>(at + 2 * W), load<C>(at + 3 * W)};
        return Four(codes | FourWords(offsets));
    }
}

// How a column is decoded. Each value is `factor` times what the loop gives.
//
// A product spares the division by a power of ten, by moving it into the factor. A power of two stays with
// the values, so the factor is near 1 and nothing overflows that would not anyway. Integers stay exact.
struct Recipe {
    enum Kind : u8 { shifted, stepped, divided, unusual, listed, floats };
    Kind kind;
    Column column;
    double unit = 1, factor = 1;
    double base, step;  // in that unit

    Recipe(const Column& c, const u8* meta, bool for_product) : column(c), base(c.base), step(c.step) {
        bool is_plain = c.form == Form::decimal && c.listed <= 1;
        if (c.form >= Form::floats) kind = c.form == Form::floats ? floats : listed;
        else if (is_plain && !c.power) kind = step == 1 ? shifted : stepped;
        else kind = is_plain && has_fma() ? divided : unusual;
        if (!for_product || !is_plain || kind == shifted ||
            (c.listed && std::isfinite(load<double>(meta + c.list))))
            return;
        bool is_multiple = std::fmod(base, step) == 0;
        double scale = (is_multiple ? step : 1) / TENS[c.power];
        unit = std::bit_cast<double>(std::bit_cast<u64>(scale) & u64(0x7ff) << 52), factor = scale / unit;
        kind = is_multiple ? shifted : stepped;
        base = (is_multiple ? base / step : base) * unit;
    }

    double code_unit() const { return kind == stepped ? unit * step : unit; }

    // Whether a window's sum follows exactly from that of its codes.
    bool sums_codes() const {
        double most = std::abs(base) + std::abs(code_unit()) * double(u64(1) << 8 * (column.width & 7));
        return kind <= stepped && most * Window::MOST_ROWS < 0x1p53 * unit;
    }
};

// One column of some groups.
struct Codes {
    const Recipe& recipe;
    const u8 *meta, *first;
    size_t pitch, groups;

    // Calls f(i, the values of rows i to i + 3, those of the next four, 0 or 1 by turns) for each group.
    // Unusual columns are first decoded into `room`.
    template <bool FOR_PRODUCT, class F>
    [[gnu::always_inline]] void each_group(double* room, F f) const {
        const u8* start = first;
        size_t stride = pitch, width = recipe.column.width;
        // The loop has copies of all that it reads, or each store would make it read them again.
        auto run = [&](size_t width, auto values) __attribute__((always_inline)) {
            const u8* at = start;
            F own = f;
            size_t i = 0, end = groups * GROUP_ROWS, step = stride;
            for (; i + GROUP_ROWS < end; i += 2 * GROUP_ROWS, at += 2 * step) {
                own(i, values(at), values(at + 4 * width), 0);
                own(i + GROUP_ROWS, values(at + step), values(at + step + 4 * width), 1);
            }
            if (i < end) own(i, values(at), values(at + 4 * width), 0);
        };
        if (recipe.kind <= (FOR_PRODUCT ? Recipe::stepped : Recipe::divided)) {
            if (width == 1) return decimals<u8, FOR_PRODUCT>(run);
            return width == 2 ? decimals<u16, FOR_PRODUCT>(run) : decimals<u32, FOR_PRODUCT>(run);
        }
        if (recipe.kind == Recipe::listed) {
            if (!width) return run(0, [v = four_of(listed(0))](const u8*) { return v; });
            return width == 1 ? look_up<u8>(run) : look_up<u16>(run);
        }
        if (recipe.kind != Recipe::floats) {
            if (width == 1) unusual<u8>(room);
            else if (width == 2) unusual<u16>(room);
            else unusual<u32>(room);
            if (!FOR_PRODUCT) return;  // `room` is then where they are wanted
            start = reinterpret_cast<const u8*>(room), width = sizeof(double), stride = GROUP_ROWS * width;
        }
        if (width == 8) return run(8, [](const u8* at) { return four_at(at); });
        run(4, [](const u8* at) {
            return Four{load<float>(at), load<float>(at + 4), load<float>(at + 8), load<float>(at + 12)};
        });
    }

    // The sum of `count` kept rows, from that of their codes. `kept` has a code's bits set for each of them.
    // A word of codes is added at a time, its even and odd ones each in lanes of twice their width.
    template <class C>
    [[gnu::always_inline]] double sum(const void* kept, size_t count) const {
        constexpr u64 BITS = 8 * sizeof(C), ONES = ~u64(0) / C(-1), TOPS = ONES << (BITS - 1),
                      EVEN = sizeof(C) == 1   ? 0x00ff00ff00ff00ff
                             : sizeof(C) == 2 ? 0x0000ffff0000ffff
                                              : 0xffffffff;
        static_assert(Window::MOST_ROWS / GROUP_ROWS * 2 <= 256);
        auto of_pairs = [](u64 lanes) {
            if constexpr (sizeof(C) == 1) lanes = (lanes & 0xffff0000ffff) + (lanes >> 16 & 0xffff0000ffff);
            return double(sizeof(C) == 4 ? lanes : (lanes & 0xffffffff) + (lanes >> 32));
        };
        typedef u64 Two __attribute__((vector_size(16)));
        using Word = std::conditional_t<sizeof(C) == 1, u64, Two>;
        auto add_up = [&](auto term) __attribute__((always_inline)) {
            const u8 *at = first, *mask = static_cast<const u8*>(kept), *end = mask + groups * BITS;
            Word lanes = {};
#pragma GCC unroll 2
            for (size_t step = pitch; mask < end; at += step, mask += BITS)
#pragma GCC unroll 2
                for (size_t k = 0; k < BITS; k += sizeof(Word))
                    lanes += term(load<Word>(at + k) & load<Word>(mask + k));
            if constexpr (sizeof(C) == 1) return lanes;
            else return lanes[0] + lanes[1];
        };
        auto paired = [](auto word) { return (word & EVEN) + (word >> BITS & EVEN); };
        auto not_zero = [](Word word) { return ((((word & ~TOPS) + ~TOPS) | word) & TOPS) >> (BITS - 1); };
        double codes = of_pairs(add_up(paired));
        double coded =
            recipe.column.listed ? of_pairs(paired(add_up(not_zero))) : count;  // 0 is the listed one
        double total = codes * recipe.code_unit() + coded * recipe.base;
        return coded < count ? total + (count - coded) * listed(0) : total;
    }

private:
    [[gnu::always_inline]] double listed(size_t code) const {
        return load<double>(meta + recipe.column.list + code * sizeof(double));
    }

    template <class C, class Run>
    [[gnu::always_inline]] void look_up(Run& run) const {
        constexpr u64 ONES = sizeof(C) == 1 ? 0x01010101 : 0x0001000100010001, BITS = 8 * sizeof(C);
        using Word = std::conditional_t<sizeof(C) == 1, u32, u64>;
        Word mask = C(list_room(recipe.column) - 1) * ONES;
        run(sizeof(C), [mask, list = meta + recipe.column.list](const u8* at) {
            Word codes = load<Word>(at) & mask;
            auto value = [=](int i) { return load<double>(list + C(codes >> i * BITS) * sizeof(double)); };
            return Four{value(0), value(1), value(2), value(3)};
        });
    }

    [[gnu::always_inline]] static Four divided(Four n, Inverse inverse) {
        Four rest = n * inverse.low, quotient;
        for (int l = 0; l < 4; ++l) quotient[l] = __builtin_fma(n[l], inverse.high, rest[l]);
        return quotient;
    }

    template <class C, bool FOR_PRODUCT, class Run>
    [[gnu::always_inline]] void decimals(Run& run) const {
        double base = recipe.base, step = recipe.step;
        Four offsets = OFFSETS<C> * recipe.unit, shift = base - offsets;
        auto with_list = [&](auto value) __attribute__((always_inline)) {
            if (!recipe.column.listed)
                return run(sizeof(C), [=](const u8* at) { return value(offset_codes<C>(at, offsets)); });
            run(sizeof(C), [=, only = four_of(listed(0))](const u8* at) {
                Four codes = offset_codes<C>(at, offsets);
                return codes == offsets ? only : value(codes);
            });
        };
        if (recipe.kind == Recipe::shifted) return with_list([=](Four codes) { return codes + shift; });
        if (recipe.kind == Recipe::stepped)
            return with_list([=](Four codes) { return (codes - offsets) * step + base; });
        if constexpr (!FOR_PRODUCT) {
            Inverse inverse = INVERSES[recipe.column.power];
            if (step == 1) with_list([=](Four codes) { return divided(codes + shift, inverse); });
            else with_list([=](Four codes) { return divided((codes - offsets) * step + base, inverse); });
        }
    }

    // The list's first entry is blended in, and the others are looked for.
    template <class C>
    [[gnu::always_inline]] void unusual(double* out) const {
        typedef float Floats __attribute__((vector_size(16)));
        const Column column = recipe.column;
        const bool fused = has_fma();
        const Inverse inverse = INVERSES[column.power];
        Four commonest = four_of(column.listed ? listed(0) : 0), limit = OFFSETS<C> + double(column.listed);
        for (size_t g = 0; g < groups; ++g, out += GROUP_ROWS) {
            const u8* at = first + g * pitch;
            FourWords rare = {};
#pragma GCC unroll 2
            for (size_t i = 0; i < GROUP_ROWS; i += 4) {
                Four codes = offset_codes<C>(at + i * sizeof(C), OFFSETS<C>),
                     v = (codes - OFFSETS<C>)*column.step + column.base;
                if (column.power) v = fused ? divided(v, inverse) : v / TENS[column.power];
                if (column.form == Form::single)
                    v = __builtin_convertvector(__builtin_convertvector(v, Floats), Four);
                FourWords is_listed = codes < limit;
                if (column.listed > 1) rare |= is_listed & (codes != OFFSETS<C>);
                put_four(out + i, is_listed ? commonest : v);
            }
            if (column.listed <= 1) continue;
            rare |= FourWords(__builtin_shufflevector(Four(rare), Four(rare), 2, 3, 0, 1));
            if (!(rare[0] | rare[1])) continue;
            for (size_t i = 0; i < GROUP_ROWS; ++i)
                if (C code = load<C>(at + i * sizeof(C)); code < column.listed) out[i] = listed(code);
        }
    }
};

}  // namespace scaled
