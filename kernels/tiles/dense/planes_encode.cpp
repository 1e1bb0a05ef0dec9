// Writing a tile as bit planes.
#include <limits>

#include "tiles/dense/planes.hpp"

namespace planes {
namespace {

// Other cells are kept as they are: NaN, infinities, and values whose range could overflow.
template <class T>
bool scalable(T value) {
    return std::abs(value) <= std::numeric_limits<T>::max() / 4;
}

template <class T>
void append(std::vector<u8>& to, const T* items, size_t count) {
    to.insert(to.end(), reinterpret_cast<const u8*>(items), reinterpret_cast<const u8*>(items + count));
}

template <class T>
std::vector<u8> ends_of(const u8* data, size_t rows, size_t cols) {
    constexpr T most = std::numeric_limits<T>::max();
    std::vector<T> ends(2 * cols, -most);
    std::fill_n(ends.begin(), cols, most);
    vectorized([=, low = ends.data(), high = ends.data() + cols] {
        for (size_t i = 0; i < rows; ++i)
            for (size_t j = 0; j < cols; ++j) {
                T value = load<T>(data + (i * cols + j) * sizeof(T));
                T down = scalable(value) ? value : most, up = scalable(value) ? value : -most;
                low[j] = down < low[j] ? down : low[j];
                high[j] = up > high[j] ? up : high[j];
            }
    });
    for (size_t j = 0; j < cols; ++j)
        if (ends[j] > ends[cols + j]) ends[j] = ends[cols + j] = 0;
    std::vector<u8> meta;
    append(meta, ends.data(), ends.size());
    return meta;
}

template <class T>
std::vector<u8> list_page(const u8* data, const std::vector<u32>& cells) {
    std::vector<u8> page(4 + cells.size() * (4 + sizeof(T)));
    store(page.data(), u32(cells.size()));
    for (size_t i = 0; i < cells.size(); ++i) {
        store(page.data() + 4 + 4 * i, cells[i]);
        std::memcpy(page.data() + 4 + 4 * cells.size() + i * sizeof(T), data + cells[i] * sizeof(T),
                    sizeof(T));
    }
    return page;
}

// Writes block number `block` of every plane, and how far each cell's bits are from what the planes give
// back.
template <class T>
void weave(const u8* data, size_t count, const double* low, const double* step, u8* const* pages,
           size_t block, BitsOf<T>* misses) {
    vectorized([=] {
        u32 codes[BLOCK] = {};
        for (size_t i = 0; i < count; ++i) {
            T value = load<T>(data + i * sizeof(T));
            // Masks, as a choice between floats would stop the loop from vectorizing.
            u64 above = std::bit_cast<u64>(value - low[i]) & -u64(scalable(value));
            double rounded = std::bit_cast<double>(above) / (step[i] + double(step[i] == 0)) + 0x1p52;
            codes[i] = u32(std::bit_cast<u64>(rounded));
            T back = T(low[i] + (double(std::int32_t(codes[i] ^ 0x80000000)) + 0x1p31) * step[i]);
            misses[i] = std::bit_cast<BitsOf<T>>(value) - std::bit_cast<BitsOf<T>>(back);
        }
        for (size_t level = 0; level < 4; ++level) {
            u8 bytes[BLOCK];
            Word words[8];
            for (size_t i = 0; i < BLOCK; ++i) bytes[i] = codes[i] >> 8 * level;
            std::memcpy(words, bytes, BLOCK);
            transpose(words);
            for (size_t b = 0; b < 8; ++b)
                store(pages[PLANES - 1 - 8 * level - b] + block * BLOCK_BYTES, words[b]);
        }
    });
}

// Fills a band's planes, and returns its kept cells and its mends.
template <class T>
std::pair<std::vector<u8>, std::vector<u8>> encode_band(const u8* data, size_t cells, size_t cols,
                                                        const Scales& scales, u8* const* pages) {
    std::vector<u32> kept, missed, far;
    std::vector<std::int32_t> tail(cells);
    BitsOf<T> misses[BLOCK];
    for (size_t first = 0; first < cells; first += BLOCK) {
        size_t count = std::min(BLOCK, cells - first), col = first % cols;
        weave<T>(data + first * sizeof(T), count, &scales.low[col], &scales.step[col], pages, first / BLOCK,
                 misses);
        for (size_t i = 0, cell = first; i < count; ++i, ++cell) {
            if (!misses[i]) continue;
            if (!scalable(load<T>(data + cell * sizeof(T)))) {
                kept.push_back(cell);
                continue;
            }
            missed.push_back(cell);
            tail[cell] = std::int32_t(misses[i]);
            if (BitsOf<T>(tail[cell]) != misses[i]) far.push_back(cell);
        }
    }
    bool with_tail = (missed.size() - far.size()) * (4 + sizeof(T)) > 4 * cells;
    std::vector<u8> mends = list_page<T>(data, with_tail ? far : missed);
    if (with_tail) append(mends, tail.data(), cells);
    return {list_page<T>(data, kept), std::move(mends)};
}

struct Woven {
    std::vector<u8> meta, planes;
    std::vector<std::vector<u8>> kept, mends;
    std::vector<size_t> starts{0};  // of each band, within a plane
};

template <class T>
Woven encode_as(const u8* data, size_t rows, size_t cols, size_t band_rows) {
    Woven tile;
    tile.meta = ends_of<T>(data, rows, cols);
    Scales scales;
    scales.fit<T>(tile.meta.data(), cols);
    auto cells = [&](size_t row) { return std::min(band_rows, rows - row) * cols; };
    for (size_t row = 0; row < rows; row += band_rows)
        tile.starts.push_back(tile.starts.back() + blocks_of(cells(row)) * BLOCK_BYTES);
    tile.planes.resize(PLANES * tile.starts.back());
    for (size_t row = 0; row < rows; row += band_rows) {
        u8* pages[PLANES];
        for (size_t p = 0; p < PLANES; ++p)
            pages[p] = tile.planes.data() + p * tile.starts.back() + tile.starts[row / band_rows];
        auto [kept, mends] = encode_band<T>(data + row * cols * sizeof(T), cells(row), cols, scales, pages);
        tile.kept.push_back(std::move(kept));
        tile.mends.push_back(std::move(mends));
    }
    return tile;
}

// Returns (the meta, the pages back to back, their bounds).
nb::tuple encode(Span<const u8> matrix, size_t item, size_t cols, size_t band_rows) {
    require(item == 4 || item == 8, "bit planes hold float32 or float64");
    size_t cells = matrix.size / item;
    require(cols && cells && cells <= MAX_TILE_CELLS && cells % cols == 0 && band_rows &&
                band_rows <= cells / cols,
            "bad matrix");
    Woven tile;
    {
        nb::gil_scoped_release unlocked;
        tile = (item == 4 ? encode_as<float> : encode_as<double>)(matrix.data, cells / cols, cols, band_rows);
    }
    std::vector<i64> bounds{0};
    for (const auto& page : tile.kept) bounds.push_back(bounds.back() + page.size());
    for (size_t p = 0; p < PLANES; ++p)
        for (size_t band = 0; band < tile.kept.size(); ++band)
            bounds.push_back(bounds.back() + tile.starts[band + 1] - tile.starts[band]);
    for (const auto& page : tile.mends) bounds.push_back(bounds.back() + page.size());
    nb::bytes data(static_cast<const char*>(nullptr), bounds.back());
    char* to = const_cast<char*>(data.c_str());
    for (const auto& page : tile.kept) to = std::copy(page.begin(), page.end(), to);
    to = std::copy(tile.planes.begin(), tile.planes.end(), to);
    for (const auto& page : tile.mends) to = std::copy(page.begin(), page.end(), to);
    return nb::make_tuple(as_bytes(tile.meta), data, as_bytes(bounds));
}

}  // namespace
}  // namespace planes

KERNELS(m) {
    m.def_submodule("planes").def("encode", planes::encode, "matrix"_a, "item"_a, "cols"_a, "band_rows"_a);
}
