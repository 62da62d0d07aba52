// The device code. Each launch covers all the leaves of a call.
//
// Every sum has a fixed order: along a thread's columns, down a warp's shuffle tree, over a block's
// warps, then likewise over a leaf's chunks. There are no atomics.
#pragma once

#include "gpu.h"
#include "gpu_packs.h"
#include "solver.h"

namespace fnpar {

constexpr int kWarp = 32;
constexpr int kGramThreads = 128, kSolveThreads = 256, kSumThreads = 256;
constexpr int kSharedRows = 32;  // up to this many rows, the tree is solved in shared memory

struct DeviceLeaf : Leaf {
  int64_t first_chunk;  // the chunks of all leaves are numbered through
};

// What the kernels share. Its pointers lead into the scratch, or to XLA's buffers.
struct DeviceProblem {
  const DeviceLeaf* leaves;
  const char* const* rows;
  int64_t leaf_count;
  int group;
  double* parts;  // [chunks, Entries(group)]
  double* work;   // [leaves, SolverDoubles(group)]
};

// Tables reach the device as launch arguments, which a command buffer records by value. A copy
// from host memory would be replayed from an address that is long gone.
template <int kWords>
struct Parcel {
  uint64_t words[kWords];
};

template <int kWords>
__global__ void Deliver(const __grid_constant__ Parcel<kWords> parcel, int count, uint64_t* to) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < count) to[index] = parcel.words[index];
}

struct Chunk {
  Leaf leaf;
  int64_t leaf_index;
  int64_t offset;  // bytes from the start of the leaf
  int bytes;
};

__device__ inline Chunk FindChunk(const DeviceProblem& problem, int64_t chunk) {
  // The last leaf to start at or before the chunk, which passes over the empty ones.
  int64_t low = 0;
  for (int64_t high = problem.leaf_count; high - low > 1;) {
    const int64_t middle = (low + high) / 2;
    if (problem.leaves[middle].first_chunk <= chunk) {
      low = middle;
    } else {
      high = middle;
    }
  }
  const DeviceLeaf leaf = problem.leaves[low];
  const int64_t begin = (chunk - leaf.first_chunk) * kChunkColumns, left = leaf.size - begin;
  const int columns = static_cast<int>(left < kChunkColumns ? left : kChunkColumns);
  return {leaf, low, begin * Width(leaf.format), columns * Width(leaf.format)};
}

__device__ inline const char* RowOf(const DeviceProblem& problem, const Chunk& chunk, int row) {
  return problem.rows[chunk.leaf.first_row + row] + chunk.leaf.offset + chunk.offset;
}

// The sum is in the warp's first thread.
__device__ inline double WarpSum(double value) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value += __shfl_down_sync(0xffffffff, value, distance);
  }
  return value;
}

// Adds this thread's share of the products of A rows from `top` with B rows from `left`.
// Rows beyond the last read as zeros.
template <Format F, int A, int B, bool kDiagonal>
__device__ __forceinline__ void AddTile(const DeviceProblem& problem, const Chunk& chunk, int top,
                                        int left, double (&sums)[A][B]) {
  constexpr int kRows = kDiagonal ? B : B + A;
  const char* rows[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const int row = i < B ? left + i : top + i - B;
    rows[i] = row < chunk.leaf.rows ? RowOf(problem, chunk, row) : nullptr;
  }
  constexpr int kBytes = Pack<F>::kBytes;
#pragma unroll 1
  for (int at = threadIdx.x * kBytes; at < chunk.bytes; at += kGramThreads * kBytes) {
    Pack<F> packs[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      packs[i] = rows[i] ? Pack<F>::Load(rows[i] + at, chunk.bytes - at) : Pack<F>{};
    }
#pragma unroll
    for (int column = 0; column < Pack<F>::kValues; ++column) {
      double x[kRows];
#pragma unroll
      for (int i = 0; i < kRows; ++i) x[i] = packs[i].Get(column);
#pragma unroll
      for (int i = 0; i < A; ++i) {
#pragma unroll
        for (int j = kDiagonal ? i : 0; j < B; ++j) {
          sums[i][j] = AddProduct<F>(x[kRows - A + i], x[j], sums[i][j]);
        }
      }
    }
  }
}

