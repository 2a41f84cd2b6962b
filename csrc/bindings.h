// Turns Python's arguments into the kernels' structs. No torch header is included, so one build serves every
// torch version.
#pragma once

#include <pybind11/pybind11.h>

#include <cstring>
#include <map>
#include <string>

#include "math/problem.h"

namespace cvae {

inline void bind_problem(pybind11::module_& module) {
  const auto make = [](bool solve, bool mix, bool acyclicity, Index graphs, Index batch, Index n, Index d, Index hidden,
                       Index d_out, bool paired, double scale, Index multiprocessors, Index shared_bytes,
                       bool keeps_hidden, const std::string& dtype) {
    static const std::map<std::string, Dtype> dtypes{{"torch.float32", Dtype::float32},
                                                     {"torch.float64", Dtype::float64},
                                                     {"torch.bfloat16", Dtype::bfloat16},
                                                     {"torch.float16", Dtype::float16}};
    return Problem{solve,  mix,          acyclicity,       graphs, batch,           n,           d, hidden, d_out,
                   paired, keeps_hidden, dtypes.at(dtype), scale,  multiprocessors, shared_bytes};
  };
  pybind11::class_<Problem>(module, "Problem", pybind11::module_local()).def(pybind11::init(make));
}

// Fills Forward or Backward from tensors in the order of its fields. None is a null pointer.
template <class Arrays>
Arrays pointers_of(const pybind11::tuple& tensors) {
  constexpr std::size_t kCount = sizeof(Arrays) / sizeof(void*);
  if (tensors.size() != kCount) throw pybind11::type_error("wrong number of tensors for this kernel");
  static PyObject* const data_ptr = PyUnicode_InternFromString("data_ptr");
  void* pointers[kCount] = {};
  for (std::size_t i = 0; i < kCount; ++i) {
    PyObject* tensor = PyTuple_GET_ITEM(tensors.ptr(), i);
    if (tensor == Py_None) continue;
    const auto address = pybind11::reinterpret_steal<pybind11::object>(PyObject_CallMethodNoArgs(tensor, data_ptr));
    if (!address) throw pybind11::error_already_set();
    pointers[i] = PyLong_AsVoidPtr(address.ptr());
  }
  Arrays arrays;
  std::memcpy(&arrays, pointers, sizeof arrays);
  return arrays;
}

}  // namespace cvae
