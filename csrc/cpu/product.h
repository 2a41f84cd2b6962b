// Matrix products on strided views, from one sample by four numbers up to a thousand squared.
#pragma once

#include "runtime.h"

namespace cvae::CVAE_ISA {

template <class T>
struct View {
  T* data = nullptr;
  Index row_step = 0, column_step = 1;

  CVAE_INLINE T* at(Index row, Index column) const { return data + row * row_step + column * column_step; }
  CVAE_INLINE View from(Index row, Index column) const {
    return {data ? at(row, column) : nullptr, row_step, column_step};
  }
  CVAE_INLINE View t() const { return {data, column_step, row_step}; }
  CVAE_INLINE operator View<const T>() const { return {data, row_step, column_step}; }
};

template <class T>
CVAE_INLINE View<T> rows_of(T* data, Index width) {
  return {data, width, 1};
}

// The matrix whose every column is `column`.
template <class T>
CVAE_INLINE View<T> repeated(T* column) {
  return {column, 1, 0};
}

template <class T>
CVAE_INLINE void copy(T* to, const T* from, Index count) {
  for_vectors<T>(count, [&](Index at, auto lanes) { store(to + at, load(from + at, lanes), lanes); });
}

template <class T>
CVAE_INLINE void add(T* to, const T* from, Index count) {
  for_vectors<T>(count,
                 [&](Index at, auto lanes) { store(to + at, load(to + at, lanes) + load(from + at, lanes), lanes); });
}

// One block of at most kRows × kColumns. Knowing those bounds, the compiler drops the shuffles beyond them.
template <class T, int kRows, int kColumns, class Height, class Width>
CVAE_INLINE void transpose_block(T* to, Index to_step, const T* from, Index from_step, Height height, Width width) {
  Vec<T> block[kLanes<T>];
  CVAE_UNROLL for (int i = 0; i < kLanes<T>; ++i, from += from_step) block[i] =
      i < kRows && i < height ? load(from, width) : Vec<T>{};
  transpose<T>(block);
  CVAE_UNROLL for (int i = 0; i < kColumns; ++i, to += to_step) if (i < width) store(to, block[i], height);
}

// to[c * to_step + r] = from[r * from_step + c]
template <class T>
void transpose(T* to, Index to_step, const T* from, Index from_step, Index rows, Index columns) {
  constexpr int L = kLanes<T>;
  if ((rows == 1 && to_step == 1) || (columns == 1 && from_step == 1)) return copy(to, from, rows * columns);
  for_vectors<T>(rows, [&](Index r, auto height) __attribute__((always_inline)) {
    for_vectors<T>(columns, [&](Index c, auto width) __attribute__((always_inline)) {
      T* target = to + c * to_step + r;
      const T* source = from + r * from_step + c;
      if (!(L / 2 < height) && !(L / 2 < width))
        return transpose_block<T, L / 2, L / 2>(target, to_step, source, from_step, height, width);
      if (!(L / 2 < height)) return transpose_block<T, L / 2, L>(target, to_step, source, from_step, height, width);
      if (!(L / 2 < width)) return transpose_block<T, L, L / 2>(target, to_step, source, from_step, height, width);
      transpose_block<T, L, L>(target, to_step, source, from_step, height, width);
    });
  });
}

// out = start + left · right, where out is rows × columns. A null `start` is zero, and it may be `out` itself.
template <class T>
struct Product {
  Index rows, columns, depth;
  View<T> out;
  View<const T> left, right, start;

