#include "storage/entropy/bytes.hpp"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "dispatch.hpp"

namespace entropy {
namespace {

using Words = u64 __attribute__((vector_size(32)));
using Bytes = u8 __attribute__((vector_size(32)));

// The low `bits` bits of each lane of 8, 16 and 32 bits, for 1, 2 and 4 values.
struct Lanes {
    u64 one, two, four;
    explicit Lanes(int bits)
        : one(0x0101010101010101 * ((u64(1) << bits) - 1)),
          two(0x0001000100010001 * ((u64(1) << 2 * bits) - 1)),
          four(0x0000000100000001 * ((u64(1) << 4 * bits) - 1)) {}
};

#if defined(__x86_64__)
// Byte shuffles for each mask of 8 bits.
struct alignas(16) Shuffles {
    u8 select[256][8] = {};  // the marked bytes first
    // For the two halves of 16 bits. Their sum has each byte's place among the ones, or the complement of its
    // place among the zeros.
    u8 first[256][16] = {}, second[256][16] = {};
    constexpr Shuffles() {
        for (int mask = 0; mask < 256; mask++) {
            int ones = 0;
            for (int i = 0; i < 8; i++) {
                bool marked = mask >> i & 1;
                first[mask][i] = u8(marked ? ones : ~(i - ones));
                second[mask][8 + i] = u8(marked ? ones : ~(8 + i - ones));
                if (marked) select[mask][ones++] = u8(i);
            }
            for (int i = 8; i < 16; i++) first[mask][i] = u8(ones);
        }
    }
};
constexpr Shuffles SHUFFLES;

inline __m128i load8(const u8* at) { return _mm_loadl_epi64(reinterpret_cast<const __m128i*>(at)); }
inline __m128i load16(const u8* at) { return _mm_loadu_si128(reinterpret_cast<const __m128i*>(at)); }
inline void store8(u8* at, __m128i bytes) { _mm_storel_epi64(reinterpret_cast<__m128i*>(at), bytes); }

[[gnu::target("avx2")]] void translate_avx2(const u8* values, size_t count, const u8* table, u8 least,
                                            u8 most, u8* out) {
    // One shuffle looks up 16 entries, and gives zero for an index with its top bit set.
    __m256i parts[16], firsts[16];
    size_t used = 0;
    for (int first = least & ~15; first <= most; first += 16) {
        __m128i part = load16(table + first);
        if (_mm_testz_si128(part, part)) continue;
        parts[used] = _mm256_broadcastsi128_si256(part);
        firsts[used++] = _mm256_set1_epi8(char(first));
    }
    for (size_t i = 0; i < count; i += 64) {
        auto from = reinterpret_cast<const __m256i*>(values + i);
        __m256i given[2] = {_mm256_loadu_si256(from), _mm256_loadu_si256(from + 1)}, found[2] = {};
        for (size_t k = 0; k < used; k++)
            for (int half = 0; half < 2; half++) {
                __m256i index = _mm256_adds_epu8(given[half] ^ firsts[k], _mm256_set1_epi8(0x70));
                found[half] |= _mm256_shuffle_epi8(parts[k], index);
            }
        _mm256_storeu_si256(reinterpret_cast<__m256i*>(out + i), found[0]);
        _mm256_storeu_si256(reinterpret_cast<__m256i*>(out + i + 32), found[1]);
    }
}

[[gnu::target("avx2")]] void mark_avx2(const u8* values, size_t count, u8 least, u8* mask) {
    for (size_t i = 0; i < count; i += 32) {
        __m256i given = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(values + i));
        u32 bits = _mm256_movemask_epi8(
            _mm256_cmpeq_epi8(_mm256_max_epu8(given, _mm256_set1_epi8(char(least))), given));
        std::memcpy(mask + i / 8, &bits, 4);
    }
}

[[gnu::target("avx2")]] void select_avx2(const u8* values, size_t bytes, const u8* mask, u32 flip, u8* out) {
#pragma GCC unroll 4
    for (size_t i = 0; i < bytes; i++) {
        u32 bits = mask[i] ^ flip;
        store8(out, _mm_shuffle_epi8(load8(values + 8 * i), load8(SHUFFLES.select[bits])));
        out += __builtin_popcount(bits);
    }
}

template <size_t STEP>
[[gnu::target("avx2")]] void merge_avx2(const u8* zeros, const u8* ones, const u8* mask, size_t count,
                                        u8* out) {
    const __m128i usual = _mm_set1_epi8(char(*zeros));
#pragma GCC unroll 4
    for (size_t i = 0; 16 * i < count; i++) {
        size_t bits = load<u16>(mask + 2 * i), taken = __builtin_popcountll(bits);
        __m128i order = _mm_add_epi8(load16(SHUFFLES.first[bits & 255]), load16(SHUFFLES.second[bits >> 8]));
        __m128i found = _mm_shuffle_epi8(load16(ones), order);
        found = STEP ? found | _mm_shuffle_epi8(load16(zeros + 16 * i), ~order)
                     : _mm_blendv_epi8(found, usual, order);
        _mm_storeu_si128(reinterpret_cast<__m128i*>(out + 16 * i), found);
        ones += taken, zeros -= STEP * taken;
    }
}

[[gnu::target("avx2")]] void pick_avx2(u8 zero, u8 one, const u8* mask, size_t count, u8* out) {
    const __m256i spread = _mm256_setr_epi64x(0, 0x0101010101010101, 0x0202020202020202, 0x0303030303030303);
    const __m256i bit = _mm256_set1_epi64x(i64(0x8040201008040201));
#pragma GCC unroll 2
    for (size_t i = 0; i < count; i += 32) {
        __m256i bits = _mm256_shuffle_epi8(_mm256_set1_epi32(load<int>(mask + i / 8)), spread) & bit;
        __m256i found = (_mm256_cmpeq_epi8(bits, bit) & _mm256_set1_epi8(char(zero ^ one))) ^
                        _mm256_set1_epi8(char(zero));
        _mm256_storeu_si256(reinterpret_cast<__m256i*>(out + i), found);
    }
}
#endif

}  // namespace

