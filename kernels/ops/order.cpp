// Values as integer keys that sort as NumPy sorts them, and the places of keys among sorted edges.
#include <bit>
#include <limits>

#include "binding.hpp"
#include "dispatch.hpp"

namespace {

using i32 = std::int32_t;
constexpr size_t batch = 256;  // keys that are searched side by side, so that their loads overlap
constexpr size_t few_edges = 8;

// The keys of floats, given their bits. Every NaN gets the greatest key. Unless `signed_zero`, -0 is 0.
template <class K>
void float_keys(Span<const K> bits, bool signed_zero, Span<K> keys) {
    nb::gil_scoped_release unlocked;
    require(bits.size == keys.size, "lengths differ");
    constexpr K most = std::numeric_limits<K>::max();
    constexpr K infinity = K(sizeof(K) == 4 ? 0x7f800000 : 0x7ff0000000000000);
    vectorized([=, shift = K(!signed_zero)] {
        for (size_t i = 0; i < bits.size; ++i) {
            K size = bits[i] & most;
            K negative = size == 0 ? shift - 1 : ~size;
            keys[i] = size > infinity ? most : bits[i] < 0 ? negative : size;
        }
    });
}

// For each of `count` keys, how many of the edges are at most that key.
template <class K>
void rank_batch(const K* edges, size_t size, const K* keys, size_t count, i64* __restrict places) {
    if (size <= few_edges) {
        return vectorized([=] {
            K found[batch] = {};
            for (size_t e = 0; e < size; ++e)
                for (size_t i = 0; i < count; ++i) found[i] += edges[e] <= keys[i];
            std::copy_n(found, count, places);
        });
    }
    std::fill_n(places, count, 0);
    for (size_t left = size; left; left /= 2) {
        i64 step = (left + 1) / 2;
        const K* probe = edges + step - 1;
        for (size_t i = 0; i < count; ++i) places[i] += step & -i64(probe[places[i]] <= keys[i]);
    }
}

template <class K>
void rank_keys(Span<const K> edges, Span<const K> keys, Span<i64> places) {
    nb::gil_scoped_release unlocked;
    require(keys.size == places.size, "lengths differ");
    for (size_t at = 0; at < keys.size; at += batch)
        rank_batch(edges.data, edges.size, &keys[at], std::min(batch, keys.size - at), &places[at]);
}

// The same for floats and edges that are about evenly spaced, except that the last edge is in the bin before
// it. NaN goes to place 0.
template <class T>
void rank_evenly(Span<const T> edges, Span<const T> values, Span<i64> places) {
    nb::gil_scoped_release unlocked;
    require(edges.size > 1 && values.size == places.size, "lengths differ");
    const i64 bins = edges.size - 1;
    const T low = edges[0], high = edges[bins];
    const double scale = bins / (double(high) - low), last = bins - 1;
    for (size_t i = 0; i < values.size; ++i) {
        T value = values[i];
        if (!(value >= low && value < high)) {
            places[i] = value > high ? bins + 1 : value == high ? bins : 0;
            continue;
        }
        double guess = (double(value) - low) * scale;
        i64 bin = i64(guess < last ? guess : last);
        while (value < edges[bin]) --bin;
        while (value >= edges[bin + 1]) ++bin;
        places[i] = bin + 1;
    }
}

void count_places(Span<const i64> places, Span<i64> counts) {
    nb::gil_scoped_release unlocked;
    for (i64 place : places) {
        require(u64(place) < counts.size, "a place is out of range");
        ++counts[place];
    }
}

// Lists the distinct keys, as rows of the key, its count and its first place. Returns how many there are, or
// -1 if `found` has too few rows or the keys crowd together in the hash table.
template <class K>
i64 tally_keys(Span<const K> keys, Span<i64> found) {
    nb::gil_scoped_release unlocked;
    const size_t room = found.size / 3;
    require(room && room < 1 << 16, "the table is too large");
    const int bits = std::bit_width(room) + 1;
    std::vector<u16> slots(size_t(1) << bits);  // each holds a row's number plus one
    const size_t mask = slots.size() - 1;
    size_t count = 0, probes = 0;
    for (size_t i = 0; i < keys.size; ++i) {
        const i64 key = keys[i];
        size_t slot = (u64(key) ^ u64(key) >> 32) * 0x9e3779b97f4a7c15 >> (64 - bits);
        for (; slots[slot] && found[3 * (slots[slot] - 1)] != key; slot = (slot + 1) & mask)
            if (++probes > 4 * keys.size) return -1;
        if (!slots[slot]) {
            if (count == room) return -1;
            found[3 * count] = key, found[3 * count + 1] = 0, found[3 * count + 2] = i;
            slots[slot] = ++count;
        }
        ++found[3 * slots[slot] - 2];
    }
    return count;
}

// `keys` is a matrix whose columns are lanes or, if `along_rows`, whose rows are. Each lane's edges cut its
// keys into classes. This counts each class, and returns a sample of it: `rates` out of every 2**32 keys. The
// samples come lane by lane, and `taken` gets their lengths.
template <class K>
nb::bytes sift(Span<const K> keys, bool along_rows, Span<const K> edges, Span<const i64> rates, u32 seed,
               Span<i64> counts, Span<i64> taken) {
    std::vector<K> joined;
    {
        nb::gil_scoped_release unlocked;
        const size_t lanes = taken.size;
        require(lanes && counts.size == edges.size + lanes && rates.size == counts.size, "lengths differ");
        const size_t length = keys.size / lanes, size = edges.size / lanes;
        std::vector<std::vector<K>> samples(lanes);
        auto take = [&](size_t lane, size_t at) {
            size_t count = std::min(batch, length - at);
            K column[batch], kept[batch];
            const K* own = along_rows ? &keys[lane * length + at] : column;
            if (!along_rows)
                for (size_t i = 0; i < count; ++i) column[i] = keys[(at + i) * lanes + lane];
            i64 places[batch];
            rank_batch(edges.data + lane * size, size, own, count, places);
            i64* __restrict tally = &counts[lane * (size + 1)];
            const i64* rate = &rates[lane * (size + 1)];
            constexpr u32 golden = 0x9e3779b9;  // its multiples spread evenly, with no period
            u32 dice = seed + u32(at) * golden;
            size_t found = 0;
            for (size_t i = 0; i < count; ++i, dice += golden) {
                ++tally[places[i]];
                kept[found] = own[i];
                found += dice < rate[places[i]];
            }
            samples[lane].insert(samples[lane].end(), kept, kept + found);
        };
        if (along_rows) {
            for (size_t lane = 0; lane < lanes; ++lane)
                for (size_t at = 0; at < length; at += batch) take(lane, at);
        } else {
            for (size_t at = 0; at < length; at += batch)
                for (size_t lane = 0; lane < lanes; ++lane) take(lane, at);
        }
        for (size_t lane = 0; lane < lanes; ++lane) {
            taken[lane] = samples[lane].size();
            joined.insert(joined.end(), samples[lane].begin(), samples[lane].end());
        }
    }
    return as_bytes(joined);
}

template <class K, class T>
void define(nb::module_& m) {
    m.def("float_keys", float_keys<K>, "bits"_a, "signed_zero"_a, "keys"_a);
    m.def("rank_keys", rank_keys<K>, "edges"_a, "keys"_a, "places"_a);
    m.def("rank_evenly", rank_evenly<T>, "edges"_a, "values"_a, "places"_a);
    m.def("tally_keys", tally_keys<K>, "keys"_a, "found"_a);
    m.def("sift", sift<K>, "keys"_a, "along_rows"_a, "edges"_a, "rates"_a, "seed"_a, "counts"_a, "taken"_a);
}

}  // namespace

KERNELS(m) {
    define<i64, double>(m);
    define<i32, float>(m);
    m.def("count_places", count_places, "places"_a, "counts"_a);
}
