// The loops of simd.h, over an instruction set `S` that provides:
//
//   Vector                  kLanes doubles, with the operators + and *
//   kLanes, kRegisters
//   Splat(x), Fma(a, b, c)
//   Load<F>(at), Store<F>(at, vector)   with the rounding of LoadOne and StoreOne
//
// Everything has internal linkage, and no standard template is used: a copy compiled for AVX must
// never stand in for the baseline's.
#pragma once

#include "one_bit_loops.h"
#include "simd.h"
#include "solver.h"

#define FNPAR_UNROLL _Pragma("GCC unroll 16")

namespace fnpar {
namespace {

constexpr int kPanel = 4;              // rows on one side of a tile of the Gram matrix
constexpr int64_t kStripBytes = 1024;  // of each row: all tiles read it while it is in L1
constexpr int kLineBytes = 64;

// How far the prefetches run ahead. Few rows need more, to keep as many lines on their way.
constexpr int64_t AheadBytes(int n) { return n <= 2 ? 4096 : 1024; }

constexpr int Min(int a, int b) { return a < b ? a : b; }

// Products of the narrow formats are exact, so fusing changes nothing. For float64 it would.
template <typename S, Format F, typename Vector>
inline Vector AddProduct(Vector a, Vector b, Vector sum) {
  if constexpr (F == kF64) return a * b + sum;
  return S::Fma(a, b, sum);
}

struct Strip {
  const char* const* rows;
  int n;
  int64_t begin, end;  // bytes
  double* sums;
};

// The tile of A rows from `top` by B rows from `left`, in registers. On the diagonal the two are
// the same rows, and only the upper triangle is computed.
template <typename S, Format F, int A, int B, bool kDiagonal, int kLanes>
void Tile(const Strip& strip, int top, int left) {
  using Vector = typename S::Vector;
  constexpr int kSide = kDiagonal && A <= 2 ? Min(kLanes / S::kLanes, S::kRegisters / 8) : 1;
  constexpr int kVectorBytes = S::kLanes * Width(F);
  const char *upper[A], *lower[B];
  double* homes[A];
  FNPAR_UNROLL for (int i = 0; i < A; ++i) {
    upper[i] = strip.rows[top + i];
    homes[i] = strip.sums + (Entry(strip.n, top + i, top + i) - (top + i) + left) * kLanes;
  }
  FNPAR_UNROLL for (int j = 0; j < B; ++j) lower[j] = strip.rows[left + j];

  for (int lane = 0; lane < kLanes; lane += kSide * S::kLanes) {
    Vector sums[kSide][A][B];
    const auto for_each_sum = [&](auto visit) {
      FNPAR_UNROLL for (int s = 0; s < kSide; ++s) {
        FNPAR_UNROLL for (int i = 0; i < A; ++i) {
          FNPAR_UNROLL for (int j = 0; j < B; ++j) {
            if (kDiagonal && j < i) continue;
            double* home = homes[i] + j * kLanes + lane + s * S::kLanes;
            visit(sums[s][i][j], reinterpret_cast<char*>(home));
          }
        }
      }
    };
    for_each_sum([](Vector& sum, char* home) { sum = S::template Load<kF64>(home); });
    const int64_t end = strip.end, ahead = AheadBytes(strip.n);
    for (int64_t at = strip.begin + lane * Width(F); at < end; at += kLanes * Width(F)) {
      FNPAR_UNROLL for (int j = 0; j < B; ++j) {
        if (kDiagonal) __builtin_prefetch(lower[j] + at + ahead);
      }
      FNPAR_UNROLL for (int s = 0; s < kSide; ++s) {
        Vector y[B];
        FNPAR_UNROLL for (int j = 0; j < B; ++j) {
          y[j] = S::template Load<F>(lower[j] + at + s * kVectorBytes);
        }
        FNPAR_UNROLL for (int i = 0; i < A; ++i) {
          const Vector x =
              kDiagonal ? y[i % B] : S::template Load<F>(upper[i] + at + s * kVectorBytes);
          FNPAR_UNROLL for (int j = 0; j < B; ++j) {
            if (!kDiagonal || j >= i) sums[s][i][j] = AddProduct<S, F>(x, y[j], sums[s][i][j]);
          }
        }
      }
    }
    for_each_sum([](Vector& sum, char* home) { S::template Store<kF64>(home, sum); });
  }
}

// The tiles of the B columns from `left`: the one on the diagonal, and those above it.
template <typename S, Format F, int B>
void Panel(const Strip& strip, int left) {
  constexpr int kLanes = Lanes(kPanel), kHeight = S::kRegisters >= 32 ? kPanel : kPanel / 2;
  Tile<S, F, B, B, true, kLanes>(strip, left, left);
  for (int top = 0; top < left; top += kHeight) {
    Tile<S, F, kHeight, B, false, kLanes>(strip, top, left);
  }
}

template <typename S, Format F>
void Gram(const char* const* rows, int n, int64_t count, double* sums) {
  const int64_t bytes = count * Width(F);
  if (n == 1) return Tile<S, F, 1, 1, true, Lanes(1)>({rows, n, 0, bytes, sums}, 0, 0);
  if (n == 2) return Tile<S, F, 2, 2, true, Lanes(2)>({rows, n, 0, bytes, sums}, 0, 0);
  for (int64_t at = 0; at < bytes; at += kStripBytes) {
    const Strip strip{rows, n, at, at + kStripBytes < bytes ? at + kStripBytes : bytes, sums};
    int left = 0;
    for (; left + kPanel <= n; left += kPanel) Panel<S, F, kPanel>(strip, left);
    if (n - left == 3) Panel<S, F, 3>(strip, left);
    if (n - left == 2) Panel<S, F, 2>(strip, left);
    if (n - left == 1) Panel<S, F, 1>(strip, left);
  }
}

// Sums kSide vectors at a time from byte `at` on, and returns where it had to stop.
template <typename S, Format F, int kSide>
inline int64_t SumVectors(const char* const* rows, int n, const double* weights, char* result,
                          int64_t at, int64_t end) {
  using Vector = typename S::Vector;
  constexpr int kVectorBytes = S::kLanes * Width(F), kStep = kSide * kVectorBytes;
  const int64_t ahead = AheadBytes(n);
  for (; at + kStep <= end; at += kStep) {
    Vector sums[kSide];
    const auto add_row = [&](int row, bool first) {
      const char* from = rows[row] + at;
      const Vector weight = S::Splat(weights[row]);
      FNPAR_UNROLL for (int line = 0; line < kStep; line += kLineBytes) {
        __builtin_prefetch(from + line + ahead);
      }
      FNPAR_UNROLL for (int s = 0; s < kSide; ++s) {
        const Vector x = S::template Load<F>(from + s * kVectorBytes);
        sums[s] = first ? weight * x : AddProduct<S, F>(weight, x, sums[s]);
      }
    };
    add_row(0, true);
    for (int row = 1; row < n; ++row) add_row(row, false);
    FNPAR_UNROLL for (int s = 0; s < kSide; ++s) {
      S::template Store<F>(result + at + s * kVectorBytes, sums[s]);
    }
  }
  return at;
}

template <typename S, Format F>
void Sum(const char* const* rows, int n, int64_t count, const double* weights, char* result) {
  const int64_t end = count * Width(F);
  int64_t at = SumVectors<S, F, 8>(rows, n, weights, result, 0, end);
  at = SumVectors<S, F, 1>(rows, n, weights, result, at, end);
  for (; at < end; at += Width(F)) {
    double sum = weights[0] * LoadOne<F>(rows[0] + at);
    for (int row = 1; row < n; ++row) sum += weights[row] * LoadOne<F>(rows[row] + at);
    StoreOne<F>(result + at, sum);
  }
}

template <typename S>
constexpr VectorPath MakePath(const char* name) {
  return {name,
          {Gram<S, kF32>, Gram<S, kBF16>, Gram<S, kF16>, Gram<S, kF64>},
          {Sum<S, kF32>, Sum<S, kBF16>, Sum<S, kF16>, Sum<S, kF64>},
          Tally<S>,
          Pack<S>};
}

}  // namespace
}  // namespace fnpar
