// Reading CSR, CSC and CSR-VI pages cell by cell.
#include "tiles/sparse/csr.hpp"

void CompressedPage::copy_values(size_t first, size_t n, u8* __restrict out) const {
    const u8 *from = cells + first * cell_width, *values = table.data;
    if (!distinct) return void(std::memcpy(out, from, n * item));
    with_width(cell_width, [&](auto greatest) {
        auto code = [from](size_t i) { return load<decltype(greatest)>(from + i * sizeof(greatest)); };
        for (size_t i = 0; i < n; ++i) greatest = std::max(greatest, code(i));
        require(greatest < distinct, "a code lies outside its table");
        with_item_size(item, [=](auto size) {
#pragma GCC unroll 4
            for (size_t i = 0; i < n; ++i) std::memcpy(out + i * size, values + size_t(code(i)) * size, size);
        });
    });
}

namespace {

class Compressed final : public SparseReader {
    CompressedPage page;
    std::vector<u8> values;
    size_t number = 0;
    Unit unit{};  // the one last used, as reads are mostly in order
    bool expanded = false;
    i64 indices[UNIT_CELLS];

    void seek(size_t cell) {
        if (cell - unit.begin < unit.size) return;
        bool next = unit.size && cell == unit.begin + unit.size;
        number = next ? number + 1 : page.search(0, [&](size_t u) { return page.end(u) <= cell; });
        require(number < page.units, "bad unit");
        unit = page.unit(number), expanded = false;
        require(cell - unit.begin < unit.size, "bad unit");
    }
    const i64* index_at(size_t cell) {
        if (!expanded) page.indices(unit, page.index_lo, indices);
        expanded = true;
        return indices + (cell - unit.begin);
    }

public:
    explicit Compressed(const Tile& tile) : page(tile) {}

    void open(Bytes bytes, const Box& box) override {
        page.open(bytes, box);
        count = page.count, sorted = !page.major, unit = {};
    }

    i64 coordinate(size_t axis, size_t cell) override {
        seek(cell);
        return axis == page.major ? i64(page.line_lo + unit.line) : *index_at(cell);
    }

    const u8* decode(size_t first, size_t cells, i64* coords, size_t pitch) override {
        require(fits(first, cells, count), "no such cell");
        for (size_t done = 0, n; done < cells; done += n) {
            seek(first + done);
            n = std::min(cells - done, unit.begin + unit.size - first - done);
            std::fill_n(coords + page.major * pitch + done, n, i64(page.line_lo + unit.line));
            std::copy_n(index_at(first + done), n, coords + (1 - page.major) * pitch + done);
        }
        if (!page.distinct || !cells) return page.cells + first * page.cell_width;
        // Values stay valid while the page is open, as they do in encodings that store them whole.
        if (values.size() < count * page.item) values.resize(count * page.item);
        page.copy_values(first, cells, &values[first * page.item]);
        return &values[first * page.item];
    }
};

const bool added = Readers<SparseReader>::add<Compressed>(CSR) &&
                   Readers<SparseReader>::add<Compressed>(CSC) &&
                   Readers<SparseReader>::add<Compressed>(CSR_VI);

}  // namespace
