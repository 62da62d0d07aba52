// The kernel on a CPU. No result depends on the pool or on the vector path.
#pragma once

#include "problem.h"
#include "simd.h"
#include "team.h"

namespace fnpar {

// Those that this processor can run, the best first.
const std::vector<const VectorPath*>& VectorPaths();

void RunOnCpu(const Problem& problem, const VectorPath& path, const Pool& pool);
void RunOnCpu(const SolveProblem& problem, const Pool& pool);

}  // namespace fnpar
