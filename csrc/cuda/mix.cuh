// Masked mixing for the tile of samples that a block holds in shared memory.
#pragma once

#include "block.cuh"

namespace cvae::cuda {

// One graph's weights. Backward has no b2.
struct Weights {
  Array w1, b1, w2, b2;

  __device__ Weights(const Layout& l, Index graph, const void* w1, const void* b1, const void* w2, const void* b2)
      : w1(l.slice(w1, graph, l.n * l.inputs * l.hidden)),
        b1(l.slice(b1, graph, l.n * l.hidden)),
        w2(l.slice(w2, graph, l.n * l.hidden * l.d_out)),
        b2(l.slice(b2, b2 ? graph : 0, l.n * l.d_out)) {}

  __device__ __forceinline__ void prefetch(const Layout& l) const {
    w1.prefetch(l.units * l.inputs), b1.prefetch(l.units), w2.prefetch(l.units * l.d_out), b2.prefetch(l.outputs);
  }

  // A barrier must follow.
  __device__ __forceinline__ void stage(const Layout& l) const {
    if (!l.staged) return;
    const int size = l.n * l.inputs * l.hidden;
    w1.read(size, size,
            [&](int at, float value) { shared_memory[l.w1 + at / l.hidden * l.w1_row + at % l.hidden] = value; });
    b1.copy_to(shared_memory + l.b1, l.n * l.hidden);
    w2.copy_to(shared_memory + l.w2, l.n * l.hidden * l.d_out);
    if (b2.data) b2.copy_to(shared_memory + l.b2, l.n * l.d_out);
  }
};

// `Numbers` are floats in shared memory, or Typed ones in the caller's arrays.
template <class Numbers>
struct Mixer {
  const Layout& l;
  Numbers w1, b1, w2, b2;
  const float *A = shared_memory + l.A, *z = shared_memory + l.z;
  float *summed = shared_memory + l.other_z, *activations = shared_memory + l.activations;

  // Fills `activations` from `z`. Ends with a barrier.
  __device__ __forceinline__ void activate() const {
    if (!l.p.paired) {
      along_concepts(l, A, 1, l.n, z, [&](int t, int at, float total) { summed[t * l.z_row + at] = total; });
      __syncthreads();
    }
    for_cells(l.tile / kSamplesPerThread, l.units, [&](int group, int unit) {
      const int i = unit / l.hidden, first = group * kSamplesPerThread;
      const float* x = (l.p.paired ? z : summed + i * l.d) + first * l.z_row;
      float totals[kSamplesPerThread] = {};
      for (int j = 0, k = 0; k < l.inputs; ++j) {
        const float strength = l.p.paired ? A[j * l.n + i] : 1.f;
        for (; k < (j + 1) * l.d; ++k) {
          const float weight = strength * w1[(i * l.inputs + k) * l.w1_row + unit % l.hidden];
#pragma unroll
          for (int t = 0; t < kSamplesPerThread; ++t) totals[t] += weight * x[t * l.z_row + k];
        }
      }
      const float bias = b1[unit];
#pragma unroll
      for (int t = 0; t < kSamplesPerThread; ++t) {
        const float before = totals[t] + bias;
        activations[(first + t) * l.hidden_row + unit] = before > 0 ? before : expm1f(before);
      }
    });
    __syncthreads();
  }

  __device__ __forceinline__ void forward(Array y, int count) const {
    activate();
    for_cells(count, l.outputs, [&](int t, int at) {
      const int first = at / l.d_out * l.hidden;
      float total = b2[at];
      for (int unit = first; unit < first + l.hidden; ++unit)
        total += activations[t * l.hidden_row + unit] * w2[unit * l.d_out + at % l.d_out];
      y.set(t * l.n * l.d_out + at, total);
    });
  }

