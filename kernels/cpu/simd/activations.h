// Transcendental functions of vectors, good to a few units in the last place.
#pragma once

#include "cpu/primitives.h"
#include "cpu/simd/vector.h"

namespace ortgdn::cpu::ORTGDN_PATH {

// exp(x) = 2^n exp(x - n ln 2), with a Taylor series for the second factor. It is zero from -88
// down, and stays finite above 88.
ORTGDN_INLINE Vec Exp(Vec x) {
  constexpr float kLog2E = 1.44269504f, kLn2 = 0.693147181f;
  constexpr float kRound = 0x1.8p23f + 127;  // leaves n's exponent field in the low bits
  x = Max(Min(x, Splat(88)), Splat(-88));
  const Vec rounded = x * kLog2E + kRound;
  const Vec r = x - (rounded - kRound) * kLn2;
  const Vec high = 1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720)));
  return (1 + r * (1 + r * (1.f / 2 + r * high))) * BitCast<Vec>(BitCast<Bits>(rounded) << 23);
}

ORTGDN_INLINE Vec TimesSigmoid(Vec factor, Vec x) { return factor / (1 + Exp(-x)); }

// max(x, 0) + log(1 + e) for e = exp(-|x|), where log(1 + e) = 2 atanh(e / (2 + e)).
ORTGDN_INLINE Vec Softplus(Vec x) {
  const Vec e = Exp(Min(x, -x)), s = e / (2 + e);
  Vec series{};
  ORTGDN_EACH(i, 7) series = series * (s * s) + 2.f / (13 - 2 * i);
  return Max(x, Vec{}) + s * series;
}

inline void ActivateGates(const GateForm& form, float* decays, int64_t decay_count, float* betas,
                          int64_t beta_count) {
  for (int64_t i = 0; i < decay_count; i += kLanes) {
    Vec g = Load(decays + i);
    if (form.activation != GateActivation::kNone) {
      const Vec rate = Exp(Load(form.a_log + i)), shifted = g + Load(form.dt_bias + i);
      g = form.activation == GateActivation::kSoftplus
              ? -rate * Softplus(shifted)
              : TimesSigmoid(Splat(form.lower_bound), rate * shifted);
    }
    Store(decays + i, Exp(g));
  }
  for (int64_t i = 0; i < beta_count; i += kLanes) {
    Store(betas + i, TimesSigmoid(Splat(1), Load(betas + i)));
  }
}

}  // namespace ortgdn::cpu::ORTGDN_PATH
