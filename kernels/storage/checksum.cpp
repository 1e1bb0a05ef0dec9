// CRC32C, of one buffer or of a batch of blocks.
#include <array>
#include <utility>

#include "dispatch.hpp"
#include "storage/refs.hpp"

#if defined(__x86_64__)
#include <immintrin.h>
#define HARDWARE [[gnu::target("sse4.2")]]
HARDWARE static inline u32 step8(u32 crc, u64 word) { return u32(_mm_crc32_u64(crc, word)); }
HARDWARE static inline u32 step1(u32 crc, u8 byte) { return _mm_crc32_u8(crc, byte); }
#elif defined(__ARM_FEATURE_CRC32)
#include <arm_acle.h>
#define HARDWARE
static inline u32 step8(u32 crc, u64 word) { return __crc32cd(crc, word); }
static inline u32 step1(u32 crc, u8 byte) { return __crc32cb(crc, byte); }
#endif

namespace {

using Table = std::array<u32, 256>;

// slices[k][b] is the state that byte b leaves after k more zero bytes.
constexpr std::array<Table, 8> slices = [] {
    std::array<Table, 8> tables{};
    for (u32 byte = 0; byte < 256; byte++) {
        u32 crc = byte;
        for (int bit = 0; bit < 8; bit++) crc = (crc >> 1) ^ (crc & 1 ? 0x82F63B78u : 0);
        tables[0][byte] = crc;
    }
    for (int k = 1; k < 8; k++)
        for (u32 byte = 0; byte < 256; byte++)
            tables[k][byte] = (tables[k - 1][byte] >> 8) ^ tables[0][tables[k - 1][byte] & 255];
    return tables;
}();

u32 update_portable(u32 crc, const u8* at, size_t size) {
    for (; size >= 8; at += 8, size -= 8) {
        u64 word = load<u64>(at) ^ crc;
        crc = 0;
        for (int k = 0; k < 8; k++) crc ^= slices[7 - k][(word >> 8 * k) & 255];
    }
    for (; size; at++, size--) crc = (crc >> 8) ^ slices[0][(crc ^ *at) & 255];
    return crc;
}

#ifdef HARDWARE
constexpr size_t LANE = 1024;

// Advancing a state over LANE zero bytes is linear, so four look-ups do it.
const std::array<Table, 4> lane_skips = [] {
    std::array<Table, 4> tables{};
    const u8 zeros[LANE] = {};
    for (int k = 0; k < 4; k++)
        for (u32 bit = 1; bit < 256; bit *= 2) {
            u32 image = update_portable(bit << 8 * k, zeros, LANE);
            for (u32 rest = 0; rest < bit; rest++) tables[k][bit + rest] = image ^ tables[k][rest];
        }
    return tables;
}();

inline u32 skip_lane(u32 crc) {
    return lane_skips[0][crc & 255] ^ lane_skips[1][(crc >> 8) & 255] ^ lane_skips[2][(crc >> 16) & 255] ^
           lane_skips[3][crc >> 24];
}

// The instruction takes three cycles but can start every cycle, so three lanes run side by side.
HARDWARE u32 update_hardware(u32 crc, const u8* at, size_t size) {
    for (; size >= 3 * LANE; at += 3 * LANE, size -= 3 * LANE) {
        u32 second = 0, third = 0;
        for (size_t i = 0; i < LANE; i += 8) {
            crc = step8(crc, load<u64>(at + i));
            second = step8(second, load<u64>(at + LANE + i));
            third = step8(third, load<u64>(at + 2 * LANE + i));
        }
        crc = skip_lane(skip_lane(crc) ^ second) ^ third;
    }
    for (; size >= 8; at += 8, size -= 8) crc = step8(crc, load<u64>(at));
    for (; size; at++, size--) crc = step1(crc, *at);
    return crc;
}
#endif

#if defined(__x86_64__)
// x to this power, modulo the polynomial, as a state.
constexpr u32 power_of_x(int exponent) {
    u32 state = 1u << 31;
    while (exponent--) state = (state >> 1) ^ (state & 1 ? 0x82F63B78u : 0);
    return state;
}

// Carry-less multiplication runs on another unit. It folds four lanes' bytes while the instruction does
// three.
[[gnu::target("sse4.2,pclmul")]] u32 update_folding(u32 crc, const u8* at, size_t size) {
    constexpr u32 LOW = power_of_x(512 + 31), HIGH = power_of_x(512 - 33);  // they move 16 bytes on by 64
    const __m128i factors = _mm_set_epi64x(HIGH, LOW);
    for (; size >= 7 * LANE; at += 7 * LANE, size -= 7 * LANE) {
        __m128i sums[4] = {}, carried = _mm_cvtsi32_si128(int(crc));
        u32 lanes[3] = {};
        for (size_t i = 0; i < LANE; i += 16) {
            for (size_t k = 0; k < 4; k++) {
                __m128i next = _mm_loadu_si128(reinterpret_cast<const __m128i*>(at + 4 * i) + k) ^
                               std::exchange(carried, __m128i{});
                sums[k] = _mm_clmulepi64_si128(sums[k], factors, 0) ^
                          _mm_clmulepi64_si128(sums[k], factors, 0x11) ^ next;
            }
            for (size_t word = 0; word < 16; word += 8)
                for (size_t k = 0; k < 3; k++)
                    lanes[k] = step8(lanes[k], load<u64>(at + (4 + k) * LANE + i + word));
        }
        crc = 0;
        for (__m128i sum : sums) crc = step8(step8(crc, sum[0]), sum[1]);
        for (u32 lane : lanes) crc = skip_lane(crc) ^ lane;
    }
    return update_hardware(crc, at, size);
}
#endif

}  // namespace

