// A tile's block, and what an encoding must implement to be read. The layout is in docs/format.md.
#pragma once

#include <memory>
#include <span>

#include "model/selection.hpp"
#include "storage/pool.hpp"
#include "tiles/numbers.hpp"

constexpr u64 MAX_TILE_CELLS = 1ull << 30;
constexpr u8 PLAIN = 1;

// Mirrors Header in arraystore/tiles/tile.py.
struct TileHeader {
    u8 encoding, item;
    u16 sparse;
    u32 rows, cols;            // sparse: the cell count and the rank
    u32 page_rows, page_cols;  // sparse: the page count and 0
    u32 meta_size;
};
static_assert(sizeof(TileHeader) == 24);

// Page references, header, the pages' boxes (sparse tiles only), what the pages share, and, if there
// are no references, the only page.
struct Tile : TileHeader {
    Ref ref;
    Bytes children, boxes, meta, own_page;

    Tile(const Ref& ref, Bytes block) : ref(ref) {
        children = block.part(0, ref.children * sizeof(Ref));
        static_cast<TileHeader&>(*this) = block.get<TileHeader>(children.size);
        require(rows && cols && page_rows && (sparse ? cols <= MAX_RANK : page_cols), "a tile has no cells");
        require(item && item <= 16 && !(item & (item - 1)), "bad item size");
        if (!sparse)
            require(u64(rows) * cols <= MAX_TILE_CELLS && page_cols <= cols &&
                        (page_cols == cols || page_rows == 1),
                    "bad page shape");
        require(pages() == std::max<u64>(ref.children, 1), "a tile lists the wrong number of pages");
        Bytes rest = block.from(children.size + sizeof(TileHeader));
        boxes = rest.part(0, sparse ? pages() * 2 * cols * sizeof(i64) : 0);
        meta = rest.part(boxes.size, meta_size);
        own_page = rest.from(boxes.size + meta_size);
    }

    u64 pages_across() const { return page_cols == cols ? 1 : (cols - 1) / page_cols + 1; }
    u64 pages() const { return sparse ? page_rows : ((rows - 1) / page_rows + 1) * pages_across(); }
    Ref page_ref(u64 number) const { return ref.children ? children.get<Ref>(number * sizeof(Ref)) : ref; }
    // The page's bytes, given the block that `page_ref` names.
    Bytes page_in(Bytes block) const { return ref.children ? block : own_page; }
    Box page_box(u64 number) const {
        size_t size = 2 * cols * sizeof(i64);
        return Box(reinterpret_cast<const i64*>(boxes.part(number * size, size).data), cols);
    }
};

// One page that a read needs, and the positions on the selection's first axis that it serves.
struct Task {
    i64 tile, number, begin, end;
};

// A rectangle of a dense tile's matrix view.
struct Page {
    Bytes bytes;
    size_t row, col, rows, cols;

    Page() = default;
    Page(const Tile& tile, u64 number, Bytes block) : bytes(tile.page_in(block)) {
        require(number < tile.pages(), "no such page");
        u64 across = tile.pages_across();
        row = (across == 1 ? number : number / across) * tile.page_rows;
        col = across == 1 ? 0 : number % across * tile.page_cols;
        rows = std::min<size_t>(tile.page_rows, tile.rows - row);
        cols = std::min<size_t>(tile.page_cols, tile.cols - col);
    }
};

// Rows [row, row + count) of a page, which are entries [at, at + count) of a vector along the rows.
struct Rows {
    Page page;
    size_t row, count, at;
};

// Several vectors of one length, side by side: vector j starts at data + j * pitch.
template <class T>
struct Vectors {
    T* data;
    size_t count, pitch;
    T* operator[](size_t j) const { return data + j * pitch; }
};

// A product of some of a tile's rows with vectors, added to `out`.
// Vectors along the columns start at the tile's first column; those along the rows follow Rows::at.
struct Product {
    bool left;      // u @ x rather than x @ v
    Number number;  // of the array
    std::span<const Rows> rows;
    Vectors<const float> single;  // exactly one of these two has data
    Vectors<const double> twice;
    Vectors<double> out;

    // Calls f(a vector, its result).
    template <class F>
    void each_vector(F&& f) const {
        for (size_t j = 0; j < out.count; ++j) {
            if (twice.data) f(twice[j], out[j]);
            else f(single[j], out[j]);
        }
    }
};

// The least or greatest value of each column, or each row, of some of a tile's rows, merged into `out`.
// NaN wins.
struct Extremes {
    bool of_columns, greatest;
    Number number;
    std::span<const Rows> rows;
    double* out;

