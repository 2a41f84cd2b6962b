// The CUDA kernels' entry points, for n up to 32. They throw std::runtime_error when a launch fails.
#pragma once

#include "../math/problem.h"

namespace cvae::cuda {

constexpr int kLargestN = 32;

struct Queue {
  int device;
  void* stream;
};

// Whether n is small enough, and one sample's activations fit in the card's shared memory.
bool supports(const Problem& p);
// Whether the weights fit there too. Otherwise the kernels are slow.
bool fits_on_chip(const Problem& p);
// Throws if the driver is too old, or the module was not built for the card.
void check_device(int device);
// The float32 numbers that backward needs for its partial sums.
Index workspace_size(const Problem& p);

void forward(const Problem& p, const Forward& io, Queue queue);
void backward(const Problem& p, const Backward& io, float* workspace, Queue queue);

}  // namespace cvae::cuda