  CVAE_INLINE Product t() const { return {columns, rows, depth, out.t(), right.t(), left.t(), start.t()}; }
};

// Outer-product form, for `out` with contiguous rows: broadcast from `left`, vectors from `right`.
// Does blocks of kRows rows from `row` on, then the remainder with smaller blocks.
template <class T, int kRows, int kVectors, class Lanes>
void outer_blocks(const Product<T>& p, Index row, Lanes last_lanes) {
  constexpr int L = kLanes<T>;
  const Index depth = p.depth, left_row = p.left.row_step, left_step = p.left.column_step;
  const Index right_step = p.right.row_step, out_step = p.out.row_step, rows = p.rows;
  const View<const T> start = p.start;
  const auto load_row = [&](const T* from, int v) {
    return v + 1 < kVectors ? load(from + v * L) : load(from + v * L, last_lanes);
  };
  for (; row + kRows <= rows; row += kRows) {
    Vec<T> sums[kRows][kVectors];
    CVAE_UNROLL for (int r = 0; r < kRows; ++r) CVAE_UNROLL for (int v = 0; v < kVectors; ++v) {
      sums[r][v] = !start.data         ? Vec<T>{}
                   : start.column_step ? load_row(start.at(row + r, 0), v)
                                       : splat(*start.at(row + r, 0));
    }
    const T* left = p.left.data + row * left_row;
    const T* right = p.right.data;
    for (Index k = 0; k < depth; ++k, left += left_step, right += right_step) {
      Vec<T> vectors[kVectors];
      CVAE_UNROLL for (int v = 0; v < kVectors; ++v) vectors[v] = load_row(right, v);
      CVAE_UNROLL for (int r = 0; r < kRows; ++r) {
        const Vec<T> factor = splat(left[r * left_row]);
        CVAE_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] += factor * vectors[v];
      }
    }
    T* out = p.out.data + row * out_step;
    CVAE_UNROLL for (int r = 0; r < kRows; ++r) {
      CVAE_UNROLL for (int v = 0; v + 1 < kVectors; ++v) store(out + r * out_step + v * L, sums[r][v]);
      store(out + r * out_step + (kVectors - 1) * L, sums[r][kVectors - 1], last_lanes);
    }
  }
  if constexpr (kRows > 1)
    if (row < rows) outer_blocks<T, (kRows > 4 ? 4 : kRows / 2), kVectors>(p, row, last_lanes);
}

constexpr int kPanelVectors = kRegisters == 32 ? 4 : 2;

template <class T, int kVectors = kPanelVectors>
CVAE_INLINE void outer_panel(const Product<T>& p) {
  constexpr int kRows = kVectors == kPanelVectors ? 6 : 8;
  const int last_lanes = p.columns - (kVectors - 1) * kLanes<T>;
  if constexpr (kVectors > 1)
    if (last_lanes <= 0) return outer_panel<T, kVectors - 1>(p);
  if (last_lanes == kLanes<T>) return outer_blocks<T, kRows, kVectors>(p, 0, Whole{});
  outer_blocks<T, kRows, kVectors>(p, 0, last_lanes);
}

template <class T>
void outer_form(const Product<T>& p) {
  constexpr Index kWidth = kPanelVectors * kLanes<T>, kDepth = kRegisters == 32 ? 128 : 256;
  alignas(64) T packed[kDepth * kWidth];  // one panel of `right`, which stays in the L1 cache
  const bool across = p.right.column_step != 1 && p.columns > 1;
  // Rows far apart compete for the same cache sets.
  const bool scattered = p.right.row_step > 2 * kWidth && p.rows >= 24 && p.depth >= 24;
  Index k = 0;
  do {
    for (Index column = 0; column < p.columns; column += kWidth) {
      Product<T> panel{p.rows,
                       lesser(kWidth, p.columns - column),
                       lesser(kDepth, p.depth - k),
                       p.out.from(0, column),
                       p.left.from(0, k),
                       p.right.from(k, column),
                       (k ? View<const T>(p.out) : p.start).from(0, column)};
      if (across) {
        transpose(packed, kWidth, panel.right.data, panel.right.column_step, panel.columns, panel.depth);
      } else if (scattered) {
        for (Index i = 0; i < panel.depth; ++i) copy(packed + i * kWidth, panel.right.at(i, 0), panel.columns);
      }
      if (across || scattered) panel.right = rows_of(packed, kWidth);
      outer_panel(panel);
    }
  } while ((k += kDepth) < p.depth);
}

