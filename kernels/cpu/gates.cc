#include "cpu/gates.h"

#include <cmath>

namespace ortgdn::cpu {
namespace {

float Sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

float Softplus(float x) { return std::max(x, 0.f) + std::log1p(std::exp(-std::abs(x))); }

}  // namespace

Gates::Gates(const DeltaParams& params, int first_head, int most_tokens)
    : p_(params),
      first_head_(first_head),
      decays_per_head_(params.per_key_decay ? params.heads.key_size : 1),
      decays_(most_tokens, DecayWidth()),
      betas_(most_tokens, params.heads.Group()) {}

void Gates::Read(int64_t first_row, int tokens) {
  const int group = p_.heads.Group(), width = DecayWidth();
  if (p_.decay.data) {
    Simd().copy(View(p_.decay, p_.gate_type).At(first_row, first_head_ * decays_per_head_),
                decays_.At(0), tokens, width);
  }
  if (p_.beta.data) {
    Simd().copy(View(p_.beta, p_.gate_type).At(first_row, first_head_), betas_.At(0), tokens,
                group);
  }
  for (int t = 0; t < tokens; ++t) {
    float *decays = decays_.Row(t), *betas = betas_.Row(t);
    for (int i = 0; i < width; ++i) {
      decays[i] = p_.decay.data ? std::exp(LogDecay(decays[i], i)) : 1;
    }
    if (p_.beta_sigmoid) std::transform(betas, betas + group, betas, Sigmoid);
  }
}

float Gates::LogDecay(float raw, int column) const {
  if (p_.gate_activation == GateActivation::kNone) return raw;
  const int index = first_head_ * decays_per_head_ + column, head = index / decays_per_head_;
  const float rate = std::exp(p_.a_log[head]);
  const float shifted = raw + p_.dt_bias[p_.per_key_bias ? index : head];
  return p_.gate_activation == GateActivation::kSoftplus
             ? -rate * Softplus(shifted)
             : p_.gate_lower_bound * Sigmoid(rate * shifted);
}

// Decays over several tokens are running products. Differences of summed logs would lose a weak
// gate behind a strong one, and turn -inf into NaN.
ChunkWeights Gates::Weights(int member, int tokens, const Gram& gram) const {
  ChunkWeights w{};
  w.scale = p_.scale;
  w.retrieve = p_.beta.data;
  for (int t = 0; t < tokens; ++t) {
    const float decay = p_.per_key_decay ? 1 : decays_.Row(t)[member];
    w.beta[t] = betas_.Row(t)[member];
    w.carried[t] = t ? w.carried[t - 1] * decay : decay;
    for (int s = 0; s <= t; ++s) {
      w.remaining[s] = s < t ? w.remaining[s] * decay : 1;
      w.mix[t][s] = w.remaining[s] * gram[t][s];
      w.mix[t][kChunk + s] = w.remaining[s] * gram[t][kChunk + s];
    }
  }
  return w;
}

}  // namespace ortgdn::cpu
