// The CPU kernels' entry points. kernels.cpp is compiled once for each instruction set.
#pragma once

#include "../math/problem.h"

namespace cvae {

struct CpuKernels {
  void (*forward)(const Problem&, const Forward&, int threads);
  void (*backward)(const Problem&, const Backward&, int threads);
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
