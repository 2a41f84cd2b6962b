// The CPU kernels' entry points. kernels.cpp is compiled once for each instruction set.
#pragma once

#include "../math/problem.h"

namespace cvae {

struct WideLayer {
  float* weights;
  Index rows, columns, batch;
};

// The bias corrections are folded into `step_size` and `eps`.
struct AdamStep {
  float *mean, *square;
  float mean_rate, square_rate, step_size, eps;
};

struct CpuKernels {
  void (*forward)(const Problem&, const Forward&, int threads);
  void (*backward)(const Problem&, const Backward&, int threads);
  void (*sweep_forward)(const Problem&, const SweepForward&, int threads);
  void (*sweep_backward)(const Problem&, const SweepBackward&, int threads);
  void (*wide_transpose)(float* to, const float* from, Index rows, Index columns, int threads);
  void (*wide_forward)(const WideLayer&, const float* inputs, float* out, int threads);
  void (*wide_backward)(const WideLayer&, const float* grads, float* out, int threads);
  void (*wide_adam)(const WideLayer&, const float* grads, const float* inputs, const AdamStep&, int threads);
};

namespace baseline {
extern const CpuKernels kernels;
}
namespace avx2 {
extern const CpuKernels kernels;
}
namespace avx512 {
extern const CpuKernels kernels;
}

}  // namespace cvae
