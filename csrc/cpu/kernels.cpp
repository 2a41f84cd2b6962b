// Runs a problem's stages on each of its graphs. CVAE_ISA names the instruction set of this compilation.
#include "kernels.h"

#include "acyclicity.h"
#include "mix.h"
#include "solve.h"
#include "sweep.h"
#include "wide.h"

namespace cvae::CVAE_ISA {
namespace {

Index saved_step(const Problem& p) { return p.saved_per_graph() + saved_pivots(p); }

// One graph's share of the caller's arrays. For a Bundle, `g` is the first of its graphs.
template <class T>
struct Graph {
  const Problem& p;
  Index g;

  Array<T> slice(const void* data, Index size) const { return Array<T>(data, p.dtype, size) + g * size; }
  Array<T> batch(const void* data, Index width) const { return slice(data, p.batch * p.n * width); }
  const bool* flags(const void* data) const { return static_cast<const bool*>(data) + g * p.batch * p.n; }
  Input<T> input(const void* data, Index size) const { return {slice(data, size), size}; }
  Output<T> output(void* data, Index size) const { return {slice(data, size), size}; }
  // How much of z or its gradient to copy for both stages: all for a Bundle, which would otherwise gather it twice.
  Index staged() const { return kIsBundle<T> ? p.batch * p.n * p.d : 0; }
  // Only these kernels read it, so a Bundle's graphs stay interleaved there.
  T* saved(const void* data) const {
    return reinterpret_cast<T*>(static_cast<Scalar<T>*>(const_cast<void*>(data)) + g * saved_step(p));
  }
};

// What depends on A alone: the inverse, and acyclicity with its slope.
template <class T>
void run_matrices(const Graph<T>& graph, const Forward& io, const T* A, T* saved, int threads) {
  const Problem& p = graph.p;
  if (p.solve) prepare_solve(p, A, saved, threads);
  if (p.acyclicity) {
    const T h = acyclicity_forward<T>(p, A, saved + p.slope_offset(), threads);
    graph.slice(io.h, 1).write(&h, 1);
  }
}

template <class T>
void run(const Graph<T>& graph, const Forward& io, int threads, bool has_matrices = false) {
  const Problem& p = graph.p;
  const MixSizes sizes(p);
  const Input<T> A = graph.input(io.A, sizes.A);
  T* saved = graph.saved(io.saved);
  if (!has_matrices) run_matrices<T>(graph, io, A, saved, threads);
  const Array<T> x = graph.batch(io.x, p.d);
  const Output<T> z(graph.batch(io.z, p.d), p.solve * graph.staged());
  if (p.solve) solve_forward<T>(p, saved, x, z.array(), threads);
  if (p.mix) {
    const Input<T> b1 = graph.input(io.b1, sizes.b1), w2 = graph.input(io.w2, sizes.w2),
                   b2 = graph.input(io.b2, sizes.b2);
    mix_forward<T>(p, {A, graph.slice(io.w1, sizes.w1), b1, w2, b2}, p.solve ? z.array() : x,
                   graph.batch(io.y, p.d_out), saved + p.hidden_offset(), threads);
  }
}

template <class T>
void run(const Graph<T>& graph, const Backward& io, int threads) {
  const Problem& p = graph.p;
  const MixSizes sizes(p);
  const Output<T> grad_A = graph.output(io.grad_A, sizes.A);
  const Input<T> own_z(graph.batch(io.z, p.d), graph.staged());
  const Output<T> own_grad_x(graph.batch(io.grad_x, p.d), p.solve * graph.staged());
  const Array<T> z = own_z.array(), grad_x = own_grad_x.array();
  T* saved = graph.saved(io.saved);
  if (p.mix) {
    const Input<T> A = graph.input(io.A, sizes.A), b1 = graph.input(io.b1, sizes.b1), w2 = graph.input(io.w2, sizes.w2);
    const Output<T> grad_b1 = graph.output(io.grad_b1, sizes.b1);
    const Output<T> grad_w2 = graph.output(io.grad_w2, sizes.w2), grad_b2 = graph.output(io.grad_b2, sizes.b2);
    mix_backward<T>(p, {A, graph.slice(io.w1, sizes.w1), b1, w2, nullptr}, z, graph.batch(io.grad_y, p.d_out), grad_x,
                    {grad_A, graph.slice(io.grad_w1, sizes.w1), grad_b1, grad_w2, grad_b2}, saved + p.hidden_offset(),
                    threads);
  }
  if (p.solve) solve_backward<T>(p, saved, z, graph.batch(io.grad_z, p.d), grad_x, grad_A, threads);
  if (p.acyclicity) acyclicity_backward<T>(p, saved + p.slope_offset(), graph.input(io.grad_h, 1)[0], grad_A);
}

template <class T>
void run(const Graph<T>& graph, const SweepForward& io, int threads) {
  const Problem& p = graph.p;
  const SweepSizes sizes(p, io.structure);
  const Input<T> w1 = graph.input(io.w1, sizes.w1), b1 = graph.input(io.b1, sizes.b1);
  const Input<T> w2 = graph.input(io.w2, sizes.w2), b2 = graph.input(io.b2, sizes.b2);
  sweep_forward<T>(p, io.structure, {w1, b1, w2, b2}, graph.batch(io.x, p.d), graph.flags(io.fixed),
                   graph.batch(io.z, p.d), graph.batch(io.y, p.d_out), threads);
}

template <class T>
void run(const Graph<T>& graph, const SweepBackward& io, int threads) {
  const Problem& p = graph.p;
  const SweepSizes sizes(p, io.structure);
  const Input<T> w1 = graph.input(io.w1, sizes.w1), b1 = graph.input(io.b1, sizes.b1),
                 w2 = graph.input(io.w2, sizes.w2);
  const Output<T> grad_w1 = graph.output(io.grad_w1, sizes.w1), grad_b1 = graph.output(io.grad_b1, sizes.b1);
  const Output<T> grad_w2 = graph.output(io.grad_w2, sizes.w2), grad_b2 = graph.output(io.grad_b2, sizes.b2);
  sweep_backward<T>(p, io.structure, {w1, b1, w2, nullptr},
                    {graph.batch(io.x, p.d), graph.batch(io.z, p.d), graph.batch(io.y, p.d_out),
                     graph.batch(io.grad_z, p.d), graph.batch(io.grad_y, p.d_out), graph.batch(io.grad_x, p.d)},
                    graph.flags(io.fixed), {grad_w1, grad_b1, grad_w2, grad_b2}, threads);
}

// Calls body(g, threads) for every `step`-th of the `graphs`. `work` is the multiply-adds of one call.
template <class Body>
void share_graphs(Range graphs, Index step, double work, int threads, Body body) {
  constexpr double kCallCost = 8000;
  const Index count = graphs.size() / step;
  if (count == 0) return;
  // Whole graphs are the cheapest thing to share out, when there are enough of them to do it evenly.
  const bool by_graph = step > 1 || count % threads == 0 || count >= 4 * threads || work < 2e6;
  const int parts = by_graph ? threads_for((kCallCost + work) * count, count, threads) : 1;
  parallel(parts, [&](int part) {
    const Range own = piece(count, part, parts);
    for (Index i = own.begin; i < own.end; ++i) body(graphs.begin + i * step, parts == 1 && step == 1 ? threads : 1);
  });
}

// Calls body(graph, threads) for each of the `graphs` by itself.
template <class Body>
void for_graphs(const Problem& p, Range graphs, double work, int threads, Body body) {
  share_graphs(graphs, 1, work, threads, [&](Index g, int inner) {
    p.dtype == Dtype::float64 ? body(Graph<double>{p, g}, inner) : body(Graph<float>{p, g}, inner);
  });
}

double matrix_work(const Problem& p) { return (p.solve + 4.0 * p.acyclicity) * p.n * p.n * (p.n + 16); }
double batch_work(const Problem& p) { return p.solve * solve_work(p) + p.mix * mix_work(p); }

// Graphs too small to fill vectors by themselves run as Bundles: all of the work, or only what depends on A alone.
struct Bundling {
  static constexpr Index L = kLanes<float>;
  Index graphs;  // the first so many
  bool whole;

