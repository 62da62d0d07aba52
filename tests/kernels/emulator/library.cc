// The CUDA library, handlers and all, as one that XLA's CPU back end can call.
#include <cuda_runtime.h>

#include "xla/ffi/api/ffi.h"

template <>
struct xla::ffi::CtxDecoding<xla::ffi::PlatformStream<cudaStream_t>> {
  using Type = cudaStream_t;
  static std::optional<Type> Decode(const XLA_FFI_Api*, const void*, DiagnosticEngine&) {
    return Type{};
  }
};

#include "gpu.cu"
#include "gpu_handlers.cc"
