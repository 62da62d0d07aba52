// Lays out a call's working memory and launches the kernels.
#include <algorithm>
#include <stdexcept>
#include <string>

#include "gpu_kernels.h"

namespace fnpar {
namespace {

// A launch may carry 4 KB of arguments, and since CUDA 12.1, 32 KB.
constexpr int kSmallParcel = 500, kLargeParcel = CUDART_VERSION >= 12010 ? 4000 : kSmallParcel;
constexpr int kDeliveryThreads = 64;

template <typename... Parameters, typename... Arguments>
void Launch(void (*kernel)(Parameters...), int64_t blocks, int threads, cudaStream_t stream,
            const Arguments&... arguments) {
  if (blocks == 0) return;
  if (blocks > INT32_MAX) throw std::invalid_argument("the blocks are too large for one launch");
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(threads);
  config.stream = stream;
  const cudaError_t error = cudaLaunchKernelEx(&config, kernel, arguments...);
  if (error != cudaSuccess) {
    throw std::runtime_error(std::string("a CUDA launch failed: ") + cudaGetErrorString(error));
  }
}

template <int kWords>
void Upload(const std::vector<uint64_t>& words, uint64_t* to, cudaStream_t stream) {
  Parcel<kWords> parcel = {};
  for (size_t at = 0; at < words.size(); at += kWords) {
    const int count = static_cast<int>(std::min<size_t>(kWords, words.size() - at));
    std::copy_n(&words[at], count, parcel.words);
    const int blocks = (count + kDeliveryThreads - 1) / kDeliveryThreads;
    Launch(Deliver<kWords>, blocks, kDeliveryThreads, stream, parcel, count, to + at);
  }
}

void RequireRoom(Scratch scratch, const ScratchLayout& layout) {
  if (scratch.bytes < layout.bytes || reinterpret_cast<uintptr_t>(scratch.data) % 8) {
    throw std::invalid_argument("the scratch result is too small or misaligned");
  }
}

void LaunchGram(const DeviceProblem& problem, int64_t chunks, cudaStream_t stream) {
  const int n = problem.group, panels = (n + 7) / 8;
  const auto kernel = n <= 2   ? GramOfChunks<2, true>
                      : n <= 4 ? GramOfChunks<4, true>
                      : n <= 8 ? GramOfChunks<8, true>
                               : GramOfChunks<8, false>;
  Launch(kernel, chunks * panels * panels, kGramThreads, stream, problem, panels);
}

}  // namespace

ScratchLayout::ScratchLayout(int64_t leaf_count, int64_t row_count, int64_t chunk_count,
                             int64_t group)
    : rows(leaf_count * sizeof(DeviceLeaf)),
      work(rows + row_count * sizeof(char*)),
      parts(work + leaf_count * SolverDoubles(group) * sizeof(double)),
      weights(parts + chunk_count * Entries(group) * sizeof(double)),
      bytes(weights + leaf_count * WeightWords(group) * sizeof(uint32_t)) {}

void RunOnGpu(const Problem& problem, Scratch scratch, cudaStream_t stream) {
  if (problem.leaves.empty()) return;
  std::vector<DeviceLeaf> leaves;
  int64_t chunks = 0;
  for (const Leaf& leaf : problem.leaves) {
    leaves.push_back({leaf, chunks});
    chunks += ChunksOf(leaf.size);
  }
  const int64_t count = leaves.size();
  const ScratchLayout layout(count, problem.rows.size(), chunks, problem.group);
  RequireRoom(scratch, layout);

  std::vector<uint64_t> tables(layout.work / 8);
  memcpy(tables.data(), leaves.data(), layout.rows);
  memcpy(tables.data() + layout.rows / 8, problem.rows.data(), layout.work - layout.rows);
  const auto upload = tables.size() <= kSmallParcel ? Upload<kSmallParcel> : Upload<kLargeParcel>;
  upload(tables, reinterpret_cast<uint64_t*>(scratch.data), stream);

  const DeviceProblem device{reinterpret_cast<const DeviceLeaf*>(scratch.data),
                             reinterpret_cast<const char* const*>(scratch.data + layout.rows),
                             count,
                             problem.group,
                             reinterpret_cast<double*>(scratch.data + layout.parts),
                             reinterpret_cast<double*>(scratch.data + layout.work)};
  uint32_t* solved = reinterpret_cast<uint32_t*>(scratch.data + layout.weights);
  if (!problem.weights) {
    LaunchGram(device, chunks, stream);
    Launch(FinishLeaves, count, kSolveThreads, stream, device, problem.partials, solved);
  }
  if (!problem.partials) {
    const uint32_t* weights = problem.weights ? problem.weights : solved;
    Launch(SumChunks, chunks, kSumThreads, stream, device, weights);
  }
}

void RunOnGpu(const SolveProblem& problem, Scratch scratch, cudaStream_t stream) {
  const ScratchLayout layout(problem.leaves, 0, 0, problem.rows);
  RequireRoom(scratch, layout);
  double* work = reinterpret_cast<double*>(scratch.data + layout.work);
  Launch(SolveLeaves, problem.leaves, kSolveThreads, stream, problem, work);
}

}  // namespace fnpar
