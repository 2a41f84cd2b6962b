// The module cvae_fast._cpu.
#include "../bindings.h"
#include "kernels.h"

namespace py = pybind11;

namespace cvae {
namespace {

// What this processor can run, best first.
py::list instruction_sets() {
  py::list sets;
#ifdef __x86_64__
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifdef CVAE_AVX512
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                          __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
  if (has_avx2 && has_avx512) sets.append(py::make_tuple("avx512", avx512::kernels));
#endif
  if (has_avx2) sets.append(py::make_tuple("avx2", avx2::kernels));
#endif
  sets.append(py::make_tuple("baseline", baseline::kernels));
  return sets;
}

// A kernel for one problem, as a plain C function of the tensors: pybind11's dispatch takes as long as a small kernel.
template <class Arrays, auto kEntry>
struct BoundKernel {
  CpuKernels kernels;
  Problem problem;
  py::object count_threads;

  static PyObject* call(PyObject* capsule, PyObject* tensors) try {
    const auto& self = *static_cast<BoundKernel*>(PyCapsule_GetPointer(capsule, nullptr));
    const auto arrays = pointers_of<Arrays>(py::reinterpret_borrow<py::object>(tensors));
    const int threads = self.count_threads().template cast<int>();
    {
      py::gil_scoped_release unlocked;
      (self.kernels.*kEntry)(self.problem, arrays, threads);
    }
    Py_RETURN_NONE;
  } catch (py::error_already_set& error) {
    return error.restore(), nullptr;
  } catch (const py::builtin_exception& error) {
    return error.set_error(), nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }

  static py::object bind(const CpuKernels& kernels, const Problem& problem, py::object count_threads) {
    static PyMethodDef method{"kernel", call, METH_O, nullptr};
    const py::capsule self(new BoundKernel{kernels, problem, count_threads},
                           [](void* own) { delete static_cast<BoundKernel*>(own); });
    return py::reinterpret_steal<py::object>(PyCFunction_New(&method, self.ptr()));
  }
};

float* floats_of(py::handle tensor) {
  return reinterpret_cast<float*>(tensor.attr("data_ptr")().cast<std::uintptr_t>());
}

Index size_of(py::handle tensor, int axis) { return tensor.attr("size")(axis).cast<Index>(); }

// `batch` is one of the two operands, with the samples along its second axis.
WideLayer layer_of(py::handle weights, py::handle batch) {
  return {floats_of(weights), size_of(weights, 0), size_of(weights, 1), size_of(batch, 1)};
}

void run_wide_transpose(const CpuKernels& kernels, py::handle matrix, py::handle out, int threads) {
  float *from = floats_of(matrix), *to = floats_of(out);
  const Index rows = size_of(matrix, 0), columns = size_of(matrix, 1);
  py::gil_scoped_release unlocked;
  kernels.wide_transpose(to, from, rows, columns, threads);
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
  py::class_<CpuKernels>(module, "CpuKernels", py::module_local())
      .def("forward", BoundKernel<Forward, &CpuKernels::forward>::bind)
      .def("backward", BoundKernel<Backward, &CpuKernels::backward>::bind)
      .def("sweep_forward", BoundKernel<SweepForward, &CpuKernels::sweep_forward>::bind)
      .def("sweep_backward", BoundKernel<SweepBackward, &CpuKernels::sweep_backward>::bind)
      .def("wide_transpose", run_wide_transpose)
      .def("wide_forward", run_wide<&CpuKernels::wide_forward>)
      .def("wide_backward", run_wide<&CpuKernels::wide_backward>)
      .def("wide_adam", run_wide_adam);
  module.def("instruction_sets", instruction_sets);
}
