// The module cvae_fast._native.
#include "bindings.h"

#include <pybind11/stl.h>

#include <map>
#include <string>
#include <vector>

#include "cpu/kernels.h"

namespace py = pybind11;

namespace cvae {
namespace {

// What this processor can run, best first.
std::vector<std::pair<std::string, CpuKernels>> instruction_sets() {
  std::vector<std::pair<std::string, CpuKernels>> sets;
#ifdef __x86_64__
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                          __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
  if (has_avx2 && has_avx512) sets.emplace_back("avx512", avx512::kernels);
  if (has_avx2) sets.emplace_back("avx2", avx2::kernels);
#endif
  sets.emplace_back("baseline", baseline::kernels);
  return sets;
}

Problem make_problem(bool solve, bool mix, bool acyclicity, Index graphs, Index batch, Index n, Index d, Index hidden,
                     Index d_out, bool paired, const std::string& dtype, double scale) {
  static const std::map<std::string, Dtype> dtypes{{"torch.float32", Dtype::float32},
                                                   {"torch.float64", Dtype::float64},
                                                   {"torch.bfloat16", Dtype::bfloat16},
                                                   {"torch.float16", Dtype::float16}};
  return {solve, mix, acyclicity, graphs, batch, n, d, hidden, d_out, paired, dtypes.at(dtype), scale};
}

template <class Arrays, auto kEntry>
void run_on_cpu(const CpuKernels& kernels, const Problem& problem, const py::tuple& tensors, int threads) {
  const auto arrays = pointers_of<Arrays>(tensors);
  py::gil_scoped_release unlocked;
  (kernels.*kEntry)(problem, arrays, threads);
}

}  // namespace

void bind_cuda(py::module_& module);

}  // namespace cvae

PYBIND11_MODULE(_native, module) {
  using namespace cvae;
  py::class_<Problem>(module, "Problem").def(py::init(&make_problem));
  py::class_<CpuKernels>(module, "CpuKernels")
      .def("forward", run_on_cpu<Forward, &CpuKernels::forward>)
      .def("backward", run_on_cpu<Backward, &CpuKernels::backward>);
  module.def("instruction_sets", instruction_sets);
#ifdef CVAE_WITH_CUDA
  bind_cuda(module);
#endif
}
