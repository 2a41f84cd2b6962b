// Masked mixing for one graph. One concept's hidden layer exists for one tile at a time, and backward
// computes it again, unless the problem keeps it.
#pragma once

#include <optional>

#include "network.h"
#include "paired.h"

namespace cvae::CVAE_ISA {

// The parameters, or their gradients. Paired w1 can be far the largest array, and is converted a piece at a time.
template <class T>
struct MixWeights {
  T* A;
  Array<std::remove_const_t<T>> w1;
  T *b1, *w2, *b2;
};

struct MixSizes {
  Index A, w1, b1, w2, b2;

  explicit MixSizes(const Problem& p)
      : A(p.n * p.n),
        w1(p.n * p.inputs_per_concept() * p.hidden),
        b1(p.n * p.hidden),
        w2(p.n * p.hidden * p.d_out),
        b2(p.n * p.d_out) {}
  Index total() const { return A + w1 + b1 + w2 + b2; }
};

inline double mix_work(const Problem& p) {
  constexpr Index kEluCost = 12;
  const double per_sample = p.n * (p.hidden * (p.inputs_per_concept() + p.d_out + kEluCost) + p.n * p.d);
  return per_sample * (p.batch + 16);
}

inline bool has_small_networks(const Problem& p) {
  return !p.keeps_hidden && SmallNetwork<float>::suits(p.inputs_per_concept(), p.hidden, p.d_out);
}

// How a problem's batch is cut into tiles, and each concept computed on them.
template <class T>
struct MixForm {
  bool in_registers;  // as a SmallNetwork, and not by products
  bool by_sample;     // as in Tile, where the samples are too few to fill vectors
  Index width;

  explicit MixForm(const Problem& p) {
    const Index inputs = p.inputs_per_concept();
    // Paired weights are streamed once a tile, which a narrow tile would not repay.
    const Index features = p.paired ? lesser<Index>(inputs, 512) : p.n * greater(p.d, p.d_out);
    const Index roomy = tile_width<T>(features, 64, p.batch);
    // In registers, each weight's gradient ends in a sum across lanes, which a narrow tile would not repay.
    const bool repays = roomy == 64 || roomy >= greater<Index>(12, 2 * (inputs + p.d_out));
    in_registers = kIsBundle<T> || (!kIsDouble<T> && has_small_networks(p) && repays);
    by_sample = !in_registers && roomy <= (p.paired && PairedLayer<T>::uses_pairs(p) ? 16 : 32);
    width = by_sample && p.paired ? p.batch : tile_width<T>(features, widest(p), p.batch);
  }

 private:
  // What is passed over many times should stay in the L1 cache: a small network's inputs, their gradient and its
  // outputs, or else the hidden layer.
  Index widest(const Problem& p) const {
    if (in_registers) return (2 * p.inputs_per_concept() + p.d_out <= 40 ? 256 : 128) / (kIsBundle<T> ? 16 : 1);
    return (p.hidden <= 32 ? 128 : 64) * (p.paired && PairedLayer<T>::uses_pairs(p) ? 2 : 1);
  }
};

// Computes some of the concepts on one tile of the batch.
template <class T>
class Mixer {
 public:
  Mixer(const Problem& p, const MixForm<T>& form, MixWeights<const T> weights, Range concepts, Array<T> z,
        Index samples)
      : p_(p),
        form_(form),
        weights_(weights),
        concepts_(concepts),
        samples_(samples),
        z_tile_{samples, p.paired ? 1 : p.n, p.inputs_per_concept(), step_for(samples), form.by_sample},
        y_tile_{samples, 1, concepts.size() * p.d_out, z_tile_.step, form.by_sample},
        z_(z_tile_.size()),
        y_(y_tile_.size()),
        summed_(p.paired ? 0 : concepts.size() * z_tile_.pitch()) {
    z.read(z_, z_tile_, p.n * p.d);
    const View<const T> parents = rows_of(weights.A + concepts.begin, p.n).t();
    if (!p.paired)
      multiply<T>({concepts.size(),
                   z_tile_.columns(),
                   p.n,
                   z_tile_.by_group(summed_),
                   parents,
                   z_tile_.by_group(z_),
                   {},
                   p.is_bfloat16()});
  }

