// Enough of CUDA to run the real .cu source on the CPU: one thread for each CUDA thread, and blocks in turn.
// A shuffle also orders its warp's memory accesses, which a real one does not.
#pragma once

#include <cmath>
#include <cstring>
#include <functional>

#define __global__
#define __device__
#define __host__
#define __shared__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};
extern thread_local dim3 threadIdx, blockIdx;

void __syncthreads();
unsigned exchange_in_warp(unsigned bits, int source_lane);

template <class T>
T __shfl_sync(unsigned, T value, int lane) {
  unsigned bits;
  std::memcpy(&bits, &value, sizeof bits);
  bits = exchange_in_warp(bits, lane);
  std::memcpy(&value, &bits, sizeof bits);
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ distance);
}

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue, cudaErrorInvalidDevice };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
using cudaStream_t = struct Stream*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  std::size_t dynamicSmemBytes;
  cudaStream_t stream;
};

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaSetDevice(int device) { return device == 0 ? cudaSuccess : cudaErrorInvalidDevice; }
inline const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorInvalidDevice ? "invalid device ordinal" : "invalid argument";
}

std::size_t& shared_bytes_allowed(void* kernel);
cudaError_t run_grid(const cudaLaunchConfig_t& config, void* kernel, const std::function<void()>& thread);

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int bytes) {
  shared_bytes_allowed(reinterpret_cast<void*>(kernel)) = bytes;
  return cudaSuccess;
}

struct cudaFuncAttributes {};

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel*) {
  return cudaSuccess;
}

template <class Kernel, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, Kernel* kernel, Arguments... arguments) {
  return run_grid(*config, reinterpret_cast<void*>(kernel), [&] { kernel(arguments...); });
}
