// Checks the arguments of a custom call and turns them into a problem. See custom_calls.py.
#pragma once

#include <algorithm>
#include <exception>
#include <stdexcept>
#include <string>

#include "problem.h"
#include "solver.h"
#include "xla/ffi/api/ffi.h"

#define FNPAR_EXPORT extern "C" __attribute__((visibility("default")))

namespace fnpar {

namespace ffi = xla::ffi;

// `_INTERFACE` in library.py. It rises whenever the handlers' arguments change.
constexpr int kInterface = 1;

using Layout = ffi::Span<const int64_t>;
using Counts1 = ffi::BufferR1<ffi::F32>;
using Counts2 = ffi::BufferR2<ffi::F32>;
using Words2 = ffi::BufferR2<ffi::U32>;
using Words3 = ffi::BufferR3<ffi::U32>;

inline void Require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

// Runs a handler's body. No exception may cross into XLA.
template <typename Body>
ffi::Error Guarded(Body body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("fnpar: ") + error.what());
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("fnpar: ") + error.what());
  }
}

inline ffi::AnyBuffer ResultAt(const ffi::RemainingRets& results, size_t index) {
  auto result = results.get<ffi::AnyBuffer>(index);
  Require(result.has_value(), "a result is missing");
  return **result;
}

inline bool HasShape(const ffi::AnyBuffer& buffer, int64_t rows, int64_t columns) {
  const auto shape = buffer.dimensions();
  return shape.size() == 2 && shape[0] == rows && shape[1] == columns;
}

inline bool Holds(const ffi::AnyBuffer& buffer, Format format) {
  constexpr ffi::DataType kFloats[] = {ffi::F32, ffi::BF16, ffi::F16, ffi::F64};
  constexpr ffi::DataType kIntegers[] = {ffi::U32, ffi::U16, ffi::U16, ffi::U64};
  return buffer.element_type() == kFloats[format] || buffer.element_type() == kIntegers[format];
}

struct BlockLayout {
  Format format;
  Layout sizes;
  int64_t columns;
};

inline std::vector<BlockLayout> ReadLayout(Layout layout) {
  std::vector<BlockLayout> blocks;
  for (const int64_t* at = layout.begin(); at != layout.end(); at += 2 + at[1]) {
    const int64_t left = layout.end() - at;
    Require(left >= 2 && at[1] >= 0 && at[1] <= left - 2, "the layout is cut short");
    Require(at[0] >= 0 && at[0] < kFormats, "the layout names an unknown format");
    BlockLayout block{static_cast<Format>(at[0]), Layout(at + 2, at[1]), 0};
    for (int64_t size : block.sizes) {
      Require(size >= 0 && size <= INT64_MAX - block.columns, "a leaf's size is out of range");
      block.columns += size;
    }
    blocks.push_back(block);
  }
  Require(!blocks.empty(), "the layout has no blocks");
  return blocks;
}

// Appends the address of each of a block's rows.
inline void ReadRows(const ffi::RemainingArgs& pieces, size_t first, size_t count,
                     const BlockLayout& block, std::vector<const char*>& rows) {
  for (size_t index = first; index < first + count; ++index) {
    const auto piece = pieces.get<ffi::AnyBuffer>(index);
    Require(piece.has_value() && Holds(*piece, block.format), "a piece has the wrong dtype");
    const auto shape = piece->dimensions();
    Require(shape.size() == 2 && shape[1] == block.columns,
            "a piece's shape does not match its leaves' sizes");
    const char* data = static_cast<const char*>(piece->untyped_data());
    for (int64_t row = 0; row < shape[0]; ++row) {
      rows.push_back(data + row * block.columns * Width(block.format));
    }
  }
}

// A `group` of 0 takes all rows together. Without `results`, the leaves get none.
inline Problem ReadBlocks(const ffi::RemainingArgs& pieces, Layout layout, int64_t group,
                          const ffi::RemainingRets* results) {
  const std::vector<BlockLayout> blocks = ReadLayout(layout);
  const size_t count = pieces.size() / blocks.size();
  Require(count * blocks.size() == pieces.size(), "the blocks differ in their number of pieces");
  Problem problem;
  int64_t n = 0;
  for (size_t index = 0; index < blocks.size(); ++index) {
    const BlockLayout& block = blocks[index];
    const int64_t first_row = problem.rows.size(), width = Width(block.format);
    ReadRows(pieces, index * count, count, block, problem.rows);
    if (index == 0) {
      n = problem.rows.size();
      Require(n > 0 && n <= INT32_MAX, "the number of rows is out of range");
      Require(group >= 0 && group <= n, "the group is out of range");
      problem.group = group = group ? group : n;
    }
    Require(problem.rows.size() == (index + 1) * n, "the blocks differ in their number of rows");
    char* result = nullptr;
    if (results) {
      const ffi::AnyBuffer buffer = ResultAt(*results, index);
      Require(Holds(buffer, block.format), "a result has the wrong dtype");
      Require(HasShape(buffer, (n + group - 1) / group, block.columns),
              "a result has the wrong shape");
      result = static_cast<char*>(buffer.untyped_data());
    }
    for (int64_t row = 0; row < n; row += group) {
      const int32_t rows = std::min(group, n - row);
      int64_t offset = 0;
      for (int64_t size : block.sizes) {
        problem.leaves.push_back({block.format, rows, first_row + row, offset, size, result});
        offset += size * width;
        if (result) result += size * width;
      }
    }
  }
  return problem;
}

