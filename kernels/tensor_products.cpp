// MTTKRP on the pages of a sparse tensor, into one partition's accumulator, and the merge of accumulators.
#include "dispatch.hpp"
#include "sparse.hpp"

namespace {

using Four = double __attribute__((vector_size(32)));
using FourFloats = float __attribute__((vector_size(16)));

constexpr size_t AHEAD = 12;             // cells between asking for a row and using it
constexpr size_t NEAR_BYTES = 256 << 10;  // a matrix this small stays in the cache without being asked for

Four four_at(const double* at) { return load<Four>(reinterpret_cast<const u8*>(at)); }
Four four_at(const float* at) { return __builtin_convertvector(load<FourFloats>(reinterpret_cast<const u8*>(at)), Four); }

// Rows of sums for the indices in [lo, hi). Without a table there is one for each index. With a table there is one
// for each index met so far: `rows` lists those, and the table, which is open-addressed, holds their places plus one.
struct Accumulator {
    Span<double> sums;
    size_t pitch, width;
    i64 lo, hi;
    Span<u32> table;
    Span<i64> rows;
    size_t used;

    void check() const {
        require(width && width <= pitch && lo >= 0 && hi > lo, "bad accumulator");
        size_t room = sums.size < width ? 0 : (sums.size - width) / pitch + 1;
        if (!table.size) return require(u64(hi - lo) <= room, "bad accumulator");
        require(!(table.size & (table.size - 1)) && used <= rows.size && rows.size <= room && rows.size < table.size, "bad accumulator");
    }

    size_t place(i64 index) {
        u64 at = u64(hi - lo) <= table.size ? index - lo : index * 0x9E3779B97F4A7C15ull >> 32;
        for (size_t tries = 0; tries < table.size; ++tries, ++at) {
            u32& entry = table[at & (table.size - 1)];
            if (!entry && used < rows.size) {
                std::fill_n(sums.data + used * pitch, width, 0);
                rows[used] = index;
                entry = ++used;
            }
            if (entry - 1u >= used) break;
            if (rows[entry - 1] == index) return entry - 1;
        }
        fail("a tile holds more cells than its index says");
    }
};

// Some cells, each as its value and the offsets of its rows in the factors and in the sums.
struct Chunk {
    size_t count, factors, width, far = 0;  // the first `far` factors are worth prefetching
    bool far_sums;
    const u8* matrices[MAX_RANK];
    const i64 *offsets[MAX_RANK], *places;
    double values[CELL_CHUNK], *sums;

    template <class T>
    const T* row(size_t f, size_t cell) const {
        return reinterpret_cast<const T*>(matrices[f]) + offsets[f][cell];
    }

    template <class T>
    [[gnu::always_inline]] void prefetch(size_t cell) const {
        for (size_t f = 0; f < far; ++f) prefetch_row(row<T>(f, cell));
        if (far_sums) prefetch_row(sums + places[cell]);
    }
    template <class T>
    [[gnu::always_inline]] void prefetch_row(const T* at) const {
        for (size_t r = 0; r < width; r += 64 / sizeof(T)) __builtin_prefetch(at + r);
        __builtin_prefetch(at + width - 1);
    }

    // Columns [first, first + 4 * N) of one cell, whose products stay in registers.
    template <class T, size_t N>
    void add_columns(size_t cell, size_t first) const {
        Four product[N];
        for (size_t k = 0; k < N; ++k) product[k] = values[cell] * four_at(row<T>(0, cell) + first + 4 * k);
        for (size_t f = 1; f < factors; ++f) {
            const T* in = row<T>(f, cell) + first;
            for (size_t k = 0; k < N; ++k) product[k] *= four_at(in + 4 * k);
        }
        double* out = sums + places[cell] + first;
        for (size_t k = 0; k < N; ++k) store(reinterpret_cast<u8*>(out + 4 * k), four_at(out + 4 * k) + product[k]);
    }

