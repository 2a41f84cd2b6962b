// What one call computes and where its arrays lie. The CPU and CUDA kernels take the same structs.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define CVAE_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define CVAE_HOST_DEVICE inline __attribute__((always_inline))
#endif

namespace cvae {

using Index = std::int64_t;

enum class Dtype { float32, float64, bfloat16, float16 };

struct Problem {
  // The stages to run. An operator is one of them, and causal_block is all three.
  bool solve, mix, acyclicity;
  Index graphs, batch, n, d, hidden, d_out;
  bool paired;  // w1 is [n,n,d,H], not [n,1,d,H]
  bool keeps_hidden;
  Dtype dtype;
  double scale;
  Index multiprocessors, shared_bytes;  // of the GPU; the second is the most for one block

  CVAE_HOST_DEVICE Index inputs_per_concept() const { return paired ? n * d : d; }
  CVAE_HOST_DEVICE bool is_bfloat16() const { return dtype == Dtype::bfloat16; }
  // Each graph saves those that it has of (I - A^T)^-1, dH/dA and the hidden layer, in that order.
  CVAE_HOST_DEVICE Index slope_offset() const { return solve * n * n; }
  CVAE_HOST_DEVICE Index hidden_offset() const { return slope_offset() + acyclicity * n * n; }
  CVAE_HOST_DEVICE Index saved_per_graph() const {
    const Index numbers = keeps_hidden * batch * n * hidden;
    return hidden_offset() + (is_bfloat16() ? (numbers + 1) / 2 : numbers);
  }
};

// Arrays are contiguous, of the problem's dtype, and null when their stage does not run.
// `saved` is float32, or float64 for a float64 problem. A bfloat16 problem keeps its hidden layer there as bfloat16.
struct Forward {
  const void *A, *x, *w1, *b1, *w2, *b2;  // x is eps if the problem solves, else z
  void *z, *y, *h, *saved;
};

struct Backward {
  const void *A, *z, *w1, *b1, *w2, *saved, *grad_z, *grad_y, *grad_h;
  void *grad_A, *grad_x, *grad_w1, *grad_b1, *grad_w2, *grad_b2;  // without a solve, grad_x may be null
};

// The structural solve takes only a Problem's sizes and dtype, with d_out = d + 1.
// Concept i's parents are sources[starts[i]] up to sources[starts[i + 1]], and come before it.
struct Structure {
  const Index *starts, *sources;
};

constexpr double kSpreadGain = 0.9;  // as in reference.py

struct SweepForward {
  Structure structure;
  const void *x, *fixed, *w1, *b1, *w2, *b2;
  void *z, *y;
};

struct SweepBackward {
  Structure structure;
  const void *x, *fixed, *w1, *b1, *w2, *z, *y, *grad_z, *grad_y;
  void *grad_x, *grad_w1, *grad_b1, *grad_w2, *grad_b2;
};

}  // namespace cvae
