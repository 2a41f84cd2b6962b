// Matrix products on strided views, from one sample by four numbers up to a thousand squared.
#pragma once

#include "narrow.h"

namespace cvae::CVAE_ISA {

// out = start + left · right, where out is rows × columns. A null `start` is zero, and it may be `out` itself.
template <class T>
struct Product {
  Index rows, columns, depth;
  View<T> out;
  View<const T> left, right, start;
  bool may_round = false;  // whether the factors may be rounded to bfloat16
  // If not zero, the bytes from `out` to two matrices laid out like it. They are added last, and the sum saturates.
  std::intptr_t addends[2] = {};

  CVAE_INLINE Product t() const { return {columns, rows, depth, out.t(), right.t(), left.t(), start.t(), may_round}; }
};

// Outer-product form, for `out` with contiguous rows: broadcast from `left`, vectors from `right`. Does the rows in
// blocks of kRows, of which the last may lack one. Without masks, the rows of `right` must be whole vectors.
template <class T, int kRows, int kVectors, bool kPairs>
CVAE_OUTLINE void outer_blocks(const Product<T>& p, Range rows) {
  constexpr int L = kLanes<T>, kLast = kVectors - 1;
  const Index depth = p.depth, left_row = p.left.row_step, left_step = p.left.column_step;
  const Index right_step = p.right.row_step, out_step = p.out.row_step;
  const int last_lanes = p.columns - kLast * L;
  const View<const T> start = p.start;
  const auto load_row = [&](const T* from, int v) {
    if constexpr (!kIsBundle<T>)
      if (v == kLast) return load(from + v * L, last_lanes);
    return load(from + v * L);
  };
  for (Index row = rows.begin; row < rows.end; row += kRows) {
    const int last_row = kRows > 2 && row + kRows > rows.end ? kRows - 2 : kRows - 1;
    Vec<T> sums[kRows][kVectors];
    CVAE_UNROLL for (int r = 0; r < kRows; ++r) CVAE_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = Vec<T>{};
    // A missing last row is the one before it again.
    const auto step_after = [last_row](int r, Index step) { return r + 2 < kRows || r < last_row ? step : 0; };
    const T* from = start.from(row, 0).data;
    if (from && start.column_step) {
      CVAE_UNROLL for (int r = 0; r < kRows; advance(from, step_after(r, start.row_step)), ++r) {
        CVAE_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = load_row(from, v);
      }
    } else if (from) {
      CVAE_UNROLL for (int r = 0; r < kRows; advance(from, step_after(r, start.row_step)), ++r) {
        CVAE_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = broadcast(from);
      }
    }
    const T *left = p.left.data + row * left_row, *right = p.right.data;
    const Index last_offset = last_row * left_row;
    for (Index k = 0; k < depth; ++k, left += left_step, right += right_step) {
      Vec<T> vectors[kVectors];
      CVAE_UNROLL for (int v = 0; v < kVectors; ++v) vectors[v] = kHasMasks ? load_row(right, v) : load(right + v * L);
      CVAE_UNROLL for (int r = 0; r < kRows; ++r) {
        const Vec<T> factor = broadcast(left + (r + 1 < kRows ? r * left_row : last_offset));
        CVAE_UNROLL for (int v = 0; v < kVectors; ++v) {
          if constexpr (kPairs)
            sums[r][v] = add_pair_products(sums[r][v], factor, vectors[v]);
          else
            sums[r][v] += factor * vectors[v];
        }
      }
    }
    T* out = p.out.data + row * out_step;
    if (const std::intptr_t first = p.addends[0], second = p.addends[1]; !kPairs && first) {
      const T* at = out;
      CVAE_UNROLL for (int r = 0; r < kRows; advance(at, step_after(r, out_step)), ++r) {
        CVAE_UNROLL for (int v = 0; v < kVectors; ++v) {
          const Vec<T> both = load(shifted(at, first) + v * L) + load(shifted(at, second) + v * L);
          sums[r][v] = at_most(splat(kCeiling<Scalar<T>>), sums[r][v] + both);
        }
      }
    }
    Vec<T> ragged[kRows];
    T* to = out;
    CVAE_UNROLL for (int r = 0; r < kRows; advance(to, step_after(r, out_step)), ++r) {
      CVAE_UNROLL for (int v = 0; v < kLast; ++v) store(to + v * L, sums[r][v]);
      if constexpr (kHasMasks && !kIsBundle<T>)
        store(to + kLast * L, sums[r][kLast], last_lanes);
      else
        store(kIsBundle<T> || last_lanes == L ? to + kLast * L : reinterpret_cast<T*>(ragged + r), sums[r][kLast]);
    }
    if constexpr (!kHasMasks && !kIsBundle<T>)
      if (last_lanes < L)
        copy_runs<T>({out + kLast * L, out_step, 0}, {reinterpret_cast<T*>(ragged), L, 0}, last_row + 1, 1, last_lanes);
  }
}

constexpr int kPanelVectors = kRegisters == 32 ? 4 : 2;

// At most kPanelVectors vectors of columns.
template <class T, bool kPairs = false, int kVectors = kPanelVectors>
CVAE_INLINE void outer_panel(const Product<T>& p) {
  if constexpr (kVectors > 1)
    if (p.columns <= (kVectors - 1) * kLanes<T>) return outer_panel<T, kPairs, kVectors - 1>(p);
  constexpr int kRows = kVectors == kPanelVectors ? 6 : 8;
  // Short blocks have too few sums to hide their latency, so six rows and one or two are better done as two fours.
  Index rest = p.rows % kRows;
  rest = rest == kRows - 1 ? 0 : kRows == 6 && rest && rest <= 2 && p.rows > 6 ? rest + 6 : rest;
  const Index fours = p.rows - rest, few = rest % 4 == 3 ? 0 : rest % 4;
  if (fours) outer_blocks<T, kRows, kVectors, kPairs>(p, {0, fours});
  if (rest > few) outer_blocks<T, 4, kVectors, kPairs>(p, {fours, p.rows - few});
  if (few == 2) outer_blocks<T, 2, kVectors, kPairs>(p, {p.rows - 2, p.rows});
  if (few == 1) outer_blocks<T, 1, kVectors, kPairs>(p, {p.rows - 1, p.rows});
}

template <class T, bool kPairs = false>
CVAE_OUTLINE void outer_form(const Product<T>& p) {
  constexpr Index kWidth = kPanelVectors * kLanes<T>, kMostDepth = kRegisters == 32 ? 128 : 256;
  alignas(64) T packed[kMostDepth * kWidth];  // one panel of `right`, which stays in the L1 cache
  const bool across = p.right.column_step != 1 && p.columns > 1;
  const Index step = p.right.row_step;
  const bool scattered = (crowds_cache<T>(step) || step % kLanes<T>) && step > kWidth && p.rows >= 24 && p.depth >= 24;
  const Index depth = p.depth <= kMostDepth ? kMostDepth : ceil_div(p.depth, ceil_div(p.depth, kMostDepth));
  Index k = 0;
  do {
    for (Index column = 0; column < p.columns; column += kWidth) {
      Product<T> panel{p.rows,
                       lesser(kWidth, p.columns - column),
                       lesser(depth, p.depth - k),
                       p.out.from(0, column),
                       p.left.from(0, k),
                       p.right.from(k, column),
                       (k ? View<const T>(p.out) : p.start).from(0, column)};
      if (k + depth >= p.depth) panel.addends[0] = p.addends[0], panel.addends[1] = p.addends[1];
      const bool ragged = !kHasMasks && panel.columns % kLanes<T>;
      const Index width = padded<T>(panel.columns);
      if (across) {
        for (Index i = 1; ragged && i <= panel.depth; ++i) store(packed + i * width - kLanes<T>, Vec<T>{});
        transpose(packed, width, panel.right.data, panel.right.column_step, panel.columns, panel.depth);
      } else if (scattered || ragged) {
        for (Index i = 0; i < panel.depth; ++i)
          for_vectors<T>(panel.columns, [to = packed + i * width, from = panel.right.at(i, 0)](Index at, auto lanes) {
            store(to + at, load(from + at, lanes));
          });
      }
      if (across || scattered || ragged) panel.right = rows_of(packed, width);
      outer_panel<T, kPairs>(panel);
    }
  } while ((k += depth) < p.depth);
}

// Inner-product form, for operands that are both contiguous along the depth.
template <class T, int kRows, int kColumns>
CVAE_OUTLINE void inner_form(const Product<T>& p) {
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

// Picks the form, for `out` with contiguous rows.
template <class T>
CVAE_OUTLINE void multiply_rows(const Product<T>& p) {
  [[maybe_unused]] constexpr int L = kLanes<T>;
  if (p.rows == 0 || p.columns == 0) return;
  if constexpr (kCompilesPairs && std::is_same_v<T, float>) {
    if (p.may_round && lesser(p.depth, lesser(p.rows, p.columns)) >= 16 && has_pairs()) {
      const Scratch<T> left(room_for_pairs(p.rows, p.depth)), right(room_for_pairs(p.columns, p.depth));
      return outer_form<T, true>({p.rows, p.columns, ceil_div(p.depth, 2), p.out,
                                  as_pairs(p.left, p.rows, p.depth, left),
                                  as_pairs(p.right.t(), p.columns, p.depth, right).t(), p.start});
    }
  }
  if constexpr (!kIsBundle<T>) {
    const bool along_depth = p.left.column_step == 1 && p.right.row_step == 1;
    const bool lone_column = p.columns == 1 || p.right.column_step != 1;
    // Transposing `right` pays once enough rows use it, or when the sums are too short to fill a vector.
    const bool worth_transposing = p.depth < L / 2 || (p.columns >= L && (p.rows >= 32 || p.rows * L > 3 * p.depth));
    if (along_depth && lone_column && !worth_transposing)
      return p.rows == 1 ? inner_form<T, 1, 8>(p) : inner_form<T, kRegisters / 8, 4>(p);
  }
  outer_form(p);
}

// Each matrix is contiguous along one of its axes.
template <class T>
CVAE_INLINE void multiply(const Product<T>& p) {
  // Contiguous columns are better seen as rows.
  if (p.out.row_step == 1 && (p.columns == 1 || p.out.column_step != 1)) return multiply_rows(p.t());
  multiply_rows(p);
}

// sum += a · bᵀ, over the `depth` columns of both. A `fresh` sum starts at zero.
template <class T>
CVAE_INLINE void accumulate(Index rows, Index columns, Index depth, View<T> sum, View<T> a, View<T> b, bool fresh,
                            bool may_round = false) {
  multiply<T>({rows, columns, depth, sum, a, b.t(), fresh ? View<T>{} : sum, may_round});
}

template <class T>
void add_row_sums(T* sums, View<T> matrix, Index rows, Index columns, bool fresh) {
  const Scratch<T> ones(padded<T>(columns));
  fill<T>(ones, padded<T>(columns), T{} + 1);
  accumulate<T>(1, rows, columns, rows_of(sums, 0), rows_of<T>(ones, 0), matrix, fresh);
}

template <class T>
void multiply(const Product<T>& p, int threads) {
  const int parts = threads == 1 ? 1 : threads_for(double(p.rows) * p.columns * p.depth, p.rows / 12, threads);
  if (parts == 1) return multiply(p);
  parallel(parts, [&](int part) {
    const Range rows = piece(p.rows, part, parts, 2);
    Product<T> own = p;
    own.rows = rows.size(), own.out = p.out.from(rows.begin, 0);
    own.left = p.left.from(rows.begin, 0), own.start = p.start.from(rows.begin, 0);
    multiply(own);
  });
}

}  // namespace cvae::CVAE_ISA
