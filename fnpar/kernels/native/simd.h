// The inner loops of the CPU kernel, compiled once for each instruction set.
#pragma once

#include "formats.h"

namespace fnpar {

// Column c of a dot product goes to lane c % Lanes(n), whatever the width of the registers, so
// every instruction set adds the same numbers in the same order. A few rows get more lanes because
// their few sums would otherwise wait on each other.
FNPAR_INLINE constexpr int Lanes(int n) { return n <= 2 ? 16 : 8; }
constexpr int kMostLanes = 16;

// Adds the products of `count` columns, a multiple of Lanes(n), to `sums[Entries(n)][Lanes(n)]`.
using GramLoop = void (*)(const char* const* rows, int n, int64_t count, double* sums);

// `result` may be one of the rows. The weights have been through `WeightFor`.
using SumLoop = void (*)(const char* const* rows, int n, int64_t count, const double* weights,
                         char* result);

// Part of a matrix that is being quantized to one bit a value. `result` may be `residual`.
struct Patch {
  const float *x, *residual;
  float* result;
  int64_t rows, columns, stride;
};

constexpr int kWordBits = 32;
constexpr int64_t kTallyLanes = 1024;

// Writes `x + residual` to `result`, and adds to `tallies[3][kTallyLanes]`, row by row, each
// column's lower values, its upper values (zero or more) and the number of those.
using TallyLoop = void (*)(const Patch& patch, double* tallies);

// Writes the bits of `result` to `words`, and takes from each value its level, one of `levels[2]`.
// The rows of both have the patch's stride.
using PackLoop = void (*)(const Patch& patch, const uint32_t* levels, uint32_t* words);

struct VectorPath {
  const char* name;
  GramLoop gram[kFormats];
  SumLoop sum[kFormats];
  TallyLoop tally;
  PackLoop pack;
};

extern const VectorPath kBaseline, kAvx2, kAvx512, kNeon;

}  // namespace fnpar
