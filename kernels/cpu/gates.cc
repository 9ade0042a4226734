#include "cpu/gates.h"

namespace ortgdn::cpu {

Gates::Gates(const DeltaParams& params, int first_head, int most_tokens)
    : p_(params),
      first_head_(first_head),
      decays_per_head_(params.per_key_decay ? params.heads.key_size : 1),
      rows_(kRows, int64_t{most_tokens} * DecayWidth()) {
  if (p_.gate_activation == GateActivation::kNone) return;
  for (int64_t i = 0; i < int64_t{most_tokens} * DecayWidth(); ++i) {
    const int gate = first_head * decays_per_head_ + i % DecayWidth();
    const int head = gate / decays_per_head_;
    rows_.Row(kALog)[i] = p_.a_log[head];
    rows_.Row(kDtBias)[i] = p_.dt_bias[p_.per_key_bias ? gate : head];
  }
}

void Gates::Read(int64_t first_row, int tokens) {
  const Primitives& simd = Simd();
  const int64_t group = p_.heads.Group(), width = DecayWidth();
  if (p_.decay.data) {
    simd.copy(View(p_.decay, p_.gate_type).At(first_row, first_head_ * decays_per_head_),
              View(Decays(), width), tokens, width);
  }
  if (p_.beta.data) {
    simd.copy(View(p_.beta, p_.gate_type).At(first_row, first_head_),
              View(rows_.Row(kBetas), group), tokens, group);
  }
  simd.activate_gates(
      {p_.gate_activation, p_.gate_lower_bound, rows_.Row(kALog), rows_.Row(kDtBias)}, Decays(),
      tokens * width, rows_.Row(kBetas), p_.beta_sigmoid ? tokens * group : 0);
  if (!p_.decay.data) std::fill_n(Decays(), tokens * width, 1);
}

// Decays over several tokens are running products. Differences of summed logs would lose a weak
// gate behind a strong one, and turn -inf into NaN.
ChunkWeights Gates::Weights(int member, int tokens, const Gram& gram) const {
  ChunkWeights w{};
  w.scale = p_.scale;
  w.retrieve = p_.beta.data;
  const int64_t group = p_.heads.Group();
  for (int t = 0; t < tokens; ++t) {
    const float decay = p_.per_key_decay ? 1 : Decays()[t * group + member];
    w.beta[t] = rows_.Row(kBetas)[t * group + member];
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
