// What one thread block works with: its arrays, its shared memory and its loops.
#pragma once

#include <cuda_runtime.h>

#include "../math/scalar.h"
#include "kernels.h"

namespace cvae::cuda {

constexpr int kWarp = 32, kThreads = 128;
constexpr int kBlocksPerMultiprocessor = 4;  // which leaves a thread 128 registers
constexpr unsigned kWholeWarp = 0xffffffff;
// A thread keeps this many samples' sums in registers, to use each weight that it loads this many times.
constexpr int kSamplesPerThread = 4;
constexpr int kLoadsInFlight = 8;  // that a thread issues before it uses the first
constexpr int kSectorBytes = 32;

extern __shared__ float shared_memory[];

// A size that is often divided by. The device has no division, and its stand-in takes longer than most loops' bodies.
struct Size {
  int value;
  std::uint64_t reciprocal;  // exact while the dividend is under 2^24, and its product with the size under 2^40

  Size(Index size = 0) : value(size), reciprocal(size ? ceil_div(Index{1} << 40, size) : 0) {}
  __host__ __device__ operator int() const { return value; }
  friend __device__ __forceinline__ int operator/(int at, const Size& size) {
    return static_cast<unsigned>(at) * size.reciprocal >> 40;
  }
  friend __device__ __forceinline__ int operator%(int at, const Size& size) { return at - at / size * size.value; }
};

// Numbers of one type, read as float32.
template <Dtype kDtype>
struct Typed {
  const void* data;

  __device__ __forceinline__ float operator[](int at) const {
    if constexpr (kDtype == Dtype::float32) return static_cast<const float*>(data)[at];
    const std::uint16_t bits = static_cast<const std::uint16_t*>(data)[at];
    return kDtype == Dtype::bfloat16 ? from_bfloat16(bits) : from_float16(bits);
  }
};

// One graph's share of one of the caller's arrays.
struct Array {
  void* data;
  Dtype dtype;

  // Calls `body` with the Typed numbers. A test of the dtype at each load would make it wait for the one before.
  template <class Body>
  __device__ __forceinline__ void typed(Body body) const {
    if (dtype == Dtype::float32)
      body(Typed<Dtype::float32>{data});
    else if (dtype == Dtype::bfloat16)
      body(Typed<Dtype::bfloat16>{data});
    else
      body(Typed<Dtype::float16>{data});
  }

  // Shares `size` places among the block's threads, and gives emit(at, its number), or zero from `count` on.
  template <class Emit>
  __device__ __forceinline__ void read(int size, int count, Emit emit) const {
#pragma unroll 1
    for (int first = threadIdx.x; first < size; first += kLoadsInFlight * kThreads) {
      float values[kLoadsInFlight];
      typed([&](auto numbers) {
#pragma unroll
        for (int k = 0; k < kLoadsInFlight; ++k)
          values[k] = first + k * kThreads < count ? numbers[first + k * kThreads] : 0.f;
      });
#pragma unroll
      for (int k = 0; k < kLoadsInFlight; ++k)
        if (first + k * kThreads < size) emit(first + k * kThreads, values[k]);
    }
  }

  // Starts the first `count` numbers on their way to the cache, so that several arrays' reads wait only once.
  __device__ __forceinline__ void prefetch([[maybe_unused]] int count) const {
#ifdef __CUDA_ARCH__
    const int at = threadIdx.x * kSectorBytes;
    if (data && at < count * (dtype == Dtype::float32 ? 4 : 2))
      asm volatile("prefetch.global.L1 [%0];" ::"l"(__cvta_generic_to_global(static_cast<char*>(data) + at)));
#endif
  }

  __device__ __forceinline__ void copy_to(float* to, int size) const {
    read(size, size, [&](int at, float value) { to[at] = value; });
  }

