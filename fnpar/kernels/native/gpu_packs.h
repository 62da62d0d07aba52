// Sixteen bytes of a row in a thread's registers: one vector load or store where the address
// allows. A leaf may start anywhere, and which thread gets a column never depends on addresses.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "formats.h"

namespace fnpar {

template <Format F>
struct Pack {
  static constexpr int kBytes = 16, kValues = kBytes / Width(F);
  uint32_t words[4];

  // Values past `bytes` are zero, and their memory is not touched.
  __device__ __forceinline__ static Pack Load(const char* at, int bytes) {
    if (IsWhole(at, bytes)) {
      const uint4 vector = *reinterpret_cast<const uint4*>(at);
      return {{vector.x, vector.y, vector.z, vector.w}};
    }
    Pack pack{};
#pragma unroll
    for (int i = 0; i < kBytes / kUnit; ++i) {
      if (i * kUnit >= bytes) continue;
      if constexpr (kUnit == 4) {
        pack.words[i] = reinterpret_cast<const uint32_t*>(at)[i];
      } else {
        pack.words[i / 2] |= uint32_t{reinterpret_cast<const uint16_t*>(at)[i]} << i % 2 * 16;
      }
    }
    return pack;
  }

  __device__ __forceinline__ void Store(char* at, int bytes) const {
    if (IsWhole(at, bytes)) {
      *reinterpret_cast<uint4*>(at) = make_uint4(words[0], words[1], words[2], words[3]);
      return;
    }
#pragma unroll
    for (int i = 0; i < kBytes / kUnit; ++i) {
      if (i * kUnit >= bytes) continue;
      if constexpr (kUnit == 4) {
        reinterpret_cast<uint32_t*>(at)[i] = words[i];
      } else {
        reinterpret_cast<uint16_t*>(at)[i] = Half(i);
      }
    }
  }

  __device__ __forceinline__ double Get(int i) const {
    if constexpr (F == kF64) {
      return Bits<double>(words[2 * i] | uint64_t{words[2 * i + 1]} << 32);
    } else if constexpr (F == kF32) {
      return Bits<float>(words[i]);
    } else {
      return F == kBF16 ? FromBfloat(Half(i)) : __half2float(__ushort_as_half(Half(i)));
    }
  }

  // The value's place must still be zero.
  __device__ __forceinline__ void Set(int i, double value) {
    const float single = static_cast<float>(value);
    if constexpr (F == kF64) {
      words[2 * i] = static_cast<uint32_t>(Bits<uint64_t>(value));
      words[2 * i + 1] = static_cast<uint32_t>(Bits<uint64_t>(value) >> 32);
    } else if constexpr (F == kF32) {
      words[i] = Bits<uint32_t>(single);
    } else {
      // A GPU's own NaN has every low bit set, which rounding would carry into the sign.
      const uint16_t bits = F == kF16          ? __half_as_ushort(__float2half_rn(single))
                            : single == single ? ToBfloat(single)
                                               : 0x7fc0;
      words[i / 2] |= uint32_t{bits} << i % 2 * 16;
    }
  }

 private:
  static constexpr int kUnit = Width(F) == 2 ? 2 : 4;  // bytes of a scalar access

  __device__ __forceinline__ static bool IsWhole(const char* at, int bytes) {
    return bytes >= kBytes && reinterpret_cast<uintptr_t>(at) % kBytes == 0;
  }

  __device__ __forceinline__ uint16_t Half(int i) const {
    return static_cast<uint16_t>(words[i / 2] >> i % 2 * 16);
  }
};

// As on the CPU, only exact products are fused; the build turns off all other contraction.
template <Format F>
__device__ __forceinline__ double AddProduct(double a, double b, double sum) {
  return F == kF64 ? a * b + sum : fma(a, b, sum);
}

}  // namespace fnpar