template <int A, int B, bool kDiagonal>
__device__ __forceinline__ void GramTile(const DeviceProblem& problem, const Chunk& chunk, int top,
                                         int left, double* matrix) {
  double sums[A][B] = {};
  switch (chunk.leaf.format) {
    case kF32: AddTile<kF32, A, B, kDiagonal>(problem, chunk, top, left, sums); break;
    case kBF16: AddTile<kBF16, A, B, kDiagonal>(problem, chunk, top, left, sums); break;
    case kF16: AddTile<kF16, A, B, kDiagonal>(problem, chunk, top, left, sums); break;
    default: AddTile<kF64, A, B, kDiagonal>(problem, chunk, top, left, sums);
  }
  __shared__ double of_warp[kGramThreads / kWarp][A][B];
#pragma unroll
  for (int i = 0; i < A; ++i) {
#pragma unroll
    for (int j = kDiagonal ? i : 0; j < B; ++j) {
      const double sum = WarpSum(sums[i][j]);
      if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp][i][j] = sum;
    }
  }
  __syncthreads();
  const int i = threadIdx.x / B, j = threadIdx.x % B, n = chunk.leaf.rows;
  if (i >= A || top + i > left + j || left + j >= n) return;
  double total = 0;
  for (int warp = 0; warp < kGramThreads / kWarp; ++warp) total += of_warp[warp][i][j];
  matrix[Entry(n, top + i, left + j)] = total;
}

// A block computes one tile of one chunk's matrix. The rows form `panels` panels of R, and panel p
// has a tile on the diagonal and 2p of half the height above it. A chunk's tiles are neighbours in
// the grid, so that they share its rows through the L2 cache.
template <int R, bool kOnePanel>
__global__ void __launch_bounds__(kGramThreads) GramOfChunks(DeviceProblem problem, int panels) {
  const int64_t index = blockIdx.x / (panels * panels);
  const Chunk chunk = FindChunk(problem, index);
  double* matrix = problem.parts + index * Entries(problem.group);
  int panel = 0, tile = blockIdx.x % (panels * panels);
  for (; tile > 2 * panel; ++panel) tile -= 2 * panel + 1;
  if (panel * R >= chunk.leaf.rows) return;
  if (kOnePanel || tile == 2 * panel) {
    GramTile<R, R, true>(problem, chunk, panel * R, panel * R, matrix);
  } else if constexpr (!kOnePanel) {
    GramTile<R / 2, R, false>(problem, chunk, tile * R / 2, panel * R, matrix);
  }
}

// Where the block works on its leaf's matrix: in shared memory if it fits.
__device__ inline double* SolverMemory(double* work, int64_t group) {
  __shared__ double shared[kSharedRows * (kSharedRows + 5) / 2];
  return group <= kSharedRows ? shared : work + blockIdx.x * SolverDoubles(group);
}

// A block adds the matrices of one leaf's chunks. It writes the total to `partials`, or if that is
// null solves it and writes to `weights`.
__global__ void __launch_bounds__(kSolveThreads)
    FinishLeaves(DeviceProblem problem, uint32_t* partials, uint32_t* weights) {
  const DeviceLeaf leaf = problem.leaves[blockIdx.x];
  const int64_t n = leaf.rows, stride = Entries(problem.group), chunks = ChunksOf(leaf.size);
  const double* parts = problem.parts + leaf.first_chunk * stride;
  double* total = SolverMemory(problem.work, problem.group);
  for (int64_t entry = threadIdx.x / kWarp; entry < Entries(n); entry += kSolveThreads / kWarp) {
    double sum = 0;
#pragma unroll 8
    for (int64_t chunk = threadIdx.x % kWarp; chunk < chunks; chunk += kWarp) {
      sum += parts[chunk * stride + entry];
    }
    if (chunks > 1) sum = WarpSum(sum);
    if (threadIdx.x % kWarp == 0) total[entry] = sum;
  }
  __syncthreads();
  if (threadIdx.x != 0) return;
  if (partials) {
    WriteWords(partials + blockIdx.x * PartialWords(n), total, Entries(n), n);
  } else {
    const double* solved = SolveTree(n, total, leaf.counts);
    WriteWords(weights + blockIdx.x * WeightWords(problem.group), solved, n, n);
  }
}

