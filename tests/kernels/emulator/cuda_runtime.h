// Just enough of CUDA to run the kernels' source on a CPU.
//
// Blocks run one after another. A block's threads are coroutines that give way at each shuffle and
// barrier, and a warp runs as far as it can before the next starts, so a missing barrier shows.
#pragma once

#include <ucontext.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <vector>

#define CUDART_VERSION 13000
#define __global__
#define __device__
#define __grid_constant__
#define __launch_bounds__(threads)
#define __forceinline__ inline
#define __shared__ static

struct dim3 {
  explicit dim3(unsigned x = 1) : x(x) {}
  unsigned x;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration"; }
using cudaStream_t = struct Stream*;
struct cudaLaunchConfig_t {
  dim3 gridDim{1}, blockDim{1};
  cudaStream_t stream;
};

inline dim3 gridDim, blockDim, blockIdx, threadIdx;

namespace emulator {

constexpr unsigned kWarp = 32, kMostThreads = 1024, kStackBytes = 1 << 16;
enum State { kShuffling, kAtBarrier, kEnded };

struct Thread {
  ucontext_t context;
  State state;
  int shuffles;
  double offered[2];  // by the parity of the shuffle, as a lane may run one ahead of the others
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
};

inline std::mutex device;
inline std::vector<Thread> threads(kMostThreads);
inline ucontext_t scheduler;
inline std::function<void()> kernel;

inline void GiveWay(State state) {
  threads[threadIdx.x].state = state;
  swapcontext(&threads[threadIdx.x].context, &scheduler);
}

// Runs a warp to its next barrier or its end. Returns false if only some lanes meet a shuffle.
inline bool RunWarp(unsigned first) {
  for (;;) {
    unsigned shuffling = 0;
    for (unsigned index = first; index < first + kWarp; ++index) {
      threadIdx.x = index;
      if (threads[index].state != kEnded) swapcontext(&scheduler, &threads[index].context);
      shuffling += threads[index].state == kShuffling;
    }
    if (shuffling != kWarp) return shuffling == 0;
  }
}

inline void RunBlock() {
  for (unsigned index = 0; index < blockDim.x; ++index) {
    Thread& thread = threads[index];
    getcontext(&thread.context);
    thread.context.uc_stack = {thread.stack.get(), 0, kStackBytes};
    thread.state = kAtBarrier;
    thread.shuffles = 0;
    makecontext(&thread.context, [] { kernel(), GiveWay(kEnded); }, 0);
  }
  for (unsigned waiting = blockDim.x; waiting;) {
    bool together = true;
    for (unsigned first = 0; first < blockDim.x; first += kWarp) together &= RunWarp(first);
    waiting = 0;
    for (unsigned index = 0; index < blockDim.x; ++index) waiting += threads[index].state != kEnded;
    if (!together || (waiting && waiting != blockDim.x)) {
      throw std::runtime_error("threads diverged at a shuffle or a barrier");
    }
  }
}

}  // namespace emulator

inline void __syncthreads() { emulator::GiveWay(emulator::kAtBarrier); }

inline double __shfl_down_sync(unsigned, double value, unsigned distance) {
  using namespace emulator;
  const unsigned self = threadIdx.x, parity = threads[self].shuffles++ % 2;
  threads[self].offered[parity] = value;
  GiveWay(kShuffling);
  return self % kWarp + distance < kWarp ? threads[self + distance].offered[parity] : value;
}

template <typename... Parameters, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*function)(Parameters...),
                               const Arguments&... arguments) {
  using namespace emulator;
  static_assert((sizeof(Parameters) + ...) <= 32764, "more arguments than a launch can carry");
  const unsigned count = config->blockDim.x;
  if (!config->gridDim.x || !count || count > kMostThreads || count % kWarp) {
    return cudaErrorInvalidConfiguration;
  }
  std::lock_guard lock(device);
  gridDim = config->gridDim;
  blockDim = config->blockDim;
  kernel = [&] { function(arguments...); };
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) RunBlock();
  return cudaSuccess;
}
