// One concept's two-layer network on a tile, where it has few inputs and outputs. The hidden layer exists only in
// registers, a few units by a few vectors of samples at a time.
#pragma once

#include "elu.h"
#include "moves.h"

namespace cvae::CVAE_ISA {

constexpr int kBlockUnits = 4, kBlockVectors = kRegisters == 32 ? 4 : 2;

// In each method `rows` is count × samples, and `weights` is count × units.
template <class T, int kVectors>
struct HiddenBlock {
  static constexpr int L = kLanes<T>;
  Vec<T> values[kBlockUnits][kVectors];

  template <class Body>
  CVAE_INLINE void each(Body body) {
    CVAE_UNROLL for (int u = 0; u < kBlockUnits; ++u) CVAE_UNROLL for (int v = 0; v < kVectors; ++v)
        body(values[u][v], u, v);
  }

  // values += weightsᵀ · rows
  CVAE_INLINE void expand(View<const T> weights, View<const T> rows, Index count) {
    do {
      Vec<T> row[kVectors];
      CVAE_UNROLL for (int v = 0; v < kVectors; ++v) row[v] = load(rows.data + v * L);
      each([&](Vec<T>& value, int u, int v) { value += broadcast(weights.at(0, u)) * row[v]; });
      weights.data += weights.row_step, rows.data += rows.row_step;
    } while (--count);
  }

  // rows += weights · values
  CVAE_INLINE void contract(View<const T> weights, View<T> rows, Index count) {
    do {
      Vec<T> row[kVectors];
      CVAE_UNROLL for (int v = 0; v < kVectors; ++v) row[v] = load(rows.data + v * L);
      each([&](Vec<T>& value, int u, int v) { row[v] += broadcast(weights.at(0, u)) * value; });
      CVAE_UNROLL for (int v = 0; v < kVectors; ++v) store(rows.data + v * L, row[v]);
      weights.data += weights.row_step, rows.data += rows.row_step;
    } while (--count);
  }

  // sums += rows · valuesᵀ, with each lane's share kept apart
  CVAE_INLINE void correlate(View<Vec<T>> sums, View<const T> rows, Index count) {
    do {
      Vec<T> row[kVectors], sum[kBlockUnits];
      CVAE_UNROLL for (int v = 0; v < kVectors; ++v) row[v] = load(rows.data + v * L);
      CVAE_UNROLL for (int u = 0; u < kBlockUnits; ++u) sum[u] = *sums.at(0, u);
      each([&](Vec<T>& value, int u, int v) { sum[u] += value * row[v]; });
      CVAE_UNROLL for (int u = 0; u < kBlockUnits; ++u) * sums.at(0, u) = sum[u];
      sums.data += sums.row_step, rows.data += rows.row_step;
    } while (--count);
  }
};

// w1 is inputs × hidden, and w2 is hidden × outputs.
template <class T>
struct NetworkWeights {
  T *w1, *b1, *w2;
};

// The tiles' rows are whole vectors.
template <class T>
struct SmallNetwork {
  Index inputs, hidden, outputs;
  NetworkWeights<const T> weights;

  static bool suits(Index inputs, Index hidden, Index outputs) {
    return hidden % kBlockUnits == 0 && inputs + outputs <= 40;
  }

  // y += the network's outputs, without their bias.
  CVAE_OUTLINE void forward(View<const T> x, View<T> y, Index samples) const {
    const SmallNetwork own = *this;
    for_blocks(samples, [&](auto block, Index at) __attribute__((always_inline)) {
      for (Index unit = 0; unit < own.hidden; unit += kBlockUnits) {
        own.activate(block, unit, {x.data + at, x.row_step});
        block.contract(own.second(unit), {y.data + at, y.row_step}, own.outputs);
      }
    });
  }

