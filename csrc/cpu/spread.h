// The solve's products on the batch as it lies, for samples of a few vectors. A vector holds the numbers of as many
// concepts as fit, or part of one's. Concept j's numbers are repeated across a vector, and the matrix is spread out to
// match, so nothing has to be transposed.
#pragma once

#include "product.h"

namespace cvae::CVAE_ISA {

class SpreadMatrix {
 public:
  static constexpr Index kRunNumbers = 2048;  // of the batch, for one call

  // Its empty lanes and its permutations must cost less than moving the batch through tiles.
  static bool suits(const Problem& p) {
    if (!kCanPermute || p.batch < 4 || p.d == 1) return false;
    if (p.n <= 4) return true;
    const Index vectors = ceil_div(p.n, concepts_per_vector(p.d));
    const Index tile_work = p.d * ((p.is_bfloat16() && p.n >= 16 && has_pairs() ? p.n / 2 : p.n) + 6);
    return kHasMasks && p.d <= L && p.n * vectors <= 512 && vectors * L <= tile_work;
  }

  SpreadMatrix(const Problem& p, View<const float> matrix, bool sums = false)
      : n_(p.n),
        d_(p.d),
        together_(concepts_per_vector(d_)),
        vectors_(ceil_div(n_, together_)),
        spread_(n_ * vectors_ * L),
        sums_(sums * n_ * vectors_ * L) {
    fill<float>(sums_, sums * n_ * vectors_ * L, 0);
    const int run = lesser<Index>(d_, L);
    const IntVec<float> owners = lane_quotients(run);
    sources_ = lane_numbers<float>() - owners * run;
    const RowMajor<float> columns(matrix.t(), n_, n_, matrix.row_step != 1);
    for (Index j = 0; j < n_; ++j)
      for (Index v = 0, i = 0; v < vectors_; ++v, i += together_)
        store(spread_ + (j * vectors_ + v) * L,
              permute<float>(load(columns.view.at(j, i), int(lesser(together_, n_ - i))), owners));
  }

  // out = matrix · in
  void apply(float* out, const float* in, Index samples) const {
    for_panels([&](Index first, int run, Index v, int count) {
      multiply({samples,
                n_,
                {in + first, n_ * d_, d_},
                run,
                spread_side(spread_, v),
                batch_side(out + first, run, v, count),
                false},
               count);
    });
  }

  // Likewise, and sums z[j] · out[i] over the samples.
  void apply_and_sum(float* out, const float* in, const float* z, Index samples) {
    for (Index at = 0; at < samples * n_ * d_; at += 16) prefetch(z + at, 0);
    apply(out, in, samples);
    for_panels([&](Index first, int run, Index v, int count) {
      multiply({n_,
                samples,
                {z + first, d_, n_ * d_},
                run,
                batch_side(out + first, run, v, count),
                spread_side(sums_, v),
                true},
               count);
    });
  }

  // Adds those sums to sums[j,i].
  void add_sums(float* sums) const {
    const Index run = lesser<Index>(d_, L);
    for (Index j = 0; j < n_; ++j)
      for (Index v = 0, i = 0; v < vectors_; ++v)
        for (Index own = 0; own < together_ && i < n_; ++own, ++i)
          sums[j * n_ + i] += total_of(sums_ + (j * vectors_ + v) * L + own * run, run);
  }

 private:
  static constexpr int L = kLanes<float>, kRows = 4;

  // Rows of a few vectors, which have only so many lanes in use.
  struct Side {
    float* data;
    Index row_step, vector_step;
    int lanes, last_lanes;
  };

  // out = left · right, where each entry of `left` is a `run` of numbers to be repeated.
  struct Panel {
    Index rows, depth;
    View<const float> left;
    int run;
    Side right, out;
    bool adds;
  };

  static Index concepts_per_vector(Index d) { return d < L ? L / d : 1; }

  Side spread_side(float* data, Index v) const { return {data + v * L, vectors_ * L, L, L, L}; }
  Side batch_side(float* data, int run, Index v, int count) const {
    const Index last = lesser(together_, n_ - (v + count - 1) * together_);
    return {data + v * together_ * d_, n_ * d_, together_ * d_, int(together_ * run), int(last * run)};
  }

  // Calls body(first, run, v, count) for each concept's `run` numbers from `first`, in `count` vectors from v.
  template <class Body>
  CVAE_INLINE void for_panels(Body body) const {
    for (Index first = 0; first < d_; first += L)
      for (Index v = 0; v < vectors_; v += kPanelVectors)
        body(first, lesser<Index>(L, d_ - first), v, lesser<Index>(kPanelVectors, vectors_ - v));
  }

  template <int kVectors = kPanelVectors>
  CVAE_OUTLINE void multiply(const Panel& given, int count) const {
    if constexpr (kVectors > 1)
      if (count < kVectors) return multiply<kVectors - 1>(given, count);
    const Panel p = given;
    const IntVec<float> sources = sources_;
    const auto lanes = [](const Side& side, int v) { return v + 1 < kVectors ? side.lanes : side.last_lanes; };
    const Index ahead = greater<Index>(2048, 2 * kRows * n_ * d_ * sizeof(float));
    for (Index row = 0; row < p.rows; row += kRows) {
      // Past the edge the last row is computed again.
      const float* left[kRows];
      float* out[kRows];
      Vec<float> sums[kRows][kVectors];
      CVAE_UNROLL for (int r = 0; r < kRows; ++r) {
        const Index own = lesser(row + r, p.rows - 1);
        left[r] = p.left.at(own, 0), out[r] = p.out.data + own * p.out.row_step;
        CVAE_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = p.adds ? load(out[r] + v * L) : Vec<float>{};
      }
      const float* right = p.right.data;
      for (Index k = 0, at = 0; k < p.depth; ++k, at += p.left.column_step, right += p.right.row_step) {
        Vec<float> vectors[kVectors];
        CVAE_UNROLL for (int v = 0; v < kVectors; ++v) vectors[v] =
            load(right + v * p.right.vector_step, lanes(p.right, v));
        CVAE_UNROLL for (int r = 0; r < kRows; ++r) {
          const Vec<float> factor = permute<float>(load(left[r] + at, p.run), sources);
          CVAE_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] += factor * vectors[v];
        }
      }
      CVAE_UNROLL for (int r = 0; r < kRows; ++r) {
        CVAE_UNROLL for (int v = 0; v < kVectors; ++v) {
          float* to = out[r] + v * p.out.vector_step;
          if (!p.adds) prefetch(to, ahead), prefetch(left[r] + (to - out[r]), ahead);
          store_often_whole(to, sums[r][v], lanes(p.out, v));
        }
      }
    }
  }

  const Index n_, d_, together_, vectors_;  // `together_` concepts share a vector, and a sample has `vectors_`
  const Scratch<float> spread_, sums_;
  IntVec<float> sources_;
};

}  // namespace cvae::CVAE_ISA
