// Pages of narrow codes for floats, with exceptions for the cells that no code gives. See docs/format.md.
#include <bit>
#include <cmath>

#include "tiles/cells/loaders.hpp"

namespace {

using i32 = std::int32_t;

// The meta opens with a code's bits (u8), whether pages have marks (u8), six zero bytes, and the marked value
// in 8 bytes. A page is its codes, a mark bit for each cell if there are marks, the exceptions' positions
// (u16), and their values.
class Coded : public CellReader {
protected:
    size_t bits, item, tile_cols;
    bool marked;
    const u8* common;
    Bytes own;  // the rest of the meta

    // Writes `count` values from the page's cell `at`, which is the tile's cell `cell`.
    // Both count row by row.
    virtual void expand(const Page& page, size_t at, u64 cell, size_t count, u8* out) = 0;

    size_t code_bytes(const Page& page) const { return (page.rows * page.cols * bits + 7) / 8; }
    size_t fixed_bytes(const Page& page) const {
        return code_bytes(page) + (marked ? (page.rows * page.cols + 7) / 8 : 0);
    }

    // Whether every value of these rows follows from its code alone.
    bool are_codes(std::span<const Rows> all) const {
        return std::ranges::all_of(all,
                                   [&](const Rows& r) { return r.page.bytes.size == code_bytes(r.page); });
    }

    template <class F>
    void with_float(F&& f) const {
        if (item == 4) f(float());
        else f(double());
    }

private:
    template <class Word>
    void patch(const Page& page, size_t at, size_t count, u8* out) const {
        if (marked) {
            const u8* marks = page.bytes.data + code_bytes(page);
            for (size_t first = at & ~size_t(7); first < at + count; first += 8)
                for (unsigned set = marks[first / 8]; set; set &= set - 1)
                    if (size_t i = first + std::countr_zero(set) - at; i < count)
                        store(out + i * sizeof(Word), load<Word>(common));
        }
        const u8* places = page.bytes.data + fixed_bytes(page);
        size_t listed = (page.bytes.size - fixed_bytes(page)) / (2 + sizeof(Word)), next = 0;
        for (size_t end = listed; next < end;) {
            size_t middle = (next + end) / 2;
            if (load<u16>(places + 2 * middle) < at) next = middle + 1;
            else end = middle;
        }
        for (size_t i; next < listed && (i = load<u16>(places + 2 * next) - at) < count; ++next)
            store(out + i * sizeof(Word), load<Word>(places + 2 * listed + next * sizeof(Word)));
    }

public:
    explicit Coded(const Tile& tile)
        : bits(tile.meta.get<u8>(0)), item(tile.item), tile_cols(tile.cols), marked(tile.meta.get<u8>(1)),
          common(tile.meta.part(8, 8).data), own(tile.meta.from(16)) {
        require((item == 4 || item == 8) && bits && bits < 8 * item, "bad code width");
    }

    void check(const Page& page) override {
        size_t fixed = fixed_bytes(page), size = page.bytes.size;
        require(size == fixed || (size > fixed && (size - fixed) % (2 + item) == 0),
                "a page of codes has the wrong size");
    }

    std::optional<Cells> cells(Number, std::span<const Rows>) override { return {}; }

    void expect(const Page& page, size_t row) override {
        size_t size = page.cols * bits / 8;
        const u8* codes = page.bytes.data + row * page.cols * bits / 8;
        for (size_t at = 0; at < std::min<size_t>(size, 1024); at += 64) __builtin_prefetch(codes + at);
    }

    void decode(const Page& page, size_t row, size_t rows, size_t col, size_t cols, u8* out,
                size_t pitch) override {
        bool patched = page.bytes.size != code_bytes(page);
        if (cols == page.cols && pitch == cols * item) cols *= rows, rows = 1;
        for (size_t i = row; i < row + rows; ++i, out += pitch) {
            size_t at = i * page.cols + col;
            expand(page, at, (page.row + i) * tile_cols + page.col + col, cols, out);
            if (patched && item == 4) patch<u32>(page, at, cols, out);
            else if (patched) patch<u64>(page, at, cols, out);
        }
    }
};

// A value is min(lo + code * step, hi).
// Writers leave the product exact, so fusing it with the sum changes no bit.
template <class T>
[[gnu::always_inline]] inline T level(T code, T lo, T step, T hi) {
    T value = lo + code * step;
    return value < hi ? value : hi;
}

// Products with rows of one-byte codes, which become values in registers. Rows are taken four at a time and
// columns a vector at a time, so the codes, the operand and the tables are all padded, the last two with
// zeros.
template <class T>
struct CodeMatrix {
    static constexpr size_t LANES = 32 / sizeof(T);
    const u8* codes;
    size_t rows, cols;
    const T *lo, *step, *hi;

