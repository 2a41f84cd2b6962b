// Runs a problem's stages on each of its graphs. CVAE_ISA names the instruction set of this compilation.
#include "kernels.h"

#include "acyclicity.h"
#include "mix.h"
#include "solve.h"
#include "sweep.h"
#include "wide.h"

namespace cvae::CVAE_ISA {
namespace {

// One graph's share of the caller's arrays.
template <class T>
struct Graph {
  const Problem& p;
  Index g;

  Array<T> slice(const void* data, Index size) const { return Array<T>(data, p.dtype) + g * size; }
  Array<T> batch(const void* data, Index width) const { return slice(data, p.batch * p.n * width); }
  const bool* flags(const void* data) const { return static_cast<const bool*>(data) + g * p.batch * p.n; }
  Input<T> input(const void* data, Index size) const { return {slice(data, size), size}; }
  Output<T> output(void* data, Index size) const { return {slice(data, size), size}; }
  // The caller's own 16-bit w1 or its gradient, passed off as T so that it is not widened, if mixing streams it.
  Array<T> w1(const void* data) const {
    const Array<T> own = slice(data, MixSizes(p).w1);
    return streams_w1(p) ? Array<T>(own.wide()) : own;
  }
};

template <class T>
void run(const Graph<T>& graph, const Forward& io, int threads) {
  const Problem& p = graph.p;
  const MixSizes sizes(p);
  const Input<T> A = graph.input(io.A, sizes.A);
  T* saved = static_cast<T*>(io.saved) + graph.g * p.saved_per_graph();
  if (p.solve) solve_forward<T>(p, A, graph.batch(io.x, p.d), graph.batch(io.z, p.d), saved, threads);
  if (p.mix) {
    const Input<T> w1(graph.w1(io.w1), sizes.w1), b1 = graph.input(io.b1, sizes.b1);
    const Input<T> w2 = graph.input(io.w2, sizes.w2), b2 = graph.input(io.b2, sizes.b2);
    mix_forward<T>(p, {A, w1, b1, w2, b2}, graph.batch(p.solve ? io.z : io.x, p.d), graph.batch(io.y, p.d_out),
                   saved + p.hidden_offset(), threads);
  }
  if (p.acyclicity) {
    const T h = acyclicity_forward<T>(p, A, saved + p.slope_offset(), threads);
    graph.slice(io.h, 1).write(&h, 1);
  }
}

template <class T>
void run(const Graph<T>& graph, const Backward& io, int threads) {
  const Problem& p = graph.p;
  const MixSizes sizes(p);
  const Output<T> grad_A = graph.output(io.grad_A, sizes.A);
  const Array<T> z = graph.batch(io.z, p.d), grad_x = graph.batch(io.grad_x, p.d);
  T* saved = static_cast<T*>(const_cast<void*>(io.saved)) + graph.g * p.saved_per_graph();
  if (p.mix) {
    const Input<T> A = graph.input(io.A, sizes.A), w1(graph.w1(io.w1), sizes.w1);
    const Input<T> b1 = graph.input(io.b1, sizes.b1), w2 = graph.input(io.w2, sizes.w2);
    const Output<T> grad_w1(graph.w1(io.grad_w1), sizes.w1), grad_b1 = graph.output(io.grad_b1, sizes.b1);
    const Output<T> grad_w2 = graph.output(io.grad_w2, sizes.w2), grad_b2 = graph.output(io.grad_b2, sizes.b2);
    mix_backward<T>(p, {A, w1, b1, w2, nullptr}, z, graph.batch(io.grad_y, p.d_out), grad_x,
                    {grad_A, grad_w1, grad_b1, grad_w2, grad_b2}, saved + p.hidden_offset(), threads);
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

// The multiply-adds for one graph.
template <class Arrays>
double work_of(const Problem& p, const Arrays& io) {
  const double cube = double(p.n) * p.n * (p.n + 16);
  if constexpr (std::is_same_v<Arrays, Forward> || std::is_same_v<Arrays, Backward>)
    return p.solve * (cube + solve_work(p)) + p.mix * mix_work(p) + p.acyclicity * 4 * cube;
  else
    return sweep_work(p, io.structure);
}

template <class Arrays>
void run_graphs(const Problem& p, const Arrays& io, int threads) {
  [[maybe_unused]] FlushDenormals flush;
  constexpr double kCallCost = 8000;
  const double work = kCallCost + work_of(p, io);
  // Whole graphs are the cheapest thing to share out, when there are enough of them to do it evenly.
  const bool by_graph = p.graphs % threads == 0 || p.graphs >= 4 * threads || work < 2e6;
  const int parts = by_graph ? threads_for(work * p.graphs, p.graphs, threads) : 1, inner = parts == 1 ? threads : 1;
  parallel(parts, [&](int part) {
    const Range graphs = piece(p.graphs, part, parts);
    for (Index g = graphs.begin; g < graphs.end; ++g)
      p.dtype == Dtype::float64 ? run(Graph<double>{p, g}, io, inner) : run(Graph<float>{p, g}, io, inner);
  });
}

}  // namespace

const CpuKernels kernels{run_graphs<Forward>,
                         run_graphs<Backward>,
                         run_graphs<SweepForward>,
                         run_graphs<SweepBackward>,
                         wide_forward,
                         wide_backward,
                         wide_adam};

}  // namespace cvae::CVAE_ISA
