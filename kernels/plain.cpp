// Plain pages: the values as they are, row by row.
#include "matvec.hpp"

namespace {

class Plain final : public DenseReader {
    size_t item;

public:
    explicit Plain(const Tile& tile) : item(tile.item) {}

    void check(const Page& page) override {
        require(page.bytes.size == page.rows * page.cols * item, "a plain page has the wrong size");
    }

    void decode(const Page& page, size_t row, size_t rows, size_t col, size_t cols, u8* out, size_t pitch) override {
        const u8* from = page.bytes.data + (row * page.cols + col) * item;
        size_t width = cols * item, page_pitch = page.cols * item;
        if (width == pitch && width == page_pitch) width *= rows, rows = 1;
        for (size_t i = 0; i < rows; ++i) std::memcpy(out + i * pitch, from + i * page_pitch, width);
    }

    bool multiply(const Product& product) override { return multiply_values(product); }

    static bool multiply_values(const Product& product) {
        with_number(product.number, [&]<class T>(T) {
            multiply_cells<T>(product, 0, [](const Rows& r) { return r.page.bytes.data + r.row * r.page.cols * sizeof(T); });
        });
        return true;
    }
};

const bool added = Readers<DenseReader>::add<Plain>(PLAIN);

}  // namespace

// For pages with no product of their own: decodes a cache-sized part at a time.
void multiply_decoded(DenseReader& reader, const Product& product) {
    size_t item = size_of(product.number);
    std::vector<u8> decoded;
    for (const Rows& rows : product.rows) {
        size_t pitch = rows.page.cols * item, chunk = std::max<size_t>(32768 / pitch, 1);
        decoded.resize(std::max(decoded.size(), std::min(rows.count, chunk) * pitch));
        for (size_t done = 0; done < rows.count; done += chunk) {
            Rows part{rows.page, 0, std::min(chunk, rows.count - done), rows.at + done};
            reader.decode(rows.page, rows.row + done, part.count, 0, rows.page.cols, decoded.data(), pitch);
            part.page.bytes = {decoded.data(), part.count * pitch};
            Product piece = product;
            piece.rows = {&part, 1};
            Plain::multiply_values(piece);
        }
    }
}
