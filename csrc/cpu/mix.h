// Masked mixing for one graph. One concept's hidden layer exists for one tile at a time, and backward
// computes it again, unless the problem keeps it.
#pragma once

#include "arrays.h"

namespace cvae::CVAE_ISA {

// The parameters, or their gradients.
template <class T>
struct MixWeights {
  T *A, *w1, *b1, *w2, *b2;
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

// A batch of one tile passes over paired weights once, so widening a whole copy of them would be most of the work.
// MixWeights::w1 then points at the caller's 16-bit numbers.
inline bool streams_w1(const Problem& p) {
  return p.paired && p.batch <= 16 && (p.dtype == Dtype::bfloat16 || p.dtype == Dtype::float16);
}

inline double mix_work(const Problem& p) {
  constexpr Index kEluCost = 12;
  const double per_sample = p.n * (p.hidden * (p.inputs_per_concept() + p.d_out + kEluCost) + p.n * p.d);
  return per_sample * (p.batch + 16);
}

// Computes some of the concepts, for one tile of the batch at a time.
template <class T>
class Mixer {
 public:
  Mixer(const Problem& p, MixWeights<const T> weights, Range concepts, Index width)
      : p_(p),
        weights_(weights),
        concepts_(concepts),
        block_(p.d * p.hidden),
        chunk_parents_(lesser(p.n, greater<Index>(1, kChunkRows / p.d))),
        z_(p.n * p.d * width),
        own_hidden_(p.hidden * width),
        y_(concepts.size() * p.d_out * width),
        summed_(p.paired ? 0 : concepts.size() * p.d * width),
        parents_(p.paired ? 0 : concepts.size() * p.n),
        masked_(p.paired ? chunk_parents_ * block_ : 0) {
    if (!p.paired) transpose<T>(parents_, p.n, weights.A + concepts.begin, p.n, p.n, concepts.size());
  }

  void forward(Array<T> z, Array<T> y, Array<T> kept, Index samples) {
    read_inputs(z, samples);
    for (Index i = concepts_.begin; i < concepts_.end; ++i) {
      const Array<T> own_kept = place_hidden(kept, i);
      activate(i);
      if (own_kept && own_kept.is_narrow()) own_kept.write(hidden_, p_.hidden * samples);
      multiply<T>({p_.d_out, samples, p_.hidden, rows_for(i, y_, p_.d_out), w2(i).t(), tile(hidden_),
                   repeated(weights_.b2 + i * p_.d_out)});
    }
    (y + concepts_.begin * p_.d_out).write_tile(y_, samples, concepts_.size() * p_.d_out, p_.n * p_.d_out);
  }

