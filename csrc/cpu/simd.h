// Vectors as wide as the instruction set that this file is compiled for.
#pragma once

#include <type_traits>
#include <utility>

#include "../math/scalar.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#define CVAE_INLINE inline __attribute__((always_inline))
#define CVAE_OUTLINE __attribute__((noinline))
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

// The same number of as many graphs as a vector has lanes. As the kernels' type T it is a vector of one lane,
// so the code for one graph runs them all in step.
using Bundle = VectorOf<float, kVectorBytes>::type;
template <class T>
constexpr bool kIsBundle = std::is_same_v<T, Bundle>;
template <class T>
constexpr bool kIsDouble = std::is_same_v<T, double>;
template <class T>
using Scalar = std::conditional_t<kIsBundle<T>, float, T>;

template <class T>
using Vec = typename VectorOf<Scalar<T>, kVectorBytes>::type;
template <class T>
using IntVec = Vec<std::conditional_t<kIsDouble<T>, std::int64_t, std::int32_t>>;
template <class T>
using BitVec = Vec<std::conditional_t<kIsDouble<T>, std::uint64_t, std::uint32_t>>;
template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

// Moves a pointer on, and hides from the compiler how. In an unrolled loop it would otherwise keep every one of the
// pointer's values in a variable of its own, on the stack.
template <class T>
CVAE_INLINE void advance(T*& pointer, Index step) {
  pointer += step;
  asm("" : "+r"(pointer));
}

// `count` rounded up to whole vectors.
template <class T>
CVAE_INLINE Index padded(Index count) {
  return (count + kLanes<T> - 1) & -Index{kLanes<T>};
}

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

// Every lane from one number. A Bundle in the caller's memory need not be aligned.
template <class T>
CVAE_INLINE Vec<T> broadcast(const T* from) {
  if constexpr (kIsBundle<T>)
    return load(from);
  else
    return splat(*from);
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

// Each lane's number, divided by a divisor of at most 16.
CVAE_INLINE IntVec<float> lane_quotients(int divisor) { return lane_numbers<float>() * (256 / divisor + 1) >> 8; }

template <class T>
CVAE_INLINE auto is_lane(Index lane) {
  if constexpr (kIsBundle<T>)
    return lane == 0;
  else
    return lane_numbers<T>() == int(lane);
}

#ifdef __AVX512F__
constexpr bool kHasMasks = true;

// The first `count` lanes; the others are zero, and their memory is not touched.
CVAE_INLINE Vec<float> load(const float* from, int count) { return _mm512_maskz_loadu_ps((1u << count) - 1, from); }
CVAE_INLINE Vec<double> load(const double* from, int count) { return _mm512_maskz_loadu_pd((1u << count) - 1, from); }
CVAE_INLINE void store(float* to, Vec<float> v, int count) { _mm512_mask_storeu_ps(to, (1u << count) - 1, v); }
CVAE_INLINE void store(double* to, Vec<double> v, int count) { _mm512_mask_storeu_pd(to, (1u << count) - 1, v); }
#else
constexpr bool kHasMasks = false;

#ifdef __AVX2__
CVAE_INLINE Vec<float> load(const float* from, int count) {
  return _mm256_maskload_ps(from, (__m256i)(lane_numbers<float>() < count));
}
CVAE_INLINE Vec<double> load(const double* from, int count) {
  return _mm256_maskload_pd(from, (__m256i)(lane_numbers<double>() < count));
}
#else
template <class T>
CVAE_OUTLINE Vec<T> load(const T* from, int count) {
  Vec<T> v{};
  CVAE_UNROLL for (int lane = 0; lane < kLanes<T>; ++lane) v[lane] = lane < count ? from[lane] : T{0};
  return v;
}
#endif

// Not vmaskmov: as a store it takes dozens of cycles on AMD processors.
template <class T>
CVAE_OUTLINE void store(T* to, Vec<T> v, int count) {
  if (count == kLanes<T>) return store(to, v);
  T lanes[kLanes<T>];
  store(lanes, v);
  CVAE_UNROLL for (int size = kLanes<T> / 2; size > 0; size /= 2) {
    const int done = count & (kLanes<T> - 2 * size);
    if (count & size) __builtin_memcpy(to + done, lanes + done, size * sizeof(T));
  }
}
#endif

// Without masks a partial store is a call, which this avoids where it can.
template <class T>
CVAE_INLINE void store_often_whole(T* to, Vec<T> v, int count) {
  if (!kHasMasks && count == kLanes<T>) return store(to, v);
  store(to, v, count);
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
  if constexpr (!kIsBundle<T>)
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
  if constexpr (kIsBundle<T>)
    return v;
  else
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

// A NaN in x stays.
template <class V>
CVAE_INLINE V at_least(V lowest, V x) {
  return lowest > x ? lowest : x;
}
template <class V>
CVAE_INLINE V at_most(V highest, V x) {
  return highest < x ? highest : x;
}

// Of the above, GCC makes a comparison and a blend.
#if defined(__AVX512F__)
CVAE_INLINE Vec<float> at_least(Vec<float> lowest, Vec<float> x) { return _mm512_maskz_max_ps(-1, lowest, x); }
CVAE_INLINE Vec<float> at_most(Vec<float> highest, Vec<float> x) { return _mm512_maskz_min_ps(-1, highest, x); }
#elif defined(__AVX2__)
CVAE_INLINE Vec<float> at_least(Vec<float> lowest, Vec<float> x) { return _mm256_max_ps(lowest, x); }
CVAE_INLINE Vec<float> at_most(Vec<float> highest, Vec<float> x) { return _mm256_min_ps(highest, x); }
#endif

}  // namespace cvae::CVAE_ISA
