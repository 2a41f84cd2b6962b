// The CUDA kernels' entry points, for n up to 32. They throw std::runtime_error when a launch fails.
#pragma once

#include "../math/problem.h"

namespace cvae::cuda {

constexpr int kLargestN = 32;

struct Queue {
  int device;
  void* stream;
};

// Whether n is small enough, and one sample's activations fit in shared memory.
bool supports(const Problem& p);
// The float32 numbers that backward needs for its partial sums.
Index workspace_size(const Problem& p);

void forward(const Problem& p, const Forward& io, Queue queue);
void backward(const Problem& p, const Backward& io, float* workspace, Queue queue);

}  // namespace cvae::cuda
