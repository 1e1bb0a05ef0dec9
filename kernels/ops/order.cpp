// Loops over values as integer keys that sort as NumPy sorts them: see arraystore/ops/order/keys.py.
// With `floats`, a kernel is given the bits of floats, and makes their keys as it goes.
#include <bit>
#include <limits>

#include "binding.hpp"
#include "dispatch.hpp"

namespace {

using i32 = std::int32_t;
constexpr size_t batch = 256;    // keys at a time, which stay in the nearest cache
constexpr size_t few_edges = 9;  // that are faster to compare with one by one, in vectors
constexpr size_t abreast = 8;    // searches or lanes that go side by side

// Every NaN gets the greatest key. Unless `signed_zero`, -0 is 0. It may work in place.
template <class K>
void to_keys(const K* bits, size_t count, K* keys, bool signed_zero = false) {
    constexpr K most = std::numeric_limits<K>::max();
    constexpr K infinity = K(sizeof(K) == 4 ? 0x7f800000 : 0x7ff0000000000000);
    vectorized([=, zero = -K(signed_zero)] {
#pragma GCC ivdep
        for (size_t i = 0; i < count; ++i) {
            K size = bits[i] & most;
            K negative = size == 0 ? zero : ~size;
            keys[i] = size > infinity ? most : bits[i] < 0 ? negative : size;
        }
    });
}

template <class K>
void float_keys(Span<const K> bits, bool signed_zero, Span<K> keys) {
    nb::gil_scoped_release unlocked;
    require(bits.size == keys.size, "lengths differ");
    to_keys(bits.data, bits.size, keys.data, signed_zero);
}

// Calls `work(keys, count, at)` for each batch.
template <class K, class Work>
void each_batch(const K* values, size_t size, bool floats, Work work) {
    K keys[batch];
    for (size_t at = 0; at < size; at += batch) {
        size_t count = std::min(batch, size - at);
        if (floats) to_keys(values + at, count, keys);
        work(floats ? keys : values + at, count, at);
    }
}

template <size_t n, class K>
void bisect(const K* edges, size_t size, const K* keys, i64* places) {
    const K* at[n];
    std::fill_n(at, n, edges);
    for (size_t left = size; left; left /= 2) {
        size_t step = (left + 1) / 2;
#pragma GCC unroll 8
        for (size_t i = 0; i < n; ++i) {
            const K* next = at[i] + step;
            asm("" : "+r"(next));  // or the compiler makes a branch, which half the keys mispredict
            at[i] = next[-1] <= keys[i] ? next : at[i];
        }
    }
    for (size_t i = 0; i < n; ++i) places[i] = at[i] - edges;
}

// For each key of a batch, how many of the edges are at most that key.
template <class K>
void rank_batch(const K* edges, size_t size, const K* keys, size_t count, i64* places) {
    if (size <= few_edges) {
        return vectorized([=] {
            K found[batch] = {};
            for (size_t e = 0; e < size; ++e)
                for (size_t i = 0; i < count; ++i) found[i] += edges[e] <= keys[i];
            std::copy_n(found, count, places);
        });
    }
    size_t i = 0;
    for (; i + abreast <= count; i += abreast) bisect<abreast>(edges, size, keys + i, places + i);
    for (; i < count; ++i) bisect<1>(edges, size, keys + i, places + i);
}

// Gives each value's place, or else `counts` the values at each place.
void deliver(const i64* found, size_t count, size_t at, bool counts, Span<i64> out) {
    if (!counts) std::copy_n(found, count, &out[at]);
    else
        for (size_t i = 0; i < count; ++i) ++out[found[i]];
}

template <class K>
void rank_keys(Span<const K> edges, Span<const K> values, bool floats, bool counts, Span<i64> out) {
    nb::gil_scoped_release unlocked;
    require(out.size == (counts ? edges.size + 1 : values.size), "lengths differ");
    each_batch(values.data, values.size, floats, [&](const K* keys, size_t count, size_t at) {
        i64 found[batch];
        rank_batch(edges.data, edges.size, keys, count, found);
        deliver(found, count, at, counts, out);
    });
}

// The same for floats and finite edges that are about evenly spaced. NaN goes to place 0.
template <class T>
void rank_evenly(Span<const T> edges, Span<const T> values, bool counts, Span<i64> out) {
    nb::gil_scoped_release unlocked;
    require(edges.size > 1 && edges.size < 1 << 30, "there are too few or too many edges");
    require(out.size == (counts ? edges.size + 1 : values.size), "lengths differ");
    const double low = edges[0], bins = edges.size - 1, scale = bins / (edges[edges.size - 1] - low);
    for (size_t at = 0; at < values.size; at += batch) {
        const size_t count = std::min(batch, values.size - at);
        const T* own = &values[at];
        i64 found[batch];
        vectorized([=, &found] {
            for (size_t i = 0; i < count; ++i) {
                double guess =
                    (own[i] - low) * scale + 0.5;  // the nearest edge, which one comparison settles
                guess = guess > 0 ? guess : 0;
                found[i] = i32(guess < bins ? guess : bins);
            }
        });
        for (size_t i = 0; i < count; ++i) found[i] += edges[found[i]] <= own[i];
        deliver(found, count, at, counts, out);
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
i64 tally_keys(Span<const K> values, bool floats, Span<i64> found) {
    nb::gil_scoped_release unlocked;
    const size_t room = found.size / 3;
    require(room && room < 1 << 16, "the table is too large");
    const int bits = std::bit_width(room) + 1;
    std::vector<u16> table(size_t(1) << bits);  // each slot holds a row's number plus one
    i64 rows = 0;
    size_t probes = 0;
    each_batch(values.data, values.size, floats, [&](const K* keys, size_t count, size_t at) {
        u16* const slots = table.data();
        i64* const listed = found.data;
        const size_t mask = table.size() - 1, shift = 64 - bits;
        if (probes > 4 * (at + batch)) rows = -1;
        for (size_t i = 0, n = rows < 0 ? 0 : count; i < n; ++i) {
            const i64 key = keys[i];
            size_t slot = (u64(key) ^ u64(key) >> 32) * 0x9e3779b97f4a7c15 >> shift;
            for (; slots[slot] && listed[3 * slots[slot] - 3] != key; slot = (slot + 1) & mask) ++probes;
            if (!slots[slot]) [[unlikely]] {
                if (size_t(rows) == room) return void(rows = -1);
                listed[3 * rows] = key, listed[3 * rows + 1] = 0, listed[3 * rows + 2] = at + i;
                slots[slot] = ++rows;
            }
            ++listed[3 * slots[slot] - 2];
        }
    });
    return rows;
}

// One lane of a sieve. Its edges cut the keys into classes. Each class is counted, and is sampled at its
// rate, which is out of 2**30.
template <class K>
struct Lane {
    const K* edges;
    size_t size;
    const i64* rates;
    i64* counts;
    std::vector<K> sample = {};

    void add(const K* keys, size_t count, u32 seed) {
        K chance[batch];
        if (size <= few_edges) {
            vectorized([=, &chance, edges = edges, size = size, rates = rates, counts = counts] {
                std::fill_n(chance, count, K(rates[0]));
                counts[0] += count;
                for (size_t e = 0; e < size; ++e) {
                    const K edge = edges[e], change = rates[e + 1] - rates[e];
                    K above = count;
                    for (size_t i = 0; i < count; ++i) {
                        K below = -K(keys[i] < edge);
                        above += below, chance[i] += change & ~below;
                    }
                    counts[e] -= above, counts[e + 1] += above;
                }
            });
        } else {
            i64 places[batch];
            rank_batch(edges, size, keys, count, places);
            for (size_t i = 0; i < count; ++i) ++counts[places[i]], chance[i] = rates[places[i]];
        }
        u8 taken[batch] = {};
        vectorized([=, &chance, &taken] {
            for (u32 i = 0; i < count; ++i) taken[i] = i32((seed + i * golden) >> 2) < i32(chance[i]);
        });
        for (size_t i = 0; i < count; i += 8)
            for (u64 some = load<u64>(taken + i); some; some &= some - 1)
                sample.push_back(keys[i + std::countr_zero(some) / 8]);
    }

    static constexpr u32 golden = 0x9e3779b9;  // its multiples spread evenly, with no period
};

// `values` is a matrix whose columns are lanes or, if `along_rows`, whose rows are. Returns the samples lane
// by lane, and `taken` gets their lengths.
template <class K>
nb::bytes sift(Span<const K> values, bool floats, bool along_rows, Span<const K> edges, Span<const i64> rates,
               u32 seed, Span<i64> counts, Span<i64> taken) {
    std::vector<K> joined;
    {
        nb::gil_scoped_release unlocked;
        const size_t width = taken.size;
        require(width && counts.size == edges.size + width && rates.size == counts.size, "lengths differ");
        const size_t length = values.size / width, size = edges.size / width;
        std::vector<Lane<K>> lanes;
        for (size_t l = 0; l < width; ++l)
            lanes.push_back({edges.data + l * size, size, &rates[l * (size + 1)], &counts[l * (size + 1)]});
        auto add = [&](size_t lane, const K* own, size_t count, size_t first) {
            each_batch(own, count, floats, [&](const K* keys, size_t n, size_t at) {
                lanes[lane].add(keys, n, seed + u32(first + at) * Lane<K>::golden);
            });
        };
        for (size_t l = 0; l < width && along_rows; ++l) add(l, &values[l * length], length, 0);
        for (size_t at = 0; at < length && !along_rows; at += batch)
            for (size_t first = 0; first < width; first += abreast) {
                const size_t count = std::min(batch, length - at), some = std::min(abreast, width - first);
                K columns[abreast][batch + 8];
                const K* from = &values[at * width + first];
                for (size_t i = 0; i < count; ++i, from += width)
                    for (size_t l = 0; l < some; ++l) columns[l][i] = from[l];
                for (size_t l = 0; l < some; ++l) add(first + l, columns[l], count, at);
            }
        for (size_t l = 0; l < width; ++l) {
            taken[l] = lanes[l].sample.size();
            joined.insert(joined.end(), lanes[l].sample.begin(), lanes[l].sample.end());
        }
    }
    return as_bytes(joined);
}

// Sorts each row of a matrix by Batcher's network, with a different row in each element of a vector.
template <class K>
void sort_rows(Span<const K> values, bool floats, bool signed_zero, size_t length, Span<K> keys) {
    nb::gil_scoped_release unlocked;
    constexpr size_t side = 64 / sizeof(K);
    require(length && length <= batch && values.size % length == 0 && keys.size == values.size,
            "lengths differ");
    std::vector<std::array<u16, 2>> network;
    for (size_t p = 1; p < length; p *= 2)
        for (size_t k = p; k; k /= 2)
            for (size_t j = k % p; j + k < length; j += 2 * k)
                for (size_t i = j; i < j + k && i + k < length; ++i)
                    if ((i ^ (i + k)) < 2 * p) network.push_back({u16(i * side), u16((i + k) * side)});
    alignas(64) K turned[batch * side] = {};
    for (size_t at = 0; at < values.size; at += side * length) {
        const size_t rows = std::min(side, (values.size - at) / length);
        const K* from = &values[at];
        for (size_t r = 0; r < rows; ++r)
            for (size_t i = 0; i < length; ++i) turned[i * side + r] = *from++;
        if (floats) to_keys(turned, length * side, turned, signed_zero);
        vectorized([own = turned, pairs = std::span(network)] {
            typedef K Vector __attribute__((vector_size(32)));
            for (auto [i, j] : pairs) {
                Vector *low = reinterpret_cast<Vector*>(own + i), *high = reinterpret_cast<Vector*>(own + j);
                for (int half = 0; half < 2; ++half) {
                    Vector a = low[half], b = high[half];
                    if constexpr (sizeof(K) == 4) low[half] = a < b ? a : b, high[half] = a < b ? b : a;
                    else {
                        Vector swap = (a ^ b) & (a > b);
                        low[half] = a ^ swap, high[half] = b ^ swap;
                    }
                }
            }
        });
        K* to = &keys[at];
        for (size_t r = 0; r < rows; ++r)
            for (size_t i = 0; i < length; ++i) *to++ = turned[i * side + r];
    }
}

// The inverse of `to_keys`, in place.
template <class K>
void float_bits(Span<K> keys) {
    nb::gil_scoped_release unlocked;
    constexpr K most = std::numeric_limits<K>::max();
    constexpr K nan = K(sizeof(K) == 4 ? 0x7fc00000 : 0x7ff8000000000000);
    vectorized([=] {
        for (K& key : keys) key = key == most ? nan : key < 0 ? key ^ most : key;
    });
}

template <class K, class T>
void define(nb::module_& m) {
    m.def("float_keys", float_keys<K>, "bits"_a, "signed_zero"_a, "keys"_a);
    m.def("float_bits", float_bits<K>, "keys"_a);
    m.def("rank_keys", rank_keys<K>, "edges"_a, "values"_a, "floats"_a, "counts"_a, "out"_a);
    m.def("rank_evenly", rank_evenly<T>, "edges"_a, "values"_a, "counts"_a, "out"_a);
    m.def("tally_keys", tally_keys<K>, "values"_a, "floats"_a, "found"_a);
    m.def("sift", sift<K>, "values"_a, "floats"_a, "along_rows"_a, "edges"_a, "rates"_a, "seed"_a, "counts"_a,
          "taken"_a);
    m.def("sort_rows", sort_rows<K>, "values"_a, "floats"_a, "signed_zero"_a, "length"_a, "keys"_a);
}

}  // namespace

KERNELS(m) {
    define<i64, double>(m);
    define<i32, float>(m);
    m.def("count_places", count_places, "places"_a, "counts"_a);
}
