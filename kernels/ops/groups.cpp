// Folding decoded rows into the rows that their labels name.
#include <bit>

#include "binding.hpp"
#include "dispatch.hpp"

namespace {

// Mirrors RULES in arraystore/ops/groups.py. All but `sum` and `missing` pass over NaN.
enum class Rule { sum, nansum, missing, squares, least, greatest };

template <class T, class A>
void fold_rows(Span<const T> values, Span<const i64> labels, size_t cols, Rule rule, Span<const A> centres,
               Span<A> result) {
    nb::gil_scoped_release unlocked;
    require(cols && values.size == labels.size * cols, "lengths differ");
    require(rule != Rule::squares || centres.size == result.size, "lengths differ");
    const size_t groups = result.size / cols;
    for (i64 label : labels) require(u64(label) < groups, "a label is out of range");
    auto each = [&](auto step) {
        vectorized([=] {
            if (cols == 1) {
                for (size_t r = 0; r < labels.size; ++r)
                    result[labels[r]] = step(result[labels[r]], A(values[r]), labels[r]);
                return;
            }
            for (size_t r = 0; r < labels.size; ++r) {
                const size_t at = labels[r] * cols;
                const T* from = &values[r * cols];
                A* __restrict to = &result[at];
                for (size_t c = 0; c < cols; ++c) to[c] = step(to[c], A(from[c]), at + c);
            }
        });
    };
    // The least and the greatest start as NaN, which any number replaces.
    if (rule == Rule::least) return each([](A a, A x, size_t) { return (x < a) | (a != a) ? x : a; });
    if (rule == Rule::greatest) return each([](A a, A x, size_t) { return (x > a) | (a != a) ? x : a; });
    if constexpr (std::is_integral_v<A>) {
        require(rule == Rule::sum, "integers have no such rule");
        each([](A a, A x, size_t) { return A(u64(a) + u64(x)); });
    } else {
        // A mask, as the compiler will not turn a choice that feeds a sum of floats into vector code.
        auto unless_nan = [](A x, A term) {
            return std::bit_cast<A>(std::bit_cast<i64>(term) & -i64(x == x));
        };
        if (rule == Rule::sum) return each([](A a, A x, size_t) { return a + x; });
        if (rule == Rule::nansum) return each([=](A a, A x, size_t) { return a + unless_nan(x, x); });
        if (rule == Rule::missing) return each([=](A a, A x, size_t) { return a + (1 - unless_nan(x, 1)); });
        each([=](A a, A x, size_t at) { return a + unless_nan(x, (x - centres[at]) * (x - centres[at])); });
    }
}

template <class T, class A>
void define(nb::module_& m, const char* name) {
    auto run = [](Span<const T> values, Span<const i64> labels, size_t cols, int rule, Span<const A> centres,
                  Span<A> result) {
        require(rule >= 0 && rule <= int(Rule::greatest), "there is no such rule");
        fold_rows(values, labels, cols, Rule(rule), centres, result);
    };
    m.def(name, run, "values"_a, "labels"_a, "cols"_a, "rule"_a, "centres"_a, "result"_a);
}

}  // namespace

KERNELS(m) {
    define<double, double>(m, "group_floats");
    define<float, double>(m, "group_floats");
    define<i64, i64>(m, "group_integers");
}