  // Writes grad_z, and this tile's share of `sums`: added to them, unless they are `fresh`.
  void backward(Array<T> z, Array<T> grad_y, Array<T> grad_z, MixWeights<T> sums, Array<T> kept, Index samples,
                bool fresh) {
    const Index n = p_.n, d = p_.d, H = p_.hidden, d_out = p_.d_out, count = concepts_.size();
    Scratch<T> grad_hidden(H * samples), grad_inputs(n * d * samples), ones(samples);
    Scratch<T> grad_summed(p_.paired ? 0 : count * d * samples);
    for (Index sample = 0; sample < samples; ++sample) ones[sample] = 1;
    const auto accumulate = [&](Index rows, Index columns, Index depth, View<T> sum, View<const T> a, View<const T> b) {
      multiply<T>({rows, columns, depth, sum, a, b.t(), fresh ? View<T>{} : sum});
    };
    read_inputs(z, samples);
    (grad_y + concepts_.begin * d_out).read_tile(y_, samples, count * d_out, n * d_out);
    accumulate(1, count * d_out, samples, rows_of(sums.b2 + concepts_.begin * d_out, 0), tile(ones), tile(y_));
    for (Index i = concepts_.begin; i < concepts_.end; ++i) {
      const View<T> grad_out = rows_for(i, y_, d_out), grad_pre = tile(grad_hidden);
      const Array<T> own_kept = place_hidden(kept, i);
      if (!own_kept)
        activate(i);
      else if (own_kept.is_narrow())
        own_kept.read(hidden_, H * samples);
      accumulate(H, d_out, samples, rows_of(sums.w2 + i * H * d_out, d_out), tile(hidden_), grad_out);
      multiply<T>({H, samples, d_out, grad_pre, w2(i), grad_out, {}});
      for_vectors<T>(H * samples, [&, out = grad_hidden.get(), in = hidden_](Index at, auto lanes) {
        store(out + at, load(out + at, lanes) * elu_slope(load(in + at, lanes)), lanes);
      });
      accumulate(1, H, samples, rows_of(sums.b1 + i * H, 0), tile(ones), grad_pre);
      if (p_.paired) {
        backward_paired(i, grad_pre, grad_z ? tile(grad_inputs) : View<T>{}, sums, fresh);
      } else {
        accumulate(d, H, samples, rows_of(sums.w1 + i * block_, H), rows_for(i, summed_, d), grad_pre);
        multiply<T>({d, samples, H, rows_for(i, grad_summed, d), rows_of(weights_.w1 + i * block_, H), grad_pre, {}});
      }
    }
    if (!p_.paired) {
      const Index columns = d * samples;
      const View<T> by_concept = rows_of<T>(grad_summed, columns);
      accumulate(n, count, columns, rows_of(sums.A + concepts_.begin, n), rows_of<T>(z_, columns), by_concept);
      if (grad_z)
        multiply<T>({n,
                     columns,
                     count,
                     rows_of<T>(grad_inputs, columns),
                     rows_of(weights_.A + concepts_.begin, n),
                     by_concept,
                     {}});
    }
    if (grad_z) grad_z.write_tile(grad_inputs, samples, n * d, n * d);
  }

 private:
  // Paired weights are masked this many rows at a time, so that the masked copy stays in the L1 cache.
  static constexpr Index kChunkRows = 96;

  View<T> tile(T* data) const { return rows_of(data, samples_); }
  View<T> rows_for(Index i, T* data, Index rows) const { return tile(data + (i - concepts_.begin) * rows * samples_); }
  View<const T> w2(Index i) const { return rows_of(weights_.w2 + i * p_.hidden * p_.d_out, p_.d_out); }

  // Concept i's part of what is kept, where its hidden layer also lies unless it must be widened.
  Array<T> place_hidden(Array<T> kept, Index i) {
    const Array<T> own = kept + i * p_.hidden * samples_;
    hidden_ = own && !own.is_narrow() ? own.wide() : own_hidden_;
    return own;
  }

  void read_inputs(Array<T> z, Index samples) {
    samples_ = samples;
    const Index n = p_.n, columns = p_.d * samples;
    z.read_tile(z_, samples, n * p_.d, n * p_.d);
    if (!p_.paired)
      multiply<T>({concepts_.size(),
                   columns,
                   n,
                   rows_of<T>(summed_, columns),
                   rows_of<T>(parents_, n),
                   rows_of<T>(z_, columns),
                   {}});
  }

  // The block of w1 at `offset`, where it lies or widened into `room`.
  const T* paired_w1(Index offset, T* room) const {
    if (!streams_) return weights_.w1 + offset;
    (Array<T>(weights_.w1, p_.dtype) + offset).read(room, block_);
    return room;
  }

  // A[j,i] w1[i,j] for `count` parents j from `first`. Masking the weights is cheaper than masking the samples.
  View<T> mask(Index i, Index first, Index count) {
    const Index block = block_;
    for (Index j = 0; j < count; ++j) {
      T* to = masked_ + j * block;
      const T strength = weights_.A[(first + j) * p_.n + i], *from = paired_w1((i * p_.n + first + j) * block, to);
      for_vectors<T>(block, [&](Index at, auto lanes) { store(to + at, strength * load(from + at, lanes), lanes); });
    }
    return rows_of<T>(masked_, p_.hidden);
  }

