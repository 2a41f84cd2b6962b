// 16-bit numbers: converting runs of them, and bfloat16 pairs for the processor's dot product.
#pragma once

#include "moves.h"

namespace cvae::CVAE_ISA {

// A pair is two bfloat16 numbers in the place of one float, so whatever moves floats also moves pairs.
#ifdef __AVX512BF16__
constexpr bool kCompilesPairs = true;

// On AMD's processors the dot product has twice the rate of float32. It has not been measured on others.
inline bool has_pairs() { return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd"); }

CVAE_INLINE Vec<float> add_pair_products(Vec<float> sums, Vec<float> a, Vec<float> b) {
  return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
}

// The 32 numbers in order.
CVAE_INLINE Vec<float> pair_neighbours(Vec<float> first, Vec<float> second) {
  return (Vec<float>)_mm512_cvtne2ps_pbh(second, first);
}

// Each lane of `first` with that of `second`.
CVAE_INLINE Vec<float> pair_lanes(Vec<float> first, Vec<float> second) {
  const IntVec<float> sources = lane_numbers<float>() * 0x10001 + 0x100000;
  return (Vec<float>)_mm512_permutexvar_epi16((__m512i)sources, (__m512i)pair_neighbours(first, second));
}

// Rounds `from`, rows × depth, to pairs along its depth, in `room`. An odd depth is filled up with zeros.
inline View<const float> as_pairs(View<const float> from, Index rows, Index depth, float* room) {
  constexpr int L = kLanes<float>;
  if (from.row_step == 1 && from.column_step != 1) {
    const Index step = row_step_for<float>(rows);
    for (Index k = 0; k < depth; k += 2) {
      const float* first = from.at(0, k);
      for_vectors<float>(rows, [&, to = room + k / 2 * step](Index at, auto lanes) {
        const Vec<float> second = k + 1 < depth ? load(first + from.column_step + at, lanes) : Vec<float>{};
        store(to + at, pair_lanes(load(first + at, lanes), second));
      });
    }
    return {room, 1, step};
  }
  const Index step = row_step_for<float>(ceil_div(depth, 2));
  for (Index row = 0; row < rows; ++row) {
    const float* source = from.at(row, 0);
    float* to = room + row * step;
    Index left = depth;
    for (; left >= 2 * L; left -= 2 * L, source += 2 * L, to += L)
      store(to, pair_neighbours(load(source), load(source + L)));
    if (left > L)
      store(to, pair_neighbours(load(source), load(source + L, int(left - L))));
    else if (left)
      store(to, pair_neighbours(load(source, int(left)), Vec<float>{}));
  }
  return {room, step, 1};
}
#else
constexpr bool kCompilesPairs = false;
inline bool has_pairs() { return false; }
Vec<float> add_pair_products(Vec<float> sums, Vec<float> a, Vec<float> b);
View<const float> as_pairs(View<const float> from, Index rows, Index depth, float* room);
#endif

// The room that `as_pairs` needs, whichever way its matrix lies.
inline Index room_for_pairs(Index rows, Index depth) {
  const Index pairs = ceil_div(depth, 2);
  return greater(rows * row_step_for<float>(pairs), pairs * row_step_for<float>(rows));
}

#ifdef __AVX512F__
CVAE_INLINE __mmask16 mask_of(int lanes) { return (1u << lanes) - 1; }
CVAE_INLINE __mmask16 mask_of(Whole) { return -1; }
#endif

CVAE_OUTLINE inline void widen(float* __restrict to, const std::uint16_t* from, Index count, Dtype dtype) {
#ifdef __AVX512F__
  for_vectors<float>(count, [&](Index at, auto lanes) {
    prefetch(from + at);
    const __m256i bits = _mm256_maskz_loadu_epi16(mask_of(lanes), from + at);
    const auto shifted = (BitVec<float>)_mm512_maskz_cvtepu16_epi32(-1, bits) << 16;
    store(to + at, dtype == Dtype::bfloat16 ? (Vec<float>)shifted : (Vec<float>)_mm512_maskz_cvtph_ps(-1, bits), lanes);
  });
#else
  if (dtype == Dtype::bfloat16)
    for (Index i = 0; i < count; ++i) to[i] = from_bfloat16(from[i]);
  else
    for (Index i = 0; i < count; ++i) to[i] = from_float16(from[i]);
#endif
}

CVAE_OUTLINE inline void narrow(std::uint16_t* to, const float* __restrict from, Index count, Dtype dtype) {
#ifdef __AVX512BF16__
  if (dtype == Dtype::bfloat16 && __builtin_cpu_supports("avx512bf16"))
    return for_vectors<float>(count, [&](Index at, auto lanes) {
      prefetch(to + at);
      _mm256_mask_storeu_epi16(to + at, mask_of(lanes), (__m256i)_mm512_cvtneps_pbh(load(from + at, lanes)));
    });
#endif
  if (dtype == Dtype::bfloat16)
    for (Index i = 0; i < count; ++i) to[i] = to_bfloat16(from[i]);
  else
    for (Index i = 0; i < count; ++i) to[i] = to_float16(from[i]);
}

}  // namespace cvae::CVAE_ISA
