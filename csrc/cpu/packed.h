// The solve's products for graphs so small that whole samples fit in a vector. A permutation brings concept j's
// numbers to every lane of their sample, so the batch is used as it lies, with no tile in between.
#pragma once

#include "product.h"

namespace cvae::CVAE_ISA {

template <class T>
class PackedMatrix {
 public:
  static bool suits(const Problem& p) { return p.n <= kMostConcepts && p.n * p.d <= kLanes<T> && kCanPermute; }

  // `columns` holds the matrix's columns one after another.
  PackedMatrix(const Problem& p, const T* columns) : n_(p.n), d_(p.d), used_(kLanes<T> / (n_ * d_) * n_ * d_) {
    concept_ = quotient(lane_numbers<T>(), d_) - quotient(lane_numbers<T>(), n_ * d_) * n_;
    first_concept_ = lane_numbers<T>() - concept_ * d_;
    for (int j = 0; j < n_; ++j) columns_[j] = permute<T>(load(columns + j * n_, n_), concept_);
  }

  // out = matrix · in, for `count` numbers.
  void apply(T* out, const T* in, Index count) const {
    for_groups(count, [&](Index at, const int* lanes) __attribute__((always_inline)) {
      Group x, result;
      read(x, in + at, lanes);
      multiply(result, x);
      write(out + at, result, lanes);
    });
  }

  // out = matrix · (in + more), and sums[j,i] += z[j] · out[i] over the samples. `more` may be null, or `out`.
  void apply_and_sum(T* out, const T* in, const T* more, const T* z, T* sums, Index count) const {
    Vec<T> totals[kMostConcepts] = {};
    for_groups(count, [&](Index at, const int* lanes) __attribute__((always_inline)) {
      Group x, result;
      read(x, in + at, lanes);
      if (more) {
        read(result, more + at, lanes);
        CVAE_UNROLL for (int v = 0; v < kVectors; ++v) x[v] += result[v];
      }
      multiply(result, x);
      read(x, z + at, lanes);
      write(out + at, result, lanes);
      for (int j = 0; j < n_; ++j) {
        Vec<T> total{};
        CVAE_UNROLL for (int v = 0; v < kVectors; ++v) total += spread(x[v], j) * result[v];
        totals[j] += total;
      }
    });
    for (int lane = 0; lane < used_; ++lane)
      for (int j = 0; j < n_; ++j) sums[j * n_ + concept_[lane]] += totals[j][lane];
  }

 private:
  static constexpr int kMostConcepts = 8, kVectors = 4;
  using Group = Vec<T>[kVectors];

  static IntVec<T> quotient(IntVec<T> small, int divisor) { return small * (256 / divisor + 1) >> 8; }

  // Runs are short, and the hardware would be slow to notice each.
  static void prefetch(const T* at) {
    __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(at) + 2048));
  }

  CVAE_INLINE Vec<T> spread(Vec<T> x, int j) const { return permute<T>(x, first_concept_ + j * d_); }

  template <class Body>
  CVAE_INLINE void for_groups(Index count, Body body) const {
    const int whole[kVectors] = {used_, used_, used_, used_};
    Index at = 0;
    for (; at + kVectors * used_ <= count; at += kVectors * used_) body(at, whole);
    if (at == count) return;
    int rest[kVectors];
    for (int v = 0; v < kVectors; ++v) rest[v] = greater<Index>(0, lesser<Index>(used_, count - at - v * used_));
    body(at, rest);
  }

  CVAE_INLINE void read(Group& x, const T* from, const int* lanes) const {
    CVAE_UNROLL for (int v = 0; v < kVectors; from += lanes[v++]) {
      prefetch(from);
      x[v] = load(from, lanes[v]);
    }
  }

  CVAE_INLINE void write(T* to, const Group& x, const int* lanes) const {
    CVAE_UNROLL for (int v = 0; v < kVectors; to += lanes[v++]) {
      prefetch(to);
      store(to, x[v], lanes[v]);
    }
  }

  CVAE_INLINE void multiply(Group& result, const Group& x) const {
    CVAE_UNROLL for (int v = 0; v < kVectors; ++v) result[v] = Vec<T>{};
    for (int j = 0; j < n_; ++j)
      CVAE_UNROLL for (int v = 0; v < kVectors; ++v) result[v] += columns_[j] * spread(x[v], j);
  }

  const int n_, d_, used_;             // used_ lanes hold whole samples
  IntVec<T> concept_, first_concept_;  // for each lane: its concept, and the same number's lane in concept 0
  Vec<T> columns_[kMostConcepts];
};

}  // namespace cvae::CVAE_ISA
