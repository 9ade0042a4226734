// The scalar functions of the ops.
#pragma once

#include "cuda/common/elements.cuh"
#include "params/delta.h"

namespace ortgdn::cuda {

inline constexpr float kLog2E = 1.4426950408889634f;

ORTGDN_DEVICE float Exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

ORTGDN_DEVICE float Tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

ORTGDN_DEVICE float Sigmoid(float x) {
  float y = 1 + Exp2(-kLog2E * x);
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(y));
  return y;
}

// log(1 + exp(x)), without the branches of log1pf. log(1 + y) = 2 atanh(y / (2 + y)), whose series
// reaches a float's precision in seven terms.
ORTGDN_DEVICE float Softplus(float x) {
  const float y = Exp2(-kLog2E * fabsf(x)), s = __fdividef(y, 2 + y);
  float series = 0;
#pragma unroll
  for (int n = 13; n > 0; n -= 2) series = series * (s * s) + 2.f / n;
  return fmaxf(x, 0) + s * series;
}

// sigmoid(x), times x if `silu`, for a result of type T. The hardware's tanh halves the work, and
// its error is far below a 16-bit rounding.
template <DType T>
ORTGDN_DEVICE float Swish(float x, bool silu = true) {
  if constexpr (T == DType::kFloat32) {
    return (silu ? x : 1) * Sigmoid(x);
  } else {
    const float half = 0.5f * x, factor = silu ? half : 0.5f;
    return factor * Tanh(half) + factor;
  }
}

ORTGDN_DEVICE float InverseRms(const NormParams& p, float squares) {
  return rsqrtf(squares * __fdividef(1, p.size) + p.epsilon);
}

// What multiplies a query or key whose squares sum to `squares`.
ORTGDN_DEVICE float InverseNorm(const DeltaParams& p, float squares) {
  return p.normalize ? fminf(rsqrtf(squares + p.qk_epsilon), __fdividef(1, p.qk_min_norm)) : 1;
}

// The gate inputs of one token and head, and of one key when the decay is per key.
struct Gates {
  uint32_t decay_bits = 0, beta_bits = 0;
  float a_log = 0, dt_bias = 0;

  ORTGDN_DEVICE void Load(const DeltaParams& p, int64_t row, int head, int key = 0) {
    const int at = p.per_key_decay ? head * p.heads.key_size + key : head;
    decay_bits = p.decay.data ? LoadBits(p.decay, p.gate_type, row, at) : 0;
    beta_bits = p.beta.data ? LoadBits(p.beta, p.gate_type, row, head) : 0;
    if (p.a_log) a_log = p.a_log[head], dt_bias = p.dt_bias[p.per_key_bias ? at : head];
  }

  ORTGDN_DEVICE float LogDecay(const DeltaParams& p) const {
    if (!p.decay.data) return 0;
    const float x = Decode(decay_bits, p.gate_type) + dt_bias;
    if (p.gate_activation == GateActivation::kNone) return x;
    const float rate = Exp2(kLog2E * a_log);
    if (p.gate_activation == GateActivation::kSigmoid) {
      return p.gate_lower_bound * Sigmoid(rate * x);
    }
    return -rate * Softplus(x);
  }

  ORTGDN_DEVICE float Beta(const DeltaParams& p) const {
    if (!p.beta.data) return 1;
    const float x = Decode(beta_bits, p.gate_type);
    return p.beta_sigmoid ? Sigmoid(x) : x;
  }
};

}  // namespace ortgdn::cuda
