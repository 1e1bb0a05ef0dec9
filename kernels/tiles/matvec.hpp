// Products of a row-major matrix of T, each cell plus a base, with a vector of A (float or double).
// Lanes and the order of additions are fixed, so results do not depend on alignment or threads.
#pragma once

#include <utility>

#include "dispatch.hpp"
#include "tiles/tile.hpp"

template <class A>
struct Lanes {
    static constexpr size_t size = 32 / sizeof(A);
    typedef A Vector __attribute__((vector_size(32)));
    typedef std::int32_t Integers __attribute__((vector_size(4 * size)));
    typedef u64 Words __attribute__((vector_size(32)));

    template <class T, size_t... L>
    [[gnu::always_inline]] static Vector widen(const u8* at, std::index_sequence<L...>) {
        if constexpr (std::is_same_v<T, A>) return load<Vector>(at);
        else if constexpr (sizeof(T) < 4 || std::is_same_v<T, std::int32_t>)
            return __builtin_convertvector((Integers{load<T>(at + L * sizeof(T))...}), Vector);
        else return Vector{A(load<T>(at + L * sizeof(T)))...};
    }
    // `size` values of T, converted.
    template <class T>
    [[gnu::always_inline]] static Vector of(const void* at) {
        return widen<T>(static_cast<const u8*>(at), std::make_index_sequence<size>());
    }
    // The same, plus a whole number. A code laid in the mantissa of 2^52 needs no conversion, which GCC
    // would do in two halves, and one addition both removes the 2^52 and adds the base.
    template <class T>
    [[gnu::always_inline]] static Vector plus(const void* at, A base) {
        if constexpr (size == 4 && std::is_unsigned_v<T> && sizeof(T) < 8) {
            const u8* p = static_cast<const u8*>(at);
            Words codes{load<T>(p), load<T>(p + sizeof(T)), load<T>(p + 2 * sizeof(T)),
                        load<T>(p + 3 * sizeof(T))};
            return (Vector)(codes | 0x4330000000000000) + (base - 0x1p52);
        } else {
            return of<T>(at) + base;
        }
    }
    [[gnu::always_inline]] static A sum(Vector v) {
        if constexpr (size == 4) return (v[0] + v[2]) + (v[1] + v[3]);
        else return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7]));
    }
};

template <class T, class A>
struct Matrix {
    using L = Lanes<A>;
    const u8* data;
    size_t rows, cols;
    A base;

    [[gnu::always_inline]] typename L::Vector lanes(size_t i, size_t j) const {
        const u8* at = data + (i * cols + j) * sizeof(T);
        if constexpr (std::is_floating_point_v<T>) return L::template of<T>(at);
        else return L::template plus<T>(at, base);
    }
    [[gnu::always_inline]] A cell(size_t i, size_t j) const {
        return A(load<T>(data + (i * cols + j) * sizeof(T))) + base;
    }

    // R rows at once share each load of the vector and keep several additions in flight.
    template <size_t R>
    [[gnu::always_inline]] void dot(size_t i, const A* v, double* out) const {
        typename L::Vector sums[R] = {};
        size_t j = 0;
        for (; j + L::size <= cols; j += L::size) {
            auto weights = L::template of<A>(v + j);
#pragma GCC unroll 8
            for (size_t r = 0; r < R; ++r) sums[r] += lanes(i + r, j) * weights;
        }
#pragma GCC unroll 8
        for (size_t r = 0; r < R; ++r) {
            A sum = L::sum(sums[r]);
            for (size_t k = j; k < cols; ++k) sum += cell(i + r, k) * v[k];
            out[i + r] += sum;
        }
    }

    template <size_t R>
    [[gnu::always_inline]] void spread(size_t i, const A* u, A* sums) const {
        A weights[R];
        std::copy_n(u + i, R, weights);
        size_t j = 0;
        for (; j + L::size <= cols; j += L::size) {
            auto sum = L::template of<A>(sums + j);
#pragma GCC unroll 8
            for (size_t r = 0; r < R; ++r) sum += lanes(i + r, j) * weights[r];
            std::memcpy(sums + j, &sum, sizeof sum);
        }
        for (; j < cols; ++j) {
            A sum = sums[j];
#pragma GCC unroll 8
            for (size_t r = 0; r < R; ++r) sum += cell(i + r, j) * weights[r];
            sums[j] = sum;
        }
    }

    void right(const A* v, double* out) const {
        vectorized([=, m = *this] {
            size_t i = 0;
            for (; i + 4 <= m.rows; i += 4) m.template dot<4>(i, v, out);
            for (; i < m.rows; ++i) m.template dot<1>(i, v, out);
        });
    }

    // Sums a few hundred rows at a time in A, and those sums in double, which bounds the rounding error.
    void left(const A* u, double* out, A* sums) const {
        vectorized([=, m = *this] {
            for (size_t i = 0; i < m.rows;) {
                size_t end = std::min(i + 256, m.rows);
                std::fill_n(sums, m.cols, A(0));
                for (; i + 4 <= end; i += 4) m.template spread<4>(i, u, sums);
                for (; i < end; ++i) m.template spread<1>(i, u, sums);
                for (size_t j = 0; j < m.cols; ++j) out[j] += sums[j];
            }
        });
    }
};

template <class T, class A, class Cells>
void multiply_as(const Product& product, Vectors<const A> in, double base, Cells&& cells) {
    std::vector<A> sums;
    for (const Rows& rows : product.rows) {
        const Page& page = rows.page;
        Matrix<T, A> matrix{cells(rows), rows.count, page.cols, A(base)};
        if (product.left) sums.resize(page.cols);
        for (size_t j = 0; j < in.count; ++j) {
            if (product.left) matrix.left(in[j] + rows.at, product.out[j] + page.col, sums.data());
            else matrix.right(in[j] + page.col, product.out[j] + rows.at);
        }
    }
}

// `cells(rows)` gives the address of the rows' first T.
template <class T, class Cells>
void multiply_cells(const Product& product, double base, Cells&& cells) {
    if (product.twice.data) return multiply_as<T, double>(product, product.twice, base, cells);
    if constexpr (sizeof(T) < 4 || std::is_same_v<T, float>)
        multiply_as<T, float>(product, product.single, base, cells);
    else fail("these values need double precision");
}
