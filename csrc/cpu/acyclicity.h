// H(A) = tr((I + c A∘A)^n) - n and its gradient for one graph, from one matrix power.
#pragma once

#include "arrays.h"

namespace cvae::CVAE_ISA {

// Square matrices whose rows are padded with zeros to whole vectors, held as their excess over the identity.
template <class T>
struct ExcessPowers {
  Index n, step;
  int threads;

  // I + out = (I + a)(I + b)
  void compose(T* out, const T* a, const T* b) const {
    const Product<T> product{n, step, n, rows_of(out, step), rows_of(a, step), rows_of(b, step), {}};
    step <= kPanelVectors* kLanes<T> ? outer_panel(product) : multiply(product, threads);
    // Added last: the product's many small terms would be rounded away one by one against these.
    for (Index at = 0; at < n * step; at += kLanes<T>)
      store(out + at, saturated<T>(load(out + at) + (load(a + at) + load(b + at))));
  }

  // I + out = (I + base)^exponent, for exponent >= 2. Splitting the exponent into factors takes fewer
  // products than squaring does for the 2^k - 1 that common sizes give: 12 in place of 16 at n = 512.
  void raise(T* out, const T* base, Index exponent) const {
    if (exponent == 2) return compose(out, base, base);
    Index factor = 2;
    while (exponent % factor) ++factor;
    Scratch<T> partial(n * step);
    raise(partial, base, factor == exponent ? exponent - 1 : factor);
    factor == exponent ? compose(out, partial, base) : raise(out, partial, exponent / factor);
  }
};

template <class T>
T acyclicity_forward(const Problem& p, const T* A, T* slope, int threads) {
  const Index n = p.n, padded = ceil_div(n, kLanes<T>) * kLanes<T>;
  const T scale = p.scale;
  Scratch<T> squares(n * padded), excess(n * padded);
  for (Index row = 0; row < n; ++row) {
    for_vectors<T>(n, [&](Index at, auto lanes) {
      const Vec<T> a = load(A + row * n + at, lanes);
      store(squares + row * padded + at, saturated<T>(scale * a * a));
    });
  }
  if (n > 2) ExcessPowers<T>{n, padded, threads}.raise(excess, squares, n - 1);
  if (n == 1)
    slope[0] = 0;
  else
    transpose<T>(slope, n, n == 2 ? squares : excess, padded, n, n);
  Vec<T> total{};
  for (Index row = 0; row < n; ++row) {
    Vec<T> row_total{};
    for_vectors<T>(n, [&](Index at, auto lanes) {
      const Vec<T> mirrored = load(slope + row * n + at, lanes);
      const auto diagonal = lane_numbers<T>() == int(row - at);
      row_total += trace_term<T>(load(squares + row * padded + at), mirrored, diagonal);
      store(slope + row * n + at, trace_slope(load(A + row * n + at, lanes), mirrored, diagonal, scale * n), lanes);
    });
    total += row_total;
  }
  return sum<T>(total);
}

// grad_A = grad_h · slope, added to what the other stages have left there.
template <class T>
void acyclicity_backward(const Problem& p, const T* slope, T grad_h, T* grad_A) {
  const bool fresh = !p.solve && !p.mix;
  for_vectors<T>(p.n * p.n, [&](Index at, auto lanes) {
    store(grad_A + at, grad_h * load(slope + at, lanes) + (fresh ? Vec<T>{} : load(grad_A + at, lanes)), lanes);
  });
}

}  // namespace cvae::CVAE_ISA