  void forward(Array<T> y, Array<T> kept) const {
    if (form_.in_registers) {
      if constexpr (!kIsDouble<T>) forward_in_registers();
    } else if constexpr (!kIsBundle<T>) {
      forward_by_products(kept);
    }
    (y + concepts_.begin * p_.d_out).write(y_, y_tile_, p_.n * p_.d_out);
  }

  // Writes grad_z, and this tile's share of `sums`: added to them, unless they are `fresh`.
  void backward(Array<T> grad_y, Array<T> grad_z, MixWeights<T> sums, Array<T> kept, bool fresh) const {
    const Index n = p_.n, count = concepts_.size(), columns = z_tile_.columns();
    (grad_y + concepts_.begin * p_.d_out).read(y_, y_tile_, n * p_.d_out);
    add_row_sums(sums.b2 + concepts_.begin * p_.d_out, y_tile_.group(y_), y_tile_.width, samples_, fresh);
    // Paired concepts all add to z's gradient. Otherwise each one's takes the place of its summed parents.
    const Scratch<T> grad_inputs(z_tile_.pitch());
    const View<T> grad_x = grad_z || !p_.paired ? z_tile_.group(grad_inputs) : View<T>{};
    if (form_.in_registers) {
      if constexpr (!kIsDouble<T>) backward_in_registers(grad_x, sums, fresh);
    } else if constexpr (!kIsBundle<T>) {
      backward_by_products(grad_x, sums, kept, fresh);
    }
    if (!p_.paired) {
      const View<T> z = z_tile_.by_group(z_), grad_summed = z_tile_.by_group(summed_);
      accumulate(n, count, columns, rows_of(sums.A + concepts_.begin, n), z, grad_summed, fresh, p_.is_bfloat16());
      if (grad_z)
        multiply<T>(
            {n, columns, count, z, rows_of(weights_.A + concepts_.begin, n), grad_summed, {}, p_.is_bfloat16()});
    }
    if (grad_z) grad_z.write(p_.paired ? grad_inputs : z_, z_tile_, n * p_.d);
  }

 private:
  Index step_for(Index samples) const {
    return p_.paired && !form_.in_registers ? row_step_for<T>(samples) : padded<T>(samples);
  }

  View<T> inputs(Index i) const { return p_.paired ? z_tile_.group(z_) : z_tile_.group(summed_, i - concepts_.begin); }
  View<T> outputs(Index i) const { return y_tile_.group(y_).from((i - concepts_.begin) * p_.d_out, 0); }

  // Concept i's part of the parameters or their gradients, with `w1` for its first layer unless that is shared.
  template <class U>
  NetworkWeights<U> own(const MixWeights<U>& all, Index i, T* w1 = nullptr) const {
    const Index H = p_.hidden;
    return {p_.paired ? w1 : all.w1.direct() + i * p_.d * H, all.b1 + i * H, all.w2 + i * H * p_.d_out};
  }

  SmallNetwork<T> network(Index i, const MaskedWeights<T>& masked) const {
    return {z_tile_.width, p_.hidden, p_.d_out, own(weights_, i, p_.paired ? masked.mask(i, {0, p_.n}) : nullptr)};
  }

  void forward_in_registers() const {
    const MaskedWeights<T> masked(p_, weights_.A, weights_.w1, p_.paired * p_.n);
    for (Index i = concepts_.begin; i < concepts_.end; ++i) {
      const View<T> y = outputs(i);
      for (Index row = 0; row < p_.d_out; ++row) fill(y.at(row, 0), y.row_step, weights_.b2[i * p_.d_out + row]);
      network(i, masked).forward(inputs(i), y, samples_);
    }
  }

