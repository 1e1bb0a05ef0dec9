// The number types that loops compute on. The codes are those of arraystore/tiles/numbers.py.
#pragma once

#include <bit>

#include "binding.hpp"

// The last two are never stored in a tile's meta: encoders treat half floats as bits.
enum class Number : u8 { opaque, u8, u16, u32, u64, i8, i16, i32, i64, f32, f64, f16, bf16 };

inline bool is_half(Number number) { return number == Number::f16 || number == Number::bf16; }

// Calls f with a value of the C++ type that `number` stands for, which must not be a half float.
template <class F>
decltype(auto) with_number(Number number, F&& f) {
    switch (number) {
        case Number::u8: return f(u8());
        case Number::u16: return f(u16());
        case Number::u32: return f(u32());
        case Number::u64: return f(u64());
        case Number::i8: return f(std::int8_t());
        case Number::i16: return f(std::int16_t());
        case Number::i32: return f(std::int32_t());
        case Number::i64: return f(i64());
        case Number::f32: return f(float());
        case Number::f64: return f(double());
        default: fail("not a number type");
    }
}

struct Half {
    u16 bits;
    operator float() const {
        u32 size = u32(bits & 0x7FFF) << 13, sign = u32(bits >> 15) << 31;
        // A subnormal is read as if it had the least exponent and a leading 1, which is then subtracted.
        float value = size < 1 << 23 ? std::bit_cast<float>(size + (113 << 23)) - 0x1p-14f
                                     : std::bit_cast<float>(size + ((size >= 31 << 23 ? 224 : 112) << 23));
        return std::bit_cast<float>(std::bit_cast<u32>(value) | sign);
    }
};

struct Brain {
    u16 bits;
    operator float() const { return std::bit_cast<float>(u32(bits) << 16); }
};

// `with_number`, and the half floats too.
template <class F>
void with_cell(Number number, F&& f) {
    if (number == Number::f16) f(Half());
    else if (number == Number::bf16) f(Brain());
    else with_number(number, f);
}

inline size_t size_of(Number number) {
    return is_half(number) ? 2 : with_number(number, [](auto value) { return sizeof(value); });
}

inline bool is_float(Number number) { return number == Number::f32 || number == Number::f64; }

template <class T>
void store(u8* at, T value) {
    std::memcpy(at, &value, sizeof(T));
}