    template <class T>
    void add() const {
        for (size_t i = 0; i < std::min(AHEAD, count); ++i) prefetch<T>(i);
        for (size_t i = 0; i < count; ++i) {
            if (i + AHEAD < count) prefetch<T>(i + AHEAD);
            size_t r = 0;
            for (; r + 16 <= width; r += 16) add_columns<T, 4>(i, r);
            for (; r + 4 <= width; r += 4) add_columns<T, 1>(i, r);
            for (; r < width; ++r) {
                double product = values[i];
                for (size_t f = 0; f < factors; ++f) product *= row<T>(f, i)[r];
                sums[places[i] + r] += product;
            }
        }
    }
};

// Turns indices in [lo, hi) into the offsets of their rows.
void to_offsets(i64* indices, size_t n, i64 lo, i64 hi, size_t pitch) {
    vectorized([=] {
        i64 outside = 0;
        for (size_t i = 0; i < n; ++i) {
            outside |= (indices[i] < lo) | (indices[i] >= hi);
            indices[i] = (u64(indices[i]) - lo) * pitch;
        }
        require(!outside, "a cell lies outside its tile");
    });
}

// `factors` has a matrix of `columns` floats or doubles a row for each axis; that of `mode` is not looked at.
// Columns [first, first + width) of the product are added to the sums. Returns how many of `rows` are now used.
size_t mttkrp(Held tiles, Held pages, Span<const Task> tasks, u8 number, size_t mode, nb::tuple factors, bool single,
              size_t columns, size_t first, size_t width, Span<double> sums, size_t pitch, i64 lo, i64 hi, Span<u32> table,
              Span<i64> rows, size_t used) {
    size_t rank = factors.size(), row_bytes = columns * (single ? sizeof(float) : sizeof(double));
    require(mode < rank && rank >= 2 && rank <= MAX_RANK && fits(first, width, columns), "lengths differ");
    Accumulator accumulator{sums, pitch, width, lo, hi, table, rows, used};
    accumulator.check();
    nb::detail::make_caster<Span<const u8>> buffers[MAX_RANK];
    std::vector<size_t> axes;
    for (size_t a = 0; a < rank; ++a) {
        if (a == mode) continue;
        require(buffers[a].from_python(factors[a], 0, nullptr), "a factor is not a contiguous buffer");
        axes.push_back(a);
    }
    nb::gil_scoped_release unlocked;
    std::vector<i64> coords(rank * CELL_CHUNK);
    i64* places = &coords[mode * CELL_CHUNK];
    Chunk chunk;
    chunk.factors = rank - 1, chunk.width = width, chunk.places = places, chunk.sums = sums.data;
    chunk.far_sums = sums.size * sizeof(double) > NEAR_BYTES;
    auto is_far = [&](size_t a) { return buffers[a].value.size > NEAR_BYTES; };
    chunk.far = std::stable_partition(axes.begin(), axes.end(), is_far) - axes.begin();
    for (size_t f = 0; f < axes.size(); ++f) {
        chunk.matrices[f] = buffers[axes[f]].value.data + first * (row_bytes / columns);
        chunk.offsets[f] = &coords[axes[f] * CELL_CHUNK];
    }
    each_page(tiles, pages, tasks, rank, size_of(Number(number)), [&](SparseReader& reader, const Box&) {
        for (size_t begin = 0; begin < reader.count; begin += CELL_CHUNK) {
            size_t n = chunk.count = std::min(CELL_CHUNK, reader.count - begin);
            const u8* values = reader.decode(begin, n, coords.data(), CELL_CHUNK);
            with_number(Number(number), [&]<class V>(V) {
                for (size_t i = 0; i < n; ++i) chunk.values[i] = double(load<V>(values + i * sizeof(V)));
            });
            for (size_t a : axes) to_offsets(&coords[a * CELL_CHUNK], n, 0, buffers[a].value.size / row_bytes, columns);
            to_offsets(places, n, lo, hi, table.size ? 1 : pitch);
            for (size_t i = 0; i < n && table.size; ++i) places[i] = accumulator.place(lo + places[i]) * pitch;
            vectorized([single, at = &chunk] { single ? at->add<float>() : at->add<double>(); });
        }
    });
    return accumulator.used;
}

// Adds row i of `sums` to row rows[i] of `out`, from column `first` on.
void add_rows(Span<double> out, size_t columns, size_t first, Span<const i64> rows, Span<const double> sums, size_t width) {
    require(width && fits(first, width, columns) && sums.size == rows.size * width, "lengths differ");
    nb::gil_scoped_release unlocked;
    vectorized([=, length = out.size / columns] {
        for (size_t i = 0; i < rows.size; ++i) {
            require(u64(rows[i]) < length, "no such row");
            double* row = out.data + rows[i] * columns + first;
            for (size_t r = 0; r < width; ++r) row[r] += sums[i * width + r];
        }
    });
}

}  // namespace

KERNELS(m) {
    m.def("mttkrp", mttkrp);
    m.def("add_rows", add_rows);
}
