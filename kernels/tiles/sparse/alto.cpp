// ALTO pages: each cell is one key that interleaves its coordinates' bits, kept as a narrow step from the key
// before. A step that is too long, or that changes the key above its lowest word, starts a run, which has a
// whole key.
#include "dispatch.hpp"
#include "tiles/sparse/tensor_pages.hpp"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace {

// AMD before Zen 3 runs pext in microcode, at a cost for every bit of the mask.
bool pext_is_fast() {
#if defined(__x86_64__)
    __builtin_cpu_init();
    bool old_amd = __builtin_cpu_is("amdfam15h") || __builtin_cpu_is("amdfam17h");
    return __builtin_cpu_supports("bmi2") &&
           (__builtin_cpu_is("intel") || (__builtin_cpu_is("amd") && !old_amd));
#else
    return false;
#endif
}

bool pext_wanted = pext_is_fast();

// The bits that one axis has in one word of the key. They are the coordinate's bits from `shift` up.
struct Field {
    size_t word, shift;
    u64 mask;
    u64 moves[6] = {};  // the bits that go down by 1, 2, 4, ... places, in turn, to close the mask's gaps

    Field(size_t word, size_t shift, u64 mask) : word(word), shift(shift), mask(mask) {
        for (size_t target = 0; mask; ++target, mask &= mask - 1) {
            size_t at = std::countr_zero(mask), distance = at - target;
            for (size_t step = 0; step < 6; ++step)
                if (distance >> step & 1) moves[step] |= u64(1) << at, at -= size_t(1) << step;
        }
    }
    u64 extract(u64 key) const {
        key &= mask;
#pragma GCC unroll 6
        for (size_t step = 0; step < 6; ++step)
            key = (key & ~moves[step]) | (key & moves[step]) >> (1 << step);
        return key << shift;
    }
    u64 deposit(u64 coordinate) const {
        u64 key = coordinate >> shift;
#pragma GCC unroll 6
        for (int step = 5; step >= 0; --step) key = (key & ~moves[step]) | (key << (1 << step) & moves[step]);
        return key & mask;
    }
};

#if defined(__x86_64__)
[[gnu::target("bmi2")]] void extract_by_pext(u64 mask, size_t shift, const u64* keys, size_t n, i64* out) {
    if (shift) {
        for (size_t i = 0; i < n; ++i) out[i] |= _pext_u64(keys[i], mask) << shift;
        return;
    }
#pragma GCC unroll 8
    for (size_t i = 0; i < n; ++i) out[i] = _pext_u64(keys[i], mask);
}
#endif

// An axis's first field sets `out`, and the others add their bits.
void extract(const Field& field, const u64* keys, size_t n, i64* out) {
#if defined(__x86_64__)
    if (pext_wanted && active_isa != Isa::portable)
        return extract_by_pext(field.mask, field.shift, keys, n, out);
#endif
    vectorized([=] {
        for (size_t i = 0; i < n; ++i) out[i] = (field.shift ? out[i] : 0) | field.extract(keys[i]);
    });
}

// The meta: the axis of each bit of the key, lowest first.
struct Pattern {
    size_t bytes, words, bits[MAX_RANK] = {};
    std::vector<Field> fields[MAX_RANK];

    Pattern(Bytes axes, size_t rank)
        : bytes((axes.size + 7) / 8), words(std::max<size_t>((bytes + 7) / 8, 1)) {
        require(rank && rank <= MAX_RANK, "bad rank");
        for (size_t word = 0; word < words; ++word) {
            u64 masks[MAX_RANK] = {};
            for (size_t bit = 64 * word; bit < std::min(64 * word + 64, axes.size); ++bit) {
                require(axes.data[bit] < rank, "an interleaving names an axis that is not there");
                masks[axes.data[bit]] |= u64(1) << bit % 64;
            }
            for (size_t a = 0; a < rank; ++a) {
                if (masks[a]) fields[a].emplace_back(word, bits[a], masks[a]);
                require((bits[a] += std::popcount(masks[a])) < 64,
                        "an interleaving gives an axis too many bits");
            }
        }
    }
};

class Alto final : public AxisReader {
    Pattern pattern;
    std::vector<u64> keys, heads;  // word by word, of the cells and of the runs
    std::vector<std::int8_t> carried;

    void decode_axis(size_t a, size_t first, size_t cells, i64* out) override {
        if (!pattern.bits[a]) std::fill_n(out, cells, 0);
        for (const Field& field : pattern.fields[a])
            extract(field, &keys[field.word * count + first], cells, out);
        vectorized([=, lo = lo[a], hi = hi[a]] { require_inside(out, cells, lo, hi); });
    }

public:
    explicit Alto(const Tile& tile) : AxisReader(tile), pattern(tile.meta, rank) {}

