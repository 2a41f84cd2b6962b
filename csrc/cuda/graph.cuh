// What depends on A alone: the inverse, and the acyclicity term.
#pragma once

#include "block.cuh"

namespace cvae::cuda {

// inverse = (I - A^T)^-1 by one warp: Gauss-Jordan elimination with partial pivoting, a row in each lane's
// registers. Rows stay in their lanes, and the final store permutes.
template <int kN>
__device__ __forceinline__ void invert_up_to(float* inverse, const float* A, int n) {
  const int lane = threadIdx.x;
  float row[kN];
  int pivots[kN], own_step = lane < n ? -1 : n;
#pragma unroll
  for (int c = 0; c < kN; ++c) row[c] = lane < n && c < n ? (lane == c) - A[c * n + lane] : 0.f;
#pragma unroll
  for (int step = 0; step < kN; ++step) {
    if (step >= n) break;
    // Magnitudes order as their bits do, NaN included; the lowest five make way for the lane.
    int best = own_step < 0 ? (bit_cast<int>(row[step]) & 0x7fffffe0) | lane : -1;
#pragma unroll
    for (int distance = kN / 2; distance > 0; distance /= 2)
      best = greater(best, __shfl_xor_sync(kWholeWarp, best, distance));
    const int pivot = pivots[step] = best & (kWarp - 1);
    const float factor = row[step], reciprocal = 1 / __shfl_sync(kWholeWarp, factor, pivot);
    row[step] = lane == pivot;
    if (lane == pivot) own_step = step;
#pragma unroll
    for (int c = 0; c < kN; ++c) {
      const float scaled = __shfl_sync(kWholeWarp, row[c], pivot) * reciprocal;
      row[c] = lane == pivot ? scaled : row[c] - factor * scaled;
    }
  }
#pragma unroll
  for (int c = 0; c < kN; ++c)
    if (lane < n && c < n) inverse[own_step * n + pivots[c]] = row[c];
}

__device__ __forceinline__ void invert_in_warp(float* inverse, const float* A, int n) {
  if (n <= 4) return invert_up_to<4>(inverse, A, n);
  if (n <= 8) return invert_up_to<8>(inverse, A, n);
  if (n <= 16) return invert_up_to<16>(inverse, A, n);
  invert_up_to<kLargestN>(inverse, A, n);
}

// I + out = (I + a)(I + b)
__device__ __forceinline__ void compose(float* out, const float* a, const float* b, const Size& n) {
  for_cells(n, n, [&](int i, int j) {
    float total = 0;
    for (int k = 0; k < n; ++k) total += a[i * n + k] * b[k * n + j];
    out[i * n + j] = saturated<float>(total + (a[i * n + j] + b[i * n + j]));
  });
  __syncthreads();
}

// `scratch` holds three matrices.
__device__ __forceinline__ void acyclicity(const Layout& l, const float* A, float* scratch, Array h, float* slope) {
  const Size& n = l.n;
  const int exponent = n - 1;
  const float scale = l.p.scale;
  float *base = scratch, *excess = base + n * n, *spare = excess + n * n;
  for_each(n * n, [&](int at) {
    base[at] = saturated<float>(scale * A[at] * A[at]);
    excess[at] = exponent ? base[at] : 0.f;
  });
  __syncthreads();
  for (int bit = kLargestN / 4; bit > 0; bit /= 2) {
    if (2 * bit > exponent) continue;
    compose(spare, excess, excess, n);
    if (exponent & bit) {
      compose(excess, spare, base, n);
    } else {
      float* const squared = spare;
      spare = excess, excess = squared;
    }
  }
  if (threadIdx.x >= kWarp) return;
  float trace = 0;
  for (int at = threadIdx.x; at < n * n; at += kWarp) {
    const int i = at / n, j = at % n;
    trace += trace_term<float>(base[at], excess[j * n + i], i == j);
    slope[at] = trace_slope(A[at], excess[j * n + i], i == j, scale * n);
  }
  trace = warp_sum(trace);
  if (threadIdx.x == 0) h.set(0, trace);
}

}  // namespace cvae::cuda
