// Compiled with -mavx512f -mavx512vl -mavx512bw -mfma -mf16c.
#include <immintrin.h>

#include "simd_loops.h"

namespace fnpar {
namespace {

struct Avx512 {
  using Vector = __m512d;
  static constexpr int kLanes = 8, kRegisters = 32;

  static Vector Splat(double x) { return _mm512_set1_pd(x); }
  static Vector Fma(Vector a, Vector b, Vector c) { return _mm512_fmadd_pd(a, b, c); }

  template <Format F>
  static Vector Load(const char* at) {
    if (F == kF64) return _mm512_loadu_pd(at);
    if (F == kF32) return _mm512_cvtps_pd(_mm256_loadu_ps(reinterpret_cast<const float*>(at)));
    const __m128i bits = _mm_loadu_si128(reinterpret_cast<const __m128i*>(at));
    if (F == kF16) return _mm512_cvtps_pd(_mm256_cvtph_ps(bits));
    // With the eight values in both halves, one byte shuffle widens them; -1 gives a zero.
    const __m256i widen = _mm256_setr_epi16(-1, 0x0100, -1, 0x0302, -1, 0x0504, -1, 0x0706,  //
                                            -1, 0x0908, -1, 0x0b0a, -1, 0x0d0c, -1, 0x0f0e);
    const __m256i singles = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(bits), widen);
    return _mm512_cvtps_pd(_mm256_castsi256_ps(singles));
  }

  template <Format F>
  static void Store(char* at, Vector x) {
    if (F == kF64) return _mm512_storeu_pd(at, x);
    const __m256 singles = _mm512_cvtpd_ps(x);
    if (F == kF32) return _mm256_storeu_ps(reinterpret_cast<float*>(at), singles);
    __m128i* to = reinterpret_cast<__m128i*>(at);
    if (F == kF16) return _mm_storeu_si128(to, _mm256_cvtps_ph(singles, _MM_FROUND_TO_NEAREST_INT));
    const __m256i bits = _mm256_castps_si256(singles);
    const __mmask8 odd = _mm256_test_epi32_mask(bits, _mm256_set1_epi32(0x10000));
    const __m256i rounded = _mm256_mask_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)),
                                                  odd, bits, _mm256_set1_epi32(0x8000));
    const __m256i high = _mm256_setr_epi16(1, 3, 5, 7, 9, 11, 13, 15, 0, 0, 0, 0, 0, 0, 0, 0);
    _mm_storeu_si128(to, _mm256_castsi256_si128(_mm256_permutexvar_epi16(high, rounded)));
  }
};

}  // namespace

const VectorPath kAvx512 = MakePath<Avx512>("avx512");

}  // namespace fnpar
