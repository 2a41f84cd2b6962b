#include <pthread.h>
#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <map>
#include <thread>

#include "cuda_runtime.h"

namespace {

constexpr std::size_t kSharedBytes = 99 << 10;  // as on sm_86

// pthread barriers: ThreadSanitizer misses a write after a read across std::barrier.
pthread_barrier_t block_barrier, between_blocks, warp_barriers[32];
// Two sets of slots in turn, so that a shuffle needs only one barrier.
unsigned slots[2][1024];
thread_local int turn;

// Calls `job` in each of `count` threads. They are kept, since a sanitizer takes long to start one.
void in_threads(unsigned count, const std::function<void(unsigned)>& job) {
  struct Team {
    pthread_barrier_t barrier;
    const std::function<void(unsigned)>* job;
  };
  static auto& teams = *new std::map<unsigned, Team>;  // its threads outlive the destructors of statics
  const auto [place, is_new] = teams.try_emplace(count);
  Team* team = &place->second;
  if (is_new) pthread_barrier_init(&team->barrier, nullptr, count + 1);
  for (unsigned t = 0; is_new && t < count; ++t) {
    std::thread([team, t] {
      for (;;) {
        pthread_barrier_wait(&team->barrier);
        (*team->job)(t);
        pthread_barrier_wait(&team->barrier);
      }
    }).detach();
  }
  team->job = &job;
  pthread_barrier_wait(&team->barrier);
  pthread_barrier_wait(&team->barrier);
}

}  // namespace

namespace cvae::cuda {
alignas(64) float shared_memory[kSharedBytes / 4];
}

thread_local dim3 threadIdx, blockIdx;

extern "C" {
__attribute__((visibility("default"))) int shim_launches = 0;
__attribute__((visibility("default"))) void* shim_stream = nullptr;
}

void __syncthreads() { pthread_barrier_wait(&block_barrier); }

unsigned exchange_in_warp(unsigned bits, int source_lane) {
  turn ^= 1;
  slots[turn][threadIdx.x] = bits;
  pthread_barrier_wait(&warp_barriers[threadIdx.x / 32]);
  return slots[turn][threadIdx.x / 32 * 32 + source_lane % 32];
}

std::size_t& shared_bytes_allowed(void* kernel) {
  static std::map<void*, std::size_t> allowed;
  return allowed.try_emplace(kernel, 48 << 10).first->second;
}

cudaError_t run_grid(const cudaLaunchConfig_t& config, void* kernel, const std::function<void()>& thread) {
  using cvae::cuda::shared_memory;
  const unsigned threads = config.blockDim.x;
  const std::size_t bytes = config.dynamicSmemBytes;
  if (!config.gridDim.x || threads > 1024 || bytes > std::min(kSharedBytes, shared_bytes_allowed(kernel)))
    return cudaErrorInvalidValue;
  ++shim_launches, shim_stream = config.stream;
  pthread_barrier_init(&block_barrier, nullptr, threads);
  pthread_barrier_init(&between_blocks, nullptr, threads);
  for (auto& barrier : warp_barriers) pthread_barrier_init(&barrier, nullptr, 32);
  ASAN_POISON_MEMORY_REGION(shared_memory + bytes / 4, kSharedBytes - bytes);
  in_threads(threads, [&](unsigned t) {
    threadIdx.x = t, turn = 0;
    for (blockIdx.x = 0; blockIdx.x < config.gridDim.x; ++blockIdx.x) {
      // A block finds garbage in its shared memory. Blocks without any need not take turns.
      if (bytes && t == 0) std::fill_n(shared_memory, bytes / 4, NAN);
      if (bytes) pthread_barrier_wait(&between_blocks);
      thread();
      if (bytes) pthread_barrier_wait(&between_blocks);
    }
  });
  ASAN_UNPOISON_MEMORY_REGION(shared_memory, kSharedBytes);
  pthread_barrier_destroy(&block_barrier);
  pthread_barrier_destroy(&between_blocks);
  for (auto& barrier : warp_barriers) pthread_barrier_destroy(&barrier);
  return cudaSuccess;
}
