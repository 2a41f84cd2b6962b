// Scratch memory and threads.
#pragma once

#include <exception>
#include <memory>
#include <new>

#ifdef __linux__
#include <sys/mman.h>
#endif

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

inline Arena& thread_arena() {
  // A plain pointer takes one look-up, where an object that has a constructor takes two.
  static thread_local Arena* known = nullptr;
  if (known) return *known;
  static thread_local Arena arena;
  return *(known = &arena);
}

// A block this large comes straight from the system, and faulting it in 4 KB at a time takes longer than filling it.
inline void prefer_huge_pages([[maybe_unused]] const void* memory, [[maybe_unused]] Index bytes) {
#ifdef MADV_HUGEPAGE
  constexpr Index kLeast = Index{32} << 20, kPage = Index{2} << 20;
  if (!memory || bytes < kLeast) return;
  const Index address = reinterpret_cast<std::intptr_t>(memory), first = ceil_div(address, kPage) * kPage;
  madvise(reinterpret_cast<void*>(first), (address + bytes) / kPage * kPage - first, MADV_HUGEPAGE);
#endif
}

// Uninitialised memory for the length of a scope.
class ScratchBytes {
 public:
  explicit ScratchBytes(Index bytes) {
    if (bytes) take(bytes);
  }
  ScratchBytes(const ScratchBytes&) = delete;
  ~ScratchBytes() {
    if (data_) release();
  }

 protected:
  void* data_ = nullptr;

 private:
  CVAE_OUTLINE void take(Index bytes) {
    Arena& arena = thread_arena();
    if (arena.used + bytes > Arena::kBytes) {
      data_ = operator new(bytes, Arena::kAlignment);
      return prefer_huge_pages(data_, bytes);
    }
    arena_ = &arena, data_ = arena.memory + arena.used;
    arena.used += ceil_div(bytes, 64) * 64;
  }

  CVAE_OUTLINE void release() {
    if (!arena_) return operator delete(data_, Arena::kAlignment);
    arena_->used = static_cast<char*>(data_) - arena_->memory;
  }

  Arena* arena_ = nullptr;
};

template <class T>
class Scratch : ScratchBytes {
 public:
  explicit Scratch(Index count) : ScratchBytes(count * sizeof(T)) {}
  operator T*() const { return get(); }
  T* get() const { return data_ ? static_cast<T*>(data_) : &nothing_; }

 private:
  static inline T nothing_;  // a null pointer could not be offset, and means "absent" to the kernels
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
  constexpr double kWorkPerThread = 2.5e5;
  return static_cast<int>(greater(1.0, lesser(work / kWorkPerThread, double(lesser<Index>(pieces, threads)))));
}

inline void run_parts(int parts, void (*call)(void* body, int part), void* body) {
  if (parts == 1) return call(body, 0);
  std::exception_ptr failure;
#pragma omp parallel for num_threads(parts) schedule(static, 1)
  for (int part = 0; part < parts; ++part) {
    try {
      [[maybe_unused]] FlushDenormals flush;
      call(body, part);
    } catch (...) {
#pragma omp critical
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

// Calls body(part) for each part. What a part computes never depends on the thread that runs it.
template <class Body>
void parallel(int parts, Body body) {
  run_parts(parts, [](void* own, int part) { (*static_cast<Body*>(own))(part); }, &body);
}

}  // namespace cvae::CVAE_ISA