    // Calls f(row, column, the values of four rows there) for each vector, and end(row) after the last of
    // them.
    template <class L, class F, class End>
    [[gnu::always_inline]] void walk(L code, F&& f, End&& end) const {
        using V = typename L::Vector;
        for (size_t i = 0; i < rows; i += 4) {
            const u8* line = codes + i * cols;
            each_vector<L>(line, (cols + LANES - 1) / LANES * LANES, true, [&](size_t j, size_t, auto) {
                V a = vector_at<V>(lo + j), b = vector_at<V>(step + j), c = vector_at<V>(hi + j), values[4];
                for (size_t r = 0; r < 4; ++r) values[r] = level(code(line + r * cols, j), a, b, c);
                f(i, j, values);
            });
            end(i);
        }
    }

    void right(const T* v, double* out) const {
        with_loader<u8, T>({}, LANES, [=, m = *this]<class L>(L code) {
            using V = typename L::Vector;
            V sums[4] = {};
            auto add = [&](size_t, size_t j, const V(&values)[4]) {
                for (size_t r = 0; r < 4; ++r) sums[r] += values[r] * vector_at<V>(v + j);
            };
            m.walk(code, add, [&](size_t i) {
                T found[4];
                L::sums(sums, found);
                for (size_t r = 0; r < 4; ++r) sums[r] = V{};
                for (size_t r = 0; r < 4 && i + r < m.rows; ++r) out[i + r] += found[r];
            });
        });
    }

    void left(const T* u, double* out, T* sums) const {
        std::fill_n(sums, cols + LANES, T(0));
        with_loader<u8, T>({}, LANES, [=, m = *this]<class L>(L code) {
            using V = typename L::Vector;
            T weights[4];
            auto weigh = [&](size_t i) {
                for (size_t r = 0; r < 4; ++r) weights[r] = i + r < m.rows ? u[i + r] : 0;
            };
            auto add = [&](size_t, size_t j, const V(&values)[4]) {
                V sum = vector_at<V>(sums + j);
                for (size_t r = 0; r < 4; ++r) sum += values[r] * weights[r];
                set_vector(sums + j, sum);
            };
            weigh(0);
            m.walk(code, add, [&](size_t i) { weigh(i + 4); });
            for (size_t j = 0; j < m.cols; ++j) out[j] += sums[j];
        });
    }
};

// The meta goes on with `period` and `repeat` (u32), then `period` each of lo, step and hi. Cell k uses entry
// k / repeat % period.
class Quantized final : public Coded {
    static constexpr size_t CHUNK = 2048;
    u32 period, repeat;
    const u8* table;

    // Codes [at, at + count), a byte each. `spare` has room for count + 2.
    const u8* codes_of(const Page& page, size_t at, size_t count, u8* spare) const {
        if (bits == 8) return page.bytes.data + at;
        vectorized([pairs = (at % 2 + count + 1) / 2, packed = page.bytes.data + at / 2, spare] {
            const u8* __restrict from = packed;
            u8* __restrict to = spare;
            for (size_t i = 0; i < pairs; ++i) store(to + 2 * i, u16((from[i] | from[i] << 4) & 0x0F0F));
        });
        return spare + at % 2;
    }

    template <class T>
    void convert(const u8* codes, u32 cell, size_t count, u8* out) const {
        vectorized([=, period = period, repeat = repeat, table = table] {
            size_t apart = period * sizeof(T);
            for (size_t done = 0, n; done < count; done += n) {
                u32 k = cell + done, entry = period == 1  ? 0
                                             : repeat > 1 ? k / repeat % period
                                             : done       ? 0
                                                          : k % period;
                const u8* __restrict from = codes + done;
                const u8* __restrict own = table + entry * sizeof(T);
                u8* __restrict to = out + done * sizeof(T);
                if (period > 1 && repeat == 1) {
                    n = std::min<size_t>(count - done, period - entry);
                    for (size_t j = 0; j < n; ++j) {
                        const u8* p = own + j * sizeof(T);
                        store(to + j * sizeof(T),
                              level(T(i32(from[j])), load<T>(p), load<T>(p + apart), load<T>(p + 2 * apart)));
                    }
                } else {
                    n = period == 1 ? count : std::min<size_t>(count - done, repeat - k % repeat);
                    T lo = load<T>(own), step = load<T>(own + apart), hi = load<T>(own + 2 * apart);
                    for (size_t j = 0; j < n; ++j)
                        store(to + j * sizeof(T), level(T(i32(from[j])), lo, step, hi));
                }
            }
        });
    }

