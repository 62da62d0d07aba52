// Cuts a problem into tasks for a team of threads.
//
// A leaf's Gram matrix is the sum, in order, of the matrices of its chunks, whose length depends
// only on the number of rows. A leaf's second pass follows its first at once, and runs backwards,
// to find as much as possible of the leaf still in cache.
#include "cpu.h"

#include <algorithm>

#include "solver.h"

#ifdef FNPAR_X86
#include <cpuid.h>
#endif

namespace fnpar {
namespace {

constexpr int64_t kTaskValues = 1 << 17;
constexpr int64_t kTasksPerWorker = 2;  // fewer do not repay waking a thread

int64_t ChunkColumns(int rows) { return std::max<int64_t>(kTaskValues / rows / 1024 * 1024, 8192); }

int64_t Chunks(const Leaf& leaf) {
  return (leaf.size + ChunkColumns(leaf.rows) - 1) / ChunkColumns(leaf.rows);
}

int Workers(const Pool& pool, int64_t tasks) {
  return std::clamp<int64_t>(tasks / kTasksPerWorker, 1, pool.workers);
}

// Uninitialized arrays, one for each worker, that share no cache line.
template <typename T>
class PerWorker {
 public:
  PerWorker(int workers, int64_t count)
      : lines_(count * sizeof(T) / sizeof(Line) + 1), memory_(new Line[workers * lines_]) {}
  T* operator[](int worker) const { return reinterpret_cast<T*>(&memory_[worker * lines_]); }

 private:
  struct alignas(128) Line {
    char bytes[128];
  };
  int64_t lines_;
  std::unique_ptr<Line[]> memory_;
};

template <Format F>
void FillWithNan(char* result, int64_t count) {
  for (int64_t i = 0; i < count; ++i) StoreOne<F>(result + i * Width(F), QuietNan());
}

struct Task {
  enum Kind { kWholeLeaves, kGramChunk, kSumChunk } kind;
  int64_t leaf;
  int64_t index;  // of the chunk, or of the leaf after the last
  int64_t split;  // for a chunk, its leaf's place among the split ones
};

// A leaf of several chunks, which threads share.
struct SplitLeaf {
  int64_t work;  // where its solver's doubles begin; its chunks' matrices follow them
  std::atomic<int64_t> chunks_left{0};
  std::atomic<const double*> weights{nullptr};
};

class Job {
 public:
  Job(const Problem& problem, const VectorPath& path, const Pool& pool)
      : problem_(problem),
        path_(path),
        pool_(pool),
        tasks_(Plan(problem)),
        workers_(Workers(pool, tasks_.size())),
        rows_(workers_, problem.group),
        tails_(workers_, int64_t{problem.group} * kMostLanes),
        lanes_(workers_, Entries(problem.group) * kMostLanes),
        work_(workers_, SolverDoubles(problem.group)),
        weights_(workers_, problem.group),
        splits_(tasks_.empty() ? 0 : tasks_.back().split + 1) {
    int64_t doubles = 0;
    for (const Task& task : tasks_) {
      if (task.kind != Task::kGramChunk || task.index != 0) continue;
      const Leaf& leaf = problem.leaves[task.leaf];
      splits_[task.split].work = doubles;
      splits_[task.split].chunks_left = Chunks(leaf);
      doubles += SolverDoubles(leaf.rows) + Chunks(leaf) * Entries(leaf.rows);
    }
    split_work_.reset(new double[doubles]);
  }

  void Run() {
    team_->Run(pool_, workers_, tasks_.size(),
               [this](int64_t index, int worker) { Do(tasks_[index], worker); });
  }

