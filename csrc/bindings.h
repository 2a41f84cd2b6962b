// Turns Python's arguments into the kernels' structs. No torch header is included, so one build serves every
// torch version.
#pragma once

#include <pybind11/pybind11.h>

#include <cstring>

#include "math/problem.h"

namespace cvae {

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