// A block adds one leaf's partial matrices, in order, and solves the total.
__global__ void __launch_bounds__(kSolveThreads) SolveLeaves(SolveProblem problem, double* work) {
  const int64_t n = problem.rows;
  double* total = SolverMemory(work, n);
  for (int64_t entry = threadIdx.x; entry < Entries(n); entry += kSolveThreads) {
    double sum = 0;
#pragma unroll 8
    for (int64_t slice = 0; slice < problem.slices; ++slice) {
      const int64_t partial = slice * problem.leaves + blockIdx.x;
      sum += ReadPartial(problem.partials + partial * PartialWords(n), n, entry);
    }
    total[entry] = sum;
  }
  __syncthreads();
  if (threadIdx.x != 0) return;
  const float* counts = problem.counts ? problem.counts + blockIdx.x * n : nullptr;
  WriteWords(problem.weights + blockIdx.x * WeightWords(n), SolveTree(n, total, counts), n, n);
}

// A thread reads its columns of every row before it writes them, so the result may be a row.
template <Format F>
__device__ __forceinline__ void SumChunk(const DeviceProblem& problem, const Chunk& chunk,
                                         const uint32_t* weights) {
  constexpr int kBytes = Pack<F>::kBytes, kValues = Pack<F>::kValues;
  constexpr int kInFlight = 4;  // loads issued before the first is needed
  const int n = chunk.leaf.rows;
  const bool finite = IsFinite(ReadWords(weights, 0));
#pragma unroll 1
  for (int at = threadIdx.x * kBytes; at < chunk.bytes; at += kSumThreads * kBytes) {
    double sums[kValues];
#pragma unroll
    for (int i = 0; i < kValues; ++i) sums[i] = -0.0;  // changes no sum, not even a zero's sign
#pragma unroll 1
    for (int first = 0; first < n; first += kInFlight) {
      Pack<F> packs[kInFlight] = {};
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        if (first + k >= n) continue;
        packs[k] = Pack<F>::Load(RowOf(problem, chunk, first + k) + at, chunk.bytes - at);
      }
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        if (first + k >= n) continue;
        const double weight = WeightFor(F, ReadWords(weights, first + k));
#pragma unroll
        for (int i = 0; i < kValues; ++i) sums[i] = AddProduct<F>(weight, packs[k].Get(i), sums[i]);
      }
    }
    Pack<F> result{};
#pragma unroll
    for (int i = 0; i < kValues; ++i) result.Set(i, finite ? sums[i] : QuietNan());
    result.Store(chunk.leaf.result + chunk.offset + at, chunk.bytes - at);
  }
}

// Goes through the chunks backwards, to begin with those that the first pass left in L2.
__global__ void __launch_bounds__(kSumThreads)
    SumChunks(DeviceProblem problem, const uint32_t* weights) {
  const Chunk chunk = FindChunk(problem, gridDim.x - 1 - blockIdx.x);
  weights += chunk.leaf_index * WeightWords(problem.group);
  switch (chunk.leaf.format) {
    case kF32: return SumChunk<kF32>(problem, chunk, weights);
    case kBF16: return SumChunk<kBF16>(problem, chunk, weights);
    case kF16: return SumChunk<kF16>(problem, chunk, weights);
    default: return SumChunk<kF64>(problem, chunk, weights);
  }
}

}  // namespace fnpar
