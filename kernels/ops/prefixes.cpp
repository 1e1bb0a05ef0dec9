// Running sums, products and extremes down the rows of matrices. NumPy goes down one column at a time.
#include "binding.hpp"
#include "dispatch.hpp"
#include "tiles/numbers.hpp"

namespace {

template <class T>
void accumulate_as(T* values, size_t size, size_t rows, size_t cols, int operation) {
    vectorized([=] {
        auto run = [=](auto join) {
            for (T *matrix = values, *end = values + size; matrix < end; matrix += rows * cols)
                for (size_t i = 1; i < rows; ++i) {
                    const T* __restrict above = matrix + (i - 1) * cols;
                    T* __restrict row = matrix + i * cols;
                    for (size_t j = 0; j < cols; ++j) row[j] = join(above[j], row[j]);
                }
        };
        // The order is that of arraystore/ops/summation.py.
        if (operation == 0) run([](T a, T b) { return a + b; });
        else if (operation == 1) run([](T a, T b) { return a * b; });
        else if (operation == 2) run([](T a, T b) { return (a < b) | (a != a) ? a : b; });
        else if (operation == 3) run([](T a, T b) { return (a > b) | (a != a) ? a : b; });
        else if (operation == 4) run([](T a, T b) { return (a < b) | (b != b) ? a : b; });
        else run([](T a, T b) { return (a > b) | (b != b) ? a : b; });
    });
}

// In place, for floats or doubles.
void accumulate(Span<u8> values, int number, size_t rows, size_t cols, int operation) {
    nb::gil_scoped_release unlocked;
    size_t size = values.size / size_of(Number(number));
    require(is_float(Number(number)) && rows && cols && rows <= size / cols && size % (rows * cols) == 0,
            "lengths differ");
    if (Number(number) == Number::f64)
        accumulate_as(reinterpret_cast<double*>(values.data), size, rows, cols, operation);
    else accumulate_as(reinterpret_cast<float*>(values.data), size, rows, cols, operation);
}

}  // namespace

KERNELS(m) { m.def("accumulate", accumulate, "values"_a, "number"_a, "rows"_a, "cols"_a, "operation"_a); }
