// Linear layers whose weights [rows, columns] are far larger than the cache, applied to a small batch.
// Each pass streams the weights once, a block at a time.
#pragma once

#include <cmath>

#include "kernels.h"
#include "product.h"

namespace cvae::CVAE_ISA {

// A block of this many columns of the batch stays in the L2 cache.
constexpr Index kWideColumns = 1024;

// Calls body(part, rows, columns) for blocks that cover the weights. Threads take a range of rows each.
template <class Body>
void for_weight_blocks(const WideLayer& layer, Index height, int parts, Body body) {
  [[maybe_unused]] FlushDenormals flush;
  parallel(parts, [&](int part) {
    const Range own = piece(layer.rows, part, parts, height);
    for (Index column = 0; column < layer.columns; column += kWideColumns)
      for (Index row = own.begin; row < own.end; row += height)
        body(part, Range{row, lesser(row + height, own.end)},
             Range{column, lesser(column + kWideColumns, layer.columns)});
  });
}

// to [columns, rows] = from [rows, columns]^T
inline void wide_transpose(float* to, const float* from, Index rows, Index columns, int threads) {
  const int parts = threads_for(8.0 * rows * columns, greater(rows, columns) / 16, threads);
  parallel(parts, [&](int part) {
    // Pieces of the longer axis, which keep the writes or the reads in a short stretch of memory.
    const Range own = piece(greater(rows, columns), part, parts, 16);
    for (Index at = own.begin; at < own.end; at += 64) {
      const Index count = lesser<Index>(64, own.end - at);
      rows > columns ? transpose(to + at, rows, from + at * columns, columns, count, columns, {256, 4096})
                     : transpose(to + at * rows, rows, from + at, columns, rows, count, {4096, 256});
    }
  });
}

// out [rows, batch] += weights · inputs [columns, batch]
inline void wide_forward(const WideLayer& layer, const float* inputs, float* out, int threads) {
  constexpr Index kWidth = kPanelVectors * kLanes<float>;
  for_weight_blocks(layer, 6, threads, [&](int, Range rows, Range columns) {
    for (Index first = 0; first < layer.batch; first += kWidth) {
      const View<float> sum = rows_of(out, layer.batch).from(rows.begin, first);
      const Product<float> panel{rows.size(),
                                 lesser(kWidth, layer.batch - first),
                                 columns.size(),
                                 sum,
                                 rows_of(layer.weights, layer.columns).from(rows.begin, columns.begin),
                                 rows_of(inputs, layer.batch).from(columns.begin, first),
                                 sum};
      panel.columns % kLanes<float> ? outer_form(panel) : outer_panel(panel);
    }
  });
}

// out [columns, batch] += weights^T · grads [rows, batch]
inline void wide_backward(const WideLayer& layer, const float* grads, float* out, int threads) {
  constexpr Index kHeight = 48, kStrip = 48, kLine = 16;
  const Index size = layer.columns * layer.batch;
  Scratch<float> others((threads - 1) * size);
  __builtin_memset(others, 0, (threads - 1) * size * sizeof(float));
  for_weight_blocks(layer, kHeight, threads, [&](int part, Range rows, Range columns) {
    const View<float> weights = rows_of(layer.weights, layer.columns);
    for (Index column = columns.begin; column < columns.end; column += kStrip) {
      // Reading down the columns defeats the hardware's prefetcher.
      const Index ahead = column + 2 * kStrip, wraps = ahead >= columns.end;
      for (Index row = rows.begin + wraps * kHeight; row < lesser(rows.end + wraps * kHeight, layer.rows); ++row)
        for (Index at = 0; at < kStrip; at += kLine)
          __builtin_prefetch(weights.at(row, ahead - wraps * columns.size() + at), 0, 2);
      const View<float> sum = rows_of(part ? others + (part - 1) * size : out, layer.batch).from(column, 0);
      outer_form<float>({lesser(kStrip, columns.end - column), layer.batch, rows.size(), sum,
                         weights.from(rows.begin, column).t(), rows_of(grads, layer.batch).from(rows.begin, 0), sum});
    }
  });
  for (int part = 1; part < threads; ++part) add<float>(out, others + (part - 1) * size, size);
}

// One Adam step with the gradient grads [rows, batch] · inputs [batch, columns], which exists a block at a time.
inline void wide_adam(const WideLayer& layer, const float* grads, const float* inputs, const AdamStep& adam,
                      int threads) {
  constexpr Index kHeight = 12;
  for_weight_blocks(layer, kHeight, threads, [&](int, Range rows, Range columns) {
    Scratch<float> gradient(kHeight * kWideColumns);
    outer_form<float>({rows.size(),
                       columns.size(),
                       layer.batch,
                       rows_of<float>(gradient, kWideColumns),
                       rows_of(grads, layer.batch).from(rows.begin, 0),
                       rows_of(inputs, layer.columns).from(0, columns.begin),
                       {}});
    const AdamStep s = adam;
    for (Index row = rows.begin; row < rows.end; ++row) {
      const Index offset = row * layer.columns + columns.begin, count = columns.size();
      const float* __restrict g = gradient + (row - rows.begin) * kWideColumns;
      float* __restrict w = layer.weights + offset, * __restrict mean = s.mean + offset, * __restrict square = s.square + offset;
#pragma omp simd
      for (Index i = 0; i < count; ++i) {
        mean[i] += s.mean_rate * (g[i] - mean[i]);
        square[i] += s.square_rate * (g[i] * g[i] - square[i]);
        w[i] -= s.step_size * mean[i] / (std::sqrt(square[i]) + s.eps);
      }
    }
  });
}

}  // namespace cvae::CVAE_ISA
