// The four number formats, and scalar conversions that match the vector instructions bit for bit.
//
// Functions here are static: files built for different instruction sets include this header, and
// the linker must not hand one file's copy to another.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define FNPAR_INLINE static inline __host__ __device__
#else
#define FNPAR_INLINE static inline
#endif

namespace fnpar {

// In the order of `DTYPES` in blocks.py.
enum Format : int32_t { kF32, kBF16, kF16, kF64, kFormats };

FNPAR_INLINE constexpr int Width(Format format) {
  return format == kF64 ? 8 : format == kF32 ? 4 : 2;
}

template <typename To, typename From>
FNPAR_INLINE To Bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

FNPAR_INLINE bool IsFinite(double x) { return (Bits<uint64_t>(x) >> 52 & 0x7ff) != 0x7ff; }

FNPAR_INLINE double QuietNan() { return Bits<double>(uint64_t{0x7ff8} << 48); }

FNPAR_INLINE float FromBfloat(uint16_t bits) { return Bits<float>(uint32_t{bits} << 16); }

// Rounds to nearest, ties to even. The NaNs that reach it have no low bits that could carry.
FNPAR_INLINE uint16_t ToBfloat(float x) {
  const uint32_t bits = Bits<uint32_t>(x);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

FNPAR_INLINE float FromHalf(uint16_t bits) {
  const uint32_t sign = uint32_t{bits & 0x8000u} << 16, rest = bits & 0x7fff;
  if (rest >= 0x7c00) return Bits<float>(sign | 0x7f800000 | rest << 13);
  if (rest >= 0x0400) return Bits<float>(sign | ((rest << 13) + (112 << 23)));
  return Bits<float>(sign | Bits<uint32_t>(rest * 0x1p-24f));
}

// Rounds to nearest, ties to even.
FNPAR_INLINE uint16_t ToHalf(float x) {
  const uint32_t sign = Bits<uint32_t>(x) >> 16 & 0x8000, rest = Bits<uint32_t>(x) & 0x7fffffff;
  if (rest > 0x7f800000) return sign | 0x7e00 | (rest >> 13 & 0x3ff);
  if (rest >= 143 << 23) return sign | 0x7c00;
  // Below the normal range, an addition to 0.5 rounds at the last place of a subnormal.
  if (rest < 113 << 23) return sign | (Bits<uint32_t>(Bits<float>(rest) + 0.5f) & 0x7ff);
  return sign | (rest - (112 << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
}

template <Format F>
FNPAR_INLINE double LoadOne(const char* at) {
  if constexpr (F == kF64) {
    double value;
    memcpy(&value, at, sizeof value);
    return value;
  } else if constexpr (F == kF32) {
    float value;
    memcpy(&value, at, sizeof value);
    return value;
  } else {
    uint16_t bits;
    memcpy(&bits, at, sizeof bits);
    return F == kBF16 ? FromBfloat(bits) : FromHalf(bits);
  }
}

// The 16-bit formats are reached through float32, as the vector instructions reach them.
template <Format F>
FNPAR_INLINE void StoreOne(char* at, double value) {
  const float single = static_cast<float>(value);
  if constexpr (F == kF64) {
    memcpy(at, &value, sizeof value);
  } else if constexpr (F == kF32) {
    memcpy(at, &single, sizeof single);
  } else {
    const uint16_t bits = F == kBF16 ? ToBfloat(single) : ToHalf(single);
    memcpy(at, &bits, sizeof bits);
  }
}

// Keeps 29 bits of a weight for a narrow format. Its product with 24 bits is then exact in a
// double, so a fused multiply-add and a separate multiply and add give the same sum.
FNPAR_INLINE double WeightFor(Format format, double weight) {
  if (format == kF64 || !IsFinite(weight)) return weight;
  return Bits<double>((Bits<uint64_t>(weight) + (1 << 23)) >> 24 << 24);
}

}  // namespace fnpar
