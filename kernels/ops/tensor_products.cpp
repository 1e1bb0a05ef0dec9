// MTTKRP on the pages of a sparse tensor, into one partition's accumulator, and the merge of accumulators.
#include "dispatch.hpp"
#include "tiles/sparse/search.hpp"
#include "tiles/sparse/tensor_pages.hpp"

namespace {

// These are unaligned types, because GCC takes a memcpy of 32 bytes through the stack.
typedef double Four __attribute__((vector_size(32), aligned(8)));
typedef float FourFloats __attribute__((vector_size(16), aligned(4)));

constexpr size_t AHEAD = 12;              // cells between asking for a row and using it
constexpr size_t NEAR_BYTES = 256 << 10;  // a matrix this small stays in the cache without being asked for

Four four_at(const double* at) { return *reinterpret_cast<const Four*>(at); }
Four four_at(const float* at) {
    return __builtin_convertvector(*reinterpret_cast<const FourFloats*>(at), Four);
}

// Always inlined, as GCC drops calls to a function that only prefetches.
template <size_t N, class T>
[[gnu::always_inline]] inline void prefetch(const T* at) {
    for (size_t r = 0; r < N; r += 64 / sizeof(T)) __builtin_prefetch(at + r);
    __builtin_prefetch(at + N - 1);
}

// Rows of sums for the indices in [lo, hi). Without a table there is one for each index. With a table there
// is one for each index met so far: `rows` lists those, and the table, which is open-addressed, holds their
// places plus one.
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
        require(!(table.size & (table.size - 1)) && used <= rows.size && rows.size <= room &&
                    rows.size < table.size,
                "bad accumulator");
    }

    // Replaces indices by the places of their rows.
    void find(i64* indices, size_t n) {
        if (table.size)
            std::transform(indices, indices + n, indices, [&](i64 index) { return place(index); });
        else std::transform(indices, indices + n, indices, [lo = lo](i64 index) { return index - lo; });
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

// Some cells, each as its value and its rows in the factors and in the sums.
struct Chunk {
    size_t count, factors, columns, width, pitch;
    size_t far;  // so many factors, the first ones, are worth prefetching
    bool far_sums;
    const u8* matrices[MAX_RANK];
    const i64 *indices[MAX_RANK], *places;
    double values[CELL_CHUNK], *sums;

    // Columns [first, first + 4 * N), whose products stay in registers.
    // F is the number of factors, or 0 for any.
    template <class T, size_t N, size_t F>
    void add_columns(size_t first) const {
        const size_t n = count, inputs = F ? F : factors, stride = columns, out_stride = pitch, wanted = far;
        const bool sums_wanted = far_sums;
        const i64 *index[F ? F : MAX_RANK], *place = places;
        const T* in[F ? F : MAX_RANK];
        for (size_t f = 0; f < inputs; ++f)
            in[f] = reinterpret_cast<const T*>(matrices[f]) + first, index[f] = indices[f];
        double* out = sums + first;
        auto row = [&](size_t f, size_t i) { return in[f] + index[f][i] * stride; };
        for (size_t i = wanted || sums_wanted ? 0 : AHEAD; i < n + AHEAD; ++i) {
            if (i < n) {
                for (size_t f = 0; f < inputs && f < wanted; ++f) prefetch<4 * N>(row(f, i));
                if (sums_wanted) prefetch<4 * N>(out + place[i] * out_stride);
            }
            if (i < AHEAD) continue;
            size_t cell = i - AHEAD;
            Four product[N];
            for (size_t k = 0; k < N; ++k) product[k] = values[cell] * four_at(row(0, cell) + 4 * k);
            for (size_t f = 1; f < inputs; ++f)
                for (size_t k = 0; k < N; ++k) product[k] *= four_at(row(f, cell) + 4 * k);
            Four* sum = reinterpret_cast<Four*>(out + place[cell] * out_stride);
            for (size_t k = 0; k < N; ++k) sum[k] += product[k];
        }
    }

    template <class T>
    void add_last_columns(size_t first) const {
        for (size_t i = 0; i < count; ++i)
            for (size_t r = first; r < width; ++r) {
                double product = values[i];
                for (size_t f = 0; f < factors; ++f)
                    product *= reinterpret_cast<const T*>(matrices[f])[indices[f][i] * columns + r];
                sums[places[i] * pitch + r] += product;
            }
    }

    template <class T, size_t F>
    void add_fours() const {
        size_t r = 0;
        for (; r + 16 <= width; r += 16) add_columns<T, 4, F>(r);
        for (; r + 4 <= width; r += 4) add_columns<T, 1, F>(r);
    }

    template <class T>
    void add() const {
        if (factors == 2) add_fours<T, 2>();
        else if (factors == 3) add_fours<T, 3>();
        else if (factors == 4) add_fours<T, 4>();
        else add_fours<T, 0>();
        if (width % 4) add_last_columns<T>(width - width % 4);
    }
};

void check_indices(const i64* indices, size_t n, i64 lo, i64 hi) {
    vectorized([=] { require(all_inside(indices, n, lo, hi), "a cell lies outside its tile"); });
}

// Where part `part` of `parts` begins on an axis, for parts with about as many cells each, going by the
// pages' boxes.
i64 cut_at(const Held& tiles, Span<const Task> tasks, size_t axis, i64 lo, i64 hi, size_t part,
           size_t parts) {
    if (part == 0 || part == parts) return part ? hi : lo;
    std::vector<std::pair<double, double>> spans;
    for (const Task& task : tasks) {
        Tile tile = held_tile(tiles, task.tile);
        require(tile.sparse && axis < tile.cols, "a tile does not fit its array");
        Box box = tile.page_box(task.number);
        spans.emplace_back(box.lo[axis], std::max(double(box.hi[axis]) - double(box.lo[axis]), 1.0));
    }
    while (lo < hi) {
        i64 middle = lo + (hi - lo) / 2;
        double below = 0;
        for (auto [start, length] : spans) below += std::clamp((middle - start) / length, 0.0, 1.0);
        if (below * parts < double(part * spans.size())) lo = middle + 1;
        else hi = middle;
    }
    return lo;
}

// Drops the cells whose index on `mode` is outside [lo, hi), and returns how many are left.
size_t keep_cells(i64* coords, size_t rank, size_t mode, double* values, size_t n, i64 lo, i64 hi) {
    u16 kept[CELL_CHUNK];
    size_t count = 0;
    for (size_t i = 0; i < n; ++i) {
        kept[count] = i;
        count += u64(coords[mode * CELL_CHUNK + i]) - lo < u64(hi - lo);
    }
    if (count == n) return n;
    for (size_t a = 0; a < rank; ++a)
        for (size_t i = 0; i < count; ++i) coords[a * CELL_CHUNK + i] = coords[a * CELL_CHUNK + kept[i]];
    for (size_t i = 0; i < count; ++i) values[i] = values[kept[i]];
    return count;
}

// `factors` has a matrix of `columns` floats or doubles a row for each axis; that of `mode` is not looked at.
// Columns [first, first + width) of the product are added to the sums. Returns how many of `rows` are now
// used.
// Of several `parts` that run at once, each takes its own range of the sums' rows or else its own pages.
size_t mttkrp(Held tiles, Held pages, Span<const Task> tasks, u8 number, size_t mode, nb::tuple factors,
              bool single, size_t columns, size_t first, size_t width, Span<double> sums, size_t pitch,
              i64 lo, i64 hi, Span<u32> table, Span<i64> rows, size_t used, size_t part, size_t parts,
              bool by_rows) {
    size_t rank = factors.size(), row_bytes = columns * (single ? sizeof(float) : sizeof(double));
    require(mode < rank && rank >= 2 && rank <= MAX_RANK && fits(first, width, columns) && part < parts,
            "lengths differ");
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
    chunk.factors = axes.size(), chunk.columns = columns, chunk.width = width, chunk.pitch = pitch;
    chunk.places = places, chunk.sums = sums.data;
    chunk.far_sums = sums.size * sizeof(double) > NEAR_BYTES;
    auto is_far = [&](size_t a) { return buffers[a].value.size > NEAR_BYTES; };
    chunk.far = std::stable_partition(axes.begin(), axes.end(), is_far) - axes.begin();
    for (size_t f = 0; f < axes.size(); ++f) {
        chunk.matrices[f] = buffers[axes[f]].value.data + first * (row_bytes / columns);
        chunk.indices[f] = &coords[axes[f] * CELL_CHUNK];
    }
    i64 own_lo = by_rows ? cut_at(tiles, tasks, mode, lo, hi, part, parts) : lo;
    i64 own_hi = by_rows ? cut_at(tiles, tasks, mode, lo, hi, part + 1, parts) : hi;
    auto wanted = [&](size_t page, const Box& box) {
        return by_rows ? box.lo[mode] < own_hi && box.hi[mode] > own_lo : page % parts == part;
    };
    each_wanted_page(
        tiles, pages, tasks, rank, size_of(Number(number)), wanted, [&](SparseReader& reader, const Box&) {
            for (size_t begin = 0; begin < reader.count; begin += CELL_CHUNK) {
                size_t n = std::min(CELL_CHUNK, reader.count - begin);
                const u8* values = reader.decode(begin, n, coords.data(), CELL_CHUNK);
                with_number(Number(number), [&]<class V>(V) {
                    for (size_t i = 0; i < n; ++i) chunk.values[i] = double(load<V>(values + i * sizeof(V)));
                });
                check_indices(places, n, lo, hi);
                if (by_rows) n = keep_cells(coords.data(), rank, mode, chunk.values, n, own_lo, own_hi);
                chunk.count = n;
                for (size_t a : axes)
                    check_indices(&coords[a * CELL_CHUNK], n, 0, buffers[a].value.size / row_bytes);
                accumulator.find(places, n);
                vectorized([single, at = &chunk] { single ? at->add<float>() : at->add<double>(); });
            }
        });
    return accumulator.used;
}

// Adds row i of `sums` to row rows[i] of `out`, from column `first` on.
void add_rows(Span<double> out, size_t columns, size_t first, Span<const i64> rows, Span<const double> sums,
              size_t width) {
    require(width && fits(first, width, columns) && sums.size == rows.size * width, "lengths differ");
    nb::gil_scoped_release unlocked;
    vectorized([=, length = out.size / columns] {
        for (size_t i = 0; i < rows.size; ++i) {
            require(u64(rows[i]) < length, "no such row");
            if (i + AHEAD < rows.size && u64(rows[i + AHEAD]) < length)
                prefetch<16>(out.data + rows[i + AHEAD] * columns + first);
            double* row = out.data + rows[i] * columns + first;
            for (size_t r = 0; r < width; ++r) row[r] += sums[i * width + r];
        }
    });
}

}  // namespace

KERNELS(m) {
    m.def("mttkrp", mttkrp, "tiles"_a, "pages"_a, "tasks"_a, "number"_a, "mode"_a, "factors"_a, "single"_a,
          "columns"_a, "first"_a, "width"_a, "sums"_a, "pitch"_a, "lo"_a, "hi"_a, "table"_a, "rows"_a,
          "used"_a, "part"_a, "parts"_a, "by_rows"_a);
    m.def("add_rows", add_rows, "out"_a, "columns"_a, "first"_a, "rows"_a, "sums"_a, "width"_a);
}