  __device__ void set(int at, float value) const {
    if (dtype == Dtype::float32)
      static_cast<float*>(data)[at] = value;
    else
      static_cast<std::uint16_t*>(data)[at] = dtype == Dtype::bfloat16 ? to_bfloat16(value) : to_float16(value);
  }
};

// A problem's sizes as the device wants them, and how it is cut up. Offsets into shared memory are in floats.
struct Layout {
  Problem p;
  Size n, d, hidden, d_out;
  Size width, units, outputs;  // of all the concepts: n times each of the last three
  int inputs;                  // for each concept
  Size tile;                   // samples that a block holds at once: a multiple of kSamplesPerThread
  int parts;                   // blocks that share each graph's batch
  // A sample's row in shared memory has an odd length, so that neighbouring samples use different banks.
  int z_row, hidden_row, y_row;
  int A, inverse, grad_A, z, other_z, grad_z, activations, grad_pre, grad_y, shared_floats;
  bool staged;  // whether the weights are in shared memory too, with rows of w1 at an odd distance
  int w1_row, w1, b1, w2, b2;

  __device__ Array slice(const void* data, Index graph, Index size) const {
    return {static_cast<char*>(const_cast<void*>(data)) + graph * size * (p.dtype == Dtype::float32 ? 4 : 2), p.dtype};
  }
  // The samples from `first` on, of an array [G,B,n,width].
  __device__ Array samples(const void* data, Index graph, Index first, int width) const {
    return slice(data, graph * p.batch + first, n * width);
  }
};

// Where each gradient starts among one part's sums.
struct SumOffsets {
  int w1, b1, w2, b2, total;

  __host__ __device__ explicit SumOffsets(const Layout& l)
      : w1(l.n * l.n),
        b1(w1 + l.n * l.inputs * l.hidden),
        w2(b1 + l.n * l.hidden),
        b2(w2 + l.n * l.hidden * l.d_out),
        total(b2 + l.n * l.d_out) {}
};

template <class Body>
__device__ __forceinline__ void for_each(int count, Body body) {
  for (int at = threadIdx.x; at < count; at += kThreads) body(at);
}

// Shares the cells of a rows × columns table among the block's threads, neighbours along a row.
template <class Body>
__device__ __forceinline__ void for_cells(int rows, const Size& columns, Body body) {
  for_each(rows * columns, [&](int cell) { body(cell / columns, cell % columns); });
}

__device__ __forceinline__ float warp_sum(float value) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(kWholeWarp, value, distance);
  return value;
}

__device__ __forceinline__ void prefetch_first_tile(const Layout& l, const void* data, Index graph, int part,
                                                    int width) {
  const Index first = Index{part} * l.tile;
  l.samples(data, graph, first, width).prefetch(lesser<Index>(l.tile, l.p.batch - first) * l.n * width);
}

// Copies `count` samples into a tile, and fills the rest of it with zeros.
__device__ __forceinline__ void load_tile(const Layout& l, float* tile, int row, Array from, int count,
                                          const Size& width) {
  from.read(l.tile * width, count * width, [&](int at, float value) { tile[at / width * row + at % width] = value; });
}

// Gives emit(t, i·d + k, Σ_j matrix[i·row_step + j·column_step] · tile[t, j, k]).
template <class Emit>
__device__ __forceinline__ void along_concepts(const Layout& l, const float* matrix, int row_step, int column_step,
                                               const float* tile, Emit emit) {
  for_cells(l.tile, l.width, [&](int t, int at) {
    const float *row = matrix + at / l.d * row_step, *column = tile + t * l.z_row + at % l.d;
    float total = 0;
    for (int j = 0; j < l.n; ++j) total += row[j * column_step] * column[j * l.d];
    emit(t, at, total);
  });
}

// sums[j, i] += Σ_{t,k} left[t, j, k] · right[t, i, k]
__device__ __forceinline__ void add_outer(const Layout& l, float* sums, const float* left, const float* right,
                                          int count) {
  for_cells(l.n, l.n, [&](int j, int i) {
    float total = 0;
    for (int t = 0; t < count; ++t)
      for (int k = 0; k < l.d; ++k) total += left[t * l.z_row + j * l.d + k] * right[t * l.z_row + i * l.d + k];
    sums[j * l.n + i] += total;
  });
}

}  // namespace cvae::cuda