  explicit Bundling(const Problem& p) {
    const bool suits = p.dtype != Dtype::float64 && p.n <= kMostWithoutPivots;
    const Index columns = p.batch * p.d, numbers = MixSizes(p).total() + p.n * columns;
    whole = p.mix ? has_small_networks(p) && columns <= 128 && numbers <= 8192 : columns <= 32;
    graphs = suits && (whole || p.solve) ? p.graphs / L * L : 0;
  }
};

// Advises on the arrays that are about to be written.
void prepare_pages(const Problem& p, std::initializer_list<std::pair<const void*, Index>> arrays) {
  const Index bytes = p.dtype == Dtype::float64 ? 8 : p.dtype == Dtype::float32 ? 4 : 2;
  for (const auto& [data, size] : arrays) prefer_huge_pages(data, p.graphs * size * bytes);
}

void forward(const Problem& p, const Forward& io, int threads) {
  [[maybe_unused]] FlushDenormals flush;
  prepare_pages(p, {{io.z, p.batch * p.n * p.d}, {io.y, p.batch * p.n * p.d_out}});
  prefer_huge_pages(io.saved, p.graphs * saved_step(p) * (p.dtype == Dtype::float64 ? 8 : 4));
  const Bundling bundled(p);
  const double work = matrix_work(p) + batch_work(p);
  share_graphs({0, bundled.graphs}, bundled.L, bundled.L * (bundled.whole ? work : matrix_work(p)), threads,
               [&](Index g, int) {
                 const Graph<Bundle> graph{p, g};
                 if (bundled.whole) return run(graph, io, 1);
                 const Output<Bundle> saved({graph.saved(io.saved), Dtype::float32, saved_step(p)}, p.hidden_offset());
                 run_matrices<Bundle>(graph, io, graph.input(io.A, p.n * p.n), saved, 1);
               });
  for_graphs(p, {bundled.whole * bundled.graphs, p.graphs}, work, threads,
             [&](auto graph, int inner) { run(graph, io, inner, graph.g < bundled.graphs); });
}

void backward(const Problem& p, const Backward& io, int threads) {
  [[maybe_unused]] FlushDenormals flush;
  const MixSizes sizes(p);
  prepare_pages(
      p, {{io.grad_A, sizes.A}, {io.grad_x, p.batch * p.n * p.d}, {io.grad_w1, sizes.w1}, {io.grad_w2, sizes.w2}});
  const Bundling bundled(p);
  const Index first_alone = bundled.whole * bundled.graphs;
  const double work = 2 * batch_work(p) + kTrafficCost * sizes.A;
  share_graphs({0, first_alone}, bundled.L, bundled.L * work, threads,
               [&](Index g, int) { run(Graph<Bundle>{p, g}, io, 1); });
  for_graphs(p, {first_alone, p.graphs}, work, threads, [&](auto graph, int inner) { run(graph, io, inner); });
}

template <class Arrays>
void sweep(const Problem& p, const Arrays& io, int threads) {
  [[maybe_unused]] FlushDenormals flush;
  for_graphs(p, {0, p.graphs}, sweep_work(p, io.structure), threads,
             [&](auto graph, int inner) { run(graph, io, inner); });
}

}  // namespace

const CpuKernels kernels{forward,        backward,     sweep<SweepForward>, sweep<SweepBackward>,
                         wide_transpose, wide_forward, wide_backward,       wide_adam};

}  // namespace cvae::CVAE_ISA