  void activate(Index i) {
    const Index d = p_.d, H = p_.hidden;
    const View<T> hidden = tile(hidden_);
    const View<const T> bias = repeated(weights_.b1 + i * H);
    if (!p_.paired)
      multiply<T>({H, samples_, d, hidden, rows_of(weights_.w1 + i * block_, H).t(), rows_for(i, summed_, d), bias});
    for (Index first = 0; p_.paired && first < p_.n; first += chunk_parents_) {
      const Index count = lesser(chunk_parents_, p_.n - first);
      multiply<T>({H, samples_, count * d, hidden, mask(i, first, count).t(), tile(z_).from(first * d, 0),
                   first ? View<const T>(hidden) : bias});
    }
    for_vectors<T>(H * samples_,
                   [data = hidden_](Index at, auto lanes) { store(data + at, elu<T>(load(data + at, lanes)), lanes); });
  }

  void backward_paired(Index i, View<T> grad_pre, View<T> grad_inputs, MixWeights<T> sums, bool fresh) {
    const Index n = p_.n, d = p_.d, H = p_.hidden, block = block_;
    Scratch<T> widened(streams_ ? block : 0);
    for (Index first = 0; first < n; first += chunk_parents_) {
      const Index count = lesser(chunk_parents_, n - first);
      if (grad_inputs.data) {
        const View<T> out = grad_inputs.from(first * d, 0);
        const View<T> masked = count == n && !p_.keeps_hidden ? rows_of<T>(masked_, H) : mask(i, first, count);
        multiply<T>({count * d, samples_, H, out, masked, grad_pre, i == concepts_.begin ? View<T>{} : out});
      }
      // The masked weights' gradient takes their place, and gives the gradients of both factors.
      multiply<T>({count * d, H, samples_, rows_of<T>(masked_, H), tile(z_).from(first * d, 0), grad_pre.t(), {}});
      for (Index j = first; j < first + count; ++j) {
        const Index offset = (i * n + j) * block;
        const T strength = weights_.A[j * n + i], *w1 = paired_w1(offset, widened);
        const T* grad_masked = masked_ + (j - first) * block;
        T* grad_w1 = streams_ ? widened.get() : sums.w1 + offset;
        Vec<T> grad_strength{};
        for_vectors<T>(block, [&](Index at, auto lanes) {
          const Vec<T> grad = load(grad_masked + at, lanes);
          grad_strength += grad * load(w1 + at, lanes);
          store(grad_w1 + at, strength * grad + (fresh ? Vec<T>{} : load(grad_w1 + at, lanes)), lanes);
        });
        if (streams_) (Array<T>(sums.w1, p_.dtype) + offset).write(grad_w1, block);
        sums.A[j * n + i] = sum<T>(grad_strength) + (fresh ? T{0} : sums.A[j * n + i]);
      }
    }
  }

  const Problem& p_;
  const MixWeights<const T> weights_;
  const Range concepts_;
  const Index block_, chunk_parents_;
  const bool streams_ = streams_w1(p_);
  Index samples_ = 0;
  T* hidden_ = nullptr;
  Scratch<T> z_, own_hidden_, y_, summed_, parents_, masked_;
};

// Threads share out either the batch or the concepts. In backward each then needs its own copy of the
// weights' gradients or of grad_z, so the smaller of those two decides.
template <class T>
struct MixSplit {
  const Problem& p;
  Index width, grain;
  bool by_batch;
  int parts;

