// Binds the CUDA kernel to XLA's foreign function interface. The last result is working memory.
#include "call.h"
#include "gpu.h"

namespace fnpar {
namespace {

template <typename AnyProblem>
void Run(const AnyProblem& problem, const ffi::RemainingRets& results, cudaStream_t stream) {
  Require(results.size() > 1, "the scratch result is missing");
  const ffi::AnyBuffer scratch = ResultAt(results, results.size() - 1);
  Require(scratch.element_type() == ffi::U8, "the scratch result must be bytes");
  const int64_t bytes = scratch.size_bytes();
  RunOnGpu(problem, {static_cast<char*>(scratch.untyped_data()), bytes}, stream);
}

}  // namespace

FNPAR_DEFINE_HANDLERS(ffi::PlatformStream<cudaStream_t>, {ffi::Traits::kCmdBufferCompatible})

// The working memory for `blocks` blocks of `rows` rows, whose leaves have these sizes.
FNPAR_EXPORT int64_t fnpar_scratch_bytes(const int64_t* sizes, int64_t leaves, int64_t blocks,
                                         int64_t rows, int64_t group) {
  int64_t chunks = 0;
  for (int64_t leaf = 0; leaf < leaves; ++leaf) chunks += ChunksOf(sizes[leaf]);
  const int64_t groups = (rows + group - 1) / group;
  return ScratchLayout(leaves * groups, blocks * rows, chunks * groups, group).bytes;
}

}  // namespace fnpar