// Inner-product form, for operands that are both contiguous along the depth.
template <class T, int kRows, int kColumns>
void inner_form(const Product<T>& p) {
  constexpr int L = kLanes<T>, kCount = kRows * kColumns;
  for (Index row = 0; row < p.rows; row += kRows) {
    for (Index column = 0; column < p.columns; column += kColumns) {
      // Past the edge the last row or column is computed again, and not stored.
      const T *left[kRows], *right[kColumns];
      CVAE_UNROLL for (int r = 0; r < kRows; ++r) left[r] = p.left.at(lesser(row + r, p.rows - 1), 0);
      CVAE_UNROLL for (int c = 0; c < kColumns; ++c) right[c] = p.right.at(0, lesser(column + c, p.columns - 1));
      Vec<T> sums[kCount];
      CVAE_UNROLL for (int i = 0; i < kCount; ++i) sums[i] = Vec<T>{};
      for_vectors<T>(p.depth, [&](Index k, auto lanes) __attribute__((always_inline)) {
        Vec<T> vectors[kColumns];
        CVAE_UNROLL for (int c = 0; c < kColumns; ++c) vectors[c] = load(right[c] + k, lanes);
        CVAE_UNROLL for (int r = 0; r < kRows; ++r) {
          const Vec<T> factor = load(left[r] + k, lanes);
          CVAE_UNROLL for (int c = 0; c < kColumns; ++c) sums[r * kColumns + c] += factor * vectors[c];
        }
      });
      T totals[kCount < L ? L : kCount];
      CVAE_UNROLL for (int i = 0; i < kCount; i += L)
          store(totals + i, lane_sums<T, (kCount < L ? kCount : L)>(sums + i));
      const bool whole_rows = column + kColumns <= p.columns && p.out.column_step == 1 && p.start.column_step == 1;
      CVAE_UNROLL for (int r = 0; r < kRows; ++r) {
        if (row + r >= p.rows) break;
        if (whole_rows) {
          typename VectorOf<T, kColumns * sizeof(T)>::type total, start{};
          __builtin_memcpy(&total, totals + r * kColumns, sizeof total);
          if (p.start.data) __builtin_memcpy(&start, p.start.at(row + r, column), sizeof start);
          total += start;
          __builtin_memcpy(p.out.at(row + r, column), &total, sizeof total);
          continue;
        }
        for (int c = 0; c < kColumns && column + c < p.columns; ++c)
          *p.out.at(row + r, column + c) =
              totals[r * kColumns + c] + (p.start.data ? *p.start.at(row + r, column + c) : T{0});
      }
    }
  }
}

// `out` has contiguous rows, and each operand is contiguous along one of its axes.
template <class T>
CVAE_INLINE void multiply(Product<T> p) {
  constexpr int L = kLanes<T>;
  if (p.rows == 0 || p.columns == 0) return;
  // A contiguous column is better seen as a row.
  if (p.columns == 1 && p.out.row_step == 1) p = p.t();
  const bool along_depth = p.left.column_step == 1 && p.right.row_step == 1;
  const bool lone_column = p.columns == 1 || p.right.column_step != 1;
  // Transposing `right` pays once enough rows use it, or when the sums are too short to fill a vector.
  const bool worth_transposing = p.depth < L / 2 || (p.rows >= 32 && p.columns >= L);
  if (!along_depth || !lone_column || worth_transposing) return outer_form(p);
  if (p.rows == 1) return inner_form<T, 1, 8>(p);
  inner_form<T, kRegisters / 8, 4>(p);
}

template <class T>
void multiply(const Product<T>& p, int threads) {
  const int parts = threads_for(double(p.rows) * p.columns * p.depth, p.rows / 12, threads);
  parallel(parts, [&](int part) {
    const Range rows = piece(p.rows, part, parts, 6);
    multiply<T>({rows.size(), p.columns, p.depth, p.out.from(rows.begin, 0), p.left.from(rows.begin, 0), p.right,
                 p.start.from(rows.begin, 0)});
  });
}

}  // namespace cvae::CVAE_ISA
