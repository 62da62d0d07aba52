// For AArch64, where every processor has these instructions.
#include <arm_neon.h>

#include "simd_loops.h"

namespace fnpar {
namespace {

struct Neon {
  using Vector = float64x2_t;
  static constexpr int kLanes = 2, kRegisters = 32;

  static Vector Splat(double x) { return vdupq_n_f64(x); }
  static Vector Fma(Vector a, Vector b, Vector c) { return vfmaq_f64(c, a, b); }

  template <Format F>
  static Vector Load(const char* at) {
    if (F == kF64) return vld1q_f64(reinterpret_cast<const double*>(at));
    if (F == kF32) return vcvt_f64_f32(vld1_f32(reinterpret_cast<const float*>(at)));
    uint32_t both;
    memcpy(&both, at, sizeof both);
    const uint16x4_t bits = vreinterpret_u16_u32(vdup_n_u32(both));
    if (F == kF16) return vcvt_f64_f32(vget_low_f32(vcvt_f32_f16(vreinterpret_f16_u16(bits))));
    return vcvt_f64_f32(vreinterpret_f32_u16(vzip1_u16(vdup_n_u16(0), bits)));
  }

  template <Format F>
  static void Store(char* at, Vector x) {
    if (F == kF64) return vst1q_f64(reinterpret_cast<double*>(at), x);
    const float32x2_t singles = vcvt_f32_f64(x);
    if (F == kF32) return vst1_f32(reinterpret_cast<float*>(at), singles);
    const float32x4_t twice = vcombine_f32(singles, singles);
    const uint32x4_t bits = vreinterpretq_u32_f32(twice);
    const uint32x4_t odd = vandq_u32(vshrq_n_u32(bits, 16), vdupq_n_u32(1));
    const uint16x4_t narrow = F == kF16 ? vreinterpret_u16_f16(vcvt_f16_f32(twice))
                                        : vaddhn_u32(bits, vaddq_u32(odd, vdupq_n_u32(0x7fff)));
    const uint32_t both = vget_lane_u32(vreinterpret_u32_u16(narrow), 0);
    memcpy(at, &both, sizeof both);
  }
};

}  // namespace

const VectorPath kNeon = MakePath<Neon>("neon");

}  // namespace fnpar
