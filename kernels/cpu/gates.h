// The decays and update rates of one chunk, for the value heads of one key head.
#pragma once

#include "cpu/primitives.h"
#include "cpu/scratch.h"

namespace ortgdn::cpu {

class Gates {
 public:
  Gates(const DeltaParams& params, int first_head, int most_tokens);

  // Reads and activates the gates of some token rows.
  void Read(int64_t first_row, int tokens);
  // exp(g), dense as [tokens, DecayWidth()].
  float* Decays() const { return rows_.Row(kDecays); }
  int DecayWidth() const { return p_.heads.Group() * decays_per_head_; }
  // `member` counts heads within the group. A per-key decay is left for the caller to apply.
  ChunkWeights Weights(int member, int tokens, const Gram& gram) const;

 private:
  enum Row { kDecays, kBetas, kALog, kDtBias, kRows };

  const DeltaParams& p_;
  const int first_head_, decays_per_head_;
  // Each has an element for every token and gate, so that they fill whole vectors.
  Scratch rows_;
};

}  // namespace ortgdn::cpu
