#include <pthread.h>
#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <map>
#include <thread>

#include "cuda_runtime.h"

namespace {

constexpr std::size_t kSharedBytes = 99 << 10;  // as on sm_86

// Of pthread barriers, since ThreadSanitizer misses a write after a read across std::barrier. Two take turns: with one,
// a thread that wakes late would seem to come after all that the others did before their next wait.
struct Barrier {
  pthread_barrier_t turns[2];

  void open(unsigned threads) {
    for (auto& barrier : turns) pthread_barrier_init(&barrier, nullptr, threads);
  }
  void close() {
    for (auto& barrier : turns) pthread_barrier_destroy(&barrier);
  }
  void wait(int turn) { pthread_barrier_wait(&turns[turn]); }
};

Barrier block_barrier, between_blocks, warp_barriers[32];
// Two sets of slots in turn, so that a shuffle needs only one barrier.
unsigned slots[2][1024];
thread_local int turn, block_turn;

// Calls `job` in each of `count` threads. They are kept, since a sanitizer takes long to start one.
void in_threads(unsigned count, const std::function<void(unsigned)>& job) {
  struct Team {
    Barrier barrier;
    const std::function<void(unsigned)>* job;
  };
  static auto& teams = *new std::map<unsigned, Team>;  // its threads outlive the destructors of statics
  const auto [place, is_new] = teams.try_emplace(count);
  Team* team = &place->second;
  if (is_new) team->barrier.open(count + 1);
  for (unsigned t = 0; is_new && t < count; ++t) {
    std::thread([team, t] {
      for (;;) {
        team->barrier.wait(0);
        (*team->job)(t);
        team->barrier.wait(1);
      }
    }).detach();
  }
  team->job = &job;
  team->barrier.wait(0);
  team->barrier.wait(1);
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

void __syncthreads() { block_barrier.wait(block_turn ^= 1); }

unsigned exchange_in_warp(unsigned bits, int source_lane) {
  turn ^= 1;
  slots[turn][threadIdx.x] = bits;
  warp_barriers[threadIdx.x / 32].wait(turn);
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
  block_barrier.open(threads);
  between_blocks.open(threads);
  for (auto& barrier : warp_barriers) barrier.open(32);
  ASAN_POISON_MEMORY_REGION(shared_memory + bytes / 4, kSharedBytes - bytes);
  in_threads(threads, [&](unsigned t) {
    threadIdx.x = t, turn = block_turn = 0;
    for (blockIdx.x = 0; blockIdx.x < config.gridDim.x; ++blockIdx.x) {
      // A block finds garbage in its shared memory. Blocks without any need not take turns.
      if (bytes && t == 0) std::fill_n(shared_memory, bytes / 4, NAN);
      if (bytes) between_blocks.wait(0);
      thread();
      if (bytes) between_blocks.wait(1);
    }
  });
  ASAN_UNPOISON_MEMORY_REGION(shared_memory, kSharedBytes);
  block_barrier.close();
  between_blocks.close();
  for (auto& barrier : warp_barriers) barrier.close();
  return cudaSuccess;
}