void pack(const u8* values, size_t count, u8 base, int bits, u8* out) {
    vectorized([=] {
        const Lanes lanes(bits);
        u8* to = out;
        for (size_t i = 0; i < count; i += 32) {
            Words x = Words(load<Bytes>(values + i) - base) & lanes.one;
            x = (x & 0x00FF00FF00FF00FF) | (x >> 8 & 0x00FF00FF00FF00FF) << bits;
            x = (x & 0x0000FFFF0000FFFF) | (x >> 16 & 0x0000FFFF0000FFFF) << 2 * bits;
            x = (x & 0x00000000FFFFFFFF) | (x >> 32) << 4 * bits;
            for (int k = 0; k < 4; k++, to += bits) {
                u64 word = x[k];
                std::memcpy(to, &word, 8);
            }
        }
    });
    out[count * bits / 8] &= (1 << count * bits % 8) - 1;
}

void unpack(const u8* packed, size_t count, u8 base, int bits, u8* out) {
    vectorized([=] {
        const Lanes lanes(bits);
        const u64 four = u32(lanes.four), two = lanes.two & 0x0000FFFF0000FFFF,
                  one = lanes.one & 0x00FF00FF00FF00FF;
        const u8* from = packed;
        for (size_t i = 0; i < count; i += 32, from += 4 * bits) {
            Words x = {load<u64>(from), load<u64>(from + bits), load<u64>(from + 2 * bits),
                       load<u64>(from + 3 * bits)};
            x = (x & four) | (x >> 4 * bits & four) << 32;
            x = (x & two) | (x >> 2 * bits & two) << 16;
            x = (x & one) | (x >> bits & one) << 8;
            Bytes found = Bytes(x) + base;
            std::memcpy(out + i, &found, 32);
        }
    });
}

void translate(const u8* values, size_t count, const u8* table, [[maybe_unused]] u8 least,
               [[maybe_unused]] u8 most, u8* out) {
#if defined(__x86_64__)
    if (active_isa != Isa::portable) return translate_avx2(values, count, table, least, most, out);
#endif
    for (size_t i = 0; i < count; i++) out[i] = table[values[i]];
}

void mark(const u8* values, size_t count, u8 least, u8* mask) {
    auto portable = [=] {
        for (size_t i = 0; i < count; i += 8) {
            u8 flags[8];
            for (int k = 0; k < 8; k++) flags[k] = values[i + k] >= least;
            mask[i / 8] = u8(load<u64>(flags) * 0x0102040810204080 >> 56);
        }
    };
#if defined(__x86_64__)
    if (active_isa != Isa::portable) mark_avx2(values, count, least, mask);
    else
#endif
        portable();
    mask[count / 8] &= (1 << count % 8) - 1;
    std::memset(mask + count / 8 + 1, 0, 8);
}

size_t count_marked(const u8* mask, size_t count) {
    size_t found;
    vectorized([=, &found] {
        size_t sum = __builtin_popcountll(load<u64>(mask + count / 64 * 8) & ((u64(1) << count % 64) - 1));
        for (size_t i = 0; i < count / 64; i++) sum += __builtin_popcountll(load<u64>(mask + 8 * i));
        found = sum;
    });
    return found;
}

void select(const u8* values, size_t count, const u8* mask, bool bit, u8* out) {
#if defined(__x86_64__)
    if (active_isa != Isa::portable) return select_avx2(values, bytes_for(count), mask, bit ? 0 : 255, out);
#endif
    for (size_t i = 0; i < count; i++) {
        *out = values[i];
        out += (mask[i / 8] >> i % 8 & 1) == bit;
    }
}

void merge(const u8* zeros, size_t step, const u8* ones, const u8* mask, size_t count, u8* out) {
#if defined(__x86_64__)
    if (active_isa != Isa::portable)
        return (step ? merge_avx2<1> : merge_avx2<0>)(zeros, ones, mask, count, out);
#endif
    for (size_t i = 0; i < count; i++) {
        size_t bit = mask[i / 8] >> i % 8 & 1;
        out[i] = u8((*ones & -bit) | (*zeros & (bit - 1)));
        ones += bit, zeros += step & (bit - 1);
    }
}

void pick(u8 zero, u8 one, const u8* mask, size_t count, u8* out) {
#if defined(__x86_64__)
    if (active_isa != Isa::portable) return pick_avx2(zero, one, mask, count, out);
#endif
    unpack(mask, count, 0, 1, out);
    for (size_t i = 0; i < count; i++) out[i] = out[i] ? one : zero;
}

}  // namespace entropy
