// From a Gram matrix to the weights of the Adasum tree, and the words in which both travel.
#pragma once

#include <cmath>

#include "formats.h"

namespace fnpar {

// A matrix is kept as its upper triangle, row by row.
FNPAR_INLINE int64_t Entries(int64_t n) { return n * (n + 1) / 2; }

FNPAR_INLINE int64_t Entry(int64_t n, int64_t i, int64_t j) {
  return i <= j ? i * n - Entries(i) + j : j * n - Entries(j) + i;
}

// Both end in a word a row that only the portable twin uses, for exponents. Here they are zero.
FNPAR_INLINE int64_t PartialWords(int64_t n) { return 2 * Entries(n) + n; }
FNPAR_INLINE int64_t WeightWords(int64_t n) { return 3 * n; }

FNPAR_INLINE double ReadWords(const uint32_t* words, int64_t index) {
  return Bits<double>(words[2 * index] | uint64_t{words[2 * index + 1]} << 32);
}

FNPAR_INLINE void WriteWords(uint32_t* words, const double* values, int64_t count, int64_t n) {
  for (int64_t i = 0; i < count; ++i) {
    const uint64_t bits = Bits<uint64_t>(IsFinite(values[i]) ? values[i] : QuietNan());
    words[2 * i] = static_cast<uint32_t>(bits);
    words[2 * i + 1] = static_cast<uint32_t>(bits >> 32);
  }
  for (int64_t i = 0; i < n; ++i) words[2 * count + i] = 0;
}

// One entry of one partial matrix. If a peer ran the portable twin its words mean something else,
// and the result is NaN instead of a wrong number.
FNPAR_INLINE double ReadPartial(const uint32_t* words, int64_t n, int64_t entry) {
  return entry < n && words[2 * Entries(n) + entry] ? QuietNan() : ReadWords(words, entry);
}

// A squared norm at most this part of what it would be had nothing cancelled is rounding noise.
constexpr double kNoise = 0x1p-48;

// The doubles that `SolveTree` works in: the matrix, then the weights, then a bound for each row.
FNPAR_INLINE int64_t SolverDoubles(int64_t n) { return Entries(n) + 2 * n; }

// What the subtree of the rows from `first` weighs: the largest of their counts, or 1 without any.
FNPAR_INLINE double SubtreeCount(const float* counts, int64_t n, int64_t first, int64_t span) {
  if (!counts) return 1;
  float largest = 0;
  for (int64_t i = first; i < first + span && i < n; ++i) {
    if (counts[i] > largest) largest = counts[i];
  }
  return largest;
}

// With r and s the counts of two subtrees over the larger of them,
//
//   pair(a, b) = r a + s b - min(r, s) (a.b / 2) (a / a.a + b / b.b)
//
// Consumes the matrix at the start of `work`, and returns the weights that follow it. A subtree
// lives in the row and column of its first replica. If any weight is not finite, all are NaN.
FNPAR_INLINE double* SolveTree(int64_t n, double* work, const float* counts) {
  double *gram = work, *weights = work + Entries(n), *bounds = weights + n;
  for (int64_t i = 0; i < n; ++i) {
    weights[i] = 1;
    bounds[i] = sqrt(gram[Entry(n, i, i)]);
  }
  bool finite = true;
  for (int64_t span = 1; span < n; span *= 2) {
    for (int64_t a = 0, b = span; b < n; a += 2 * span, b += 2 * span) {
      const double aa = gram[Entry(n, a, a)], ab = gram[Entry(n, a, b)], bb = gram[Entry(n, b, b)];
      finite = finite && IsFinite(aa) && IsFinite(bb);
      const bool vanishes =
          aa <= kNoise * bounds[a] * bounds[a] || bb <= kNoise * bounds[b] * bounds[b];
      const double na = SubtreeCount(counts, n, a, span), nb = SubtreeCount(counts, n, b, span);
      const double r = na < nb ? na / nb : 1, s = nb < na ? nb / na : 1, least = r < s ? r : s;
      const double ca = vanishes ? r : r - least * (ab / aa / 2);
      const double cb = vanishes ? s : s - least * (ab / bb / 2);
      for (int64_t i = a; i < b + span && i < n; ++i) weights[i] *= i < b ? ca : cb;
      for (int64_t k = 0; k < n; k += k < a ? 2 * span : span) {
        if (k == a || k == b) continue;
        gram[Entry(n, a, k)] = ca * gram[Entry(n, a, k)] + cb * gram[Entry(n, b, k)];
      }
      gram[Entry(n, a, a)] = ca * (ca * aa + cb * ab) + cb * (ca * ab + cb * bb);
      bounds[a] = fabs(ca) * bounds[a] + fabs(cb) * bounds[b];
    }
  }
  for (int64_t i = 0; i < n; ++i) finite = finite && IsFinite(weights[i]);
  for (int64_t i = 0; i < n && !finite; ++i) weights[i] = QuietNan();
  return weights;
}

}  // namespace fnpar
