// Reading a band of a tile of bit planes, as codes or as values.
#pragma once

#include "tiles/dense/planes.hpp"

namespace planes {

// The planes that a read takes. Precision 0 is exact: all of them, and the mends.
struct Precision {
    size_t bits;
    bool exact;

    explicit Precision(size_t asked) : bits(asked ? asked : PLANES), exact(!asked) {
        require(asked <= PLANES, "bad precision");
    }
    size_t pages() const { return 1 + bits + exact; }
    // A code of `bits` bits stands for code * unit + middle: the middle of the 32-bit codes that start with
    // it.
    double unit() const { return double(u64(1) << (PLANES - bits)); }
    double middle() const { return (unit() - 1) / 2; }
};

// `Tile` cannot parse these, as it expects one page for each band.
struct PlaneTile : TileHeader {
    Bytes children, meta;
    size_t bands;

    PlaneTile(const Held& tiles, size_t index, const Box& box, size_t rank) {
        Bytes block = tiles[index];
        children = block.part(0, tiles.refs[index].children * sizeof(Ref));
        static_cast<TileHeader&>(*this) = block.get<TileHeader>(children.size);
        require(encoding == ID && !sparse && (item == 4 || item == 8), "not a tile of bit planes");
        require(rows && cols && page_rows && page_cols == cols && u64(rows) * cols <= MAX_TILE_CELLS,
                "bad page shape");
        bands = (rows - 1) / page_rows + 1;
        require(children.size == bands * BAND_PAGES * sizeof(Ref), "a tile lists the wrong number of pages");
        meta = block.part(children.size + sizeof(TileHeader), meta_size);
        require(meta.size == 2 * u64(cols) * item, "a tile's meta has the wrong size");
        u64 width = 1;
        for (size_t a = 0; a < rank; ++a) {
            require(box.lo[a] >= 0 && box.hi[a] > box.lo[a] && u64(box.hi[a] - box.lo[a]) <= MAX_TILE_CELLS,
                    "bad tile box");
            if (a) require((width *= box.hi[a] - box.lo[a]) <= MAX_TILE_CELLS, "bad tile box");
        }
        require(rows == box.hi[0] - box.lo[0] && cols == width, "a tile does not fit its box");
    }

    Ref page_ref(size_t band, size_t page) const {
        return children.get<Ref>((page * bands + band) * sizeof(Ref));
    }
};

// Cells given outright: their count, their ascending positions in the band, and their values.
struct Listed {
    size_t count = 0;
    Bytes positions, values, rest;

    Listed() = default;
    Listed(Bytes page, size_t item) : count(page.get<u32>(0)) {
        positions = page.part(4, 4 * count);
        values = page.part(4 + positions.size, item * count);
        rest = page.from(4 + positions.size + values.size);
    }

    template <class T>
    void put(size_t first, size_t cells, u8* out) const {
        auto position = [&](size_t i) { return load<u32>(positions.data + 4 * i); };
        size_t i = 0;
        for (size_t end = count; i < end;) {
            size_t half = (i + end) / 2;
            if (position(half) < first) i = half + 1;
            else end = half;
        }
        for (; i < count && position(i) < first + cells; ++i) {
            require(position(i) >= first, "listed cells are out of order");
            std::memcpy(out + (position(i) - first) * sizeof(T), values.data + i * sizeof(T), sizeof(T));
        }
    }
};

// Its cells are numbered row by row. Callers ask only for cells that it has.
struct Band {
    Page shape;  // has no bytes
    Listed kept, mends;
    Precision precision;
    size_t item;
    const u8* planes[PLANES];

    Band(const PlaneTile& tile, u64 number, const Held& pages, size_t first, Precision precision)
        : precision(precision), item(tile.item) {
        require(number < tile.bands, "no such page");
        shape.row = number * tile.page_rows, shape.col = 0, shape.cols = tile.cols;
        shape.rows = std::min<size_t>(tile.page_rows, tile.rows - shape.row);
        size_t cells = shape.rows * shape.cols;
        kept = Listed(pages[first], item);
        if (precision.exact) mends = Listed(pages[first + 1 + PLANES], item);
        require(!kept.rest.size && (!mends.rest.size || mends.rest.size == 4 * cells),
                "a list of cells has the wrong size");
        for (size_t p = 0; p < precision.bits; ++p) {
            Bytes page = pages[first + 1 + p];
            require(page.size == blocks_of(cells) * BLOCK_BYTES, "a plane has the wrong size");
            planes[p] = page.data;
        }
    }