  void backward_in_registers(View<T> grad_x, MixWeights<T> sums, bool fresh) const {
    const MaskedWeights<T> masked(p_, weights_.A, weights_.w1, p_.paired * p_.n);
    for (Index i = concepts_.begin; i < concepts_.end; ++i) {
      if (grad_x.data && (!p_.paired || i == concepts_.begin)) fill(grad_x.data, z_tile_.pitch(), T{});
      network(i, masked).backward(inputs(i), outputs(i), grad_x, own(sums, i, masked.data()), samples_,
                                  fresh || p_.paired, fresh);
      if (p_.paired)
        masked.pass_gradient(i, {0, p_.n}, sums.A, sums.w1, fresh);
      else
        copy<T>(inputs(i).data, grad_x.data, z_tile_.pitch());
    }
  }

  // The first layer of each concept, in whichever form the problem has.
  class FirstLayer {
   public:
    FirstLayer(const Mixer& mixer, bool backward) : m_(mixer) {
      if (m_.p_.paired && m_.form_.by_sample)
        few_.emplace(m_.p_, m_.weights_.A, m_.weights_.w1, m_.z_, m_.samples_);
      else if (m_.p_.paired)
        many_.emplace(m_.p_, m_.weights_.A, m_.weights_.w1, m_.inputs(0), m_.samples_, !backward || !m_.p_.keeps_hidden,
                      backward);
    }

    // The hidden layer, in a tile of `size` numbers.
    void activate(Index i, View<T> hidden, Index size) const {
      const Index H = m_.p_.hidden;
      const NetworkWeights<const T> weights = m_.own(m_.weights_, i);
      const View<const T> bias = repeated(weights.b1);
      if (few_)
        few_->forward(i, hidden, bias);
      else if (many_)
        many_->forward(i, hidden, bias);
      else
        multiply<T>(
            {H, m_.samples_, m_.p_.d, hidden, rows_of(weights.w1, H).t(), m_.inputs(i), bias, m_.p_.is_bfloat16()});
      apply_elu(hidden.data, size);
    }

    void backward(Index i, View<T> grad_pre, View<T> grad_x, MixWeights<T> sums, bool fresh) const {
      const PairedGradients<T> grads{sums.A, sums.w1, grad_x, fresh, i == m_.concepts_.begin};
      if (few_) return few_->backward(i, grad_pre, grads);
      if (many_) return many_->backward(i, grad_pre, grads);
      const Index d = m_.p_.d, H = m_.p_.hidden;
      accumulate<T>(d, H, m_.samples_, rows_of(m_.own(sums, i).w1, H), m_.inputs(i), grad_pre, fresh,
                    m_.p_.is_bfloat16());
      multiply<T>(
          {d, m_.samples_, H, m_.inputs(i), rows_of(m_.own(m_.weights_, i).w1, H), grad_pre, {}, m_.p_.is_bfloat16()});
    }

   private:
    const Mixer& m_;
    std::optional<PairedLayerOfFew<T>> few_;
    std::optional<PairedLayer<T>> many_;
  };

  // What is kept has no gaps between its rows.
  Tile<T> hidden_tile() const { return {samples_, 1, p_.hidden, padded<T>(samples_), form_.by_sample}; }
  bool hidden_has_gaps() const { return hidden_tile().size() != p_.hidden * samples_; }

  void keep(Array<T> kept, const T* hidden) const {
    if (!hidden_has_gaps()) return kept.write(hidden, p_.hidden * samples_);
    for (Index row = 0; row < p_.hidden; ++row)
      (kept + row * samples_).write(hidden + row * padded<T>(samples_), samples_);
  }

  T* recall(Array<T> kept, T* room) const {
    if (!hidden_has_gaps()) return const_cast<T*>(kept.in(room, p_.hidden * samples_));
    for (Index row = 0; row < p_.hidden; ++row)
      (kept + row * samples_).read(room + row * padded<T>(samples_), samples_);
    return room;
  }

