cmake_minimum_required(VERSION 3.24)
project(cvae_fast LANGUAGES CXX)

set(CVAE_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Python COMPONENTS Interpreter Development.Module REQUIRED)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP COMPONENTS CXX)

if(CVAE_SANITIZE)
  add_compile_options(-fsanitize=${CVAE_SANITIZE} -fno-sanitize-recover=all -O1 -g1)
  add_link_options(-fsanitize=${CVAE_SANITIZE})
endif()

pybind11_add_module(_native NO_EXTRAS csrc/bindings.cpp)
target_link_libraries(_native PRIVATE $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)

function(add_cpu_kernels isa)
  add_library(${isa} OBJECT csrc/cpu/kernels.cpp)
  target_compile_definitions(${isa} PRIVATE CVAE_ISA=${isa})
  target_compile_options(${isa} PRIVATE ${ARGN} -ffp-contract=fast -fno-trapping-math -Wall -Wextra -Wno-psabi)
  target_link_libraries(${isa} PRIVATE $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)
  target_link_libraries(_native PRIVATE ${isa})
endfunction()

# Lowest first: of an inline function that several of them emit, the linker keeps the first copy.
add_cpu_kernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_cpu_kernels(avx2 -mavx2 -mfma)
  add_cpu_kernels(avx512 -mavx2 -mfma -mavx512f -mavx512vl -mavx512bw -mavx512dq -mprefer-vector-width=512)
endif()
