// ELU on vectors and on arrays.
#pragma once

#include "simd.h"

namespace cvae::CVAE_ISA {

// The coefficients of expm1(r) / r for |r| <= ln 2 / 2. Those for float are a minimax fit, good to 4.5e-7.
constexpr float kSingleSeries[] = {1, 0.499994026f, 0.16666831f, 0.0418725673f, 0.00833807208f};
constexpr struct DoubleSeries {
  double of[13] = {1};
  constexpr DoubleSeries() {
    for (int k = 1; k < 13; ++k) of[k] = of[k - 1] / (k + 1);
  }
} kDoubleSeries;

// expm1(x) = 2^k expm1(r) + (2^k - 1) with x = k ln 2 + r, which keeps its relative accuracy near zero.
// Several vectors go through each step together, since one alone would wait for every result.
template <class T, int kCount>
CVAE_INLINE void elu(Vec<T> (&x)[kCount]) {
  using S = Scalar<T>;
  constexpr int kMantissaBits = kIsDouble<T> ? 52 : 23, kLast = kIsDouble<T> ? 12 : 4;
  // Adding this rounds to an integer, and leaves k in the lowest bits.
  constexpr S kRounder = kIsDouble<T> ? 0x1.8p52 : 0x1.8p23;
  Vec<T> r[kCount], rounded[kCount], series[kCount];
  CVAE_UNROLL for (int i = 0; i < kCount; ++i) r[i] = at_least(splat(S{-40}), x[i]);
  CVAE_UNROLL for (int i = 0; i < kCount; ++i) rounded[i] = r[i] * S(1.4426950408889634) + kRounder;
  // One constant for ln 2 is enough: its error grows with k while the result's sensitivity falls as 2^k.
  CVAE_UNROLL for (int i = 0; i < kCount; ++i) r[i] -= (rounded[i] - kRounder) * S(0.6931471805599453);
  CVAE_UNROLL for (int k = kLast; k >= 0; --k) {
    const S coefficient = kIsDouble<T> ? kDoubleSeries.of[k] : kSingleSeries[k];
    CVAE_UNROLL for (int i = 0; i < kCount; ++i) series[i] =
        k == kLast ? splat(coefficient) : series[i] * r[i] + coefficient;
  }
  CVAE_UNROLL for (int i = 0; i < kCount; ++i) {
    // Adding to the exponent leaves the multipliers, which are what limits the networks, to other work.
    const auto scaled = [&](Vec<T> v) { return (Vec<T>)((BitVec<T>)v + ((BitVec<T>)rounded[i] << kMantissaBits)); };
    x[i] = x[i] > 0 ? x[i] : r[i] * scaled(series[i]) + (scaled(splat(S{1})) - 1);
  }
}

template <class T>
CVAE_INLINE Vec<T> elu(Vec<T> x) {
  Vec<T> one[] = {x};
  elu<T>(one);
  return one[0];
}

template <class T>
CVAE_OUTLINE void apply_elu(T* data, Index count) {
  constexpr int kTogether = kIsDouble<T> ? 1 : 4, L = kLanes<T>;
  for (; count >= kTogether * L; count -= kTogether * L, data += kTogether * L) {
    Vec<T> x[kTogether];
    CVAE_UNROLL for (int v = 0; v < kTogether; ++v) x[v] = load(data + v * L);
    elu<T>(x);
    CVAE_UNROLL for (int v = 0; v < kTogether; ++v) store(data + v * L, x[v]);
  }
  for_vectors<T>(count, [&](Index at, auto lanes) { store(data + at, elu<T>(load(data + at, lanes)), lanes); });
}

// Takes gradients back through the ELU that gave `outputs`.
template <class T>
CVAE_OUTLINE void apply_elu_slope(T* grads, const T* outputs, Index count) {
  for_vectors<T>(count, [&](Index at, auto lanes) {
    store(grads + at, load(grads + at, lanes) * elu_slope(load(outputs + at, lanes)), lanes);
  });
}

}  // namespace cvae::CVAE_ISA
