// A uniform permutation that depends on its seed alone. Users rely on the order: never change it.
#include <bit>
#include <limits>
#include <numeric>

#include "binding.hpp"

namespace {

// Blackman and Vigna's xoshiro256** generator.
struct Random {
    u64 a, b, c, d;

    u64 next() {
        u64 result = std::rotl(b * 5, 7) * 9, shifted = b << 17;
        c ^= a, d ^= b, b ^= c, a ^= d, c ^= shifted;
        d = std::rotl(d, 45);
        return result;
    }

    // Lemire's method: redrawing the few products that would favour some results makes it exact.
    u64 below(u64 bound) {
        for (;;) {
            __uint128_t product = __uint128_t(next()) * bound;
            if (u64(product) >= bound || u64(product) >= -bound % bound) return u64(product >> 64);
        }
    }
};

template <class T>
void permutation(Span<const u64> seed, Span<T> out) {
    require(seed.size == 4 && (seed[0] | seed[1] | seed[2] | seed[3]),
            "the seed must be four words, not all zero");
    require(out.size == 0 || out.size - 1 <= std::numeric_limits<T>::max(), "the items are too narrow");
    nb::gil_scoped_release unlocked;
    Random random{seed[0], seed[1], seed[2], seed[3]};
    std::iota(out.begin(), out.end(), T(0));
    // The draws do not depend on the items, so a run of them is made first and its cache misses overlap.
    constexpr size_t RUN = 64;
    T* picks[RUN];
    for (size_t left = out.size; left > 1;) {
        size_t count = std::min(RUN, left - 1);
        for (size_t i = 0; i < count; ++i) __builtin_prefetch(picks[i] = &out[random.below(left - i)], 1);
        for (size_t i = 0; i < count; ++i) std::swap(out[--left], *picks[i]);
    }
}

}  // namespace

KERNELS(m) {
    m.def("permutation32", permutation<u32>, "seed"_a, "out"_a,
          "Fill `out` with a Fisher-Yates shuffle of its own positions.");
    m.def("permutation64", permutation<u64>, "seed"_a, "out"_a, "The same order, in 64-bit items.");
}
