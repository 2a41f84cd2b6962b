// The structural solve for one graph: each tile of the batch goes through the concepts in order, and stays in
// cache. Backward goes the other way, and computes each hidden layer again.
#pragma once

#include "arrays.h"
#include "elu.h"

namespace cvae::CVAE_ISA {

// The parameters, or their gradients.
template <class T>
struct SweepWeights {
  T *w1, *b1, *w2, *b2;
};

struct SweepSizes {
  Index w1, b1, w2, b2;

  SweepSizes(const Problem& p, const Structure& graph)
      : w1(graph.starts[p.n] * p.d * p.hidden), b1(p.n * p.hidden), w2(b1 * p.d_out), b2(p.n * p.d_out) {}
  Index total() const { return w1 + b1 + w2 + b2; }
};

inline double sweep_work(const Problem& p, const Structure& graph) {
  constexpr Index kEluCost = 12;
  const SweepSizes sizes(p, graph);
  return double(sizes.w1 + sizes.w2 + kEluCost * sizes.b1) * (p.batch + 16);
}

template <class T>
class Sweeper {
 public:
  Sweeper(const Problem& p, const Structure& graph, SweepWeights<const T> weights, Index width)
      : p_(p),
        graph_(graph),
        weights_(weights),
        z_(p.n * p.d * width),
        y_(p.n * p.d_out * width),
        inputs_(most_parents(p, graph) * p.d * width),
        hidden_(p.hidden * width),
        free_(width) {}

  void forward(Array<T> x, const bool* fixed, Array<T> z, Array<T> y, Index samples) {
    const Index d = p_.d, d_out = p_.d_out, features = p_.n * d;
    samples_ = samples;
    x.read(z_, tile_of(features), features);
    for (Index i = 0; i < p_.n; ++i) {
      const Index columns = activate(i);
      T *own = z_ + i * d * samples, *out = y_ + i * d_out * samples;
      multiply<T>({d_out, columns, p_.hidden, rows_of(out, samples), w2(i).t(), rows_of<T>(hidden_, columns),
                   repeated(weights_.b2 + i * d_out)});
      for (Index row = 0; columns < samples && row < d_out; ++row)
        for (Index sample = 1; sample < samples; ++sample) out[row * samples + sample] = out[row * samples];
      if (!read_free(fixed + i)) continue;
      for_vectors<T>(samples, [&](Index at, auto lanes) {
        const Vec<T> spread = 1 + T(kSpreadGain) * elu<T>(load(out + d * samples + at, lanes));
        const auto is_free = load(free_ + at, lanes) > 0;
        for (Index row = at; row < d * samples; row += samples) {
          const Vec<T> given = load(own + row, lanes);
          store(own + row, is_free ? load(out + row, lanes) + spread * given : given, lanes);
        }
      });
    }
    z.write(z_, tile_of(features), features);
    y.write(y_, tile_of(p_.n * d_out), p_.n * d_out);
  }

  struct Batch {
    Array<T> x, z, y, grad_z, grad_y, grad_x;
  };