    void open(Bytes page, const Box& box) override {
        count = page.get<u32>(0);
        size_t runs = page.get<u32>(4), width = page.get<u16>(8), varying = page.get<u16>(10);
        require(runs && runs <= count && count <= MAX_PAGE_CELLS, "bad count of cells or runs");
        require(width <= 8 && varying <= pattern.bytes, "bad key width");
        Bytes common = page.part(12, pattern.bytes - varying);
        size_t at = 12 + common.size;
        auto next = [&](size_t size) { return page.part((at += size) - size, size).data; };
        const u8 *starts = next(runs < count ? 2 * runs : 0), *planes = next(varying * runs),
                 *steps = next(width * count);
        values = next(count * item);
        lo = box.lo, hi = box.hi;

        heads.assign(pattern.words * runs, 0);
        vectorized([=, bytes = pattern.bytes, out = heads.data()] {
            for (size_t j = 0; j < bytes; ++j)
                for (size_t r = 0; r < runs; ++r)
                    out[j / 8 * runs + r] |=
                        u64(j < varying ? planes[j * runs + r] : common.data[j - varying]) << j % 8 * 8;
        });
        if (runs == count) return keys.swap(heads);

        keys.resize(pattern.words * count);
        u64* low = keys.data();
        vectorized([=, count = count] { read_planes(steps, width, count, low); });
        require(load<u16>(starts) == 0, "bad run");
        // A mask that forgets the key before spares a mispredicted branch at every run.
        carried.assign(count, -1);
        for (size_t r = 0; r < runs; ++r) {
            size_t begin = load<u16>(starts + 2 * r),
                   end = r + 1 < runs ? load<u16>(starts + 2 * r + 2) : count;
            require(begin < end && end <= count, "bad run");
            low[begin] = heads[r];
            carried[begin] = 0;
            for (size_t w = 1; w < pattern.words; ++w)
                std::fill_n(low + w * count + begin, end - begin, heads[w * runs + r]);
        }
        u64 key = 0;
        for (i64 mask : carried) key = *low += key & mask, ++low;
    }
};

const bool added = Readers<SparseReader>::add<Alto>(11);

void write_keys(PageWriter& page, const Pattern& pattern) {
    size_t n = page.count;
    std::vector<u64> keys(pattern.words * n);
    for (size_t a = 0; a < page.rank; ++a) {
        require(!(u64(page.box.hi[a] - 1) >> pattern.bits[a]), "an interleaving gives an axis too few bits");
        for (const Field& field : pattern.fields[a])
            vectorized([=, in = page.axis(a), out = &keys[field.word * n]] {
                for (size_t i = 0; i < n; ++i) out[i] |= field.deposit(in[i]);
            });
    }
    constexpr u8 NO_STEP = 9;
    std::vector<u8> needs(n, NO_STEP);  // the bytes of the step to each cell
    for (size_t i = 1; i < n; ++i) needs[i] = bytes_for(keys[i] - keys[i - 1]);
    size_t varying = 0;
    for (size_t w = 0; w < pattern.words; ++w) {
        const u64* word = &keys[w * n];
        u64 changed = 0;
        for (size_t i = 1; i < n; ++i) {
            changed |= word[i] ^ word[0];
            if (w && word[i] != word[i - 1]) needs[i] = NO_STEP;
        }
        if (changed) varying = 8 * w + bytes_for(changed);
    }

    size_t histogram[NO_STEP + 1] = {}, width = 0, least = varying * n;  // width 0 keeps every key whole
    for (u8 need : needs) ++histogram[need];
    for (size_t tried = 8, runs = histogram[NO_STEP]; tried; runs += histogram[tried--])
        if (size_t size = tried * n + runs * (2 + varying); size < least) least = size, width = tried;
    std::vector<u16> starts;
    for (size_t i = 0; i < n; ++i)
        if (needs[i] > width) starts.push_back(i);

    auto byte = [&](size_t cell, size_t j) { return u8(keys[j / 8 * n + cell] >> j % 8 * 8); };
    page.put(u32(starts.size()));
    page.put(u16(width));
    page.put(u16(varying));
    for (size_t j = varying; j < pattern.bytes; ++j) page.put(byte(0, j));
    if (starts.size() < n) std::memcpy(page.grow(2 * starts.size()), starts.data(), 2 * starts.size());
    for (size_t j = 0; j < varying; ++j)
        page.put_planes(1, starts.size(), [&](size_t r) { return byte(starts[r], j); });
    page.put_planes(width, n, [&](size_t i) { return needs[i] > width ? 0 : keys[i] - keys[i - 1]; });
}

nb::bytes encode_alto(Span<const i64> coords, size_t rank, Span<const u8> values, size_t item,
                      Span<const u8> meta, Span<const i64> cuts, Span<i64> boxes, Span<i64> bounds) {
    Pattern pattern({meta.data, meta.size}, rank);
    return write_pages(coords, rank, values, item, cuts, boxes, bounds,
                       [&](PageWriter& page) { write_keys(page, pattern); });
}

}  // namespace

KERNELS(m) {
    m.def("encode_alto", encode_alto, "coords"_a, "rank"_a, "values"_a, "item"_a, "meta"_a, "cuts"_a,
          "boxes"_a, "bounds"_a);
    m.def(
        "allow_pext", [](bool allowed) { return pext_wanted = allowed && pext_is_fast(); }, "allowed"_a,
        "Returns whether it is now used.");
}
