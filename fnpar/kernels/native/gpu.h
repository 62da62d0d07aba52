// The kernel on an NVIDIA GPU. These functions only enqueue launches on the stream: they allocate
// no device memory and wait for nothing, so a command buffer may record and replay them.
#pragma once

#include <cuda_runtime.h>

#include "problem.h"

namespace fnpar {

// The columns of a leaf that one block of threads works on.
constexpr int64_t kChunkColumns = 8192;

FNPAR_INLINE int64_t ChunksOf(int64_t size) { return (size + kChunkColumns - 1) / kChunkColumns; }

// Byte offsets into a call's working memory, which begins with the table of leaves.
struct ScratchLayout {
  ScratchLayout(int64_t leaf_count, int64_t row_count, int64_t chunk_count, int64_t group);
  int64_t rows, work, parts, weights, bytes;
};

struct Scratch {
  char* data;
  int64_t bytes;
};

// Both throw if the scratch is too small or a launch fails.
void RunOnGpu(const Problem& problem, Scratch scratch, cudaStream_t stream);
void RunOnGpu(const SolveProblem& problem, Scratch scratch, cudaStream_t stream);

}  // namespace fnpar
