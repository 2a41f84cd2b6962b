// (I - A^T)^-1, or factors that stand for it, by elimination with partial pivoting.
#pragma once

#include "product.h"

namespace cvae::CVAE_ISA {

template <class T>
CVAE_INLINE Vec<T> magnitude(Vec<T> x) {
  return (Vec<T>)((BitVec<T>)x & ~(BitVec<T>)-Vec<T>{});
}

// Gauss-Jordan elimination of `width` columns, in place in `panel`, whose rows hold kWidth numbers.
// Afterwards the panel holds those columns of the transformation that was applied.
template <class T, int kWidth>
CVAE_OUTLINE void eliminate_panel(T* panel, Index rows, int width, T* pivots) {
  constexpr int L = kLanes<T>, kVectors = kWidth / L;
  // Each step leaves the largest magnitude in each column of the rows that remain, so most need no search.
  T largest[kWidth];
  largest[0] = 0;
  for (Index row = 0; row < rows; ++row) largest[0] = at_least(std::abs(panel[row * kWidth]), largest[0]);
  for (int k = 0; k < width; ++k) {
    Index pivot = k;
    while (pivot + 1 < rows && std::abs(panel[pivot * kWidth + k]) < largest[k]) ++pivot;
    pivots[k] = pivot;
    const T reciprocal = 1 / panel[pivot * kWidth + k];
    Vec<T> pivot_row[kVectors], others[kVectors];
    CVAE_UNROLL for (int v = 0; v < kVectors; ++v) {
      const auto is_pivot = is_lane<T>(k - v * L);
      others[v] = is_pivot ? Vec<T>{} : splat(T{1});
      pivot_row[v] = (is_pivot ? splat(T{1}) : load(panel + pivot * kWidth + v * L)) * reciprocal;
      store(panel + pivot * kWidth + v * L, load(panel + k * kWidth + v * L));
    }
    Vec<T> sizes[kVectors] = {};
    const auto update = [&](Index begin, Index end, bool remain) __attribute__((always_inline)) {
      for (T* row = panel + begin * kWidth; row < panel + end * kWidth; row += kWidth) {
        const T factor = row[k];
        CVAE_UNROLL for (int v = 0; v < kVectors; ++v) {
          const Vec<T> updated = load(row + v * L) * others[v] - factor * pivot_row[v];
          store(row + v * L, updated);
          if (remain) sizes[v] = at_least(magnitude<T>(updated), sizes[v]);
        }
      }
    };
    update(k + 1, rows, true);
    update(0, k, false);
    CVAE_UNROLL for (int v = 0; v < kVectors; ++v) store(largest + v * L, sizes[v]);
    CVAE_UNROLL for (int v = 0; v < kVectors; ++v) store(panel + k * kWidth + v * L, pivot_row[v]);
  }
}

// A block LU factorisation of I - A, which takes a third of the work of its inverse. From each diagonal block down,
// `numbers` holds the step that eliminates those columns once the block's `pivots` are exchanged. To the block's right
// it holds what that step leaves of its rows, negated.
template <class T>
struct Factors {
  Index n;
  T *numbers, *pivots;

  void compute(const T* A, int threads) const {
    const Index block = block_width(), step = row_step_for<T>(n);
    const Scratch<T> room(n * step), panel(n * block), moved(n > block ? block * step : 0);
    // Negated, so that what remains of the rows needs no further pass.
    for (Index row = 0; row < n; ++row) {
      for_vectors<T>(n, [&, to = room + row * step, from = A + row * n](Index at, auto lanes) {
        prefetch(from + at);
        store(to + at, load(from + at, lanes) - (is_lane<T>(row - at) ? splat(T{1}) : Vec<T>{}));
      });
    }
    for (Index first = 0; first < n; first += block) {
      const Index rows = n - first, width = lesser(block, rows), rest = rows - width, filled = padded<T>(width);
      const View<T> corner = rows_of<T>(room, step).from(first, first), right = corner.from(0, width);
      for (Index row = 0; row < rows; ++row)
        for (Index at = 0; at < block; at += kLanes<T>)
          store(panel + row * block + at, at < filled ? -load(corner.at(row, at)) : Vec<T>{});
      (block == kNarrow ? eliminate_panel<T, kNarrow> : eliminate_panel<T, kWide>)(panel, rows, width, pivots + first);
      copy_runs<T>({at(first, first).data, 0, n}, {panel, 0, block}, 1, rows, width);
      if (rest == 0) return;
      // Threads gain nothing on a small remainder, which they would hand back and forth at every step.
      eliminate(first, rows_of<T>(panel, block), right, padded<T>(rest), rows_of<T>(moved, step),
                rest > 256 ? threads : 1);
      for (Index row = 0; row < width; ++row) copy<T>(at(first + row, first + width).data, right.at(row, 0), rest);
    }
  }

  // x = (I - A)^-1 x, in place. Its rows are whole vectors.
  CVAE_OUTLINE void solve(View<T> x, Index columns) const {
    const Index block = block_width(), step = row_step_for<T>(columns);
    const Scratch<T> moved(block * step);
    for (Index first = 0; first < n; first += block)
      eliminate(first, at(first, first), x.from(first, 0), columns, rows_of<T>(moved, step), 1);
    for (Index after = (n - 1) / block * block; after > 0; after -= block) {
      const View<T> own = x.from(after - block, 0);
      multiply<T>({block, columns, n - after, own, at(after - block, after), x.from(after, 0), own});
    }
  }

