// What a handler asks of the CPU or CUDA code, free of XLA's types.
#pragma once

#include <vector>

#include "formats.h"

namespace fnpar {

// One leaf over one group of rows.
struct Leaf {
  Format format;
  int32_t rows;
  int64_t first_row;  // in `Problem::rows`
  int64_t offset;     // bytes from the start of a row
  int64_t size;
  char* result;                   // may be the leaf's own part of a row
  const float* counts = nullptr;  // of each row's examples, unless all rows count alike
};

// The Gram matrices if `partials` is set, the weighted sums if `weights` is, else all of Adasum.
struct Problem {
  std::vector<Leaf> leaves;
  std::vector<const char*> rows;
  int32_t group = 0;  // the most rows that a leaf has
  uint32_t* partials = nullptr;
  const uint32_t* weights = nullptr;
};

struct SolveProblem {
  const uint32_t* partials;  // [slices, leaves, PartialWords(rows)]
  uint32_t* weights;         // [leaves, WeightWords(rows)]
  int64_t slices, leaves, rows;
  const float* counts = nullptr;  // [leaves, rows], unless all rows count alike
};

}  // namespace fnpar
