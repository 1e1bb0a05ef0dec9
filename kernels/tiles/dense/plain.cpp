// Plain pages: the values as they are, row by row.
#include "tiles/extremes.hpp"
#include "tiles/matvec.hpp"

namespace {

class Plain final : public DenseReader {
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

    bool multiply(const Product& product) override {
        with_number(product.number, [&]<class T>(T) {
            multiply_cells<T>(product, 0, [](const Rows& r) {
                return r.page.bytes.data + r.row * r.page.cols * sizeof(T);
            });
        });
        return true;
    }

    bool extremes(const Extremes& wanted) override {
        with_number(wanted.number, [&]<class T>(T) { extremes_of_cells<T>(wanted, 0); });
        return true;
    }
};

const bool added = Readers<DenseReader>::add<Plain>(PLAIN);

}  // namespace
