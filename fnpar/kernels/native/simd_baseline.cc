// For any processor: pairs of doubles, which the compiler maps to what the target always has.
#include "simd_loops.h"

namespace fnpar {
namespace {

struct Baseline {
  typedef double Vector __attribute__((vector_size(16)));
  static constexpr int kLanes = 2, kRegisters = 16;

  static Vector Splat(double x) { return Vector{x, x}; }
  static Vector Fma(Vector a, Vector b, Vector c) { return a * b + c; }

  template <Format F>
  static Vector Load(const char* at) {
    return Vector{LoadOne<F>(at), LoadOne<F>(at + Width(F))};
  }

  template <Format F>
  static void Store(char* at, Vector x) {
    StoreOne<F>(at, x[0]);
    StoreOne<F>(at + Width(F), x[1]);
  }
};

}  // namespace

const VectorPath kBaseline = MakePath<Baseline>("baseline");

}  // namespace fnpar
