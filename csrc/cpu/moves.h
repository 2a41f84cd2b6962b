// Strided views, and moving numbers from one layout to another.
#pragma once

#include <numeric>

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

// Rows whose distance is a multiple of this compete for a few of the L1 cache's sets.
template <class T>
CVAE_INLINE bool crowds_cache(Index row_step) {
  return row_step * sizeof(T) % 512 == 0;
}

// A distance for rows of `width` that keeps them aligned, and out of each other's cache sets.
template <class T>
CVAE_INLINE Index row_step_for(Index width) {
  const Index step = padded<T>(width);
  return step + (crowds_cache<T>(step) ? 64 / sizeof(T) : 0);
}

template <class T>
CVAE_INLINE void fill(T* to, Index count, T value) {
  for_vectors<T>(count, [&](Index at, auto lanes) { store(to + at, splat(value), lanes); });
}

template <class T>
CVAE_INLINE void copy(T* to, const T* from, Index count) {
  for_vectors<T>(count, [&](Index at, auto lanes) { store(to + at, load(from + at, lanes), lanes); });
}

template <class T>
CVAE_OUTLINE void add(T* to, const T* a, const T* b, Index count) {
  for_vectors<T>(count,
                 [&](Index at, auto lanes) { store(to + at, load(a + at, lanes) + load(b + at, lanes), lanes); });
}

template <class T>
CVAE_INLINE void add(T* to, const T* from, Index count) {
  add<T>(to, to, from, count);
}

template <class T>
CVAE_INLINE T total_of(const T* numbers, Index count) {
  if (count <= 4) return std::accumulate(numbers + 1, numbers + count, numbers[0]);
  Vec<T> total{};
  for_vectors<T>(count, [&](Index at, auto lanes) { total += load(numbers + at, lanes); });
  return sum<T>(total);
}

// A move's source or target is often cold, and its runs are too short for the hardware to notice. So each move also
// prefetches what lies these many bytes further on.
struct Ahead {
  Index to = 0, from = 0;
};

template <class T>
CVAE_INLINE const T* shifted(const T* at, std::intptr_t bytes) {
  return reinterpret_cast<const T*>(reinterpret_cast<std::intptr_t>(at) + bytes);
}

CVAE_INLINE void prefetch(const void* at, Index ahead = 2048) { __builtin_prefetch(shifted(at, ahead)); }

// One block of at most kRows × kColumns. Knowing those bounds, the compiler drops the shuffles beyond them.
template <class T, int kRows, int kColumns, class Height, class Width>
CVAE_INLINE void transpose_block(T* to, Index to_step, const T* from, Index from_step, Height height, Width width,
                                 Ahead ahead) {
  Vec<T> block[kLanes<T>];
  CVAE_UNROLL for (int i = 0; i < kLanes<T>; ++i) {
    block[i] = Vec<T>{};
    if (i < kRows && i < height) block[i] = load(from, width), prefetch(from, ahead.from), advance(from, from_step);
  }
  transpose<T>(block);
  CVAE_UNROLL for (int i = 0; i < kColumns; ++i) if (i < width) store(to, block[i], height), prefetch(to, ahead.to),
      advance(to, to_step);
}

// to[c * to_step + r] = from[r * from_step + c]
template <class T>
CVAE_OUTLINE void transpose(T* to, Index to_step, const T* from, Index from_step, Index rows, Index columns,
                            Ahead ahead = {}) {
  constexpr int L = kLanes<T>;
  if ((rows == 1 && to_step == 1) || (columns == 1 && from_step == 1)) return copy(to, from, rows * columns);
  for_vectors<T>(rows, [&](Index r, auto height) __attribute__((always_inline)) {
    for_vectors<T>(columns, [&](Index c, auto width) __attribute__((always_inline)) {
      T* target = to + c * to_step + r;
      const T* source = from + r * from_step + c;
      if constexpr (L > 4) {
        if (!(L / 2 < height))
          return transpose_block<T, L / 2, L>(target, to_step, source, from_step, height, width, ahead);
        if (!(L / 2 < width))
          return transpose_block<T, L, L / 2>(target, to_step, source, from_step, height, width, ahead);
      }
      if constexpr (kIsBundle<T>)
        store(target, load(source));
      else
        transpose_block<T, L, L>(target, to_step, source, from_step, height, width, ahead);
    });
  });
}

// A matrix as it lies or, if `transposes`, a copy with contiguous rows in place of its contiguous columns.
template <class T>
struct RowMajor {
  Scratch<T> room;
  View<const T> view;

  RowMajor(View<const T> matrix, Index rows, Index columns, bool transposes)
      : room(transposes ? rows * row_step_for<T>(columns) : 0), view(matrix) {
    if (!transposes) return;
    view = rows_of<T>(room, row_step_for<T>(columns));
    transpose<T>(room, view.row_step, matrix.data, matrix.column_step, columns, rows);
  }
};

// Copies a run of between kPiece and twice as many numbers, or of any more if a piece is a vector.
template <class T, int kPiece>
CVAE_INLINE void copy_run(T* to, const T* from, Index width, Ahead ahead) {
#ifdef __AVX512F__
  // The narrowest mask that will do: a wider one would cross more cache lines.
  if constexpr (std::is_same_v<T, float> && kPiece > 1 && kPiece < 16) {
    const unsigned mask = (1u << width) - 1;
    if (width > kPiece && kPiece == 2) return _mm_mask_storeu_ps(to, mask, _mm_maskz_loadu_ps(mask, from));
    if (width > kPiece && kPiece == 4) return _mm256_mask_storeu_ps(to, mask, _mm256_maskz_loadu_ps(mask, from));
    if (width > kPiece) return _mm512_mask_storeu_ps(to, mask, _mm512_maskz_loadu_ps(mask, from));
  }
#endif
  const auto copy_piece = [&](Index at) {
    __builtin_memcpy(to + at, from + at, kPiece * sizeof(T));
    if (kPiece == kLanes<T>) prefetch(to + at, ahead.to), prefetch(from + at, ahead.from);
  };
  copy_piece(0);
  for (Index at = kPiece; kPiece == kLanes<T> && at + kPiece < width; at += kPiece) copy_piece(at);
  if (width > kPiece) copy_piece(width - kPiece);  // which may overlap the one before
}

// For each row and column, copies the `width` numbers from there. The side that looks ahead has no gaps in its rows.
template <class T, int kPiece = kLanes<T>>
CVAE_OUTLINE void copy_runs(View<T> to, View<const T> from, Index rows, Index columns, Index width, Ahead ahead = {}) {
  if constexpr (kPiece > 1)
    if (width < kPiece) return copy_runs<T, kPiece / 2>(to, from, rows, columns, width, ahead);
  const Index to_step = to.column_step, from_step = from.column_step;
  const auto copy_all = [&](Index known_width) __attribute__((always_inline)) {
    for (Index row = 0; row < rows; ++row) {
      T* target = to.at(row, 0);
      const T* source = from.at(row, 0);
      if (kPiece < kLanes<T> && (ahead.to || ahead.from))
        for (Index at = 0; at < columns * width; at += 64 / sizeof(T))
          prefetch((ahead.to ? target : source) + at, ahead.to + ahead.from);
      _Pragma("GCC unroll 2") for (Index left = columns; left; --left, target += to_step, source += from_step)
          copy_run<T, kPiece>(target, source, known_width, ahead);
    }
  };
  width > kPiece ? copy_all(width) : copy_all(kPiece);
}

}  // namespace cvae::CVAE_ISA