  // Adds to grad_x, unless it is null, and to `sums`. sums.w1 is overwritten if `fresh_w1`, and may then be weights.w1.
  CVAE_OUTLINE void backward(View<const T> x, View<const T> grad_y, View<T> grad_x, NetworkWeights<T> sums,
                             Index samples, bool fresh_w1, bool fresh) const {
    constexpr int L = kLanes<T>, U = kBlockUnits;
    const SmallNetwork own = *this;
    const Index count = padded<T>(U * (inputs + 1 + outputs));
    const Scratch<Vec<T>> lanes(count);
    const Scratch<T> totals(count);
    Vec<T>*const of_w1 = lanes, *const of_b1 = of_w1 + U * inputs, *const of_w2 = of_b1 + U;
    for (Index i = 0; i < count; ++i) of_w1[i] = Vec<T>{};
    for (Index unit = 0; unit < own.hidden; unit += U) {
      for_blocks(samples, [&](auto block, Index at) __attribute__((always_inline)) {
        const View<const T> in{x.data + at, x.row_step}, out{grad_y.data + at, grad_y.row_step};
        own.activate(block, unit, in);
        block.correlate({of_w2, 1, own.outputs}, out, own.outputs);
        auto slopes = block;
        slopes.each([](Vec<T>& value, int, int) { value = at_most(Vec<T>{}, value); });
        in_memory(slopes);
        block.each([](Vec<T>& value, int, int) { value = Vec<T>{}; });
        block.expand(own.second(unit), out, own.outputs);
        Vec<T> of_bias[U];
        block.each([&](Vec<T>& value, int u, int v) {
          value += value * slopes.values[u][v];
          of_bias[u] = v ? of_bias[u] + value : value;
        });
        CVAE_UNROLL for (int u = 0; u < U; ++u) of_b1[u] += of_bias[u];
        block.correlate({of_w1, U, 1}, in, own.inputs);
        if (grad_x.data) block.contract(own.first(unit), {grad_x.data + at, grad_x.row_step}, own.inputs);
      });
      for (Index i = 0; i < count; i += L) {
        store(totals + i, lane_sums<T, L>(of_w1 + i));
        CVAE_UNROLL for (int lane = 0; lane < L; ++lane) of_w1[i + lane] = Vec<T>{};
      }
      const T* total = totals;
      for (Index k = 0; k < own.inputs; ++k, total += U) add_units(sums.w1 + k * own.hidden + unit, total, fresh_w1);
      add_units(sums.b1 + unit, total, fresh);
      for (Index k = 0; k < own.outputs; ++k) add_units(sums.w2 + unit * own.outputs + k * U, total += U, fresh);
    }
  }

 private:
  CVAE_INLINE View<const T> first(Index unit) const { return {weights.w1 + unit, hidden, 1}; }
  CVAE_INLINE View<const T> second(Index unit) const { return {weights.w2 + unit * outputs, 1, outputs}; }

  // Leaves the registers to what comes next, which the compiler would otherwise spill inside a loop.
  template <class Block>
  static CVAE_INLINE void in_memory(Block& block) {
    asm("" : "+m"(block));
  }

  static CVAE_INLINE void add_units(T* __restrict to, const T* __restrict from, bool fresh) {
    T sums[kBlockUnits] = {};
    if (!fresh) __builtin_memcpy(sums, to, sizeof sums);
    CVAE_UNROLL for (int u = 0; u < kBlockUnits; ++u) to[u] = sums[u] + from[u];
  }

  template <class Block>
  CVAE_INLINE void activate(Block& block, Index unit, View<const T> x) const {
    block.each([&](Vec<T>& value, int u, int) { value = broadcast(weights.b1 + unit + u); });
    block.expand(first(unit), x, inputs);
    CVAE_UNROLL for (int u = 0; u < kBlockUnits; ++u) elu<T>(block.values[u]);
  }

  // Calls body(block, first_sample).
  template <class Body>
  static CVAE_INLINE void for_blocks(Index samples, Body body) {
    constexpr Index kWidth = kBlockVectors * kLanes<T>;
    Index at = 0;
    for (; at + kWidth < samples + kLanes<T>; at += kWidth) body(HiddenBlock<T, kBlockVectors>{}, at);
    for_rest<kBlockVectors - 1>(at, samples, body);
  }

  template <int kVectors, class Body>
  static CVAE_INLINE void for_rest(Index at, Index samples, Body body) {
    if (at + (kVectors - 1) * kLanes<T> < samples) return body(HiddenBlock<T, kVectors>{}, at);
    if constexpr (kVectors > 1) for_rest<kVectors - 1>(at, samples, body);
  }
};

}  // namespace cvae::CVAE_ISA
