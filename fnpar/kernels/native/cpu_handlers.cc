// Binds the CPU kernel to XLA's foreign function interface.
#include <thread>

#include "call.h"
#include "cpu.h"
#include "one_bit.h"

#ifdef __linux__
#include <sched.h>
#endif

namespace fnpar {
namespace {

std::atomic<const VectorPath*> forced_path{nullptr};
std::atomic<int> forced_workers{0};

// XLA's pool has at least a thread for each device, however few processors the process may use.
int Processors() {
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return std::thread::hardware_concurrency();
}

Pool PoolOf(ffi::ThreadPool& threads) {
  static const int processors = Processors();
  const int forced = forced_workers;
  const int workers = forced ? forced : std::min<int64_t>(threads.num_threads(), processors);
  return {std::max(workers, 1),
          [&threads](std::function<void()> task) { threads.Schedule(std::move(task)); }};
}

OneBitProblem ReadOneBit(const ffi::RemainingRets& results, const ffi::AnyBuffer& x,
                         const ffi::AnyBuffer& residual) {
  const ffi::AnyBuffer message = ResultAt(results, 0), result = ResultAt(results, 1);
  std::vector<int64_t> shape(x.dimensions().begin(), x.dimensions().end());
  const auto is = [&](const ffi::AnyBuffer& buffer, ffi::DataType type) {
    const auto theirs = buffer.dimensions();
    return buffer.element_type() == type &&
           std::equal(shape.begin(), shape.end(), theirs.begin(), theirs.end());
  };
  Require(shape.size() >= 2 && is(x, ffi::F32), "the values are not float32 matrices");
  Require(is(residual, ffi::F32) && is(result, ffi::F32), "a residual does not match the values");
  const int64_t rows = shape.end()[-2], columns = shape.back();
  int64_t matrices = 1;
  for (size_t axis = 0; axis + 2 < shape.size(); ++axis) matrices *= shape[axis];
  shape.end()[-2] = MessageRows(rows);
  Require(is(message, ffi::U32), "the message has the wrong shape or dtype");
  return {static_cast<const float*>(x.untyped_data()),
          static_cast<const float*>(residual.untyped_data()),
          static_cast<float*>(result.untyped_data()),
          static_cast<uint32_t*>(message.untyped_data()),
          matrices,
          rows,
          columns};
}

// Each result gets a run of the columns of as many rows of a matrix.
struct CutProblem {
  const char* first;  // the run's start in the first row
  int64_t rows, row_bytes, run_bytes;
  std::vector<char*> results = {};
};

CutProblem ReadCut(const ffi::RemainingRets& results, const ffi::AnyBuffer& matrix, int64_t start) {
  const auto shape = matrix.dimensions(), run = ResultAt(results, 0).dimensions();
  Require(shape.size() == 2 && run.size() == 3 &&
              shape[0] == run[1] * static_cast<int64_t>(results.size()),
          "the results do not match the rows");
  Require(start >= 0 && start <= shape[1] - run[2], "the columns are out of range");
  const int64_t width = ffi::ByteWidth(matrix.element_type());
  const char* first = static_cast<const char*>(matrix.untyped_data()) + start * width;
  CutProblem problem{first, run[1], shape[1] * width, run[2] * width};
  for (size_t index = 0; index < results.size(); ++index) {
    const ffi::AnyBuffer result = ResultAt(results, index);
    Require(result.element_type() == matrix.element_type() &&
                static_cast<int64_t>(result.element_count()) == run[1] * run[2],
            "a result has the wrong shape or dtype");
    problem.results.push_back(static_cast<char*>(result.untyped_data()));
  }
  return problem;
}

// On one thread, as are the copies of the all-to-all that follows.
void Run(const CutProblem& problem, const ffi::RemainingRets&, ffi::ThreadPool&) {
  const char* from = problem.first;
  for (char* result : problem.results) {
    for (int64_t row = 0; row < problem.rows; ++row, from += problem.row_bytes) {
      std::copy_n(from, problem.run_bytes, result + row * problem.run_bytes);
    }
  }
}

template <typename AnyProblem>
void Run(const AnyProblem& problem, const ffi::RemainingRets&, ffi::ThreadPool& threads) {
  const VectorPath* path = forced_path;
  RunOnCpu(problem, path ? *path : *VectorPaths().front(), PoolOf(threads));
}

void Run(const SolveProblem& problem, const ffi::RemainingRets&, ffi::ThreadPool& threads) {
  RunOnCpu(problem, PoolOf(threads));
}

}  // namespace

FNPAR_DEFINE_HANDLERS(ffi::ThreadPool, {})
FNPAR_HANDLER(fnpar_cut, ReadCut, ffi::ThreadPool, {}, Arg<ffi::AnyBuffer>().Attr<int64_t>("start"))
FNPAR_HANDLER(fnpar_one_bit, ReadOneBit, ffi::ThreadPool, {},
              Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>())

// The names of the paths that this processor can run, the best first.
FNPAR_EXPORT const char* fnpar_vector_paths() {
  static const std::string names = [] {
    std::string list;
    for (const VectorPath* path : VectorPaths()) list += std::string(path->name) + " ";
    return list;
  }();
  return names.c_str();
}

// An empty name and 0 workers restore the automatic choices. Returns 0 for an unknown name.
FNPAR_EXPORT int fnpar_configure(const char* name, int workers) {
  const VectorPath* chosen = nullptr;
  for (const VectorPath* path : VectorPaths()) {
    if (strcmp(path->name, name) == 0) chosen = path;
  }
  if (*name && !chosen) return 0;
  forced_path = chosen;
  forced_workers = workers;
  return 1;
}

}  // namespace fnpar
