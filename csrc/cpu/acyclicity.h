// H(A) = tr((I + c A∘A)^n) - n and its gradient for one graph, from one matrix power.
#pragma once

#include "product.h"

namespace cvae::CVAE_ISA {

// The fewest products that reach each exponent by two moves: a power of a power, and one more factor of the base or of
// its square. That takes 12 at n = 512, where squaring takes 16.
constexpr struct PowerChains {
  static constexpr int kSize = 512;
  // A positive move is the factor to reach first. Otherwise it is minus what is added last.
  int moves[kSize] = {}, products[kSize] = {0, 0, 1};

  constexpr PowerChains() {
    for (int exponent = 3; exponent < kSize; ++exponent) {
      products[exponent] = kSize;
      for (int factor = 2; factor * factor <= exponent; ++factor)
        if (exponent % factor == 0) offer(exponent, factor, products[factor] + products[exponent / factor]);
      offer(exponent, -1, products[exponent - 1] + 1);
      if (exponent > 3) offer(exponent, -2, products[exponent - 2] + 1);
    }
  }
  constexpr void offer(int exponent, int move, int count) {
    if (count < products[exponent]) moves[exponent] = move, products[exponent] = count;
  }
  Index move(Index exponent) const { return exponent < kSize ? moves[exponent] : exponent % 2 ? -1 : 2; }
} kPowerChains;

// Square matrices whose rows are padded with zeros to whole vectors, held as their excess over the identity.
template <class T>
struct ExcessPowers {
  Index n, step;
  int threads;

  // I + out = (I + a)(I + b)
  CVAE_OUTLINE void compose(T* out, const T* a, const T* b) const {
    const auto offset = [&](const T* at) {
      return reinterpret_cast<std::intptr_t>(at) - reinterpret_cast<std::intptr_t>(out);
    };
    // Added last: the product's many small terms would be rounded away one by one against a and b.
    multiply<T>(
        {n, padded<T>(n), n, rows_of(out, step), rows_of(a, step), rows_of(b, step), {}, false, {offset(a), offset(b)}},
        threads);
  }

  // I + out = (I + base)^exponent, for exponent >= 2. `square` is base's, if it is known.
  void raise(T* out, const T* base, Index exponent, const T* square = nullptr) const {
    if (exponent == 2) return compose(out, base, base);
    const Index move = kPowerChains.move(exponent), first = move > 0 ? move : exponent + move;
    const bool makes_square = !square && (move == -2 || first == 2);
    const Scratch<T> own_square(makes_square * n * step), room(first == 2 ? 0 : n * step);
    if (makes_square) compose(own_square, base, base), square = own_square;
    if (first != 2) raise(room, base, first, square);
    const T* partial = first == 2 ? square : room;
    move > 0 ? raise(out, partial, exponent / move) : compose(out, partial, move == -1 ? base : square);
  }
};

template <class T>
T acyclicity_forward(const Problem& p, const T* A, T* slope, int threads) {
  using S = Scalar<T>;
  const Index n = p.n, step = kIsBundle<T> ? n : row_step_for<T>(n);
  const S scale = p.scale;
  Scratch<T> squares(n * step), excess(n * step);
  for (Index row = 0; row < n; ++row) {
    for_vectors<T>(n, [&](Index at, auto lanes) {
      const Vec<T> a = load(A + row * n + at, lanes);
      store(squares + row * step + at, at_most(splat(kCeiling<S>), scale * a * a));
    });
  }
  if (n > 2) ExcessPowers<T>{n, step, threads}.raise(excess, squares, n - 1);
  if (n == 1)
    fill(slope, 1, T{});
  else
    transpose<T>(slope, n, n == 2 ? squares : excess, step, n, n);
  Vec<T> total{};
  for (Index row = 0; row < n; ++row) {
    Vec<T> row_total{};
    for_vectors<T>(n, [&](Index at, auto lanes) {
      const Vec<T> mirrored = load(slope + row * n + at, lanes);
      const auto diagonal = is_lane<T>(row - at);
      row_total += trace_term<S>(load(squares + row * step + at), mirrored, diagonal);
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
