// Binds the CPU kernel to XLA's foreign function interface.
#include <thread>

#include "call.h"
#include "cpu.h"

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

void Run(const Problem& problem, ffi::ThreadPool& threads) {
  const VectorPath* path = forced_path;
  RunOnCpu(problem, path ? *path : *VectorPaths().front(), PoolOf(threads));
}

ffi::Error Gram(ffi::ThreadPool threads, ffi::RemainingArgs pieces, ffi::RemainingRets results,
                Layout layout) {
  return Guarded([&] { Run(ReadGram(pieces, results, layout), threads); });
}

ffi::Error Solve(ffi::ThreadPool threads, Words3 partials, ffi::RemainingRets results,
                 int64_t rows) {
  return Guarded([&] { RunOnCpu(ReadSolve(partials, results, rows), PoolOf(threads)); });
}

ffi::Error WeightedSum(ffi::ThreadPool threads, Words2 weights, ffi::RemainingArgs pieces,
                       ffi::RemainingRets results, Layout layout) {
  return Guarded([&] { Run(ReadWeightedSum(weights, pieces, results, layout), threads); });
}

ffi::Error Adasum(ffi::ThreadPool threads, ffi::RemainingArgs pieces, ffi::RemainingRets results,
                  Layout layout, int64_t group) {
  return Guarded([&] { Run(ReadBlocks(pieces, layout, group, &results), threads); });
}

}  // namespace

FNPAR_DEFINE_HANDLERS(ffi::ThreadPool, {})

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
