// Plain pages: the values as they are, row by row.
#include "tiles/cells/cells.hpp"

namespace {

class Plain final : public CellReader {
    size_t item;

public:
    explicit Plain(const Tile& tile) : item(tile.item) {}

    void check(const Page& page) override {
        require(page.bytes.size == page.rows * page.cols * item, "a plain page has the wrong size");
    }

    void decode(const Page& page, size_t row, size_t rows, size_t col, size_t cols, u8* out,
                size_t pitch) override {
        const u8* from = page.bytes.data + (row * page.cols + col) * item;
        size_t width = cols * item, page_pitch = page.cols * item;
        if (width == pitch && width == page_pitch) width *= rows, rows = 1;
        for (size_t i = 0; i < rows; ++i) std::memcpy(out + i * pitch, from + i * page_pitch, width);
    }

    std::optional<Cells> cells(Number number, std::span<const Rows>) override { return Cells{number}; }
};

const bool added = Readers<DenseReader>::add<Plain>(PLAIN);

}  // namespace
