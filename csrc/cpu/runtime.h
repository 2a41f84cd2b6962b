// Scratch memory and threads.
#pragma once

#include <exception>
#include <memory>
#include <new>

#include "simd.h"

namespace cvae::CVAE_ISA {

// Small scratch comes from a stack that each thread keeps: malloc would cost more than a small kernel.
struct Arena {
#ifdef __SANITIZE_ADDRESS__
  static constexpr Index kBytes = 0;  // an allocation for each buffer, so that overruns are seen
#else
  static constexpr Index kBytes = Index{8} << 20;
#endif
  static constexpr std::align_val_t kAlignment{64};
  char* memory = static_cast<char*>(operator new(kBytes, kAlignment));
  Index used = 0;
  ~Arena() { operator delete(memory, kAlignment); }
};

inline thread_local Arena thread_arena;

// Uninitialised memory for the length of a scope.
template <class T>
class Scratch {
 public:
  explicit Scratch(Index count) : arena_(thread_arena), mark_(arena_.used) {
    const Index bytes = count * sizeof(T);
    on_heap_ = mark_ + bytes > Arena::kBytes;
    data_ = static_cast<T*>(on_heap_ ? operator new(bytes, Arena::kAlignment) : arena_.memory + mark_);
    if (!on_heap_) arena_.used += ceil_div(bytes, 64) * 64;
  }
  Scratch(const Scratch&) = delete;
  ~Scratch() {
    if (on_heap_) operator delete(data_, Arena::kAlignment);
    arena_.used = mark_;
  }
  operator T*() const { return data_; }
  T* get() const { return data_; }

 private:
  Arena& arena_;
  Index mark_;
  T* data_;
  bool on_heap_;
};

// The powers of a nearly acyclic A are full of denormals, which are many times slower.
class FlushDenormals {
#ifdef __x86_64__
 public:
  FlushDenormals() { _mm_setcsr(callers_ | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  ~FlushDenormals() { _mm_setcsr(callers_); }

 private:
  unsigned callers_ = _mm_getcsr();
#endif
};

struct Range {
  Index begin, end;
  Index size() const { return end - begin; }
};

// The part-th of `parts` near-equal pieces of 0..count, cut at multiples of `grain`.
inline Range piece(Index count, int part, int parts, Index grain = 1) {
  if (parts == 1) return {0, count};
  const Index grains = ceil_div(count, grain);
  return {lesser(count, grains * part / parts * grain), lesser(count, grains * (part + 1) / parts * grain)};
}

// How many threads repay their start-up, for `work` multiply-adds that split into at most `pieces`.
inline int threads_for(double work, Index pieces, int threads) {
  constexpr double kWorkPerThread = 3e5;
  return static_cast<int>(greater(1.0, lesser(work / kWorkPerThread, double(lesser<Index>(pieces, threads)))));
}

// Calls body(part) for each part. What a part computes never depends on the thread that runs it.
template <class Body>
void parallel(int parts, Body body) {
  if (parts == 1) return body(0);
  std::exception_ptr failure;
#pragma omp parallel for num_threads(parts) schedule(static, 1)
  for (int part = 0; part < parts; ++part) {
    try {
      [[maybe_unused]] FlushDenormals flush;
      body(part);
    } catch (...) {
#pragma omp critical
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace cvae::CVAE_ISA
