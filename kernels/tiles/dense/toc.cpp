// Tuple-oriented compression (TOC): a page is a mini-batch whose rows are codes in a trie of (column, value)
// pairs.
//
// Nodes 1 to `pairs` are the first layer. Node pairs + 1 + p extends the p-th code by the first pair of the
// next, so the codes are the trie. The end of a row makes no node but uses up its number: that way a node is
// found from its number alone, and one row decodes without rebuilding the trie.
#include <cmath>
#include <utility>

#include "tiles/tile.hpp"

namespace {

// Then the pairs' columns, the pairs' values, the rows' lengths, the codes, and PADDING.
struct Head {
    u32 pairs, codes;
    u8 widths[4];
};
static_assert(sizeof(Head) == 12);
constexpr size_t PADDING = 3;  // lets every number be loaded as four bytes

struct Narrow {
    const u8* data;
    size_t width;
    u32 mask;
    u32 operator[](size_t i) const { return load<u32>(data + i * width) & mask; }
};

// The meta is the count of values (u32), four zero bytes, and the values.
// The first is that of cells with no pair.
class TocReader final : public DenseReader {
    size_t count, item;
    const u8* values;

    Page open_page{};
    Head head{};
    Narrow columns{}, places{}, codes{};
    std::vector<u32> starts;  // of each row's codes
    std::vector<u32> nodes;   // the checked codes, as far as `rebuild` has gone
    std::vector<u32> firsts;  // each node's first pair, likewise

    static bool same(const Page& a, const Page& b) {
        return a.bytes.data == b.bytes.data && a.row == b.row && a.col == b.col;
    }

    void open(const Page& page) {
        if (open_page.bytes.data && same(page, open_page)) return;
        open_page.bytes = {};
        head = page.bytes.get<Head>(0);
        require(head.pairs <= page.rows * page.cols && head.codes <= page.rows * page.cols,
                "a TOC page has too many codes");
        Narrow lengths, *parts[] = {&columns, &places, &lengths, &codes};
        size_t sizes[] = {head.pairs, head.pairs, page.rows, head.codes}, at = sizeof(Head);
        for (size_t i = 0; i < 4; ++i) {
            size_t width = head.widths[i];
            require(width >= 1 && width <= 4, "bad width in a TOC page");
            *parts[i] = {page.bytes.part(at, sizes[i] * width).data, width, ~u32(0) >> (32 - 8 * width)};
            at += sizes[i] * width;
        }
        require(page.bytes.size == at + PADDING, "a TOC page has the wrong size");
        starts.resize(page.rows + 1);
        u64 total = 0;
        for (size_t i = 0; i < page.rows; ++i) starts[i + 1] = total += lengths[i];
        require(total == head.codes, "a TOC page's rows do not add up to its codes");
        nodes.clear();
        open_page = page;
    }

    // A code names only nodes that earlier codes completed, so every walk to the root ends.
    static u32 checked(u32 node, size_t pairs, size_t position) {
        require(node && node < pairs + std::max<size_t>(position, 1), "a TOC code names no node");
        return node;
    }
    u32 code(size_t position) const { return checked(codes[position], head.pairs, position); }
    u32 column(u32 pair) const {
        require(columns[pair - 1] < open_page.cols, "a TOC pair lies outside its page");
        return columns[pair - 1];
    }
    u32 place(u32 pair) const {
        require(places[pair - 1] < count, "a code is not in its dictionary");
        return places[pair - 1];
    }

    // Extends `nodes` and `firsts` to the first `end` codes.
    void rebuild(size_t end) {
        size_t done = nodes.size(), pairs = head.pairs;
        if (end <= done) return;
        nodes.resize(end);
        firsts.resize(pairs + 1 + end);
        u32 *node = nodes.data(), *first = firsts.data();
        if (!done)
            for (u32 pair = 0; pair <= pairs; ++pair) first[pair] = pair;
        Narrow stored = codes;
        for (size_t p = done; p < end; ++p)
            first[pairs + 1 + p] = first[node[p] = checked(stored[p], pairs, p)];
    }

    u32 first_pair(size_t position) const {
        if (position < nodes.size()) return firsts[head.pairs + 1 + position];
        u32 node = code(position);
        for (size_t depth = 1; node > head.pairs; node = code(node - head.pairs - 1))
            require(++depth <= open_page.cols, "a TOC code is longer than its row");
        return node;
    }

    // Calls f(column, position of the value) for a row's pairs, from right to left.
    template <class F>
    void each_pair(size_t row, F&& f) const {
        size_t before = open_page.cols, pairs = head.pairs;
        auto visit = [&](u32 pair) {
            require(columns[pair - 1] < before, "a TOC row's columns are out of order");
            f(before = columns[pair - 1], place(pair));
        };
        for (size_t p = starts[row + 1]; p-- > starts[row];) {
            u32 node = code(p);
            for (; node > pairs; node = code(node - pairs - 1)) visit(first_pair(node - pairs));
            visit(node);
        }
    }