u32 crc32c(const u8* at, size_t size) {
#if defined(__x86_64__)
    if (active_isa != Isa::portable)
        return ~(__builtin_cpu_supports("pclmul") ? update_folding : update_hardware)(~0u, at, size);
#elif defined(HARDWARE)
    return ~update_hardware(~0u, at, size);
#endif
    return ~update_portable(~0u, at, size);
}

namespace {

// Fills in references to the uncompressed blocks data[bounds[i]:bounds[i + 1]], as if the first began a
// segment.
void describe_blocks(Span<const u8> data, Span<const i64> bounds, Span<Ref> refs) {
    require(bounds.size == refs.size + 1, "there must be one more bound than blocks");
    nb::gil_scoped_release released;
    for (size_t i = 0; i < refs.size; i++) {
        u64 start = bounds[i], length = u64(bounds[i + 1]) - start;
        require(fits(start, length, data.size) && length <= UINT32_MAX, "a block lies outside its buffer");
        refs[i] = {0, 0, start - bounds[0], u32(length), u32(length), crc32c(data.data + start, length),
                   0, 0};
    }
}

// The index of the first block whose stored bytes, at buffer[offsets[i]:], fail their checksum; or -1.
i64 first_damaged(Span<const Ref> refs, Span<const u8> buffer, Span<const i64> offsets) {
    require(offsets.size == refs.size, "each block needs one offset");
    nb::gil_scoped_release released;
    for (size_t i = 0; i < refs.size; i++) {
        require(fits(offsets[i], refs[i].length, buffer.size), "a block lies outside its buffer");
        if (crc32c(buffer.data + offsets[i], refs[i].length) != refs[i].checksum) return i64(i);
    }
    return -1;
}

}  // namespace

KERNELS(m) {
    m.def("crc32c", [](Span<const u8> data) { return crc32c(data.data, data.size); }, "data"_a);
    m.def("describe_blocks", describe_blocks, "data"_a, "bounds"_a, "refs"_a);
    m.def("first_damaged", first_damaged, "refs"_a, "buffer"_a, "offsets"_a);
}