  void forward_by_products(Array<T> kept) const {
    const Index H = p_.hidden, d_out = p_.d_out, size = hidden_tile().size();
    const FirstLayer first(*this, false);
    const Scratch<T> room(size);
    for (Index i = concepts_.begin; i < concepts_.end; ++i) {
      const View<T> hidden = hidden_tile().group(room);
      first.activate(i, hidden, size);
      if (kept) keep(kept + i * H * samples_, room);
      multiply<T>({d_out, samples_, H, outputs(i), rows_of(own(weights_, i).w2, d_out).t(), hidden,
                   repeated(weights_.b2 + i * d_out), p_.is_bfloat16()});
    }
  }

  void backward_by_products(View<T> grad_x, MixWeights<T> sums, Array<T> kept, bool fresh) const {
    const Index H = p_.hidden, d_out = p_.d_out, size = hidden_tile().size();
    const FirstLayer first(*this, true);
    const Scratch<T> room(size), grad_hidden(size);
    const View<T> grad_pre = hidden_tile().group(grad_hidden);
    for (Index i = concepts_.begin; i < concepts_.end; ++i) {
      const View<T> hidden = hidden_tile().group(kept ? recall(kept + i * H * samples_, room) : room.get());
      if (!kept) first.activate(i, hidden, size);
      accumulate<T>(H, d_out, samples_, rows_of(own(sums, i).w2, d_out), hidden, outputs(i), fresh, p_.is_bfloat16());
      multiply<T>(
          {H, samples_, d_out, grad_pre, rows_of(own(weights_, i).w2, d_out), outputs(i), {}, p_.is_bfloat16()});
      apply_elu_slope<T>(grad_hidden, hidden.data, size);
      add_row_sums(own(sums, i).b1, grad_pre, H, samples_, fresh);
      first.backward(i, grad_pre, grad_x, sums, fresh);
    }
  }

  const Problem& p_;
  const MixForm<T>& form_;
  const MixWeights<const T> weights_;
  const Range concepts_;
  const Index samples_;
  const Tile<T> z_tile_, y_tile_;
  const Scratch<T> z_, y_, summed_;
};

// Threads share out either the batch or the concepts. In backward each then needs its own copy of the
// weights' gradients or of grad_z, so the smaller of those two decides.
template <class T>
struct MixSplit {
  const Problem& p;
  MixForm<T> form;
  Index grain;
  bool by_batch;
  int parts;

  MixSplit(const Problem& p, int passes, int threads)
      : p(p),
        form(p),
        // A kept hidden layer is laid out by tiles, so those must not depend on the number of threads.
        grain(p.keeps_hidden ? greater<Index>(form.width, 1) : 16),
        by_batch(p.batch >= (p.keeps_hidden ? 8 * grain : 64) && MixSizes(p).total() <= p.batch * p.n * p.d),
        parts(threads == 1 ? 1 : threads_for(passes * mix_work(p), by_batch ? p.batch / grain : p.n, threads)) {}

  // Whether each gradient of w1 is written only once, and so need not be summed as T.
  bool writes_w1_once() const { return p.batch <= form.width && (parts == 1 || !by_batch); }

  Array<T> kept(T* hidden, Index first) const {
    T* data = p.keeps_hidden ? hidden : nullptr;
    return (p.is_bfloat16() ? Array<T>(data, p.dtype) : Array<T>(data)) + first * p.n * p.hidden;
  }

