// The solve's products for graphs so small that whole samples fit in a vector. A permutation brings concept j's
// numbers to every lane of their sample, so the batch is used as it lies, with no tile in between.
#pragma once

#include "moves.h"

namespace cvae::CVAE_ISA {

class PackedMatrix {
 public:
  static constexpr Index kRunNumbers = 8192;  // of the batch, for one call

  static bool suits(const Problem& p) { return p.n <= kMostConcepts && p.n * p.d <= L && kCanPermute; }

  PackedMatrix(const Problem& p, View<const float> matrix) : n_(p.n), d_(p.d), used_(L / (n_ * d_) * n_ * d_) {
    concept_ = lane_quotients(d_) - lane_quotients(n_ * d_) * n_;
    CVAE_UNROLL for (int j = 0; j < kMostConcepts; ++j) totals_[j] = Vec<float>{};
    const RowMajor<float> columns(matrix.t(), n_, n_, matrix.row_step != 1);
    for (int j = 0; j < n_; ++j) columns_[j] = permute<float>(load(columns.view.at(j, 0), n_), concept_);
  }

  // out = matrix · in
  void apply(float* out, const float* in, Index samples) const {
    with_concepts([&](auto registers) {
      for_groups(out, samples * n_ * d_, [&](Index at, int lanes) { return registers.times(read(in + at, lanes)); });
    });
  }

  // Likewise, and sums z[j] · out[i] over the samples.
  void apply_and_sum(float* out, const float* in, const float* z, Index samples) {
    with_concepts([&](auto registers) {
      Vec<float> own[registers.kConcepts] = {};
      for_groups(out, samples * n_ * d_, [&](Index at, int lanes) {
        const Vec<float> result = registers.times(read(in + at, lanes)), solved = read(z + at, lanes);
        CVAE_UNROLL for (int j = 0; j < registers.kConcepts; ++j) own[j] += registers.spread(solved, j) * result;
        return result;
      });
      CVAE_UNROLL for (int j = 0; j < registers.kConcepts; ++j) totals_[j] += own[j];
    });
  }

  // Adds those sums to sums[j,i].
  void add_sums(float* sums) const {
    const IntVec<float> owner = lane_numbers<float>() < used_ ? concept_ : concept_ * 0 - 1;
    for (int j = 0; j < n_; ++j) {
      Vec<float> own[kMostConcepts];
      CVAE_UNROLL for (int i = 0; i < kMostConcepts; ++i) own[i] = owner == i ? totals_[j] : Vec<float>{};
      const Vec<float> row = lane_sums<float, kMostConcepts>(own);
      CVAE_UNROLL for (int i = 0; i < kMostConcepts; ++i) if (i < n_) sums[j * n_ + i] += row[i];
    }
  }

 private:
  static constexpr int L = kLanes<float>, kMostConcepts = L / 2;

  template <int kCount>
  struct Registers {
    static constexpr int kConcepts = kCount;
    Vec<float> columns[kCount];
    IntVec<float> sources[kCount];

    CVAE_INLINE Vec<float> spread(Vec<float> x, int j) const { return permute<float>(x, sources[j]); }
    CVAE_INLINE Vec<float> times(Vec<float> x) const {
      Vec<float> result = columns[0] * spread(x, 0);
      CVAE_UNROLL for (int j = 1; j < kCount; ++j) result += columns[j] * spread(x, j);
      return result;
    }
  };

  template <int kCount = 1, class Body>
  CVAE_INLINE void with_concepts(Body body) const {
    if constexpr (kCount < kMostConcepts)
      if (n_ > kCount) return with_concepts<kCount + 1>(body);
    Registers<kCount> registers;
    CVAE_UNROLL for (int j = 0; j < kCount; ++j) {
      registers.columns[j] = columns_[j];
      registers.sources[j] = lane_numbers<float>() + (j - concept_) * d_;
    }
    body(registers);
  }

  template <class Body>
  CVAE_INLINE void for_groups(float* out, Index count, Body body) const {
    const int used = used_;
    Index at = 0;
    for (; at + used <= count; at += used) write(out + at, body(at, used), used);
    if (at < count) write(out + at, body(at, int(count - at)), int(count - at));
  }

  static CVAE_INLINE Vec<float> read(const float* from, int lanes) { return prefetch(from), load(from, lanes); }
  static CVAE_INLINE void write(float* to, Vec<float> x, int lanes) {
    prefetch(to);
    store_often_whole(to, x, lanes);
  }

  const int n_, d_, used_;  // used_ lanes hold whole samples
  IntVec<float> concept_;   // of each lane
  Vec<float> columns_[kMostConcepts], totals_[kMostConcepts];
};

}  // namespace cvae::CVAE_ISA
