// The values of one scaled column, four at a time. Each is worked out as a double, which holds it exactly.
#pragma once

#include "tiles/doubles.hpp"
#include "tiles/scaled/meta.hpp"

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
    bool fused;

    // Calls f(i, the values of rows i to i + 3, those of the next four) for each group.
    template <class F>
    [[gnu::always_inline]] void each_group(F&& f) const {
        auto run = [&](size_t width, auto values) {
            const u8* at = first;
            for (size_t i = 0, end = groups * GROUP_ROWS, step = pitch; i < end; i += GROUP_ROWS, at += step)
                f(i, values(at), values(at + 4 * width));
        };
        if (column.form == Form::decimal) {
            if (column.width == 1) decimals<u8>(run);
            else if (column.width == 2) decimals<u16>(run);
            else decimals<u32>(run);
        } else if (column.form == Form::listed) {
            if (column.width == 1) look_up<u8>(run);
            else if (column.width == 2) look_up<u16>(run);
            else run(0, [v = four_of(listed(0))](const u8*) { return v; });
        } else if (column.width == 8) run(8, [](const u8* at) { return four_at(at); });
        else
            run(4, [](const u8* at) {
                return Four{load<float>(at), load<float>(at + 4), load<float>(at + 8), load<float>(at + 12)};
            });
    }

    // `each_group` takes only the usual columns. The others are first made a plain one, in `room`.
    bool is_usual() const {
        return column.form >= Form::floats || (column.form == Form::decimal && column.listed <= 1 && fused);
    }
    [[gnu::always_inline]] Codes made_plain(double* room) const {
        if (column.width == 1) unusual<u8>(room);
        else if (column.width == 2) unusual<u16>(room);
        else unusual<u32>(room);
        Column plain{8, Form::floats, 0, 0, 0, 0, 0, 0, 0};
        return {plain,  nullptr, reinterpret_cast<const u8*>(room), GROUP_ROWS * sizeof(double),
                groups, fused};
    }

private:
    [[gnu::always_inline]] double listed(size_t code) const {
        return load<double>(list + code * sizeof(double));
    }

    template <class C, class Run>
    [[gnu::always_inline]] void look_up(Run& run) const {
        constexpr u64 ONES = sizeof(C) == 1 ? 0x01010101 : 0x0001000100010001, BITS = 8 * sizeof(C);
        using Word = std::conditional_t<sizeof(C) == 1, u32, u64>;
        run(sizeof(C), [*this, mask = Word(C(list_room(column) - 1) * ONES)](const u8* at) {
            Word codes = load<Word>(at) & mask;
            return Four{listed(C(codes)), listed(C(codes >> BITS)), listed(C(codes >> 2 * BITS)),
                        listed(C(codes >> 3 * BITS))};
        });
    }

    [[gnu::always_inline]] static Four divided(Four n, Inverse inverse) {
        Four rest = n * inverse.low, quotient;
        for (int l = 0; l < 4; ++l) quotient[l] = __builtin_fma(n[l], inverse.high, rest[l]);
        return quotient;
    }

    template <class C, class Run>
    [[gnu::always_inline]] void decimals(Run& run) const {
        auto with_list = [&](auto value) {
            if (!column.listed)
                return run(sizeof(C), [=](const u8* at) { return value(offset_codes<C>(at)); });
            run(sizeof(C), [=, only = four_of(listed(0))](const u8* at) {
                Four codes = offset_codes<C>(at);
                return codes == OFFSETS<C> ? only : value(codes);
            });
        };
        double base = column.base, step = column.step;
        Four shift = base - OFFSETS<C>;
        if (step == 1 && !column.power) return with_list([=](Four codes) { return codes + shift; });
        Inverse inverse = INVERSES[column.power];
        if (step == 1) with_list([=](Four codes) { return divided(codes + shift, inverse); });
        else with_list([=](Four codes) { return divided((codes - OFFSETS<C>)*step + base, inverse); });
    }

    // The list's first entry is blended in, and the others are looked for.
    template <class C>
    [[gnu::always_inline]] void unusual(double* out) const {
        typedef float Floats __attribute__((vector_size(16)));
        Four commonest = four_of(column.listed ? listed(0) : 0), limit = OFFSETS<C> + double(column.listed);
        for (size_t g = 0; g < groups; ++g, out += GROUP_ROWS) {
            const u8* at = first + g * pitch;
            FourWords rare = {};
#pragma GCC unroll 2
            for (size_t i = 0; i < GROUP_ROWS; i += 4) {
                Four codes = offset_codes<C>(at + i * sizeof(C)),
                     v = (codes - OFFSETS<C>)*column.step + column.base;
                if (column.power) v = fused ? divided(v, INVERSES[column.power]) : v / TENS[column.power];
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