  // Calls body(mixer, first_sample, is_first) for each of this part's tiles.
  template <class Body>
  void run(int part, MixWeights<const T> weights, Array<T> z, Body body) const {
    const Range batch = by_batch ? piece(p.batch, part, parts, grain) : Range{0, p.batch};
    const Range concepts = by_batch ? Range{0, p.n} : piece(p.n, part, parts);
    for_tiles(batch, form.width, [&](Index first, Index samples, bool is_first) {
      body(Mixer<T>(p, form, weights, concepts, z + first * p.n * p.d, samples), first, is_first);
    });
  }
};

// Whether w1 is left as it lies.
template <class T>
bool streams_w1(const Problem& p) {
  return p.paired && !kIsBundle<T>;
}

template <class T>
void mix_forward(const Problem& p, MixWeights<const T> weights, Array<T> z, Array<T> y, T* hidden, int threads) {
  const MixSplit<T> split(p, 1, threads);
  const Input<T> w1(weights.w1, streams_w1<T>(p) ? 0 : MixSizes(p).w1);
  weights.w1 = w1.array();
  parallel(split.parts, [&](int part) {
    split.run(part, weights, z, [&](const Mixer<T>& mixer, Index first, bool) {
      mixer.forward(y + first * p.n * p.d_out, split.kept(hidden, first));
    });
  });
}

template <class T>
void mix_backward(const Problem& p, MixWeights<const T> weights, Array<T> z, Array<T> grad_y, Array<T> grad_z,
                  MixWeights<T> grads, T* hidden, int threads) {
  const MixSplit<T> split(p, 3, threads);
  const MixSizes sizes(p);
  const bool streams_grad = streams_w1<T>(p) && split.writes_w1_once();
  const Input<T> w1(weights.w1, streams_w1<T>(p) ? 0 : sizes.w1);
  const Output<T> grad_w1(grads.w1, streams_grad ? 0 : sizes.w1);
  weights.w1 = w1.array();
  grads.w1 = grad_w1.array();
  const bool own_weights = split.by_batch, own_grad_z = !split.by_batch && split.parts > 1 && grad_z;
  const Index features = p.n * p.d, z_size = p.batch * features;
  // The first part needs no copy, unless the sum must be converted.
  const int uncopied = own_weights || grad_z.is_direct();
  Scratch<T> copies((split.parts - uncopied) * (own_weights ? sizes.total() : own_grad_z * z_size));
  const auto grad_z_of = [&](int part) {
    return own_grad_z && part >= uncopied ? Array<T>(copies + (part - uncopied) * z_size) : grad_z;
  };
  const auto sums_of = [&](int part) -> MixWeights<T> {
    if (!own_weights || part == 0) return grads;
    T *w1 = copies + (part - 1) * sizes.total(), *b1 = w1 + sizes.w1, *w2 = b1 + sizes.b1, *b2 = w2 + sizes.w2;
    return {b2 + sizes.b2, w1, b1, w2, b2};
  };
  parallel(split.parts, [&](int part) {
    split.run(part, weights, z, [&](const Mixer<T>& mixer, Index first, bool is_first) {
      mixer.backward(grad_y + first * p.n * p.d_out, grad_z_of(part) + first * features, sums_of(part),
                     split.kept(hidden, first), is_first);
    });
  });
  for (int part = 1; own_weights && part < split.parts; ++part) {
    const MixWeights<T> sums = sums_of(part);
    add(grads.A, sums.A, sizes.A);
    add(grads.w1.direct(), sums.w1.direct(), sizes.w1);
    add(grads.b1, sums.b1, sizes.b1);
    add(grads.w2, sums.w2, sizes.w2);
    add(grads.b2, sums.b2, sizes.b2);
  }
  if (!own_grad_z) return;
  const int adders = threads_for(4.0 * split.parts * z_size, split.parts, threads);
  parallel(adders, [&](int adder) {
    const Range own = piece(z_size, adder, adders, 32);
    const auto own_of = [&](int part) { return grad_z_of(part).direct() + own.begin; };
    for (int part = 1; part < split.parts; ++part) add<T>(own_of(0), own_of(part), own.size());
    if (!uncopied) (grad_z + own.begin).write(own_of(0), own.size());
  });
}

}  // namespace cvae::CVAE_ISA
