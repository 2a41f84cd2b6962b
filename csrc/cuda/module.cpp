// The module cvae_fast._cuda.
#include "../bindings.h"
#include "kernels.h"

namespace py = pybind11;

PYBIND11_MODULE(_cuda, module) {
  using namespace cvae;
  bind_problem(module);
  module.def("supports", cuda::supports);
  module.def("fits_on_chip", cuda::fits_on_chip);
  module.def("check_device", cuda::check_device);
  module.def("workspace_size", cuda::workspace_size);
  module.def("forward", [](const Problem& p, const py::tuple& tensors, int device, std::uintptr_t stream) {
    cuda::forward(p, pointers_of<Forward>(tensors), {device, reinterpret_cast<void*>(stream)});
  });
  module.def("backward", [](const Problem& p, const py::tuple& tensors, std::uintptr_t workspace, int device,
                            std::uintptr_t stream) {
    cuda::backward(p, pointers_of<Backward>(tensors), reinterpret_cast<float*>(workspace),
                   {device, reinterpret_cast<void*>(stream)});
  });
}
