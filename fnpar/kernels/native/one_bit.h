// The 1-bit quantizer on a CPU; one_bit.py describes the message. No result depends on the pool or
// on the vector path.
#pragma once

#include "simd.h"
#include "team.h"

namespace fnpar {

struct OneBitProblem {
  const float *x, *residual;  // [matrices, rows, columns]
  float* result;              // the new residual, which may be the old one
  uint32_t* message;          // [matrices, MessageRows(rows), columns]
  int64_t matrices, rows, columns;
};

constexpr int64_t MessageRows(int64_t rows) { return 2 + (rows + kWordBits - 1) / kWordBits; }

void RunOnCpu(const OneBitProblem& problem, const VectorPath& path, const Pool& pool);

}  // namespace fnpar