 private:
  static std::vector<Task> Plan(const Problem& problem) {
    std::vector<Task> tasks;
    int64_t splits = 0, batch = kTaskValues;
    for (int64_t i = 0; i < static_cast<int64_t>(problem.leaves.size()); ++i) {
      const Leaf& leaf = problem.leaves[i];
      const int64_t chunks = Chunks(leaf);
      if (chunks <= 1) {
        if (batch >= kTaskValues) tasks.push_back({Task::kWholeLeaves, i, i, splits}), batch = 0;
        ++tasks.back().index;
        // Even an empty leaf has a matrix to clear and to solve.
        batch += leaf.size * leaf.rows + 64 * Entries(leaf.rows);
        continue;
      }
      for (int64_t chunk = 0; chunk < chunks && !problem.weights; ++chunk) {
        tasks.push_back({Task::kGramChunk, i, chunk, splits});
      }
      for (int64_t chunk = chunks - 1; chunk >= 0 && !problem.partials; --chunk) {
        tasks.push_back({Task::kSumChunk, i, chunk, splits});
      }
      ++splits;
      batch = kTaskValues;
    }
    return tasks;
  }

  void Do(const Task& task, int worker) {
    if (task.kind == Task::kWholeLeaves) {
      for (int64_t leaf = task.leaf; leaf < task.index; ++leaf) {
        const double* weights = nullptr;
        if (!problem_.weights) {
          Gram(problem_.leaves[leaf], 0, work_[worker], worker);
          weights = Finish(leaf, work_[worker]);
        }
        if (!problem_.partials) Sum(leaf, 0, weights, worker);
      }
      return;
    }
    SplitLeaf& split = splits_[task.split];
    if (task.kind == Task::kSumChunk) {
      if (!problem_.weights) team_->Await([&] { return split.weights != nullptr; });
      return Sum(task.leaf, task.index, split.weights, worker);
    }
    const Leaf& leaf = problem_.leaves[task.leaf];
    const int64_t entries = Entries(leaf.rows);
    double *total = &split_work_[split.work], *parts = total + SolverDoubles(leaf.rows);
    Gram(leaf, task.index, parts + task.index * entries, worker);
    if (--split.chunks_left) return;
    std::fill_n(total, entries, 0.0);
    for (int64_t chunk = 0, chunks = Chunks(leaf); chunk < chunks; ++chunk) {
      for (int64_t entry = 0; entry < entries; ++entry) total[entry] += *parts++;
    }
    split.weights = Finish(task.leaf, total);
  }

  // Hands out a leaf's finished matrix, or solves it and returns the weights.
  const double* Finish(int64_t leaf, double* work) const {
    const int n = problem_.leaves[leaf].rows;
    if (!problem_.partials) return SolveTree(n, work, problem_.leaves[leaf].counts);
    WriteWords(problem_.partials + leaf * PartialWords(n), work, Entries(n), n);
    return nullptr;
  }

  // Points the worker's rows at a chunk, and returns its number of columns.
  int64_t Seek(const Leaf& leaf, int64_t chunk, int worker) const {
    const int64_t begin = chunk * ChunkColumns(leaf.rows);
    const int64_t offset = leaf.offset + begin * Width(leaf.format);
    for (int i = 0; i < leaf.rows; ++i) {
      rows_[worker][i] = problem_.rows[leaf.first_row + i] + offset;
    }
    return std::min(ChunkColumns(leaf.rows), leaf.size - begin);
  }

  void Gram(const Leaf& leaf, int64_t chunk, double* matrix, int worker) const {
    const int n = leaf.rows, lanes = Lanes(n), width = Width(leaf.format);
    const int64_t count = Seek(leaf, chunk, worker), body = count / lanes * lanes;
    const char** rows = rows_[worker];
    double* sums = lanes_[worker];
    std::fill_n(sums, Entries(n) * lanes, 0.0);
    path_.gram[leaf.format](rows, n, body, sums);
    if (body < count) {
      char* tail = reinterpret_cast<char*>(tails_[worker]);
      memset(tail, 0, int64_t{n} * lanes * width);
      for (int i = 0; i < n; ++i, tail += lanes * width) {
        memcpy(tail, rows[i] + body * width, (count - body) * width);
        rows[i] = tail;
      }
      path_.gram[leaf.format](rows, n, lanes, sums);
    }
    for (int64_t entry = 0; entry < Entries(n); ++entry) {
      matrix[entry] = 0;
      for (int lane = 0; lane < lanes; lane += 8, sums += 8) {
        matrix[entry] += ((sums[0] + sums[4]) + (sums[2] + sums[6])) +
                         ((sums[1] + sums[5]) + (sums[3] + sums[7]));
      }
    }
  }