    void expand(const Page& page, size_t at, u64 cell, size_t count, u8* out) override {
        u8 spare[CHUNK + 2];
        for (size_t done = 0; done < count; done += CHUNK) {
            size_t n = std::min(CHUNK, count - done);
            const u8* codes = codes_of(page, at + done, n, spare);
            with_float([&]<class T>(T) { convert<T>(codes, cell + done, n, out + done * item); });
        }
    }

    template <class T>
    bool multiply_as(const Product& product, Vectors<const T> in) const {
        size_t cols = tile_cols, pitch = cols + CodeMatrix<T>::LANES,
               chunk = std::clamp<size_t>(16384 / cols & ~size_t(3), 4, 256);
        auto entry = [&](size_t part, size_t k) {
            return load<T>(table + (part * period + k % period) * sizeof(T));
        };
        std::vector<T> padded((4 + (product.left ? 0 : in.count)) * pitch);
        for (size_t part = 0; part < 3; ++part) {
            for (size_t k = 0; k < period; ++k)
                // A column's range differs from row to row.
                if (entry(part, k) != entry(part, k + cols)) return false;
            for (size_t j = 0; j < cols; ++j) padded[part * pitch + j] = entry(part, j);
        }
        T* operands = padded.data() + 4 * pitch;
        for (size_t j = 0; j < in.count && !product.left; ++j) std::copy_n(in[j], cols, operands + j * pitch);
        std::vector<u8> spare(chunk * cols + 2 + CodeMatrix<T>::LANES);
        for (const Rows& rows : product.rows)
            for (size_t done = 0; done < rows.count; done += chunk) {
                size_t n = std::min(chunk, rows.count - done), at = (rows.row + done) * cols;
                const u8* codes = codes_of(rows.page, at, n * cols, spare.data());
                if (bits == 8 && at + chunk * cols + CodeMatrix<T>::LANES > rows.page.bytes.size)
                    codes = static_cast<u8*>(std::memcpy(spare.data(), codes, n * cols));
                CodeMatrix<T> matrix{codes, n, cols, &padded[0], &padded[pitch], &padded[2 * pitch]};
                for (size_t j = 0; j < in.count; ++j) {
                    if (product.left) matrix.left(in[j] + rows.at + done, product.out[j], &padded[3 * pitch]);
                    else matrix.right(operands + j * pitch, product.out[j] + rows.at + done);
                }
            }
        return true;
    }

    // With exceptions, a wider operand or many vectors, decoding a few rows at a time is as quick.
    bool multiply(const Product& product) override {
        for (const Rows& rows : product.rows)
            if (rows.page.cols != tile_cols) return false;
        if (!are_codes(product.rows) || repeat > 1 || product.out.count > 2) return false;
        if (item == 4)
            return product.number == Number::f32 && product.single.data &&
                   multiply_as(product, product.single);
        return product.number == Number::f64 && product.twice.data && multiply_as(product, product.twice);
    }

public:
    explicit Quantized(const Tile& tile) : Coded(tile), period(own.get<u32>(0)), repeat(own.get<u32>(4)) {
        require((bits == 4 || bits == 8) && period && repeat, "bad quantization");
        table = own.part(8, 3 * item * period).data;
    }
};

// Finite floats of 8 or 16 bits. The meta goes on with their mantissa's bits (u64).
class Minifloat final : public Coded {
    u64 mantissa;

    template <class Code, class T>
    void convert(const u8* codes, size_t count, u8* out) const {
        constexpr u32 SIGN = 8 * sizeof(Code) - 1;
        u32 m = mantissa, bias = (1 << (SIGN - m - 1)) - 1;
        vectorized([=] {
            const u8* __restrict from = codes;
            u8* __restrict to = out;
            if (bias == 127) {
                for (size_t j = 0; j < count; ++j)
                    store(to + j * sizeof(T),
                          T(std::bit_cast<float>(u32(load<Code>(from + j * sizeof(Code))) << 16)));
                return;
            }
            // A subnormal is read as if it had the least exponent and a leading 1, which is then subtracted.
            for (size_t j = 0; j < count; ++j) {
                u32 code = load<Code>(from + j * sizeof(Code)), size = (code & ((1 << SIGN) - 1)) << (23 - m);
                u32 subnormal = u32(i32(size - (1 << 23)) >> 31);
                float value = std::bit_cast<float>(size + ((127 - bias) << 23) + (subnormal & 1 << 23)) -
                              std::bit_cast<float>(subnormal & (128 - bias) << 23);
                store(to + j * sizeof(T),
                      T(std::bit_cast<float>(std::bit_cast<u32>(value) | code >> SIGN << 31)));
            }
        });
    }

