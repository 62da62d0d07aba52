// The 1-bit loops of simd.h, over an instruction set `S` and under the rules of simd_loops.h.
// A lane is a column, so the width of the registers cannot change the order of a sum.
#pragma once

#include "simd.h"

namespace fnpar {
namespace {

template <int N>
struct Packed {
  typedef float Floats __attribute__((vector_size(4 * N)));
  typedef uint32_t Words __attribute__((vector_size(4 * N)));
};

template <typename T>
inline T Get(const void* at) {
  T value;
  memcpy(&value, at, sizeof value);
  return value;
}

template <typename T>
inline void Put(void* at, T value) {
  memcpy(at, &value, sizeof value);
}

// R rows from offset `first` on, so that the tallies are loaded and stored once for all of them.
template <typename S, int R>
inline void TallyRows(const Patch patch, int64_t first, double* tallies) {
  using Vector = typename S::Vector;
  using Floats = typename Packed<S::kLanes>::Floats;
  double *lows = tallies, *highs = lows + kTallyLanes, *counts = highs + kTallyLanes;
  int64_t c = 0;
  for (; c + S::kLanes <= patch.columns; c += S::kLanes) {
    Floats values[R];
    _Pragma("GCC unroll 4") for (int r = 0; r < R; ++r) {
      const int64_t at = first + r * patch.stride + c;
      values[r] = Get<Floats>(patch.x + at) + Get<Floats>(patch.residual + at);
    }
    Vector low = Get<Vector>(lows + c), high = Get<Vector>(highs + c);
    Vector count = Get<Vector>(counts + c);
    _Pragma("GCC unroll 4") for (int r = 0; r < R; ++r) {
      const Floats narrow = values[r];
      Put(patch.result + first + r * patch.stride + c, narrow);
      const Vector value = S::template Load<kF32>(reinterpret_cast<const char*>(&narrow));
      const Vector zero = S::Splat(0);
      const auto upper = value >= zero;
      low += upper ? zero : value;
      high += upper ? value : zero;
      count += upper ? S::Splat(1) : zero;
    }
    Put(lows + c, low), Put(highs + c, high), Put(counts + c, count);
  }
  for (; c < patch.columns; ++c) {
    for (int r = 0; r < R; ++r) {
      const int64_t at = first + r * patch.stride + c;
      const float value = patch.result[at] = patch.x[at] + patch.residual[at];
      const int upper = value >= 0;  // an index, as a branch would be a guess
      tallies[upper * kTallyLanes + c] += value;
      counts[c] += upper;
    }
  }
}

template <typename S>
void Tally(const Patch& patch, double* tallies) {
  int64_t row = 0;
  for (; row + 4 <= patch.rows; row += 4) TallyRows<S, 4>(patch, row * patch.stride, tallies);
  for (; row < patch.rows; ++row) TallyRows<S, 1>(patch, row * patch.stride, tallies);
}

// One word's rows, N columns at a time from `begin` on. Returns where it had to stop.
template <int N>
inline int64_t PackVectors(const Patch patch, const uint32_t* levels, uint32_t* words,
                           int64_t begin) {
  using Floats = typename Packed<N>::Floats;
  using Words = typename Packed<N>::Words;
  const int64_t end = begin + (patch.columns - begin) / N * N;
  for (int row = 0; row < patch.rows && begin < end; ++row) {
    float* values = patch.result + row * patch.stride;
    const Words bit = Words{} + (1u << row);
    for (int64_t c = begin; c < end; c += N) {
      const Floats value = Get<Floats>(values + c);
      const Floats low = Get<Floats>(levels + c), high = Get<Floats>(levels + patch.stride + c);
      const Words word = row ? Get<Words>(words + c) : Words{};
      const auto upper = value >= Floats{};
      Put<Floats>(values + c, value - (upper ? high : low));
      Put<Words>(words + c, word | (upper ? bit : Words{}));
    }
  }
  return end;
}

template <typename S>
void Pack(const Patch& patch, const uint32_t* levels, uint32_t* words) {
  for (int64_t row = 0; row < patch.rows; row += kWordBits, words += patch.stride) {
    Patch band = patch;
    band.result += row * patch.stride;
    band.rows = patch.rows - row < kWordBits ? patch.rows - row : kWordBits;
    int64_t c = PackVectors<2 * S::kLanes>(band, levels, words, 0);
    for (c = PackVectors<4>(band, levels, words, c); c < band.columns; ++c) {
      uint32_t word = 0;
      for (int64_t r = band.rows - 1; r >= 0; --r) {
        float& value = band.result[r * band.stride + c];
        const uint32_t upper = value >= 0;
        value -= Get<float>(levels + upper * band.stride + c);
        word = 2 * word + upper;
      }
      words[c] = word;
    }
  }
}

}  // namespace
}  // namespace fnpar
