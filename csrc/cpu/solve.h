// z = (I - A^T)^-1 eps for one graph. The inverse is formed once and serves both directions.
#pragma once

#include <cmath>

#include "arrays.h"
#include "packed.h"

namespace cvae::CVAE_ISA {

// Gauss-Jordan elimination of the kWidth columns from `first`, in place in `panel` (n rows of kWidth).
// Afterwards the panel holds those columns of the transformation that was applied.
template <class T, int kWidth>
void eliminate_panel(T* panel, Index n, Index first, Index* pivots) {
  constexpr int L = kLanes<T>, kVectors = kWidth / L;
  for (Index k = first; k < lesser(first + kWidth, n); ++k) {
    const int column = k - first;
    Index pivot = k;
    T largest = std::abs(panel[k * kWidth + column]);
    for (Index row = k + 1; row < n; ++row) {
      const T size = std::abs(panel[row * kWidth + column]);
      if (size > largest) largest = size, pivot = row;
    }
    pivots[k] = pivot;
    const T reciprocal = 1 / panel[pivot * kWidth + column];
    Vec<T> pivot_row[kVectors], others[kVectors];
    CVAE_UNROLL for (int v = 0; v < kVectors; ++v) {
      const auto is_pivot = lane_numbers<T>() + v * L == column;
      others[v] = is_pivot ? Vec<T>{} : splat(T{1});
      pivot_row[v] = (is_pivot ? splat(T{1}) : load(panel + pivot * kWidth + v * L)) * reciprocal;
      store(panel + pivot * kWidth + v * L, load(panel + k * kWidth + v * L));
    }
    for (T* row = panel; row < panel + n * kWidth; row += kWidth) {
      const T factor = row[column];
      CVAE_UNROLL for (int v = 0; v < kVectors; ++v)
          store(row + v * L, load(row + v * L) * others[v] - factor * pivot_row[v]);
    }
    CVAE_UNROLL for (int v = 0; v < kVectors; ++v) store(panel + k * kWidth + v * L, pivot_row[v]);
  }
}

// inverse = (I - A^T)^-1, by blocked Gauss-Jordan elimination with partial pivoting.
template <class T, int kWidth>
void invert_in_panels(T* inverse, const T* A, Index n, int threads) {
  const Index padded = ceil_div(n, kWidth) * kWidth;
  // One spare vector in each row keeps the rows of a power-of-two matrix out of each other's cache sets.
  const Index step = padded + (n > kWidth ? kLanes<T> : 0);
  Scratch<T> matrix(n * step), panel(n > kWidth ? n * kWidth : 0), pivot_rows(n > kWidth ? kWidth * step : 0);
  Scratch<Index> pivots(n);
  // Inverting I - A and transposing the result undoes the pivots by moving rows instead of columns.
  for (Index row = 0; row < n; ++row) {
    for (Index at = 0; at < padded; at += kLanes<T>) {
      const int lanes = greater<Index>(0, lesser<Index>(kLanes<T>, n - at));
      const Vec<T> identity = lane_numbers<T>() == int(row - at) ? splat(T{1}) : Vec<T>{};
      store(matrix + row * step + at, identity - load(A + row * n + lesser(at, n), lanes));
    }
  }
  if (n <= kWidth) eliminate_panel<T, kWidth>(matrix, n, 0, pivots);
  for (Index first = 0; n > kWidth && first < n; first += kWidth) {
    const Index width = lesser<Index>(kWidth, n - first);
    for (Index row = 0; row < n; ++row) copy<T>(panel + row * kWidth, matrix + row * step + first, kWidth);
    eliminate_panel<T, kWidth>(panel, n, first, pivots);
    for (Index k = first; k < first + width; ++k) {
      T *row = matrix + k * step, *pivot = matrix + pivots[k] * step, *moved = pivot_rows + (k - first) * step;
      for (Index at = 0; at < padded; at += kLanes<T>) {
        store(moved + at, load(pivot + at));
        store(pivot + at, load(row + at));
        store(row + at, Vec<T>{});
      }
    }
    const View<T> all = rows_of<T>(matrix, step);
    multiply<T>({n, padded, width, all, rows_of<T>(panel, kWidth), rows_of<T>(pivot_rows, step), all}, threads);
    for (Index row = 0; row < n; ++row) copy<T>(matrix + row * step + first, panel + row * kWidth, kWidth);
  }
  transpose<T>(inverse, n, matrix, step, n, n);
  for (Index k = n - 1; k >= 0; --k)
    for (Index at = 0; pivots[k] != k && at < n; ++at) std::swap(inverse[k * n + at], inverse[pivots[k] * n + at]);
}

template <class T>
void invert(T* inverse, const T* A, Index n, int threads) {
  if (n <= kLanes<T>) return invert_in_panels<T, kLanes<T>>(inverse, A, n, threads);
  if (n <= 128) return invert_in_panels<T, 16>(inverse, A, n, threads);
  invert_in_panels<T, 32>(inverse, A, n, threads);
}

// Moving a number in and out of a tile costs about as much as this many multiply-adds.
constexpr Index kTrafficCost = 16;

inline double solve_work(const Problem& p) { return double(p.batch) * p.n * p.d * (p.n + kTrafficCost); }

// Calls body(offset, count) for runs of the batch's numbers that are short enough to widen in the cache.
template <class Body>
void for_packed_runs(const Problem& p, Range batch, Body body) {
  constexpr Index kSamples = 512;
  for (Index first = batch.begin; first < batch.end; first += kSamples)
    body(first * p.n * p.d, lesser(kSamples, batch.end - first) * p.n * p.d);
}

template <class T>
void solve_forward(const Problem& p, const T* A, Array<T> eps, Array<T> z, T* inverse, int threads) {
  invert(inverse, A, p.n, threads);
  const Index n = p.n, features = n * p.d, width = tile_width<T>(4 * features, 64, p.batch);
  const int parts = threads_for(solve_work(p), p.batch / 16, threads);
  parallel(parts, [&](int part) {
    const Range batch = piece(p.batch, part, parts, 16);
    if (PackedMatrix<T>::suits(p)) {
      T columns[kLanes<T> * kLanes<T>];
      transpose<T>(columns, n, inverse, n, n, n);
      const PackedMatrix<T> matrix(p, columns);
      return for_packed_runs(p, batch, [&](Index offset, Index count) {
        const Input<T> in(eps + offset, count);
        const Output<T> out(z + offset, count);
        matrix.apply(out, in, count);
      });
    }
    Scratch<T> in(features * width), out(features * width);
    for_tiles(batch, width, [&](Index first, Index samples, bool) {
      const Index columns = p.d * samples;
      (eps + first * features).read_tile(in, samples, features, features);
      multiply<T>({n, columns, n, rows_of<T>(out, columns), rows_of(inverse, n), rows_of<T>(in, columns), {}},
                  parts == 1 ? threads : 1);
      (z + first * features).write_tile(out, samples, features, features);
    });
  });
}

// grad_eps = inverse^T g and grad_A += z grad_eps^T. g is grad_z, plus what mixing has left in grad_eps.
template <class T>
void solve_backward(const Problem& p, const T* inverse, Array<T> z, Array<T> grad_z, Array<T> grad_eps, T* grad_A,
                    int threads) {
  const Index n = p.n, features = n * p.d, width = tile_width<T>(4 * features, 64, p.batch);
  const int parts = threads_for(2 * solve_work(p), p.batch / 16, threads), inner = parts == 1 ? threads : 1;
  const bool packed = PackedMatrix<T>::suits(p);
  Scratch<T> transposed(packed ? 0 : n * n), partial_sums((parts - 1) * n * n);
  if (!packed) transpose<T>(transposed, n, inverse, n, n, n);
  parallel(parts, [&](int part) {
    const Range batch = piece(p.batch, part, parts, 16);
    const View<T> sum = rows_of<T>(part ? partial_sums + (part - 1) * n * n : grad_A, n);
    const bool fresh = part || !p.mix;
    if (packed) {
      const PackedMatrix<T> matrix(p, inverse);
      if (fresh) __builtin_memset(sum.data, 0, n * n * sizeof(T));
      return for_packed_runs(p, batch, [&](Index offset, Index count) {
        const Input<T> in(grad_z + offset, count), more(grad_eps + offset, p.mix * count), solved(z + offset, count);
        const Output<T> out(grad_eps + offset, count);
        matrix.apply_and_sum(out, in, p.mix ? static_cast<const T*>(more) : nullptr, solved, sum.data, count);
      });
    }
    Scratch<T> in(features * width), out(features * width);
    for_tiles(batch, width, [&](Index first, Index samples, bool is_first) {
      const Index columns = p.d * samples, offset = first * features;
      const View<T> in_rows = rows_of<T>(in, columns), out_rows = rows_of<T>(out, columns);
      (grad_z + offset).read_tile(in, samples, features, features);
      if (p.mix) {
        (grad_eps + offset).read_tile(out, samples, features, features);
        add<T>(in, out, features * samples);
      }
      multiply<T>({n, columns, n, out_rows, rows_of<T>(transposed, n), in_rows, {}}, inner);
      (grad_eps + offset).write_tile(out, samples, features, features);
      (z + offset).read_tile(in, samples, features, features);
      multiply<T>({n, n, columns, sum, in_rows, out_rows.t(), is_first && fresh ? View<T>{} : sum}, inner);
    });
  });
  for (int part = 1; part < parts; ++part) add<T>(grad_A, partial_sums + (part - 1) * n * n, n * n);
}

}  // namespace cvae::CVAE_ISA