  // Writes grad_x, and this tile's share of `sums`: added to them, unless they are `fresh`.
  void backward(Batch batch, const bool* fixed, SweepWeights<T> sums, Index samples, bool fresh) {
    const Index d = p_.d, d_out = p_.d_out, H = p_.hidden, features = p_.n * d, outputs = p_.n * d_out;
    Scratch<T> x(features * samples), grad_z(features * samples), grad_y(outputs * samples);
    Scratch<T> grad_hidden(H * samples);
    samples_ = samples;
    batch.x.read(x, tile_of(features), features);
    batch.z.read(z_, tile_of(features), features);
    batch.y.read(y_, tile_of(outputs), outputs);
    batch.grad_z.read(grad_z, tile_of(features), features);
    batch.grad_y.read(grad_y, tile_of(outputs), outputs);
    for (Index i = p_.n - 1; i >= 0; --i) {
      T* grad_out = grad_y + i * d_out * samples;
      if (read_free(fixed + i)) through_noise(i, x + i * d * samples, grad_z + i * d * samples, grad_out);
      const Index columns = activate(i), first = graph_.starts[i], count = graph_.starts[i + 1] - first;
      for (Index row = 0; columns < samples && row < d_out; ++row) {
        Vec<T> total{};
        for_vectors<T>(samples, [&](Index at, auto lanes) { total += load(grad_out + row * samples + at, lanes); });
        grad_out[row] = sum<T>(total);
      }
      const auto tile = [&](T* data) { return rows_of(data, columns); };
      add_row_sums(sums.b2 + i * d_out, tile(grad_out), d_out, columns, fresh);
      multiply<T>({H, columns, d_out, tile(grad_hidden), w2(i), tile(grad_out), {}});
      accumulate(H, d_out, columns, rows_of(sums.w2 + i * H * d_out, d_out), tile(hidden_), tile(grad_out), fresh);
      apply_elu_slope<T>(grad_hidden, hidden_, H * columns);
      add_row_sums(sums.b1 + i * H, tile(grad_hidden), H, columns, fresh);
      accumulate(count * d, H, columns, rows_of(sums.w1 + first * d * H, H), tile(inputs_), tile(grad_hidden), fresh);
      multiply<T>({count * d, columns, H, tile(inputs_), w1(i), tile(grad_hidden), {}});
      for (Index k = 0; k < count; ++k)
        add<T>(grad_z + graph_.sources[first + k] * d * samples, inputs_ + k * d * samples, d * samples);
    }
    batch.grad_x.write(grad_z, tile_of(features), features);
  }

 private:
  static Index most_parents(const Problem& p, const Structure& graph) {
    Index most = 0;
    for (Index i = 0; i < p.n; ++i) most = greater(most, graph.starts[i + 1] - graph.starts[i]);
    return most;
  }

  Tile<T> tile_of(Index features) const { return {samples_, 1, features, samples_, false}; }
  View<const T> w1(Index i) const { return rows_of(weights_.w1 + graph_.starts[i] * p_.d * p_.hidden, p_.hidden); }
  View<const T> w2(Index i) const { return rows_of(weights_.w2 + i * p_.hidden * p_.d_out, p_.d_out); }

  // Whether any sample of this concept is free.
  bool read_free(const bool* fixed) {
    const Index samples = samples_, step = p_.n;
    bool all = true;
    for (Index sample = 0; sample < samples; ++sample) all &= fixed[sample * step];
    for (Index sample = 0; !all && sample < samples; ++sample) free_[sample] = !fixed[sample * step];
    return !all;
  }

  // Fills concept i's hidden layer, and returns its columns. Without parents, one stands for all the samples.
  Index activate(Index i) {
    const Index first = graph_.starts[i], count = graph_.starts[i + 1] - first, H = p_.hidden, block = p_.d * samples_;
    const Index columns = count ? samples_ : lesser<Index>(samples_, 1);
    for (Index k = 0; k < count; ++k) copy<T>(inputs_ + k * block, z_ + graph_.sources[first + k] * block, block);
    multiply<T>({H, columns, count * p_.d, rows_of<T>(hidden_, columns), w1(i).t(), rows_of<T>(inputs_, columns),
                 repeated(weights_.b1 + i * H)});
    apply_elu<T>(hidden_, H * columns);
    return columns;
  }

