// Vectors as wide as the instruction set that this file is compiled for.
#pragma once

#include <type_traits>
#include <utility>

#include "../math/scalar.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#define CVAE_INLINE inline __attribute__((always_inline))
#define CVAE_UNROLL _Pragma("GCC unroll 32")

namespace cvae::CVAE_ISA {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

template <class T, int kBytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(kBytes)));
};
template <class T>
using Vec = typename VectorOf<T, kVectorBytes>::type;
template <class T>
using IntVec = Vec<std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>>;
template <class T>
using BitVec = Vec<std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>>;
template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T>
CVAE_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};
}

template <class T>
CVAE_INLINE Vec<T> load(const T* from) {
  Vec<T> v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

template <class T>
CVAE_INLINE void store(T* to, Vec<T> v) {
  __builtin_memcpy(to, &v, sizeof v);
}

template <class T, int... kLane>
CVAE_INLINE IntVec<T> lane_numbers(std::integer_sequence<int, kLane...>) {
  return IntVec<T>{kLane...};
}

template <class T>
CVAE_INLINE IntVec<T> lane_numbers() {
  return lane_numbers<T>(std::make_integer_sequence<int, kLanes<T>>{});
}

// The first `count` lanes; the others are zero, and their memory is not touched.
template <class T>
CVAE_INLINE Vec<T> load(const T* from, int count) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4)
    return _mm512_maskz_loadu_ps((1u << count) - 1, from);
  else
    return _mm512_maskz_loadu_pd((1u << count) - 1, from);
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 4)
    return _mm256_maskload_ps(from, (__m256i)(lane_numbers<T>() < count));
  else
    return _mm256_maskload_pd(from, (__m256i)(lane_numbers<T>() < count));
#else
  Vec<T> v{};
  CVAE_UNROLL for (int lane = 0; lane < kLanes<T>; ++lane) v[lane] = lane < count ? from[lane] : T{0};
  return v;
#endif
}

template <class T>
CVAE_INLINE void store(T* to, Vec<T> v, int count) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4)
    _mm512_mask_storeu_ps(to, (1u << count) - 1, v);
  else
    _mm512_mask_storeu_pd(to, (1u << count) - 1, v);
#else
  // Not vmaskmov: as a store it takes dozens of cycles on AMD processors.
  if (count == kLanes<T>) return store(to, v);
  T lanes[kLanes<T>];
  store(lanes, v);
  CVAE_UNROLL for (int size = kLanes<T> / 2; size > 0; size /= 2) {
    const int done = count & (kLanes<T> - 2 * size);
    if (count & size) __builtin_memcpy(to + done, lanes + done, size * sizeof(T));
  }
#endif
}

// A count of lanes that is known at compile time to be all of them.
struct Whole {};
constexpr bool operator<(int, Whole) { return true; }
template <class T>
CVAE_INLINE Vec<T> load(const T* from, Whole) {
  return load(from);
}
template <class T>
CVAE_INLINE void store(T* to, Vec<T> v, Whole) {
  store(to, v);
}

// Calls body(offset, lanes) over 0..count.
template <class T, class Body>
CVAE_INLINE void for_vectors(Index count, Body body) {
  Index at = 0;
  for (; at + kLanes<T> <= count; at += kLanes<T>) body(at, Whole{});
  if (at < count) body(at, static_cast<int>(count - at));
}

// Lane i of the result is lane Pattern::source(i) of a followed by b.
template <class T, class Pattern, int... kLane>
CVAE_INLINE Vec<T> shuffle(Vec<T> a, Vec<T> b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::source(kLane)...);
#else
  return __builtin_shuffle(a, b, IntVec<T>{Pattern::source(kLane)...});
#endif
}

template <class T, class Pattern>
CVAE_INLINE Vec<T> shuffle(Vec<T> a, Vec<T> b) {
  return shuffle<T, Pattern>(a, b, std::make_integer_sequence<int, kLanes<T>>{});
}

#if defined(__AVX2__) && !defined(__clang__)
constexpr bool kCanPermute = true;
#else
constexpr bool kCanPermute = false;
#endif

// Lane i of the result is lane sources[i] of v, modulo their number. It is quick only if kCanPermute.
template <class T>
CVAE_INLINE Vec<T> permute(Vec<T> v, IntVec<T> sources) {
#ifdef __clang__
  Vec<T> result;
  CVAE_UNROLL for (int lane = 0; lane < kLanes<T>; ++lane) result[lane] = v[sources[lane] & (kLanes<T> - 1)];
  return result;
#else
  return __builtin_shuffle(v, sources);
#endif
}

// Each of these patterns is one instruction. A group is the 16 bytes that the cheapest shuffles stay within.
template <class T>
constexpr int kGroup = 16 / sizeof(T);

// In each group: the lower or upper halves of a and b, interleaved.
template <class T, int kUpper>
struct Interleave {
  static constexpr int source(int lane) {
    return lane % 2 * kLanes<T> + lane / kGroup<T> * kGroup<T> + (kUpper * kGroup<T> + lane % kGroup<T>) / 2;
  }
};

