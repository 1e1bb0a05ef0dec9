// Turning cells into floats or doubles in registers, and walking a block with them.
#pragma once

#include <bit>

#include "dispatch.hpp"
#include "tiles/cells/cells.hpp"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

// The lanes `I` of two vectors laid end to end.
template <int... I, class V>
[[gnu::always_inline]] inline V shuffled(V a, V b) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, I...);
#else
    return __builtin_shuffle(a, b, decltype(a < b){I...});
#endif
}

// A loader gives `size` cells of type T as a `Vector` of A. This one is for lines shorter than a register.
template <class T, class A>
struct OneCell {
    static constexpr size_t size = 1, item = sizeof(T);
    using Vector = A;
    A base;

    [[gnu::always_inline]] A operator()(const u8* line, size_t j) const {
        T cell = load<T>(line + j * item);
        if constexpr (std::is_class_v<T>) return float(cell);
        else if constexpr (std::is_floating_point_v<T>) return cell;
        else return A(cell) + base;
    }
    [[gnu::always_inline]] static A lane(A value, size_t) { return value; }
    [[gnu::always_inline]] static A last(A value, size_t) { return value; }
    [[gnu::always_inline]] static void sums(const A (&four)[4], A* out) { std::copy_n(four, 4, out); }
};

template <class T, class A>
struct Portable {
    static constexpr size_t size = 32 / sizeof(A), item = sizeof(T);
    using Word = std::conditional_t<sizeof(A) == 4, std::int32_t, i64>;
    typedef A Vector __attribute__((vector_size(32)));
    typedef Word Words __attribute__((vector_size(32)));
    A base;

    [[gnu::always_inline]] Vector operator()(const u8* line, size_t j) const {
        if constexpr (std::is_same_v<T, A>) return load<Vector>(line + j * item);
        Vector values;
        for (size_t l = 0; l < size; ++l) values[l] = OneCell<T, A>{base}(line, j + l);
        return values;
    }
    [[gnu::always_inline]] static A lane(Vector values, size_t l) { return values[l]; }
    // The last `count` lanes, and zeros.
    [[gnu::always_inline]] static Vector last(Vector values, size_t count) {
        static constexpr Word edge[16] = {0, 0, 0, 0, 0, 0, 0, 0, -1, -1, -1, -1, -1, -1, -1, -1};
        return Vector(Words(values) & load<Words>(reinterpret_cast<const u8*>(edge + 8 - size + count)));
    }
    // The sum of the lanes of each vector.
    [[gnu::always_inline]] static void sums(const Vector (&four)[4], A* out) {
        auto pairs = [](Vector a, Vector b) {
            if constexpr (size == 4) return shuffled<0, 4, 2, 6>(a, b) + shuffled<1, 5, 3, 7>(a, b);
            else return shuffled<0, 2, 8, 10, 4, 6, 12, 14>(a, b) + shuffled<1, 3, 9, 11, 5, 7, 13, 15>(a, b);
        };
        Vector a = pairs(four[0], four[1]), b = pairs(four[2], four[3]);
        if constexpr (size == 4) {
            Vector all = shuffled<0, 1, 6, 7>(a, b) + shuffled<2, 3, 4, 5>(a, b);
            std::memcpy(out, &all, sizeof all);
        } else {
            Vector c = pairs(a, b), all = c + shuffled<4, 5, 6, 7, 0, 1, 2, 3>(c, c);
            std::memcpy(out, &all, 4 * sizeof(A));
        }
    }
};

// It compiles only where it is inlined into `run_avx2`, which an unoptimized build does not do.
#if defined(__x86_64__) && !defined(__clang__) && !defined(__NO_INLINE__)
// An integer is shuffled into the mantissa of a power of two, and one addition then removes that power and
// adds the base. The shuffle stays within halves of the register, which is much faster on AMD's processors
// than a widening load.
template <class T, class A>
struct Avx2 : Portable<T, A> {
    using Base = Portable<T, A>;
    using Base::size, Base::item, typename Base::Vector, typename Base::Words, typename Base::Word;

