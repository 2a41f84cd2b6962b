// The module cvae_fast._cpu.
#include <pybind11/stl.h>

#include <string>
#include <vector>

#include "../bindings.h"
#include "kernels.h"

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

template <class Arrays, auto kEntry>
void run_on_cpu(const CpuKernels& kernels, const Problem& problem, const py::tuple& tensors, int threads) {
  const auto arrays = pointers_of<Arrays>(tensors);
  py::gil_scoped_release unlocked;
  (kernels.*kEntry)(problem, arrays, threads);
}

float* floats_of(py::handle tensor) {
  return reinterpret_cast<float*>(tensor.attr("data_ptr")().cast<std::uintptr_t>());
}

Index size_of(py::handle tensor, int axis) { return tensor.attr("size")(axis).cast<Index>(); }

// `batch` is one of the two operands, with the samples along its second axis.
WideLayer layer_of(py::handle weights, py::handle batch) {
  return {floats_of(weights), size_of(weights, 0), size_of(weights, 1), size_of(batch, 1)};
}

template <auto kEntry>
void run_wide(const CpuKernels& kernels, py::handle weights, py::handle batch, py::handle out, int threads) {
  const WideLayer layer = layer_of(weights, batch);
  float *from = floats_of(batch), *to = floats_of(out);
  py::gil_scoped_release unlocked;
  (kernels.*kEntry)(layer, from, to, threads);
}

void run_wide_adam(const CpuKernels& kernels, py::handle weights, py::handle grads, py::handle inputs, py::handle mean,
                   py::handle square, float mean_rate, float square_rate, float step_size, float eps, int threads) {
  const WideLayer layer = layer_of(weights, grads);
  const AdamStep step{floats_of(mean), floats_of(square), mean_rate, square_rate, step_size, eps};
  const float *left = floats_of(grads), *right = floats_of(inputs);
  py::gil_scoped_release unlocked;
  kernels.wide_adam(layer, left, right, step, threads);
}

}  // namespace
}  // namespace cvae

PYBIND11_MODULE(_cpu, module) {
  using namespace cvae;
  bind_problem(module);
  py::class_<CpuKernels>(module, "CpuKernels")
      .def("forward", run_on_cpu<Forward, &CpuKernels::forward>)
      .def("backward", run_on_cpu<Backward, &CpuKernels::backward>)
      .def("sweep_forward", run_on_cpu<SweepForward, &CpuKernels::sweep_forward>)
      .def("sweep_backward", run_on_cpu<SweepBackward, &CpuKernels::sweep_backward>)
      .def("wide_forward", run_wide<&CpuKernels::wide_forward>)
      .def("wide_backward", run_wide<&CpuKernels::wide_backward>)
      .def("wide_adam", run_wide_adam);
  module.def("instruction_sets", instruction_sets);
}