// In each group: every second lane of a, and then of b.
template <class T, int kOdd>
struct AlternateLanes {
  static constexpr int source(int lane) {
    const int within = lane % kGroup<T> * 2 + kOdd;
    return within / kGroup<T> * kLanes<T> + lane / kGroup<T> * kGroup<T> + within % kGroup<T>;
  }
};

// Every second group of a, and then of b.
template <class T, int kOdd>
struct AlternateGroups {
  static constexpr int source(int lane) { return (lane / kGroup<T> * 2 + kOdd) * kGroup<T> + lane % kGroup<T>; }
};

// Lane i of the result is the sum of v[i]'s lanes, for i < kCount.
template <class T, int kCount, int kSpan = kLanes<T>>
CVAE_INLINE Vec<T> lane_sums(const Vec<T>* v) {
  if constexpr (kSpan == 1) {
    return v[0];
  } else {
    constexpr int kHalf = kSpan / 2;
    const Vec<T> low = lane_sums<T, (kCount < kHalf ? kCount : kHalf), kHalf>(v);
    Vec<T> high = low;
    if constexpr (kCount > kHalf) high = lane_sums<T, kCount - kHalf, kHalf>(v + kHalf);
    if constexpr (kSpan <= kGroup<T>)
      return shuffle<T, AlternateLanes<T, 0>>(low, high) + shuffle<T, AlternateLanes<T, 1>>(low, high);
    else
      return shuffle<T, AlternateGroups<T, 0>>(low, high) + shuffle<T, AlternateGroups<T, 1>>(low, high);
  }
}

template <class T>
CVAE_INLINE T sum(Vec<T> v) {
  return lane_sums<T, 1>(&v)[0];
}

// Transposes the small squares within groups, and then the groups among themselves.
template <class T>
CVAE_INLINE void transpose(Vec<T> (&rows)[kLanes<T>]) {
  constexpr int L = kLanes<T>, G = kGroup<T>;
  Vec<T> next[L];
  CVAE_UNROLL for (int round = 1; round < G; round *= 2) {
    CVAE_UNROLL for (int pair = 0; pair < L / 2; ++pair) {
      const int first = pair / (G / 2) * G + pair % (G / 2);
      next[2 * pair] = shuffle<T, Interleave<T, 0>>(rows[first], rows[first + G / 2]);
      next[2 * pair + 1] = shuffle<T, Interleave<T, 1>>(rows[first], rows[first + G / 2]);
    }
    CVAE_UNROLL for (int i = 0; i < L; ++i) rows[i] = next[i];
  }
  CVAE_UNROLL for (int round = G; round < L; round *= 2) {
    CVAE_UNROLL for (int pair = 0; pair < L / 2; ++pair) {
      const int first = pair / G * 2 * G + pair % G;
      next[pair] = shuffle<T, AlternateGroups<T, 0>>(rows[first], rows[first + G]);
      next[pair + L / 2] = shuffle<T, AlternateGroups<T, 1>>(rows[first], rows[first + G]);
    }
    CVAE_UNROLL for (int i = 0; i < L; ++i) rows[i] = next[i];
  }
}

constexpr struct InverseFactorials {
  double of[14] = {1};
  constexpr InverseFactorials() {
    for (int k = 1; k < 14; ++k) of[k] = of[k - 1] / k;
  }
} kInverseFactorials;

// expm1(x) = 2^k expm1(r) + (2^k - 1) with x = k ln 2 + r, which keeps its relative accuracy near zero.
template <class T>
CVAE_INLINE Vec<T> elu(Vec<T> x) {
  constexpr bool kSingle = sizeof(T) == 4;
  constexpr int kMantissaBits = kSingle ? 23 : 52, kDegree = kSingle ? 6 : 13;
  // Adding this rounds to an integer, and leaves the biased exponent of 2^k in the lowest bits.
  constexpr T kRounder = kSingle ? 0x1.8p23 + 127 : 0x1.8p52 + 1023;
  const Vec<T> lowest = splat(T{-40});
  const Vec<T> bounded = lowest > x ? lowest : x;
  const Vec<T> rounded = bounded * T(1.4426950408889634) + kRounder;
  // One constant for ln 2 is enough: its error grows with k while the result's sensitivity falls as 2^k.
  const Vec<T> r = bounded - (rounded - kRounder) * T(0.6931471805599453);
  const auto power = (Vec<T>)((BitVec<T>)rounded << kMantissaBits);
  Vec<T> series = splat(T(kInverseFactorials.of[kDegree]));
  CVAE_UNROLL for (int k = kDegree - 1; k >= 1; --k) series = series * r + T(kInverseFactorials.of[k]);
  return x > 0 ? x : power * r * series + (power - 1);
}

}  // namespace cvae::CVAE_ISA
