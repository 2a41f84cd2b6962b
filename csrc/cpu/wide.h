// Linear layers whose weights [rows, columns] are far larger than the cache, applied to a small batch.
// Each pass streams the weights once, a block at a time.
#pragma once

#include <cmath>
#include <initializer_list>

#include "kernels.h"
#include "product.h"

namespace cvae::CVAE_ISA {

// A block of this many columns of the batch stays in the L2 cache.
constexpr Index kWideColumns = 1024;
constexpr Index kPanelWidth = kPanelVectors * kLanes<float>, kLine = 16;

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
  for_weight_blocks(layer, 6, threads, [&](int, Range rows, Range columns) {
    for (Index first = 0; first < layer.batch; first += kPanelWidth) {
      const View<float> sum = rows_of(out, layer.batch).from(rows.begin, first);
      const Product<float> panel{rows.size(),
                                 lesser(kPanelWidth, layer.batch - first),
                                 columns.size(),
                                 sum,
                                 rows_of(layer.weights, layer.columns).from(rows.begin, columns.begin),
                                 rows_of(inputs, layer.batch).from(columns.begin, first),
                                 sum};
      panel.columns % kLanes<float> ? outer_form(panel) : outer_panel(panel);
    }
  });
}

// Columns of `from` as a panel, padded with zeros. Rows that lie 4 KB apart would push each other out of the L1 cache.
inline void pack_panel(float* panel, View<const float> from, Index rows, Index width) {
  if (width < kPanelWidth) fill<float>(panel, rows * kPanelWidth, 0);
  for (Index row = 0; row < rows; ++row)
    for_vectors<float>(
        width, [&](Index at, auto lanes) { store(panel + row * kPanelWidth + at, load(from.at(row, at), lanes)); });
}

// Into the L2 cache. Cells count along the rows of a block of kWideColumns.
inline void prefetch_cell(View<const float> block, Index cell) {
  __builtin_prefetch(block.at(cell / kWideColumns, cell % kWideColumns), 0, 2);
}

// out [batch, columns] += grads [rows, batch]^T · weights
inline void wide_backward(const WideLayer& layer, const float* grads, float* out, int threads) {
  constexpr Index kHeight = 64, kSamples = 6;
  const Index size = layer.columns * layer.batch;
  const Index share =
      kLine * ceil_div(kHeight * kPanelWidth / kLine, greater<Index>(1, ceil_div(layer.batch, kSamples)));
  Scratch<float> others((threads - 1) * size);
  __builtin_memset(others, 0, (threads - 1) * size * sizeof(float));
  for_weight_blocks(layer, kHeight, threads, [&](int part, Range rows, Range columns) {
    const View<float> weights = rows_of(layer.weights, layer.columns);
    Index fetched = 0;
    for (Index column = columns.begin; column < columns.end; column += kPanelWidth) {
      const Index width = lesser(kPanelWidth, columns.end - column);
      alignas(64) float panel[kHeight * kPanelWidth];
      pack_panel(panel, weights.from(rows.begin, column), rows.size(), width);
      for (Index sample = 0; sample < layer.batch; sample += kSamples) {
        // Reading down the columns defeats the hardware's prefetcher, so the next block is asked for bit by bit.
        for (const Index end = lesser(fetched + share, kHeight * kWideColumns); fetched < end; fetched += kLine)
          prefetch_cell(weights.from(rows.end, columns.begin), fetched);
        const View<float> sum = rows_of(part ? others + (part - 1) * size : out, layer.columns).from(sample, column);
        outer_panel<float>({lesser(kSamples, layer.batch - sample), width, rows.size(), sum,
                            rows_of(grads, layer.batch).from(rows.begin, sample).t(),
                            rows_of<float>(panel, kPanelWidth), sum});
      }
    }
  });
  for (int part = 1; part < threads; ++part) add<float>(out, others + (part - 1) * size, size);
}

inline void apply_adam(float* weights, const AdamStep s, const float* __restrict g, Index offset, Index count) {
  float* __restrict w = weights + offset, * __restrict mean = s.mean + offset, * __restrict square = s.square + offset;
#pragma omp simd
  for (Index i = 0; i < count; ++i) {
    mean[i] += s.mean_rate * (g[i] - mean[i]);
    square[i] += s.square_rate * (g[i] * g[i] - square[i]);
    w[i] -= s.step_size * mean[i] / (std::sqrt(square[i]) + s.eps);
  }
}

// One Adam step with the gradient grads [rows, batch] · inputs [batch, columns], which exists a block at a time.
// While a block's gradient is formed, its weights and moments are fetched.
inline void wide_adam(const WideLayer& layer, const float* grads, const float* inputs, const AdamStep& adam,
                      int threads) {
  constexpr Index kHeight = 6;
  const Index part_size = layer.batch * kWideColumns;
  const Scratch<float> packed(threads * part_size);
  for_weight_blocks(layer, kHeight, threads, [&](int part, Range rows, Range columns) {
    const bool is_first = rows.begin == piece(layer.rows, part, threads, kHeight).begin;
    alignas(64) float gradient[kHeight * kWideColumns];
    for (Index at = 0; at < columns.size(); at += kPanelWidth) {
      float* panel = packed + part * part_size + at * layer.batch;
      if (is_first)
        pack_panel(panel, rows_of(inputs, layer.columns).from(0, columns.begin + at), layer.batch,
                   lesser(kPanelWidth, columns.size() - at));
      for (Index cell = at * kHeight; cell < (at + kPanelWidth) * kHeight; cell += kLine)
        for (float* array : {layer.weights, adam.mean, adam.square})
          prefetch_cell(rows_of(array, layer.columns).from(rows.begin, columns.begin), cell);
      outer_panel<float>({rows.size(),
                          kPanelWidth,
                          layer.batch,
                          rows_of<float>(gradient + at, kWideColumns),
                          rows_of(grads, layer.batch).from(rows.begin, 0),
                          rows_of(panel, kPanelWidth),
                          {}});
    }
    for (Index row = 0; row < rows.size(); ++row)
      apply_adam(layer.weights, adam, gradient + row * kWideColumns, (rows.begin + row) * layer.columns + columns.begin,
                 columns.size());
  });
}

}  // namespace cvae::CVAE_ISA
