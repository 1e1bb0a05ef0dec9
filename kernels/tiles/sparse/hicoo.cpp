// HiCOO pages: each block's length and coordinates, and each cell's offsets in its block, of at most 8 bits
// an axis.
#include "dispatch.hpp"
#include "tiles/sparse/tensor_pages.hpp"

namespace {

constexpr size_t MAX_BLOCK_CELLS = 256;  // a fuller block is listed again

// The meta: the base-2 logarithm of a block's side on each axis.
void check_sides(Bytes sides, size_t rank) {
    require(rank && rank <= MAX_RANK && sides.size == rank, "a tile's meta does not fit its rank");
    for (size_t a = 0; a < rank; ++a) require(sides.data[a] <= 8, "a block is too large for 8-bit offsets");
}

// Where each axis is kept, which follows from the page's box. Offsets that are short enough share a byte.
struct Places {
    struct Place {
        u64 origin;    // of the first block, or the box's low if there is only one along this axis
        size_t side;   // as a shift
        size_t width;  // of a block coordinate, in bytes
        size_t plane, shift, bits;
    } axes[MAX_RANK];
    size_t planes = 0;

    void set(const Box& box, const u8* sides, size_t rank) {
        size_t used[MAX_RANK] = {};
        planes = 0;
        for (size_t a = 0; a < rank; ++a) {
            require(box.lo[a] >= 0 && box.hi[a] > box.lo[a], "bad page box");
            u64 lo = box.lo[a], last = box.hi[a] - 1;
            size_t side = sides[a], width = bytes_for((last >> side) - (lo >> side));
            size_t bits = width ? side : std::bit_width(last - lo), plane = 0;
            while (used[plane] + bits > 8) ++plane;
            axes[a] = {width ? lo >> side << side : lo, side, width, plane, used[plane], bits};
            used[plane] += bits;
            if (bits) planes = std::max(planes, plane + 1);
        }
    }
};

class Hicoo final : public AxisReader {
    size_t blocks = 0;
    Bytes sides;
    Places places;
    std::vector<u32> block_of;  // each cell
    std::vector<u64> corners;   // of the blocks, axis by axis, from the origin and in blocks
    const u8* offsets = nullptr;

    void decode_axis(size_t a, size_t first, size_t cells, i64* out) override {
        Places::Place place = places.axes[a];
        const u8* in = offsets + place.plane * count + first;
        const u32* block = block_of.data() + first;
        const u64* corner = corners.data() + a * blocks;
        vectorized([=, lo = lo[a], hi = hi[a]] {
            u64 mask = (1 << place.bits) - 1;
            if (!place.bits) std::fill_n(out, cells, place.origin);
            else
                for (size_t i = 0; i < cells; ++i) out[i] = place.origin + (u64(in[i]) >> place.shift & mask);
            if (place.width)
                for (size_t i = 0; i < cells; ++i) out[i] += corner[block[i]] << place.side;
            require_inside(out, cells, lo, hi);
        });
    }

public:
    explicit Hicoo(const Tile& tile) : AxisReader(tile), sides(tile.meta) { check_sides(sides, rank); }

    void open(Bytes page, const Box& box) override {
        count = page.get<u32>(0);
        blocks = page.get<u32>(4);
        require(blocks && blocks <= count && count <= MAX_PAGE_CELLS, "bad count of cells or blocks");
        places.set(box, sides.data, rank);
        lo = box.lo, hi = box.hi;
        size_t at = 8;
        auto next = [&](size_t size) { return page.part((at += size) - size, size).data; };
        const u8* lengths = next(blocks);
        corners.resize(rank * blocks);
        for (size_t a = 0; a < rank; ++a)
            if (size_t width = places.axes[a].width)
                read_planes(next(width * blocks), width, blocks, &corners[a * blocks]);
        offsets = next(places.planes * count);
        values = next(count * item);

        // Marking the starts and summing them has no branch to mispredict, however short the blocks are.
        block_of.assign(count + 1, 0);
        size_t end = 0;
        for (size_t b = 0; b < blocks; ++b) {
            require((end += lengths[b] + 1) <= count, "blocks do not add up to their page");
            block_of[end] = 1;
        }
        require(end == count, "blocks do not add up to their page");
        u32 block = 0;
        for (u32& mark : block_of) mark = block += mark;
    }
};

const bool added = Readers<SparseReader>::add<Hicoo>(12);

void write_blocks(PageWriter& page, const u8* sides) {
    size_t n = page.count;
    Places places;
    places.set(page.box, sides, page.rank);
    std::vector<u64> moved(n);
    for (size_t a = 0; a < page.rank; ++a)
        for (size_t i = 1; i < n && places.axes[a].width; ++i)
            moved[i] |= (page.axis(a)[i] ^ page.axis(a)[i - 1]) >> sides[a];
    std::vector<size_t> starts{0};
    for (size_t i = 1; i < n; ++i)
        if (moved[i] || i - starts.back() == MAX_BLOCK_CELLS) starts.push_back(i);
    size_t blocks = starts.size();
    starts.push_back(n);

    page.put(u32(blocks));
    page.put_planes(1, blocks, [&](size_t b) { return starts[b + 1] - starts[b] - 1; });
    for (size_t a = 0; a < page.rank; ++a) {
        Places::Place place = places.axes[a];
        page.put_planes(place.width, blocks,
                        [&](size_t b) { return (page.axis(a)[starts[b]] - place.origin) >> place.side; });
    }
    u8* offsets = page.grow(places.planes * n);
    for (size_t a = 0; a < page.rank; ++a) {
        Places::Place place = places.axes[a];
        const i64* axis = page.axis(a);
        for (size_t i = 0; i < n && place.bits; ++i)
            offsets[place.plane * n + i] |= ((axis[i] - place.origin) & ((1 << place.bits) - 1))
                                            << place.shift;
    }
}

nb::bytes encode_hicoo(Span<const i64> coords, size_t rank, Span<const u8> values, size_t item,
                       Span<const u8> meta, Span<const i64> cuts, Span<i64> boxes, Span<i64> bounds) {
    check_sides({meta.data, meta.size}, rank);
    return write_pages(coords, rank, values, item, cuts, boxes, bounds,
                       [&](PageWriter& page) { write_blocks(page, meta.data); });
}

}  // namespace

KERNELS(m) {
    m.def("encode_hicoo", encode_hicoo, "coords"_a, "rank"_a, "values"_a, "item"_a, "meta"_a, "cuts"_a,
          "boxes"_a, "bounds"_a);
}