  MixSplit(const Problem& p, double work, int threads)
      : p(p),
        // Paired weights are streamed once a tile, which a narrow tile would not repay.
        width(tile_width<T>(p.paired ? lesser<Index>(p.n * p.d, 512) : p.n * greater(p.d, p.d_out),
                            p.hidden <= 32 ? 128 : 64, p.batch)),
        // A kept hidden layer is laid out by tiles, so those must not depend on the number of threads.
        grain(p.keeps_hidden ? greater<Index>(width, 1) : 16),
        by_batch(p.batch >= (p.keeps_hidden ? 16 * grain : 32) && MixSizes(p).total() <= p.batch * p.n * p.d),
        parts(threads_for(work, by_batch ? p.batch / grain : p.n, threads)) {}

  Array<T> kept(T* hidden, Index first) const {
    T* data = p.keeps_hidden ? hidden : nullptr;
    return (p.dtype == Dtype::bfloat16 ? Array<T>(data, p.dtype) : Array<T>(data)) + first * p.n * p.hidden;
  }

  // Calls body(mixer, first_sample, samples, is_first) for each of this part's tiles.
  template <class Body>
  void run(int part, MixWeights<const T> weights, Body body) const {
    const Range batch = by_batch ? piece(p.batch, part, parts, grain) : Range{0, p.batch};
    Mixer<T> mixer(p, weights, by_batch ? Range{0, p.n} : piece(p.n, part, parts), width);
    const auto on_tile = [&](Index first, Index samples, bool is_first) { body(mixer, first, samples, is_first); };
    streams_w1(p) ? for_tiles(batch, width, on_tile, 0) : for_tiles(batch, width, on_tile);
  }
};

template <class T>
void mix_forward(const Problem& p, MixWeights<const T> weights, Array<T> z, Array<T> y, T* hidden, int threads) {
  const MixSplit<T> split(p, mix_work(p), threads);
  parallel(split.parts, [&](int part) {
    split.run(part, weights, [&](Mixer<T>& mixer, Index first, Index samples, bool) {
      mixer.forward(z + first * p.n * p.d, y + first * p.n * p.d_out, split.kept(hidden, first), samples);
    });
  });
}

template <class T>
void mix_backward(const Problem& p, MixWeights<const T> weights, Array<T> z, Array<T> grad_y, Array<T> grad_z,
                  MixWeights<T> grads, T* hidden, int threads) {
  const MixSplit<T> split(p, 3 * mix_work(p), threads);
  const MixSizes sizes(p);
  const bool own_weights = split.by_batch, own_grad_z = !split.by_batch && split.parts > 1 && grad_z;
  const Index features = p.n * p.d, z_size = p.batch * features;
  Scratch<T> copies(own_weights ? (split.parts - 1) * sizes.total() : own_grad_z ? split.parts * z_size : 0);
  const auto sums_of = [&](int part) -> MixWeights<T> {
    if (!own_weights || part == 0) return grads;
    T *A = copies + (part - 1) * sizes.total(), *w1 = A + sizes.A, *b1 = w1 + sizes.w1, *w2 = b1 + sizes.b1;
    return {A, w1, b1, w2, w2 + sizes.w2};
  };
  parallel(split.parts, [&](int part) {
    const Array<T> target = own_grad_z ? Array<T>(copies + part * z_size) : grad_z;
    split.run(part, weights, [&](Mixer<T>& mixer, Index first, Index samples, bool is_first) {
      mixer.backward(z + first * features, grad_y + first * p.n * p.d_out, target + first * features, sums_of(part),
                     split.kept(hidden, first), samples, is_first);
    });
  });
  for (int part = 1; own_weights && part < split.parts; ++part) {
    const MixWeights<T> sums = sums_of(part);
    add(grads.A, sums.A, sizes.A);
    add(grads.w1, sums.w1, sizes.w1);
    add(grads.b1, sums.b1, sizes.b1);
    add(grads.w2, sums.w2, sizes.w2);
    add(grads.b2, sums.b2, sizes.b2);
  }
  for (int part = 1; own_grad_z && part < split.parts; ++part) add<T>(copies, copies + part * z_size, z_size);
  if (own_grad_z) grad_z.write(copies, z_size);
}

}  // namespace cvae::CVAE_ISA
