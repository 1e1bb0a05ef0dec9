// A register of A (float or double), loaded from numbers of any type.
// Lanes and the order of additions are fixed, so results do not depend on alignment or threads.
#pragma once

#include <utility>

#include "dispatch.hpp"
#include "tiles/tile.hpp"

template <class A>
struct Lanes {
    static constexpr size_t size = 32 / sizeof(A);
    typedef A Vector __attribute__((vector_size(32)));
    typedef std::int32_t Integers __attribute__((vector_size(4 * size)));
    typedef u64 Words __attribute__((vector_size(32)));

    template <class T, size_t... L>
    [[gnu::always_inline]] static Vector widen(const u8* at, std::index_sequence<L...>) {
        if constexpr (std::is_same_v<T, A>) return load<Vector>(at);
        else if constexpr (sizeof(T) < 4 || std::is_same_v<T, std::int32_t>)
            return __builtin_convertvector((Integers{load<T>(at + L * sizeof(T))...}), Vector);
        else return Vector{A(load<T>(at + L * sizeof(T)))...};
    }
    // `size` values of T, converted.
    template <class T>
    [[gnu::always_inline]] static Vector of(const void* at) {
        return widen<T>(static_cast<const u8*>(at), std::make_index_sequence<size>());
    }
    // The same, plus a whole number. A code laid in the mantissa of 2^52 needs no conversion, which GCC
    // would do in two halves, and one addition both removes the 2^52 and adds the base.
    template <class T>
    [[gnu::always_inline]] static Vector plus(const void* at, A base) {
        if constexpr (size == 4 && std::is_unsigned_v<T> && sizeof(T) < 8) {
            const u8* p = static_cast<const u8*>(at);
            Words codes{load<T>(p), load<T>(p + sizeof(T)), load<T>(p + 2 * sizeof(T)),
                        load<T>(p + 3 * sizeof(T))};
            return (Vector)(codes | 0x4330000000000000) + (base - 0x1p52);
        } else {
            return of<T>(at) + base;
        }
    }
    [[gnu::always_inline]] static A sum(Vector v) {
        if constexpr (size == 4) return (v[0] + v[2]) + (v[1] + v[3]);
        else return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7]));
    }
};