  // For the free samples: adds z's gradient to y's, and turns it into that of x.
  void through_noise(Index i, const T* x, T* grad, T* grad_out) const {
    const Index samples = samples_, size = p_.d * samples;
    const T* last = y_ + i * p_.d_out * samples + size;
    for_vectors<T>(samples, [&](Index at, auto lanes) {
      const Vec<T> bent = elu<T>(load(last + at, lanes)), spread = 1 + T(kSpreadGain) * bent;
      const auto is_free = load(free_ + at, lanes) > 0;
      Vec<T> grad_spread{};
      for (Index row = at; row < size; row += samples) {
        const Vec<T> own = load(grad + row, lanes);
        grad_spread += own * load(x + row, lanes);
        store(grad_out + row, load(grad_out + row, lanes) + (is_free ? own : Vec<T>{}), lanes);
        store(grad + row, is_free ? own * spread : own, lanes);
      }
      grad_spread = is_free ? T(kSpreadGain) * elu_slope(bent) * grad_spread : Vec<T>{};
      store(grad_out + size + at, load(grad_out + size + at, lanes) + grad_spread, lanes);
    });
  }

  const Problem& p_;
  const Structure graph_;
  const SweepWeights<const T> weights_;
  Index samples_ = 0;
  Scratch<T> z_, y_, inputs_, hidden_, free_;
};

// Threads share out the batch.
template <class T>
struct SweepSplit {
  static constexpr Index kGrain = 16;
  const Problem& p;
  const Structure& graph;
  int parts;

  SweepSplit(const Problem& p, const Structure& graph, int passes, int threads)
      : p(p), graph(graph), parts(threads_for(passes * sweep_work(p, graph), p.batch / kGrain, threads)) {}

  // Calls body(sweeper, part, first_sample, samples, is_first) for each tile.
  template <class Body>
  void run(SweepWeights<const T> weights, Body body) const {
    const Index width = tile_width<T>(p.n * (p.d + p.d_out), p.hidden <= 32 ? 128 : 64, p.batch);
    parallel(parts, [&](int part) {
      Sweeper<T> sweeper(p, graph, weights, width);
      // A few samples go one at a time, which turns the vectors to run along the features.
      for_tiles(
          piece(p.batch, part, parts, kGrain), width,
          [&](Index first, Index samples, bool is_first) { body(sweeper, part, first, samples, is_first); }, 3);
    });
  }
};

template <class T>
void sweep_forward(const Problem& p, const Structure& graph, SweepWeights<const T> weights, Array<T> x,
                   const bool* fixed, Array<T> z, Array<T> y, int threads) {
  SweepSplit<T>(p, graph, 1, threads).run(weights, [&](Sweeper<T>& sweeper, int, Index first, Index samples, bool) {
    const Index at = first * p.n;
    sweeper.forward(x + at * p.d, fixed + at, z + at * p.d, y + at * p.d_out, samples);
  });
}

template <class T>
void sweep_backward(const Problem& p, const Structure& graph, SweepWeights<const T> weights,
                    typename Sweeper<T>::Batch all, const bool* fixed, SweepWeights<T> grads, int threads) {
  const SweepSplit<T> split(p, graph, 3, threads);
  const SweepSizes sizes(p, graph);
  Scratch<T> copies((split.parts - 1) * sizes.total());
  const auto sums_of = [&](int part) -> SweepWeights<T> {
    if (part == 0) return grads;
    T *w1 = copies + (part - 1) * sizes.total(), *b1 = w1 + sizes.w1, *w2 = b1 + sizes.b1;
    return {w1, b1, w2, w2 + sizes.w2};
  };
  split.run(weights, [&](Sweeper<T>& sweeper, int part, Index first, Index samples, bool is_first) {
    const Index in = first * p.n * p.d, out = first * p.n * p.d_out;
    sweeper.backward({all.x + in, all.z + in, all.y + out, all.grad_z + in, all.grad_y + out, all.grad_x + in},
                     fixed + first * p.n, sums_of(part), samples, is_first);
  });
  for (int part = 1; part < split.parts; ++part) {
    const SweepWeights<T> sums = sums_of(part);
    add(grads.w1, sums.w1, sizes.w1);
    add(grads.b1, sums.b1, sizes.b1);
    add(grads.w2, sums.w2, sizes.w2);
    add(grads.b2, sums.b2, sizes.b2);
  }
}

}  // namespace cvae::CVAE_ISA
