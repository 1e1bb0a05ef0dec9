// Minima and maxima of pages that hold a T for each cell, row by row, to be added to a base.
#pragma once

#include "dispatch.hpp"
#include "tiles/tile.hpp"

template <class T, bool GREATEST>
[[gnu::always_inline]] inline T better(T best, T value) {
    return (GREATEST ? value > best : value < best) || value != value ? value : best;
}

template <class T, bool GREATEST>
void extremes_of_rows(const Extremes& wanted, const Rows& rows, double base, std::vector<T>& scratch) {
    size_t cols = rows.page.cols;
    const u8* cells = rows.page.bytes.data + rows.row * cols * sizeof(T);
    auto cell = [=](size_t i, size_t j) { return load<T>(cells + (i * cols + j) * sizeof(T)); };
    scratch.resize(cols);
    vectorized([&] {
        T* __restrict best = scratch.data();
        if (wanted.of_columns) {
            for (size_t j = 0; j < cols; ++j) best[j] = cell(0, j);
            for (size_t i = 1; i < rows.count; ++i)
                for (size_t j = 0; j < cols; ++j) best[j] = better<T, GREATEST>(best[j], cell(i, j));
            for (size_t j = 0; j < cols; ++j)
                wanted.take(rows.page.col + j, base ? base + best[j] : double(best[j]));
            return;
        }
        constexpr size_t L = 32 / sizeof(T);
        for (size_t i = 0; i < rows.count; ++i) {
            T found = cell(i, 0);
            size_t j = 0;
            if (cols >= 2 * L) {
                for (; j < L; ++j) best[j] = cell(i, j);
                for (; j + L <= cols; j += L)
                    for (size_t l = 0; l < L; ++l) best[l] = better<T, GREATEST>(best[l], cell(i, j + l));
                for (size_t l = 0; l < L; ++l) found = better<T, GREATEST>(found, best[l]);
            }
            for (; j < cols; ++j) found = better<T, GREATEST>(found, cell(i, j));
            wanted.take(rows.at + i, base ? base + found : double(found));
        }
    });
}

template <class T>
void extremes_of_cells(const Extremes& wanted, double base) {
    std::vector<T> scratch;
    for (const Rows& rows : wanted.rows) {
        if (wanted.greatest) extremes_of_rows<T, true>(wanted, rows, base, scratch);
        else extremes_of_rows<T, false>(wanted, rows, base, scratch);
    }
}
