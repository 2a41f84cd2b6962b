cmake_minimum_required(VERSION 3.24)
project(cvae_fast LANGUAGES CXX)

set(CVAE_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")
option(CVAE_CUDA "Build the CUDA kernels if there is a working nvcc" ON)
option(CVAE_AVX512 "Build the CPU kernels for AVX-512 too" ON)
set(CVAE_CUDA_SHIM "" CACHE PATH "A folder with a stand-in cuda_runtime.h, to run the CUDA source on the CPU")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Python COMPONENTS Interpreter Development.Module REQUIRED)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP COMPONENTS CXX)

if(CVAE_SANITIZE)
  add_compile_options(-fsanitize=${CVAE_SANITIZE} -fno-sanitize-recover=all -O1 -g1)
  add_link_options(-fsanitize=${CVAE_SANITIZE})
  # Optimising pybind11 with its checks takes longer than all the calls that the tests make.
  set_source_files_properties(csrc/cpu/module.cpp csrc/cuda/module.cpp PROPERTIES COMPILE_OPTIONS -O0)
endif()

pybind11_add_module(_cpu NO_EXTRAS csrc/cpu/module.cpp)
target_link_libraries(_cpu PRIVATE $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)

function(add_cpu_kernels isa)
  add_library(${isa} OBJECT csrc/cpu/kernels.cpp)
  target_compile_definitions(${isa} PRIVATE CVAE_ISA=${isa})
  target_compile_options(${isa} PRIVATE ${ARGN} -ffp-contract=fast -fno-trapping-math -fno-math-errno -Wall -Wextra -Wno-psabi)
  # Otherwise GCC undoes the interleaving in elu.h.
  target_compile_options(${isa} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-tree-ter>)
  target_link_libraries(${isa} PRIVATE $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)
  target_link_libraries(_cpu PRIVATE ${isa})
endfunction()

# Lowest first: of an inline function that several of them emit, the linker keeps the first copy.
add_cpu_kernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_cpu_kernels(avx2 -mavx2 -mfma)
  if(CVAE_AVX512)
    # The kernels use bfloat16 instructions only where they find them at run time.
    include(CheckCXXCompilerFlag)
    check_cxx_compiler_flag(-mavx512bf16 HAS_BF16)
    add_cpu_kernels(avx512 $<$<BOOL:${HAS_BF16}>:-mavx512bf16> -mavx2 -mfma -mavx512f -mavx512vl -mavx512bw -mavx512dq -mprefer-vector-width=512)
    target_compile_definitions(_cpu PRIVATE CVAE_AVX512)
  endif()
endif()

if(CVAE_CUDA_SHIM)
  pybind11_add_module(_cuda NO_EXTRAS csrc/cuda/module.cpp csrc/cuda/kernels.cu ${CVAE_CUDA_SHIM}/shim.cpp)
  set_source_files_properties(csrc/cuda/kernels.cu PROPERTIES LANGUAGE CXX)
  target_include_directories(_cuda PRIVATE ${CVAE_CUDA_SHIM})
elseif(CVAE_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    enable_language(CUDA)
  endif()
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.0)
    # The last architecture also gets PTX, which newer cards compile when they load it.
    set(architectures 75-real 80-real 90)
    if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
      set(architectures 75-real 80-real 90-real 100)
    endif()
    pybind11_add_module(_cuda NO_EXTRAS csrc/cuda/module.cpp csrc/cuda/kernels.cu)
    # A private, static runtime: the module imports without a driver, and cannot clash with torch's.
    set_target_properties(_cuda PROPERTIES
      CUDA_ARCHITECTURES "${architectures}" CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static)
    target_compile_options(_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-lineinfo>)
    target_link_options(_cuda PRIVATE -Wl,--exclude-libs,ALL)
  endif()
endif()