  // Adds this tile's share to the shared grad_A and to `sums`, and leaves z's gradient in the shared grad_z.
  // A sum always belongs to the same thread, so it needs no atomics. Ends with a barrier.
  __device__ __forceinline__ void backward(float* sums, bool fresh, int count) const {
    const SumOffsets offsets(l);
    const float* grad_y = shared_memory + l.grad_y;
    float *grad_pre = shared_memory + l.grad_pre, *grad_z = shared_memory + l.grad_z,
          *grad_A = shared_memory + l.grad_A;
    const auto add = [&](int at, float value) { sums[at] = fresh ? value : sums[at] + value; };
    const auto over_tile = [&](const float* left, int left_row, const float* right, int right_row) {
      float total = 0;
      for (int t = 0; t < count; ++t) total += (left ? left[t * left_row] : 1.f) * right[t * right_row];
      return total;
    };
    // Σ_h w1[i, k, h] · grad_pre[t, i, h]
    const auto back_to_input = [&](int t, int i, int k) {
      float total = 0;
      for (int h = 0; h < l.hidden; ++h)
        total += w1[(i * l.inputs + k) * l.w1_row + h] * grad_pre[t * l.hidden_row + i * l.hidden + h];
      return total;
    };

    activate();
    for_cells(l.n * l.hidden, l.tile, [&](int unit, int t) {
      float total = 0;
      for (int o = 0; o < l.d_out; ++o)
        total += grad_y[t * l.y_row + unit / l.hidden * l.d_out + o] * w2[unit * l.d_out + o];
      grad_pre[t * l.hidden_row + unit] = total * elu_slope(activations[t * l.hidden_row + unit]);
    });
    for_cells(l.n * l.hidden, l.d_out, [&](int unit, int o) {
      add(offsets.w2 + unit * l.d_out + o,
          over_tile(activations + unit, l.hidden_row, grad_y + unit / l.hidden * l.d_out + o, l.y_row));
    });
    for_each(l.n * l.d_out, [&](int at) { add(offsets.b2 + at, over_tile(nullptr, 0, grad_y + at, l.y_row)); });
    __syncthreads();
    for_each(l.n * l.hidden,
             [&](int unit) { add(offsets.b1 + unit, over_tile(nullptr, 0, grad_pre + unit, l.hidden_row)); });

    if (l.p.paired) {
      // A warp takes a pair (i, j). Its masked weights' gradient gives the gradients of both factors.
      const int block = l.d * l.hidden;
      for (int pair = threadIdx.x / kWarp; pair < l.n * l.n; pair += kThreads / kWarp) {
        const int i = pair / l.n, j = pair % l.n;
        float grad_strength = 0;
        for (int at = threadIdx.x % kWarp; at < block; at += kWarp) {
          const float grad =
              over_tile(z + j * l.d + at / l.hidden, l.z_row, grad_pre + i * l.hidden + at % l.hidden, l.hidden_row);
          grad_strength += grad * w1[(pair * l.d + at / l.hidden) * l.w1_row + at % l.hidden];
          add(offsets.w1 + pair * block + at, grad * A[j * l.n + i]);
        }
        grad_strength = warp_sum(grad_strength);
        if (threadIdx.x % kWarp == 0) grad_A[j * l.n + i] += grad_strength;
      }
      for_cells(l.inputs, l.tile, [&](int k, int t) {
        float total = 0;
        for (int i = 0; i < l.n; ++i) total += A[k / l.d * l.n + i] * back_to_input(t, i, k);
        grad_z[t * l.z_row + k] = total;
      });
    } else {
      for_cells(l.n * l.d, l.hidden, [&](int at, int h) {
        add(offsets.w1 + at * l.hidden + h,
            over_tile(summed + at, l.z_row, grad_pre + at / l.d * l.hidden + h, l.hidden_row));
      });
      __syncthreads();
      float* grad_summed = summed;
      for_cells(l.n * l.d, l.tile,
                [&](int at, int t) { grad_summed[t * l.z_row + at] = back_to_input(t, at / l.d, at % l.d); });
      __syncthreads();
      add_outer(l, grad_A, z, grad_summed, count);
      along_concepts(l, A, l.n, 1, grad_summed, [&](int t, int at, float total) { grad_z[t * l.z_row + at] = total; });
    }
    __syncthreads();
  }
};

// Calls `body` with the Mixer that suits where the weights are, and their dtype.
template <class Body>
__device__ __forceinline__ void with_mixer(const Layout& l, const Weights& given, Body body) {
  const float* staged = shared_memory;
  if (l.staged) return body(Mixer<const float*>{l, staged + l.w1, staged + l.b1, staged + l.w2, staged + l.b2});
  given.w1.typed([&](auto w1) { body(Mixer<decltype(w1)>{l, w1, {given.b1.data}, {given.w2.data}, {given.b2.data}}); });
}

}  // namespace cvae::cuda