    [[gnu::always_inline]] Vector operator()(const u8* line, size_t j) const {
        if constexpr (std::is_same_v<T, A> || item == 8) return Base::operator()(line, j);
        Vector values;
        if constexpr (item < 8) values = convert(line + j * item);
        if constexpr (std::is_integral_v<T> && item < sizeof(A)) {
            constexpr A POWER = sizeof(A) == 4 ? 0x1p23 : 0x1p52;
            constexpr Word SIGN = std::is_signed_v<T> ? Word(1) << (8 * item - 1) : 0;
            return Vector(Words(values) ^ (std::bit_cast<Word>(POWER) | SIGN)) +
                   (this->base - (POWER + SIGN));
        }
        return values;
    }

private:
    // GCC's builtins, unlike intrinsics, can be inlined through functions that are not marked for AVX2.
    [[gnu::always_inline]] static Vector convert(const u8* at) {
        constexpr size_t BYTES = size * item;
        if constexpr (std::is_same_v<T, float>) {
            return Vector(__builtin_ia32_cvtps2pd256(load<__v4sf>(at)));
        } else if constexpr (std::is_same_v<T, Half> && size == 8) {
            return Vector(__builtin_ia32_vcvtph2ps256(load<__v8hi>(at)));
        } else if constexpr (std::is_class_v<T> && size == 4) {
            auto bits = __v8hi(__v2di{load<i64>(at), 0});
            if constexpr (std::is_same_v<T, Half>)
                return __builtin_ia32_cvtps2pd256(__builtin_ia32_vcvtph2ps(bits));
            else return __builtin_ia32_cvtps2pd256(__v4sf(__builtin_ia32_punpcklwd128(__v8hi{}, bits)));
        } else {
            static constexpr std::array<signed char, 32> places = [] {
                std::array<signed char, 32> places;
                for (size_t i = 0; i < 32; ++i) {
                    size_t byte = i % sizeof(A) - (std::is_same_v<T, Brain> ? 2 : 0);
                    places[i] = byte < item ? int(i / sizeof(A) * item + byte) : -1;
                }
                return places;
            }();
            __v32qi bits;
            if constexpr (BYTES == 4)
                bits = __v32qi(__builtin_ia32_vbroadcastss256(reinterpret_cast<const float*>(at)));
            else if constexpr (BYTES == 8)
                bits = __v32qi(__builtin_ia32_vbroadcastsd256(reinterpret_cast<const double*>(at)));
            else bits = __v32qi(__builtin_ia32_vbroadcastf128_ps256(reinterpret_cast<const __v4sf*>(at)));
            return Vector(
                __builtin_ia32_pshufb256(bits, load<__v32qi>(reinterpret_cast<const u8*>(&places))));
        }
    }
};
#else
template <class T, class A>
struct Avx2 : Portable<T, A> {};
#endif

// Calls `loop` with the best loader for lines of `cols` cells, compiled for its instruction set.
template <class T, class A, class F>
void with_loader(Cells cells, size_t cols, F loop) {
    A base = A(cells.base);
    if (cols < Portable<T, A>::size) return loop(OneCell<T, A>{base});
#if defined(__x86_64__)
    if (active_isa != Isa::portable) return run_avx2([=] { loop(Avx2<T, A>{{base}}); });
#endif
    loop(Portable<T, A>{base});
}

template <class V, class A>
[[gnu::always_inline]] inline V vector_at(const A* at) {
    return load<V>(reinterpret_cast<const u8*>(at));
}

template <class V, class A>
[[gnu::always_inline]] inline void set_vector(A* at, V values) {
    std::memcpy(at, &values, sizeof values);
}

// Calls f(column, slot, fresh) for each vector of four lines. If the columns are not a whole number of
// vectors, the last ends with the line and overlaps the one before. Only its last `fresh` lanes are new, and
// its `slot`, for results by column, is past the others'.
// If the lines are `adjacent`, what follows them is prefetched: the processor does not follow such short
// streams.
template <class Loader, class F>
[[gnu::always_inline]] inline void each_vector(const u8* first_line, size_t cols, bool adjacent, F&& f) {
    constexpr size_t SIZE = Loader::size, BYTES = 4 * SIZE * Loader::item, AHEAD = 4096;
    size_t j = 0, stride = adjacent ? BYTES : 0;
    uintptr_t ahead = reinterpret_cast<uintptr_t>(first_line) + (adjacent ? AHEAD : 0);
    for (; j + SIZE <= cols; j += SIZE, ahead += stride) {
        for (size_t at = 0; at < BYTES; at += 64)
            __builtin_prefetch(reinterpret_cast<const void*>(ahead + at));
        f(j, j, std::integral_constant<size_t, SIZE>());
    }
    if constexpr (SIZE > 1)
        if (j < cols) f(cols - SIZE, j, cols - j);
}

// Those of a vector's lanes that `each_vector` has not given before, and zeros.
template <class Loader, class Fresh>
[[gnu::always_inline]] inline auto unseen(typename Loader::Vector values, Fresh fresh) {
    if constexpr (std::is_integral_v<Fresh>) return Loader::last(values, fresh);
    else return values;
}

// Moves the results in the last slot to their own columns.
template <class Loader, class A>
[[gnu::always_inline]] inline void close_slots(A* found, size_t cols) {
    size_t fresh = cols % Loader::size;
    for (size_t j = cols - fresh; j < cols; ++j) found[j] = found[j + Loader::size - fresh];
}
