// The first layer where every parent has its own weights: concept i's inputs are all of z, and its weights are
// A[j,i] w1[i,j]. Whichever of the weights and the samples is smaller is multiplied by A.
#pragma once

#include "arrays.h"

namespace cvae::CVAE_ISA {

// Multiplies w1 by A a few parents at a time, so that the masked copy stays in the L1 cache.
template <class T>
class MaskedWeights {
 public:
  MaskedWeights(const Problem& p, const T* A, Array<T> w1, Index parents)
      : n_(p.n), block_(p.d * p.hidden), A_(A), w1_(w1), masked_(parents * block_) {}

  T* data() const { return masked_; }

  CVAE_OUTLINE T* mask(Index i, Range parents) const {
    const Index block = block_;
    T* to = masked_;
    const T* from = (w1_ + (i * n_ + parents.begin) * block).in(to, parents.size() * block);
    for (Index j = parents.begin; j < parents.end; ++j, to += block, from += block) {
      const T strength = A_[j * n_ + i];
      for_vectors<T>(block, [&](Index at, auto lanes) {
        prefetch(from + at);
        store(to + at, strength * load(from + at, lanes), lanes);
      });
    }
    return masked_;
  }

  // The masked weights' gradient has taken their place, and gives the gradients of both factors.
  CVAE_OUTLINE void pass_gradient(Index i, Range parents, T* grad_A, Array<T> grad_w1, bool fresh) const {
    const Index block = block_, offset = (i * n_ + parents.begin) * block, size = parents.size() * block;
    const Input<T> own(w1_ + offset, size);
    const Output<T> own_grad(grad_w1 + offset, size);
    const T *w1 = own, *grad_masked = masked_;
    T* to = own_grad;
    for (Index j = parents.begin; j < parents.end; ++j, w1 += block, grad_masked += block, to += block) {
      const T strength = A_[j * n_ + i];
      Vec<T> grad_strength{};
      for_vectors<T>(block, [&](Index at, auto lanes) {
        const Vec<T> grad = load(grad_masked + at, lanes);
        prefetch(w1 + at), prefetch(to + at);
        grad_strength += grad * load(w1 + at, lanes);
        store(to + at, strength * grad + (fresh ? Vec<T>{} : load(to + at, lanes)), lanes);
      });
      grad_A[j * n_ + i] = sum<T>(grad_strength) + (fresh ? T{} : grad_A[j * n_ + i]);
    }
  }

 private:
  const Index n_, block_;
  const T* const A_;
  const Array<T> w1_;
  const Scratch<T> masked_;
};

// Where a concept's gradients go. They are added to what is there, unless they are fresh. `z` may be null.
template <class T>
struct PairedGradients {
  T* A;
  Array<T> w1;
  View<T> z;
  bool fresh, fresh_z;
};

// For a tile whose vectors run along the samples. A bfloat16 problem may multiply its factors as pairs.
template <class T>
class PairedLayer {
 public:
  static bool uses_pairs(const Problem& p) {
    return kCompilesPairs && !kIsDouble<T> && p.is_bfloat16() && p.n * p.d >= 32 && has_pairs();
  }

  PairedLayer(const Problem& p, const T* A, Array<T> w1, View<const T> z, Index samples, bool activates, bool backward)
      : p_(p),
        pairs_(uses_pairs(p)),
        samples_(samples),
        chunk_(lesser(p.n, (1 + pairs_) * greater<Index>(1, kChunkRows / p.d))),
        weights_(p, A, w1, chunk_),
        by_input_room_(activates ? room(samples, p.n * p.d) : 0),
        by_sample_room_(backward ? room(p.n * p.d, samples) : 0),
        weights_room_(greater(room(p.hidden, chunk_ * p.d), room(chunk_ * p.d, p.hidden))),
        z_by_input_(activates ? factor(z.t(), samples, p.n * p.d, by_input_room_).t() : z),
        z_by_sample_(backward ? factor(z, p.n * p.d, samples, by_sample_room_) : z) {}

  // hidden = start + the masked weightsᵀ · z
  void forward(Index i, View<T> hidden, View<const T> start) const {
    const Index H = p_.hidden;
    for (Index first = 0; first < p_.n; first += chunk_, start = hidden) {
      const Range parents{first, lesser(first + chunk_, p_.n)};
      const Index rows = parents.size() * p_.d;
      const View<const T> masked = factor(rows_of(weights_.mask(i, parents), H).t(), H, rows, weights_room_);
      run({H, samples_, rows, hidden, masked, z_by_input_.from(first * p_.d >> pairs_, 0), start});
    }
  }

  void backward(Index i, View<const T> grad_pre, PairedGradients<T> grads) const {
    const Index H = p_.hidden, step = padded<T>(H);
    const Scratch<T> by_unit_room(room(samples_, H)), by_sample_room(room(H, samples_)), turned(samples_ * step);
    const View<const T> by_unit = grads.z.data ? factor(grad_pre.t(), samples_, H, by_unit_room).t() : grad_pre;
    View<const T> by_sample = factor(grad_pre, H, samples_, by_sample_room).t();
    // Transposed here once, and not by each chunk's product.
    if (pairs_ || (H >= kLanes<T> && p_.n > chunk_)) {
      transpose<T>(turned, step, by_sample.data, by_sample.column_step, H, ceil_div(samples_, 1 + pairs_));
      by_sample = rows_of<T>(turned, step);
    }
    const View<T> masked = rows_of(weights_.data(), H);
    for (Index first = 0; first < p_.n; first += chunk_) {
      const Range parents{first, lesser(first + chunk_, p_.n)};
      const Index rows = parents.size() * p_.d;
      if (const View<T> out = grads.z.from(first * p_.d, 0); out.data) {
        weights_.mask(i, parents);
        run({rows, samples_, H, out, factor(masked, rows, H, weights_room_), by_unit, grads.fresh_z ? View<T>{} : out});
      }
      run({rows, H, samples_, masked, z_by_sample_.from(first * p_.d, 0), by_sample, {}});
      weights_.pass_gradient(i, parents, grads.A, grads.w1, grads.fresh);
    }
  }

