// CUDA's half-precision conversions, from the scalar ones of the CPU kernel.
#pragma once

#include "formats.h"

struct __half {
  uint16_t bits;
};

inline __half __ushort_as_half(uint16_t bits) { return {bits}; }
inline uint16_t __half_as_ushort(__half x) { return x.bits; }
inline float __half2float(__half x) { return fnpar::FromHalf(x.bits); }
inline __half __float2half_rn(float x) { return {fnpar::ToHalf(x)}; }
