// Compiled with -mavx2 -mfma -mf16c.
#include <immintrin.h>

#include "simd_loops.h"

namespace fnpar {
namespace {

struct Avx2 {
  using Vector = __m256d;
  static constexpr int kLanes = 4, kRegisters = 16;

  static Vector Splat(double x) { return _mm256_set1_pd(x); }
  static Vector Fma(Vector a, Vector b, Vector c) { return _mm256_fmadd_pd(a, b, c); }

  template <Format F>
  static Vector Load(const char* at) {
    if (F == kF64) return _mm256_loadu_pd(reinterpret_cast<const double*>(at));
    if (F == kF32) return _mm256_cvtps_pd(_mm_loadu_ps(reinterpret_cast<const float*>(at)));
    const __m128i bits = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(at));
    if (F == kF16) return _mm256_cvtps_pd(_mm_cvtph_ps(bits));
    return _mm256_cvtps_pd(_mm_castsi128_ps(_mm_unpacklo_epi16(_mm_setzero_si128(), bits)));
  }

  template <Format F>
  static void Store(char* at, Vector x) {
    if (F == kF64) return _mm256_storeu_pd(reinterpret_cast<double*>(at), x);
    const __m128 singles = _mm256_cvtpd_ps(x);
    if (F == kF32) return _mm_storeu_ps(reinterpret_cast<float*>(at), singles);
    __m128i* to = reinterpret_cast<__m128i*>(at);
    if (F == kF16) return _mm_storel_epi64(to, _mm_cvtps_ph(singles, _MM_FROUND_TO_NEAREST_INT));
    const __m128i bits = _mm_castps_si128(singles);
    const __m128i odd = _mm_and_si128(_mm_srli_epi32(bits, 16), _mm_set1_epi32(1));
    const __m128i half = _mm_add_epi32(odd, _mm_set1_epi32(0x7fff));
    const __m128i rounded = _mm_srli_epi32(_mm_add_epi32(bits, half), 16);
    _mm_storel_epi64(to, _mm_packus_epi32(rounded, rounded));
  }
};

}  // namespace

const VectorPath kAvx2 = MakePath<Avx2>("avx2");

}  // namespace fnpar