  // x = (I - A^T)^-1 x likewise: the same steps, transposed and in reverse.
  CVAE_OUTLINE void solve_transposed(View<T> x, Index columns) const {
    const Index block = block_width(), step = row_step_for<T>(columns);
    const Scratch<T> moved(block * step);
    for (Index after = block; after < n; after += block) {
      const View<T> below = x.from(after, 0);
      multiply<T>({n - after, columns, block, below, at(after - block, after).t(), x.from(after - block, 0), below});
    }
    for (Index first = (n - 1) / block * block; first >= 0; first -= block) {
      const Index width = lesser(block, n - first);
      const View<T> own = x.from(first, 0);
      multiply<T>({width, columns, n - first, rows_of<T>(moved, step), at(first, first).t(), own, {}});
      for (Index k = width - 1; k >= 0; --k) {
        T *row = own.at(k, 0), *pivot = own.at(Index(pivots[first + k]), 0);
        for (Index column = 0; column < columns; column += kLanes<T>) {
          store(row + column, load(pivot + column));
          store(pivot + column, load(moved + k * step + column));
        }
      }
    }
  }

 private:
  static constexpr int kNarrow = kLanes<T> < 8 ? 8 : kLanes<T>, kWide = 32;

  Index block_width() const { return n <= 8 * kNarrow ? kNarrow : kWide; }
  View<T> at(Index row, Index column) const { return rows_of(numbers, n).from(row, column); }

  // Applies the step from `first` to x, which begins at that row.
  CVAE_OUTLINE void eliminate(Index first, View<T> step, View<T> x, Index columns, View<T> moved, int threads) const {
    const Index width = lesser(block_width(), n - first);
    for (Index k = 0; k < width; ++k) {
      T *row = x.at(k, 0), *pivot = x.at(Index(pivots[first + k]), 0), *to = moved.at(k, 0);
      for (Index column = 0; column < columns; column += kLanes<T>) {
        store(to + column, load(pivot + column));
        store(pivot + column, load(row + column));
        store(row + column, Vec<T>{});
      }
    }
    multiply<T>({n - first, columns, width, x, step, moved, x}, threads);
  }
};

template <class T>
void invert(T* inverse, const T* A, Index n, int threads) {
  const Scratch<T> room(n * n + n);
  const Factors<T> factors{n, room, room + n * n};
  factors.compute(A, threads);
  const int parts = threads_for(double(n) * n * n, n / 64, threads);
  parallel(parts, [&](int part) {
    const Range own = piece(n, part, parts, kLanes<T>);
    const Index step = row_step_for<T>(own.size());
    const Scratch<T> x(n * step);
    fill<T>(x, n * step, 0);
    for (Index i = own.begin; i < own.end; ++i) x[i * step + i - own.begin] = 1;
    factors.solve_transposed(rows_of<T>(x, step), own.size());
    copy_runs<T>({inverse + own.begin, 0, n}, {x, 0, step}, 1, n, own.size());
  });
}

// Each graph of a Bundle has its own pivots, so rows and columns are exchanged only in some lanes.
inline void invert(Bundle* inverse, const Bundle* A, Index n, int) {
  const auto any = [](IntVec<float> mask) { return sum<float>(mask ? splat(1.f) : Bundle{}) > 0; };
  const auto exchange = [&](View<Bundle> lines, int k, IntVec<float> pivot) {
    if (!any(pivot != k)) return;
    for (int other = k + 1; other < n; ++other) {
      for (Index at = 0; at < n; ++at) {
        const Bundle a = *lines.at(k, at), b = *lines.at(other, at);
        *lines.at(k, at) = pivot == other ? b : a, *lines.at(other, at) = pivot == other ? a : b;
      }
    }
  };
  const Scratch<Bundle> room(n * n);
  const Scratch<IntVec<float>> pivots(n);
  const View<Bundle> matrix = rows_of<Bundle>(room, n);
  for (Index row = 0; row < n; ++row)
    for (Index column = 0; column < n; ++column) *matrix.at(row, column) = float(row == column) - A[column * n + row];
  for (int k = 0; k < n; ++k) {
    IntVec<float> pivot = IntVec<float>{} + k;
    Bundle largest{};
    for (int row = k; row < n; ++row) {
      const Bundle size = magnitude<float>(*matrix.at(row, k));
      pivot = size > largest ? IntVec<float>{} + row : pivot;
      largest = at_least(size, largest);
    }
    exchange(matrix, k, pivots[k] = pivot);
    Bundle* const pivot_row = matrix.at(k, 0);
    const Bundle reciprocal = 1 / std::exchange(pivot_row[k], splat(1.f));
    for (Index at = 0; at < n; ++at) pivot_row[at] *= reciprocal;
    for (Bundle* row = room; row < room + n * n; row += n) {
      if (row == pivot_row) continue;
      const Bundle factor = std::exchange(row[k], Bundle{});
      for (Index at = 0; at < n; ++at) row[at] -= factor * pivot_row[at];
    }
  }
  for (int k = n - 1; k >= 0; --k) exchange(matrix.t(), k, pivots[k]);
  copy<Bundle>(inverse, room, n * n);
}

}  // namespace cvae::CVAE_ISA