  // Without `solved`, takes the weights that the caller gave.
  void Sum(int64_t index, int64_t chunk, const double* solved, int worker) const {
    const Leaf& leaf = problem_.leaves[index];
    const int n = leaf.rows;
    double* weights = weights_[worker];
    for (int i = 0; i < n; ++i) {
      const double weight =
          solved ? solved[i] : ReadWords(problem_.weights + index * WeightWords(n), i);
      weights[i] = WeightFor(leaf.format, weight);
    }
    const int64_t count = Seek(leaf, chunk, worker);
    char* result = leaf.result + chunk * ChunkColumns(n) * Width(leaf.format);
    if (IsFinite(weights[0])) {
      return path_.sum[leaf.format](rows_[worker], n, count, weights, result);
    }
    // Arithmetic would pass on the bits of whichever NaN came first, and partners would differ.
    constexpr void (*kFills[])(char*, int64_t) = {FillWithNan<kF32>, FillWithNan<kBF16>,
                                                  FillWithNan<kF16>, FillWithNan<kF64>};
    kFills[leaf.format](result, count);
  }

  const Problem& problem_;
  const VectorPath& path_;
  const Pool& pool_;
  const std::shared_ptr<Team> team_ = std::make_shared<Team>();
  const std::vector<Task> tasks_;
  const int workers_;
  const PerWorker<const char*> rows_;
  const PerWorker<double> tails_, lanes_, work_, weights_;
  std::vector<SplitLeaf> splits_;
  std::unique_ptr<double[]> split_work_;
};

std::vector<const VectorPath*> FindVectorPaths() {
  std::vector<const VectorPath*> paths;
#if defined(FNPAR_X86)
  unsigned eax, ebx, ecx, edx;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  const bool avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512bw")) {
    paths.push_back(&kAvx512);
  }
  if (avx2) paths.push_back(&kAvx2);
#elif defined(FNPAR_NEON)
  paths.push_back(&kNeon);
#endif
  paths.push_back(&kBaseline);
  return paths;
}

}  // namespace

const std::vector<const VectorPath*>& VectorPaths() {
  static const auto paths = FindVectorPaths();
  return paths;
}

void RunOnCpu(const Problem& problem, const VectorPath& path, const Pool& pool) {
  Job(problem, path, pool).Run();
}

void RunOnCpu(const SolveProblem& problem, const Pool& pool) {
  const int64_t n = problem.rows, words = PartialWords(n);
  const int64_t batch = std::max<int64_t>(kTaskValues / (words * (problem.slices + 8)), 1);
  const int64_t tasks = (problem.leaves + batch - 1) / batch;
  const int workers = Workers(pool, tasks);
  const PerWorker<double> work(workers, SolverDoubles(n));
  std::make_shared<Team>()->Run(pool, workers, tasks, [&](int64_t task, int worker) {
    for (int64_t leaf = task * batch; leaf < std::min((task + 1) * batch, problem.leaves); ++leaf) {
      double* total = work[worker];
      std::fill_n(total, Entries(n), 0.0);
      for (int64_t slice = 0; slice < problem.slices; ++slice) {
        const uint32_t* partial = problem.partials + (slice * problem.leaves + leaf) * words;
        for (int64_t i = 0; i < Entries(n); ++i) total[i] += ReadPartial(partial, n, i);
      }
      const float* counts = problem.counts ? problem.counts + leaf * n : nullptr;
      WriteWords(problem.weights + leaf * WeightWords(n), SolveTree(n, total, counts), n, n);
    }
  });
}

}  // namespace fnpar