    void take(size_t at, double value) const {
        if (value != value || (greatest ? value > out[at] : value < out[at])) out[at] = value;
    }
};

// The mean of each column, or each row, of some of a tile's rows, and the sum of squared distances from it.
// They are merged into `out`, which has a count, a mean and that sum for each.
struct Moments {
    bool of_columns;
    Number number;
    std::span<const Rows> rows;
    double* out;

    // The rule of Chan, Golub and LeVeque.
    void take(size_t at, double count, double mean, double squares) const {
        double *own = out + 3 * at, gap = mean - own[1], share = count / (own[0] + count);
        own[2] += own[0] ? squares + gap * (own[0] * share) * gap : squares;
        own[1] += gap * share;
        own[0] += count;
    }
};

class StripReader;

class DenseReader {
public:
    virtual ~DenseReader() = default;
    // Checks a page's size. The calls below are only given pages that passed, and rectangles inside them.
    virtual void check(const Page& page) = 0;
    // Writes a rectangle's values row by row, `pitch` bytes apart.
    virtual void decode(const Page& page, size_t row, size_t rows, size_t col, size_t cols, u8* out,
                        size_t pitch) = 0;
    // Hints that a row is about to be decoded. The default suits pages that hold rows of one size in order.
    virtual void expect(const Page& page, size_t row) {
        size_t size = u32(page.bytes.size) / u32(page.rows);
        for (size_t at = 0; at < std::min<size_t>(size, 1024); at += 64)
            __builtin_prefetch(page.bytes.data + row * size + at);
    }
    // These compute on the encoded form. If one returns false the rows are decoded instead.
    virtual bool multiply(const Product&) { return false; }
    virtual bool extremes(const Extremes&) { return false; }
    virtual bool moments(const Moments&) { return false; }
    // Adds the rows' Gram matrix to `out`.
    virtual bool gram(Number, std::span<const Rows>, Vectors<double>) { return false; }
    // This reader, if it can give the tile's values as strips, and they are such numbers.
    virtual StripReader* strips(Number) { return nullptr; }
};

class SparseReader {
public:
    size_t count = 0;     // cells in the open page
    bool sorted = false;  // whether they are in lexicographic order

    virtual ~SparseReader() = default;
    virtual void open(Bytes page, const Box& box) = 0;
    virtual i64 coordinate(size_t axis, size_t cell) = 0;
    // Writes coordinate a of cell `first + i` to coords[a * pitch + i], and returns the cells' values.
    virtual const u8* decode(size_t first, size_t cells, i64* coords, size_t pitch) = 0;
};

template <class Reader>
struct Readers {
    using Make = std::unique_ptr<Reader> (*)(const Tile&);
    static inline Make table[256] = {};

    // `static const bool added = Readers<DenseReader>::add<Plain>(1);` registers an encoding's id.
    template <class Encoding>
    static bool add(u8 id) {
        table[id] = [](const Tile& tile) -> std::unique_ptr<Reader> {
            return std::make_unique<Encoding>(tile);
        };
        return true;
    }
    static std::unique_ptr<Reader> of(const Tile& tile) {
        require(table[tile.encoding] && bool(tile.sparse) == std::is_same_v<Reader, SparseReader>,
                "unknown encoding");
        return table[tile.encoding](tile);
    }
};

// The boxes of held tiles, one for each.
struct Boxes {
    Span<const i64> bounds;
    size_t rank;
    size_t size() const { return bounds.size / (2 * rank); }
    Box operator[](size_t i) const {
        require(i < size(), "no such box");
        return Box(bounds.data + 2 * rank * i, rank);
    }
};

inline Tile held_tile(const Held& tiles, size_t i) {
    Bytes block = tiles[i];
    return Tile(tiles.refs[i], block);
}

// A dense tile is a matrix of its box's first axis by all the others.
inline void check_shape(const Tile& tile, const Box& box, size_t rank) {
    u64 cols = 1;
    for (size_t a = 0; a < rank; ++a) {
        require(box.lo[a] >= 0 && box.hi[a] > box.lo[a] && u64(box.hi[a] - box.lo[a]) <= MAX_TILE_CELLS,
                "bad tile box");
        if (a) require((cols *= box.hi[a] - box.lo[a]) <= MAX_TILE_CELLS, "bad tile box");
    }
    require(!tile.sparse && tile.rows == box.hi[0] - box.lo[0] && tile.cols == cols,
            "a tile does not fit its box");
}