 private:
  static constexpr Index kChunkRows = 96;

  Index room(Index rows, Index depth) const { return pairs_ ? room_for_pairs(rows, depth) : 0; }

  // A matrix rows × depth as `run` takes it.
  View<const T> factor(View<const T> matrix, [[maybe_unused]] Index rows, [[maybe_unused]] Index depth,
                       [[maybe_unused]] T* room) const {
    if constexpr (kCompilesPairs && !kIsDouble<T>)
      if (pairs_) return as_pairs(matrix, rows, depth, room);
    return matrix;
  }

  void run(Product<T> product) const {
    if constexpr (kCompilesPairs && !kIsDouble<T>) {
      product.depth = ceil_div(product.depth, 1 + pairs_);
      if (pairs_) return outer_form<T, true>(product);
    }
    multiply(product);
  }

  const Problem& p_;
  const bool pairs_;
  const Index samples_, chunk_;
  const MaskedWeights<T> weights_;
  const Scratch<T> by_input_room_, by_sample_room_, weights_room_;
  const View<const T> z_by_input_, z_by_sample_;  // paired along that axis
};

// For a batch of a few samples, laid out by sample. The weights are read once, as they lie.
template <class T>
class PairedLayerOfFew {
 public:
  PairedLayerOfFew(const Problem& p, const T* A, Array<T> w1, const T* z, Index samples)
      : p_(p),
        A_(A),
        z_(z),
        w1_(w1),
        samples_(samples),
        inputs_(p.n * p.d),
        step_(row_step_for<T>(inputs_)),
        chunk_(padded<T>(ceil_div(kChunkBytes / sizeof(T), p.hidden))),
        strengths_(inputs_ + kLanes<T>),
        masked_(samples * step_) {}

  void forward(Index i, View<T> hidden, View<const T> start) const {
    const Index H = p_.hidden;
    const View<const T> masked = mask(i);
    for (Index first = 0; first < inputs_; first += chunk_, start = hidden) {
      const Index rows = lesser(chunk_, inputs_ - first);
      const Input<T> w1(w1_ + (i * inputs_ + first) * H, rows * H);
      multiply<T>({H, samples_, rows, hidden, rows_of<const T>(w1, H).t(), masked.from(first, 0), start});
    }
  }

  void backward(Index i, View<const T> grad_pre, PairedGradients<T> grads) const {
    const Index H = p_.hidden, d = p_.d;
    const View<T> masked = mask(i);
    for (Index first = 0; first < inputs_; first += chunk_) {
      const Index rows = lesser(chunk_, inputs_ - first), offset = (i * inputs_ + first) * H;
      const Input<T> w1(w1_ + offset, rows * H);
      const Output<T> grad_w1(grads.w1 + offset, rows * H);
      multiply<T>({rows, H, samples_, rows_of<T>(grad_w1, H), masked.from(first, 0), grad_pre.t(), {}});
      multiply<T>({rows, samples_, H, masked.from(first, 0), rows_of<const T>(w1, H), grad_pre, {}});
    }
    // The masked samples' gradient has taken their place, and the strengths' now takes theirs.
    T* const strengths = strengths_;
    for_vectors<T>(inputs_, [&](Index at, auto lanes) {
      const Vec<T> strength = load(strengths + at, lanes);
      Vec<T> total{};
      for (Index sample = 0; sample < samples_; ++sample) {
        const Vec<T> grad = load(masked.at(at, sample), lanes);
        total += grad * load(z_ + sample * inputs_ + at, lanes);
        if (T* to = grads.z.from(at, sample).data)
          store(to, strength * grad + (grads.fresh_z ? Vec<T>{} : load(to, lanes)), lanes);
      }
      store(strengths + at, total);
    });
    for (Index j = 0; j < p_.n; ++j) grads.A[j * p_.n + i] = total_of(strengths + j * d, d);
  }

 private:
  static constexpr Index kChunkBytes = 16 << 10;

  View<T> mask(Index i) const {
    const Index n = p_.n, d = p_.d;
    T* const strengths = strengths_;
    for (Index j = 0; j < n; ++j)
      for (Index at = 0; at < d; at += kLanes<T>) store(strengths + j * d + at, splat(A_[j * n + i]));
    for (Index sample = 0; sample < samples_; ++sample)
      for_vectors<T>(inputs_,
                     [strengths, to = masked_ + sample * step_, z = z_ + sample * inputs_](Index at, auto lanes) {
                       store(to + at, load(strengths + at, lanes) * load(z + at, lanes));
                     });
    return {masked_, 1, step_};
  }

  const Problem& p_;
  const T *const A_, *const z_;
  const Array<T> w1_;
  const Index samples_, inputs_, step_, chunk_;
  const Scratch<T> strengths_, masked_;
};

}  // namespace cvae::CVAE_ISA