inline uint32_t* ReadWordsResult(const ffi::RemainingRets& results, int64_t leaves, int64_t words) {
  const ffi::AnyBuffer buffer = ResultAt(results, 0);
  Require(buffer.element_type() == ffi::U32 && HasShape(buffer, leaves, words),
          "the result has the wrong shape or dtype");
  return static_cast<uint32_t*>(buffer.untyped_data());
}

inline Problem ReadGram(const ffi::RemainingRets& results, const ffi::RemainingArgs& pieces,
                        Layout layout) {
  Problem problem = ReadBlocks(pieces, layout, 0, nullptr);
  problem.partials = ReadWordsResult(results, problem.leaves.size(), PartialWords(problem.group));
  return problem;
}

inline Problem ReadWeightedSum(const ffi::RemainingRets& results, const Words2& weights,
                               const ffi::RemainingArgs& pieces, Layout layout) {
  Problem problem = ReadBlocks(pieces, layout, 0, &results);
  const auto shape = weights.dimensions();
  Require(shape[0] == static_cast<int64_t>(problem.leaves.size()) &&
              shape[1] == WeightWords(problem.group),
          "the weights do not match the leaves and rows");
  problem.weights = weights.typed_data();
  return problem;
}

inline Problem ReadAdasum(const ffi::RemainingRets& results, const ffi::RemainingArgs& pieces,
                          Layout layout, int64_t group) {
  return ReadBlocks(pieces, layout, group, &results);
}

inline SolveProblem ReadSolve(const ffi::RemainingRets& results, const Words3& partials,
                              int64_t rows) {
  const auto shape = partials.dimensions();
  Require(rows > 0 && rows <= INT32_MAX && shape[2] == PartialWords(rows),
          "the partials do not match the number of rows");
  uint32_t* weights = ReadWordsResult(results, shape[1], WeightWords(rows));
  return {partials.typed_data(), weights, shape[0], shape[1], rows};
}

inline Problem ReadCountedAdasum(const ffi::RemainingRets& results, const Counts1& counts,
                                 const ffi::RemainingArgs& pieces, Layout layout, int64_t group) {
  Problem problem = ReadAdasum(results, pieces, layout, group);
  const size_t n = problem.rows.size() / ReadLayout(layout).size();
  Require(counts.element_count() == n, "the counts do not match the number of rows");
  for (Leaf& leaf : problem.leaves) leaf.counts = counts.typed_data() + leaf.first_row % n;
  return problem;
}

inline SolveProblem ReadCountedSolve(const ffi::RemainingRets& results, const Counts2& counts,
                                     const Words3& partials, int64_t rows) {
  SolveProblem problem = ReadSolve(results, partials, rows);
  Require(counts.dimensions()[0] == problem.leaves && counts.dimensions()[1] == rows,
          "the counts do not match the leaves and rows");
  problem.counts = counts.typed_data();
  return problem;
}

// Defines a library's exports. Each handler reads its problem and passes it, with the results and
// what `Context` decodes to, to the library's own `Run`. The loader reads `fnpar_versions` first.
#define FNPAR_DEFINE_HANDLERS(Context, traits)                                                  \
  FNPAR_EXPORT const int fnpar_versions[] = {kInterface, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR}; \
  FNPAR_HANDLER(fnpar_gram, ReadGram, Context, traits, RemainingArgs().Attr<Layout>("layout"))  \
  FNPAR_HANDLER(fnpar_solve, ReadSolve, Context, traits, Arg<Words3>().Attr<int64_t>("rows"))   \
  FNPAR_HANDLER(fnpar_weighted_sum, ReadWeightedSum, Context, traits,                           \
                Arg<Words2>().RemainingArgs().Attr<Layout>("layout"))                           \
  FNPAR_HANDLER(fnpar_adasum, ReadAdasum, Context, traits,                                      \
                RemainingArgs().Attr<Layout>("layout").Attr<int64_t>("group"))                  \
  FNPAR_HANDLER(fnpar_counted_solve, ReadCountedSolve, Context, traits,                         \
                Arg<Counts2>().Arg<Words3>().Attr<int64_t>("rows"))                             \
  FNPAR_HANDLER(fnpar_counted_adasum, ReadCountedAdasum, Context, traits,                       \
                Arg<Counts1>().RemainingArgs().Attr<Layout>("layout").Attr<int64_t>("group"))

#define FNPAR_HANDLER(symbol, Read, Context, traits, arguments)                               \
  constexpr auto symbol##_body = [](auto context, ffi::RemainingRets results, auto... rest) { \
    return Guarded([&] { Run(Read(results, rest...), results, context); });                   \
  };                                                                                          \
  FNPAR_EXPORT XLA_FFI_Error* symbol(XLA_FFI_CallFrame*);                                     \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(                                                              \
      symbol, symbol##_body, ffi::Ffi::Bind().Ctx<Context>().RemainingRets().arguments, traits);

}  // namespace fnpar
