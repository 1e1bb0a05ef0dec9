// Frame-of-reference pages: each value is the tile's base plus an unsigned code of 0, 1, 2 or 4 bytes.
#include <cmath>
#include <limits>

#include "dispatch.hpp"
#include "tiles/cells/cells.hpp"

namespace {

// Floats hold every integer up to this size, so adding a code to the base is exact.
template <class T>
constexpr T EXACT = T(1ull << std::numeric_limits<T>::digits);

template <class F>
void with_code(size_t width, F&& f) {
    switch (width) {
        case 1: return f(u8());
        case 2: return f(u16());
        case 4: return f(u32());
    }
    fail("bad code width");
}

// The meta is the number type of the arithmetic, the code width, six zero bytes, and the base in 8 bytes.
class Frame final : public CellReader {
    Number number;
    size_t width, item;
    const u8* base;

public:
    explicit Frame(const Tile& tile)
        : number(tile.meta.get<Number>(0)), width(tile.meta.get<u8>(1)), item(tile.item),
          base(tile.meta.part(8, 8).data) {
        require(!is_half(number) && size_of(number) == item && width < item && width != 3 && width <= 4,
                "bad frame of reference");
    }

    void check(const Page& page) override {
        require(page.bytes.size == page.rows * page.cols * width, "a frame page has the wrong size");
    }

    void decode(const Page& page, size_t row, size_t rows, size_t col, size_t cols, u8* out,
                size_t pitch) override {
        const u8* codes = page.bytes.data + (row * page.cols + col) * width;
        size_t code_pitch = page.cols * width;
        if (cols == page.cols && pitch == cols * item) cols *= rows, rows = 1;
        auto expand = [&]<class T>(T) {
            T start = load<T>(base);
            if (!width) {
                for (size_t i = 0; i < rows; ++i)
                    for (size_t j = 0; j < cols; ++j) store(out + i * pitch + j * sizeof(T), start);
                return;
            }
            with_code(width, [&]<class C>(C) {
                if constexpr (sizeof(C) < sizeof(T))
                    vectorized([=] {
                        for (size_t i = 0; i < rows; ++i) {
                            const u8* __restrict from = codes + i * code_pitch;
                            u8* __restrict to = out + i * pitch;
                            for (size_t j = 0; j < cols; ++j)
                                store(to + j * sizeof(T), T(start + T(load<C>(from + j * sizeof(C)))));
                        }
                    });
            });
        };
        // Integers wrap, so signed ones decode as unsigned.
        if (number == Number::f32) expand(float());
        else if (number == Number::f64) expand(double());
        else if (item == 1) expand(u8());
        else if (item == 2) expand(u16());
        else if (item == 4) expand(u32());
        else expand(u64());
    }

    std::optional<Cells> cells(Number wanted, std::span<const Rows>) override {
        if (!width || wanted != number) return {};
        Number code = width == 1 ? Number::u8 : width == 2 ? Number::u16 : Number::u32;
        return Cells{code, with_number(number, [&]<class T>(T) { return double(load<T>(base)); })};
    }
};

const bool added = Readers<DenseReader>::add<Frame>(2);

// Returns (least, greatest), or None for floats that are not all integers in the exact range. -0.0 is not
// one.
nb::object integer_range(Span<const u8> bytes, int number) {
    return with_number(Number(number), [&]<class T>(T) -> nb::object {
        size_t n = bytes.size / sizeof(T);
        require(n, "no values");
        T least = load<T>(bytes.data), greatest = least;
        bool whole = true;
        {
            nb::gil_scoped_release unlocked;
            for (size_t begin = 0; begin < n && whole; begin += 4096) {
                const u8* at = bytes.data + begin * sizeof(T);
                size_t count = std::min<size_t>(4096, n - begin);
                vectorized([&] {
                    constexpr size_t L = 32 / sizeof(T);
                    typedef T V __attribute__((vector_size(32)));
                    V lo = V{} + least, hi = V{} + greatest;
                    decltype(lo < hi) bad = {};
                    auto take = [&](V v) {
                        lo = v < lo ? v : lo;
                        hi = v > hi ? v : hi;
                        if constexpr (std::is_floating_point_v<T>) {
                            // Adding and removing 1.5 * 2^(digits - 1) rounds to an integer, and turns -0.0
                            // to 0.0.
                            V rounded = (v + EXACT<T> * T(0.75)) - EXACT<T> * T(0.75);
                            bad |= ((decltype(bad))rounded != (decltype(bad))v) | (v != v);
                        }
                    };
                    size_t i = 0;
                    for (; i + L <= count; i += L) take(load<V>(at + i * sizeof(T)));
                    for (; i < count; ++i) {
                        V v;
                        for (size_t l = 0; l < L; ++l) v[l] = load<T>(at + i * sizeof(T));
                        take(v);
                    }
                    for (size_t l = 0; l < L; ++l) {
                        least = std::min<T>(least, lo[l]), greatest = std::max<T>(greatest, hi[l]);
                        whole = whole && !bad[l];
                    }
                });
            }
        }
        if constexpr (std::is_floating_point_v<T>) {
            if (!whole || least < -EXACT<T> / 4 || greatest > EXACT<T> / 4) return nb::none();
            return nb::make_tuple(i64(least), i64(greatest));
        } else {
            return nb::make_tuple(+least, +greatest);
        }
    });
}

// Writes each value less the base. The caller has checked with integer_range that the codes fit.
void narrow(Span<const u8> bytes, int number, Span<const u8> base, size_t width, Span<u8> out) {
    nb::gil_scoped_release unlocked;
    with_number(Number(number), [&]<class T>(T) {
        size_t n = bytes.size / sizeof(T);
        require(base.size >= sizeof(T) && out.size == n * width, "lengths differ");
        T start = load<T>(base.data);
        with_code(width, [&]<class C>(C) {
            if constexpr (sizeof(C) < sizeof(T))
                vectorized([=] {
                    const u8* __restrict from = bytes.data;
                    u8* __restrict to = out.data;
                    for (size_t i = 0; i < n; ++i) {
                        T value = load<T>(from + i * sizeof(T));
                        if constexpr (!std::is_floating_point_v<T>)
                            store(to + i * sizeof(C), C(C(value) - C(start)));
                        else if constexpr (sizeof(C) < 4)
                            store(to + i * sizeof(C), C(std::int32_t(value - start)));
                        else store(to + i * sizeof(C), C(i64(value - start)));
                    }
                });
        });
    });
}

}  // namespace

KERNELS(m) {
    m.def("integer_range", integer_range, "bytes"_a, "number"_a);
    m.def("narrow", narrow, "bytes"_a, "number"_a, "base"_a, "width"_a, "out"_a);
}
