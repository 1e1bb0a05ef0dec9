// The operands of sparse matrix products, as their kernels take them. Columns ascend in each row.
#pragma once

#include "binding.hpp"

namespace spgemm {

using i32 = std::int32_t;

// The textbook product, as SciPy's is: std::complex would turn some NaNs back into infinities.
struct Complex {
    double re, im;
    Complex operator*(Complex o) const { return {re * o.re - im * o.im, re * o.im + im * o.re}; }
    void operator+=(Complex o) { re += o.re, im += o.im; }
    bool operator==(const Complex&) const = default;
};

// The codes are the positions in NUMBERS of ops/sparse/multiplying/panels.py.
// Signed sums wrap as unsigned ones do.
template <class F>
void with_summed(int code, F&& f) {
    switch (code) {
        case 0: return f(float());
        case 1: return f(double());
        case 2: return f(u64());
        case 3: return f(Complex());
        default: fail("not a type of sums");
    }
}

template <class T, class B>
Span<T> viewed(Span<B> bytes) {
    require(!bytes.size || reinterpret_cast<uintptr_t>(bytes.data) % alignof(T) == 0,
            "values are not aligned");
    return {reinterpret_cast<T*>(bytes.data), bytes.size / sizeof(T)};
}

struct Run {
    size_t begin, end;
};

struct Pattern {
    Span<const i64> starts;
    Span<const i32> columns;

    size_t rows() const { return starts.size ? starts.size - 1 : 0; }

    Run row(size_t i) const {
        require(i < rows(), "a row lies outside its matrix");
        Run run{size_t(starts[i]), size_t(starts[i + 1])};
        require(run.begin <= run.end && run.end <= columns.size, "row pointers do not ascend");
        return run;
    }

    // The entries of a run whose columns are in [lo, hi).
    Run window(Run run, i64 lo, i64 hi) const {
        const i32 *begin = columns.data + run.begin, *end = columns.data + run.end;
        if (begin != end && *begin < lo) begin = std::lower_bound(begin, end, lo);
        if (begin != end && end[-1] >= hi) end = std::lower_bound(begin, end, hi);
        return {size_t(begin - columns.data), size_t(end - columns.data)};
    }

    // Calls f(tile, run) for each tile that a row meets.
    template <class F>
    void each_tile(size_t i, unsigned shift, size_t tiles, F&& f) const {
        for (Run run = row(i); run.begin < run.end;) {
            size_t tile = size_t(columns[run.begin]) >> shift, end = run.begin + 1;
            require(tile < tiles, "a column lies outside its matrix");
            while (end + 8 <= run.end && size_t(columns[end + 7]) >> shift == tile) end += 8;
            while (end < run.end && size_t(columns[end]) >> shift == tile) ++end;
            f(tile, Run{run.begin, end});
            run.begin = end;
        }
    }
};

template <class T>
struct Csr : Pattern {
    const T* values;
    Csr(Span<const i64> starts, Span<const i32> columns, Span<const u8> bytes)
        : Pattern{starts, columns}, values(viewed<const T>(bytes).data) {
        require(bytes.size / sizeof(T) == columns.size, "lengths differ");
    }
};

}  // namespace spgemm

// The three arguments that make a Csr.
#define CSR(x) Span<const i64> x##_starts, Span<const i32> x##_columns, Span<const u8> x##_values