    // A node's sum is its parent's plus its last pair's, and a row's is that of its codes.
    void times_vector(std::span<const Rows> all, double* sums, double* out) const {
        size_t deep = head.pairs + 1;
        const u32 *node = nodes.data(), *first = firsts.data() + deep;
        for (size_t p = 0, end = nodes.size(); p + 1 < end; ++p)
            sums[deep + p] = sums[node[p]] + sums[first[p + 1]];
        for (const Rows& rows : all)
            for (size_t i = 0; i < rows.count; ++i) {
                double even = 0, odd = 0;
                size_t p = starts[rows.row + i], end = starts[rows.row + i + 1];
                for (; p + 1 < end; p += 2) even += sums[node[p]], odd += sums[node[p + 1]];
                out[rows.at + i] += even + odd + (p < end ? sums[node[p]] : 0);
            }
    }

    // Each node hands its weight to its parent and to its last pair, until the first layer has it all.
    void push_down(double* weights) const {
        size_t deep = head.pairs + 1;
        const u32 *node = nodes.data(), *first = firsts.data() + deep;
        for (size_t p = nodes.size(); p-- > 1;) {
            double weight = weights[deep + p - 1];
            weights[node[p - 1]] += weight;
            weights[first[p]] += weight;
        }
    }

    // Skipping zeros, and summing weights before multiplying, are only sound if nothing is infinite.
    static bool finite_operand(const Product& product) {
        bool finite = true;
        product.each_vector([&](const auto* in, double*) {
            size_t scanned = ~size_t(0);
            for (const Rows& rows : product.rows) {
                size_t first = product.left ? rows.at : rows.page.col,
                       size = product.left ? rows.count : rows.page.cols;
                if (!product.left && std::exchange(scanned, first) == first) continue;
                for (size_t i = first; i < first + size; ++i) finite &= std::isfinite(in[i]);
            }
        });
        return finite;
    }

public:
    explicit TocReader(const Tile& tile) : count(tile.meta.get<u32>(0)), item(tile.item) {
        require(count && tile.meta.size == 8 + count * item, "bad dictionary");
        values = tile.meta.data + 8;
    }

    void check(const Page& page) override { open(page); }

    void expect(const Page& page, size_t) override { __builtin_prefetch(page.bytes.data); }

    void decode(const Page& page, size_t row, size_t rows, size_t col, size_t cols, u8* out,
                size_t pitch) override {
        open(page);
        if (8 * rows > row + rows) rebuild(starts[row + rows]);
        bool zero = std::all_of(values, values + item, [](u8 byte) { return !byte; });
        with_item_size(item, [&](auto size) {
            for (size_t i = 0; i < rows; ++i) {
                u8* to = out + i * pitch;
                if (zero) std::memset(to, 0, cols * size);
                else
                    for (size_t j = 0; j < cols; ++j) std::memcpy(to + j * size, values, size);
                each_pair(row + i, [=, values = values](size_t j, size_t value) {
                    if (j - col < cols) std::memcpy(to + (j - col) * size, values + value * size, size);
                });
            }
        });
    }

    bool multiply(const Product& product) override {
        if (is_half(product.number)) return false;
        std::vector<double> value(count), sums;
        with_number(product.number, [&]<class T>(T) {
            for (size_t i = 0; i < count; ++i) value[i] = double(load<T>(values + i * sizeof(T)));
        });
        if (value[0] != 0 || !std::ranges::all_of(value, [](double v) { return std::isfinite(v); }) ||
            !finite_operand(product))
            return false;
        for (size_t begin = 0, end; begin < product.rows.size(); begin = end) {
            const Page& page = product.rows[begin].page;
            size_t last = 0;
            for (end = begin; end < product.rows.size() && same(product.rows[end].page, page); ++end)
                last = std::max(last, product.rows[end].row + product.rows[end].count);
            auto all = product.rows.subspan(begin, end - begin);
            open(page);
            rebuild(starts[last]);
            sums.resize(head.pairs + 1 + nodes.size());
            product.each_vector([&](const auto* in, double* out) {
                if (!product.left) {
                    for (u32 pair = 1; pair <= head.pairs; ++pair)
                        sums[pair] = value[place(pair)] * in[page.col + column(pair)];
                    return times_vector(all, sums.data(), out);
                }
                std::ranges::fill(sums, 0);
                for (const Rows& rows : all)
                    for (size_t i = 0; i < rows.count; ++i) {
                        double weight = in[rows.at + i];
                        for (size_t p = starts[rows.row + i]; p < starts[rows.row + i + 1]; ++p)
                            sums[nodes[p]] += weight;
                    }
                push_down(sums.data());
                for (u32 pair = 1; pair <= head.pairs; ++pair)
                    out[page.col + column(pair)] += value[place(pair)] * sums[pair];
            });
        }
        return true;
    }
};

const bool added = Readers<DenseReader>::add<TocReader>(13);

}  // namespace
