// Scalar maths shared by host and device.
#pragma once

#include <cmath>
#include <cstring>

#include "problem.h"

namespace cvae {

template <class T>
CVAE_HOST_DEVICE T lesser(T a, T b) {
  return a < b ? a : b;
}

template <class T>
CVAE_HOST_DEVICE T greater(T a, T b) {
  return a > b ? a : b;
}

CVAE_HOST_DEVICE Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

template <class To, class From>
CVAE_HOST_DEVICE To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// The 16-bit conversions round to nearest even, and have no branches so that loops over them vectorise.
CVAE_HOST_DEVICE float from_bfloat16(std::uint16_t bits) { return bit_cast<float>(std::uint32_t{bits} << 16); }

CVAE_HOST_DEVICE std::uint16_t to_bfloat16(float value) {
  const auto bits = bit_cast<std::uint32_t>(value);
  return (bits & 0x7fffffff) > 0x7f800000 ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

CVAE_HOST_DEVICE float from_float16(std::uint16_t bits) {
  const std::uint32_t magnitude = bits & 0x7fff;
  const std::uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 224u << 23 : 112u << 23);
  const auto subnormal = bit_cast<std::uint32_t>(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24f);
  return bit_cast<float>((magnitude < 0x400 ? subnormal : normal) | std::uint32_t{bits} >> 15 << 31);
}

CVAE_HOST_DEVICE std::uint16_t to_float16(float value) {
  const auto bits = bit_cast<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7fffffff;
  const std::uint32_t normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // Adding one half leaves the subnormal's rounded bits at the bottom of the mantissa.
  const std::uint32_t subnormal = bit_cast<std::uint32_t>(bit_cast<float>(magnitude) + 0.5f) - (126u << 23);
  const std::uint32_t finite = magnitude < (113u << 23) ? subnormal : lesser(normal, 0x7c00u);
  return (magnitude > 0x7f800000 ? 0x7e00 : finite) | bits >> 31 << 15;
}

// The slope of ELU, from its output. V is a scalar or a vector.
template <class V>
CVAE_HOST_DEVICE V elu_slope(V output) {
  return (output > 0 ? V{} : output) + 1;
}

// Acyclicity, with X = c A∘A and E = (I + X)^(n-1) - I. Every term below is a sum of non-negative numbers,
// so nothing cancels near zero.
//   H = tr((I + E)(I + X)) - n = sum over (i, j) of trace_term(X[i,j], E[j,i], i == j)
//   dH/dA[i,j] = trace_slope(A[i,j], E[j,i], i == j, c n)
// A DAG's paths can outgrow any range. So X and E saturate at a finite ceiling, which a missing edge back
// still multiplies to zero, and only a cycle through a saturated entry makes H infinite.
template <class T>
constexpr T kCeiling = sizeof(T) == 4 ? T(0x1p127) : T(0x1p1023);

template <class T, class V>
CVAE_HOST_DEVICE V saturated(V x) {
  return x > kCeiling<T> ? V{} + kCeiling<T> : x;
}

template <class T, class V, class Mask>
CVAE_HOST_DEVICE V trace_term(V x, V mirrored_excess, Mask diagonal) {
  const V term = x * mirrored_excess + (diagonal ? x + mirrored_excess : V{});
  const V unbounded = x == kCeiling<T> ? V{} + T(INFINITY) : mirrored_excess == kCeiling<T> ? V{} + T(INFINITY) : term;
  return term > 0 ? unbounded : term;
}

template <class V, class Mask, class T>
CVAE_HOST_DEVICE V trace_slope(V a, V mirrored_excess, Mask diagonal, T scale_times_n) {
  return 2 * scale_times_n * (a * (diagonal ? mirrored_excess + 1 : mirrored_excess));
}

}  // namespace cvae