    void expand(const Page& page, size_t at, u64, size_t count, u8* out) override {
        with_float([&]<class T>(T) {
            if (bits == 8) convert<u8, T>(page.bytes.data + at, count, out);
            else convert<u16, T>(page.bytes.data + 2 * at, count, out);
        });
    }

    std::optional<Cells> cells(Number number, std::span<const Rows> rows) override {
        if (bits != 16 || !is_float(number) || !are_codes(rows)) return {};
        return Cells{mantissa == 7 ? Number::bf16 : Number::f16};
    }

public:
    explicit Minifloat(const Tile& tile) : Coded(tile), mantissa(own.get<u64>(0)) {
        require(bits == 8 ? mantissa == 2 || mantissa == 3 : bits == 16 && (mantissa == 7 || mantissa == 10),
                "bad float format");
    }
};

// A code is the high bytes of a value, whose others are zero.
class Mantissa final : public Coded {
    void expand(const Page& page, size_t at, u64, size_t count, u8* out) override {
        with_float([&, width = bits / 8]<class T>(T) {
            using Word = std::conditional_t<sizeof(T) == 4, u32, u64>;
            const u8* codes = page.bytes.data + at * width;
            size_t shift = 8 * (sizeof(T) - width), j = 0;
            // Loading a whole word would pass the end of the last few codes.
            for (; j + 4 < count; ++j)
                store(out + j * sizeof(T), Word(load<Word>(codes + j * width) << shift));
            for (; j < count; ++j) {
                Word word = 0;
                std::memcpy(&word, codes + j * width, width);
                store(out + j * sizeof(T), Word(word << shift));
            }
        });
    }

    std::optional<Cells> cells(Number number, std::span<const Rows> rows) override {
        if (bits != 16 || number != Number::f32 || !are_codes(rows)) return {};
        return Cells{Number::bf16};
    }

public:
    explicit Mantissa(const Tile& tile) : Coded(tile) {
        require(bits % 8 == 0 && bits >= 16, "bad code width");
    }
};

// Signed codes times a power of two for each block. The meta goes on with `length` and `start` (u64), `block`
// and `phase` (u32), and the exponents (i16). Cell k is at start + k in lines of `length` cells, whose first
// block lacks `phase` cells.
class SharedExponent final : public Coded {
    u64 length, start, block, phase;
    Bytes exponents;

    template <class Code, class T>
    void convert(const u8* codes, u64 cell, size_t count, u8* out) const {
        u64 at = (start + cell) % length, left = block - (at + phase) % block;
        u64 index = (start + cell) / length * ((length + phase - 1) / block + 1) + (at + phase) / block -
                    (start + phase) / block;
        vectorized([&] {
            for (size_t done = 0, n; done < count; done += n, ++index) {
                n = std::min<u64>({count - done, left, length - at});
                int exponent = exponents.get<std::int16_t>(2 * index);
                T step = T(exponent > -1023 ? std::bit_cast<double>(u64(exponent + 1023) << 52)
                                            : std::ldexp(1.0, exponent));
                const u8* __restrict from = codes + done * sizeof(Code);
                u8* __restrict to = out + done * sizeof(T);
                for (size_t j = 0; j < n; ++j)
                    store(to + j * sizeof(T), T(i32(load<Code>(from + j * sizeof(Code)))) * step);
                at = at + n == length ? 0 : at + n;
                left = at ? block : block - phase;
            }
        });
    }

    void expand(const Page& page, size_t at, u64 cell, size_t count, u8* out) override {
        with_float([&]<class T>(T) {
            if (bits == 8) convert<std::int8_t, T>(page.bytes.data + at, cell, count, out);
            else convert<std::int16_t, T>(page.bytes.data + 2 * at, cell, count, out);
        });
    }

public:
    explicit SharedExponent(const Tile& tile)
        : Coded(tile), length(own.get<u64>(0)), start(own.get<u64>(8)), block(own.get<u32>(16)),
          phase(own.get<u32>(20)), exponents(own.from(24)) {
        require((bits == 8 || bits == 16) && start < length && length <= 1ull << 62 && phase < block,
                "bad exponent blocks");
    }
};

const bool added = Readers<DenseReader>::add<Quantized>(14) && Readers<DenseReader>::add<Minifloat>(15) &&
                   Readers<DenseReader>::add<Mantissa>(16) && Readers<DenseReader>::add<SharedExponent>(17);

}  // namespace
