// All stages of a problem in one launch forward, and two backward.
#include <stdexcept>
#include <string>

#include "graph.cuh"
#include "mix.cuh"

namespace cvae::cuda {
namespace {

// Each graph has `parts` blocks for its batch, and one more for the acyclicity term. Every batch block
// inverts for itself, which is quicker than waiting for another to.
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    causal_forward(const __grid_constant__ Layout l, const Forward io) {
  const int blocks = l.parts + l.p.acyclicity, part = blockIdx.x % blocks, n = l.n;
  const Size& width = l.width;
  const Index graph = blockIdx.x / blocks;
  float *A = shared_memory + l.A, *inverse = shared_memory + l.inverse, *z = shared_memory + l.z;
  float* saved = static_cast<float*>(io.saved) + graph * l.p.saved_per_graph();
  const Weights weights(l, graph, io.w1, io.b1, io.w2, io.b2);
  if (part < l.parts) weights.prefetch(l), prefetch_first_tile(l, io.x, graph, part, l.d);
  l.slice(io.A, graph, n * n).copy_to(A, n * n);
  if (part < l.parts) weights.stage(l);
  __syncthreads();
  if (part == l.parts) return acyclicity(l, A, inverse, l.slice(io.h, graph, 1), saved + l.p.slope_offset());
  if (l.p.solve) {
    if (threadIdx.x < kWarp) invert_in_warp(inverse, A, n);
    __syncthreads();
    if (part == 0) for_each(n * n, [&](int at) { saved[at] = inverse[at]; });
  }
  for (Index first = Index{part} * l.tile; first < l.p.batch; first += Index{l.parts} * l.tile) {
    const int count = lesser<Index>(l.tile, l.p.batch - first);
    float* x = l.p.solve ? shared_memory + l.other_z : z;
    load_tile(l, x, l.z_row, l.samples(io.x, graph, first, l.d), count, width);
    __syncthreads();
    if (l.p.solve) {
      const Array out = l.samples(io.z, graph, first, l.d);
      along_concepts(l, inverse, n, 1, x, [&](int t, int at, float total) {
        if (t < count) out.set(t * width + at, total);
        z[t * l.z_row + at] = total;
      });
      __syncthreads();
    }
    if (l.p.mix)
      with_mixer(l, weights, [&](auto mixer) { mixer.forward(l.samples(io.y, graph, first, l.d_out), count); });
  }
}

// The batch's gradient, and each part's sums for the parameters' gradients.
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    causal_backward(const __grid_constant__ Layout l, const Backward io, float* workspace) {
  const int part = blockIdx.x % l.parts, n = l.n;
  const Size& width = l.width;
  const Index graph = blockIdx.x / l.parts;
  float *inverse = shared_memory + l.inverse, *grad_A = shared_memory + l.grad_A, *z = shared_memory + l.z;
  float *grad_z = shared_memory + l.grad_z, *grad_eps = shared_memory + l.other_z;
  float* sums = workspace + Index{blockIdx.x} * SumOffsets(l).total;
  const Weights weights(l, graph, io.w1, io.b1, io.w2, nullptr);
  const float* saved = static_cast<const float*>(io.saved) + graph * l.p.saved_per_graph();
  weights.prefetch(l), l.slice(io.A, graph, n * n).prefetch(n * n);
  prefetch_first_tile(l, io.z, graph, part, l.d), prefetch_first_tile(l, io.grad_y, graph, part, l.d_out);
  if (l.p.solve)
    prefetch_first_tile(l, io.grad_z, graph, part, l.d),
        Array{const_cast<float*>(saved), Dtype::float32}.prefetch(n * n);
  weights.stage(l);
  l.slice(io.A, graph, n * n).copy_to(shared_memory + l.A, n * n);
  for_each(n * n, [&](int at) {
    if (l.p.solve) inverse[at] = saved[at];
    grad_A[at] = 0;
  });
  // An empty batch is one empty tile, so that the sums are still written.
  Index first = Index{part} * l.tile;
  do {
    const int count = lesser<Index>(l.tile, l.p.batch - first);
    const Array grad_x = l.samples(io.grad_x, graph, first, l.d);
    load_tile(l, z, l.z_row, l.samples(io.z, graph, first, l.d), count, width);
    if (l.p.mix) {
      load_tile(l, shared_memory + l.grad_y, l.y_row, l.samples(io.grad_y, graph, first, l.d_out), count, l.outputs);
      __syncthreads();
      with_mixer(l, weights, [&](auto mixer) { mixer.backward(sums, first == Index{part} * l.tile, count); });
    }
    if (l.p.solve) {
      l.samples(io.grad_z, graph, first, l.d).read(l.tile * width, count * width, [&](int at, float upstream) {
        float& total = grad_z[at / width * l.z_row + at % width];
        total = upstream + (l.p.mix && at < count * width ? total : 0.f);
      });
      __syncthreads();
      along_concepts(l, inverse, 1, n, grad_z, [&](int t, int at, float total) {
        if (t < count) grad_x.set(t * width + at, total);
        grad_eps[t * l.z_row + at] = total;
      });
      __syncthreads();
      add_outer(l, grad_A, z, grad_eps, count);
      __syncthreads();
    } else if (io.grad_x) {
      for_cells(count, width, [&](int t, int at) { grad_x.set(t * width + at, grad_z[t * l.z_row + at]); });
    }
  } while ((first += Index{l.parts} * l.tile) < l.p.batch);
  for_each(n * n, [&](int at) { sums[at] = grad_A[at]; });
}

// Adds the parts in a fixed tree, and the acyclicity term's gradient.
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    causal_sum_parts(const __grid_constant__ Layout l, const Backward io, const float* workspace) {
  const SumOffsets offsets(l);
  const unsigned blocks = ceil_div(offsets.total, kThreads);
  const Index graph = blockIdx.x / blocks;
  const int at = blockIdx.x % blocks * kThreads + threadIdx.x;
  if (at >= offsets.total) return;
  constexpr int kLanes = 2 * kLoadsInFlight;
  const float* own = workspace + graph * l.parts * offsets.total + at;
  float lanes[kLanes] = {};
#pragma unroll 1
  for (int first = 0; first < l.parts; first += kLanes)
#pragma unroll
    for (int k = 0; k < kLanes; ++k) lanes[k] += first + k < l.parts ? own[Index{first + k} * offsets.total] : 0.f;
#pragma unroll
  for (int k = kLanes - 1; k > 0; --k) lanes[(k - 1) / 2] += lanes[k];
  float total = lanes[0];
  if (at < offsets.w1 && l.p.acyclicity) {
    const float* slope = static_cast<const float*>(io.saved) + graph * l.p.saved_per_graph() + l.p.slope_offset();
    l.slice(io.grad_h, graph, 1).typed([&](auto grad_h) { total += grad_h[0] * slope[at]; });
  }
  const auto deliver = [&](void* to, int begin, int end) {
    if (begin <= at && at < end) l.slice(to, graph, end - begin).set(at - begin, total);
  };
  deliver(io.grad_A, 0, offsets.w1);
  deliver(io.grad_w1, offsets.w1, offsets.b1);
  deliver(io.grad_b1, offsets.b1, offsets.w2);
  deliver(io.grad_w2, offsets.w2, offsets.b2);
  deliver(io.grad_b2, offsets.b2, offsets.total);
}

constexpr Index kDefaultSharedFloats = (48 << 10) / 4, kMostSharedFloats = (96 << 10) / 4;
constexpr Index kMostWorkspaceFloats = 16 << 20;
// Every block copies its graph's weights. With more than these, that costs more than Triton's extra launches.
constexpr Index kMostStagedFloats = 16 << 10;

// What one sample takes in backward, which needs more than forward.
Index floats_per_sample(const Problem& p) { return p.n * (3 * p.d + 2 * p.hidden + p.d_out) + 6; }

Index fewest_floats(const Problem& p) { return 4 * p.n * p.n + kSamplesPerThread * floats_per_sample(p); }

Index most_floats(const Problem& p) { return lesser(kMostSharedFloats, p.shared_bytes / 4); }

Index weight_floats(const Problem& p) {
  return p.mix * p.n * (p.inputs_per_concept() * (p.hidden | 1) + p.hidden * (1 + p.d_out) + p.d_out);
}

Layout layout_of(const Problem& p) {
  Layout l{};
  l.p = p, l.n = p.n, l.d = p.d, l.hidden = p.hidden, l.d_out = p.d_out, l.inputs = p.inputs_per_concept();
  l.width = p.n * p.d, l.units = p.n * p.hidden, l.outputs = p.n * p.d_out;
  l.z_row = l.n * l.d | 1, l.hidden_row = l.n * l.hidden | 1, l.y_row = l.n * l.d_out | 1;
  l.staged = p.mix && fits_on_chip(p), l.w1_row = l.hidden | l.staged;
  // Small tiles until the GPU is busy; then larger ones, as far as shared memory goes.
  const Index busy_blocks = 2 * p.multiprocessors;
  const Index room = (kDefaultSharedFloats - 4 * p.n * p.n - l.staged * weight_floats(p)) / floats_per_sample(p);
  const Index wanted = lesser(ceil_div(p.graphs * p.batch, busy_blocks), lesser<Index>(p.batch, 64));
  l.tile = kSamplesPerThread * greater<Index>(1, lesser(ceil_div(wanted, kSamplesPerThread), room / kSamplesPerThread));
  const Index most_parts =
      lesser(2 * busy_blocks, kMostWorkspaceFloats / SumOffsets(l).total) / greater<Index>(1, p.graphs);
  l.parts = p.solve || p.mix ? greater<Index>(1, lesser(ceil_div(p.batch, l.tile), most_parts)) : 0;
  const auto take = [&](int floats) { return (l.shared_floats += floats) - floats; };
  l.A = take(l.n * l.n);
  l.inverse = take(l.n * l.n);  // the acyclicity block uses these three as its scratch
  l.grad_A = take(2 * l.n * l.n);
  l.z = take(l.tile * l.z_row);
  l.other_z = take(l.tile * l.z_row);
  l.grad_z = take(l.tile * l.z_row);
  l.activations = take(l.tile * l.hidden_row);
  l.grad_pre = take(l.tile * l.hidden_row);
  l.grad_y = take(l.tile * l.y_row);
  if (!l.staged) return l;
  l.w1 = take(l.n * l.inputs * l.w1_row);
  l.b1 = take(l.n * l.hidden);
  l.w2 = take(l.n * l.hidden * l.d_out);
  l.b2 = take(l.n * l.d_out);
  return l;
}

void check(cudaError_t error, const char* what) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // or the next call would report it again
  throw std::runtime_error(std::string("cvae-fast: CUDA could not ") + what + ": " + cudaGetErrorString(error));
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), Index blocks, Index shared_floats, Queue queue, const Layout& l,
            Arguments... arguments) {
  if (blocks == 0) return;
  if (blocks > 0x7fffffff) throw std::runtime_error("cvae-fast: too many graphs for one CUDA launch");
  check(cudaSetDevice(queue.device), "select the device");
  if (shared_floats > kDefaultSharedFloats)
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, 4 * most_floats(l.p)),
          "reserve shared memory");
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(blocks);
  config.blockDim = dim3(kThreads);
  config.dynamicSmemBytes = 4 * shared_floats;
  config.stream = static_cast<cudaStream_t>(queue.stream);
  check(cudaLaunchKernelEx(&config, kernel, l, arguments...), "launch a kernel");
}

}  // namespace

bool supports(const Problem& p) { return p.n <= kLargestN && fewest_floats(p) <= most_floats(p); }

bool fits_on_chip(const Problem& p) {
  return supports(p) && weight_floats(p) <= lesser(kMostStagedFloats, most_floats(p) - fewest_floats(p));
}

void check_device(int device) {
  cudaFuncAttributes attributes;
  check(cudaSetDevice(device), "select the device");
  check(cudaFuncGetAttributes(&attributes, causal_sum_parts), "load its kernels");
}

Index workspace_size(const Problem& p) {
  const Layout l = layout_of(p);
  return p.graphs * l.parts * SumOffsets(l).total;
}

void forward(const Problem& p, const Forward& io, Queue queue) {
  const Layout l = layout_of(p);
  launch(causal_forward, p.graphs * (l.parts + p.acyclicity), l.shared_floats, queue, l, io);
}

void backward(const Problem& p, const Backward& io, float* workspace, Queue queue) {
  const Layout l = layout_of(p);
  launch(causal_backward, p.graphs * l.parts, l.shared_floats, queue, l, io, workspace);
  launch(causal_sum_parts, p.graphs * ceil_div(SumOffsets(l).total, kThreads), 0, queue, l, io, workspace);
}

}  // namespace cvae::cuda