    // Byte `level` of the code of each cell of a block.
    [[gnu::always_inline]] void bytes(size_t block, size_t level, u8* out) const {
        Word words[8];
        size_t above = precision.bits - 8 * level;
#pragma GCC unroll 8
        for (size_t b = 0; b < 8; ++b)
            words[b] = b < above ? load<Word>(planes[above - 1 - b] + block * BLOCK_BYTES) : Word{};
        transpose(words);
#pragma GCC unroll 8
        for (size_t k = 0; k < 8; ++k) store(out + k * BLOCK_BYTES, words[k]);
    }

    // The codes of whole blocks: u8 up to 8 bits, and u16 up to 16.
    void codes(size_t first, size_t blocks, u8* out) const {
        vectorized([=, this] {
            for (size_t k = 0; k < blocks; ++k) {
                if (precision.bits <= 8) {
                    bytes(first + k, 0, out + k * BLOCK);
                    continue;
                }
                u8 low[BLOCK], high[BLOCK];
                bytes(first + k, 0, low), bytes(first + k, 1, high);
                for (size_t i = 0; i < BLOCK; ++i)
                    store(out + 2 * (k * BLOCK + i), u16(low[i] | high[i] << 8));
            }
        });
    }

    void decode(const Scales& scales, size_t first, size_t cells, u8* out) const {
        if (item == 4) decode_as<float>(scales, first, cells, out);
        else decode_as<double>(scales, first, cells, out);
    }

private:
    template <class T>
    void decode_as(const Scales& scales, size_t first, size_t cells, u8* out) const {
        // Only signed integers convert quickly, so a code of 32 bits is moved down by half its range.
        u32 flip = precision.bits == PLANES ? 0x80000000 : 0;
        double unit = precision.unit(), middle = precision.middle() + flip;
        vectorized([=, this, lows = scales.low.data(), steps = scales.step.data()] {
            size_t levels = (precision.bits + 7) / 8;
            u8 parts[4][BLOCK];
            std::int32_t codes[BLOCK];
            for (size_t cell = first, count; cell < first + cells; cell += count) {
                size_t skip = cell % BLOCK, col = u32(cell) % u32(shape.cols);
                count = std::min(BLOCK - skip, first + cells - cell);
                for (size_t level = 0; level < levels; ++level) bytes(cell / BLOCK, level, parts[level]);
                if (levels == 3) std::memset(parts[3], 0, BLOCK);
                // Whole words of cells, which leaves the loops no remainder.
                for (size_t word = skip / 32 * 32; word < skip + count; word += 32) {
                    if (levels == 1)
                        for (size_t i = word; i < word + 32; ++i) codes[i] = parts[0][i];
                    else if (levels == 2)
                        for (size_t i = word; i < word + 32; ++i) codes[i] = parts[0][i] | parts[1][i] << 8;
                    else
                        for (size_t i = word; i < word + 32; ++i)
                            codes[i] = (parts[0][i] | parts[1][i] << 8 | parts[2][i] << 16 |
                                        u32(parts[3][i]) << 24) ^
                                       flip;
                }
                u8* __restrict to = out + (cell - first) * sizeof(T);
                for (size_t i = 0; i < count; ++i)
                    store(to + i * sizeof(T),
                          T(lows[col + i] + (codes[skip + i] * unit + middle) * steps[col + i]));
            }
            if (const u8* tail = mends.rest.size ? mends.rest.data + 4 * first : nullptr)
                for (size_t i = 0; i < cells; ++i)
                    store(out + i * sizeof(T),
                          BitsOf<T>(load<BitsOf<T>>(out + i * sizeof(T)) + load<std::int32_t>(tail + 4 * i)));
        });
        kept.put<T>(first, cells, out);
        mends.put<T>(first, cells, out);
    }
};

}  // namespace planes
