// Sample, as its kernels get it, and the arithmetic that both must do alike.
#pragma once

#include <cmath>

#include "params.h"

namespace ortgdn {

inline constexpr int kMostAlternatives = 20, kLargestVocabulary = 1 << 22;

struct SampleSettings {
  float temperature, top_p, min_p, presence, frequency, repetition;

  // `count` is as in Adjustment.
  ORTGDN_ANYWHERE float Penalize(float logit, int count) const {
    if (count >= 0) logit = logit > 0 ? logit / repetition : logit * repetition;
    return count > 0 ? logit - presence - count * frequency : logit;
  }
};

struct SampleOptions {
  int32_t top_k;
  uint32_t seed_low, seed_high;
  int32_t alternatives, first_adjustment, adjustments, mask, proposal;
};

struct Adjustment {
  int32_t token;
  int32_t count;  // in the reply; 0 if only in the prompt, -1 if in neither
};

// The random numbers of one position, by SplitMix64.
class Noise {
 public:
  ORTGDN_ANYWHERE Noise(const SampleOptions& options, int32_t position)
      : stream_(Mix(Mix(uint64_t{options.seed_high} << 32 | options.seed_low, 0), position)) {}

  // Strictly between 0 and 1, and finest near 0, where a token that is unlikely wins.
  ORTGDN_ANYWHERE float Uniform(int32_t token) const {
    const auto bits = static_cast<uint32_t>(Mix(stream_, token) >> 32);
    return fminf((static_cast<float>(bits) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
  }
  ORTGDN_ANYWHERE float Gumbel(int32_t token) const { return -logf(-log1pf(-Uniform(token))); }

 private:
  static ORTGDN_ANYWHERE uint64_t Mix(uint64_t x, uint32_t index) {
    x += (uint64_t{index} + 1) * 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
  }

  uint64_t stream_;
};

struct SampleParams {
  DType type;
  int rows, vocabulary;
  const void* logits;
  const int32_t* drafts;  // or null
  int requests;
  const int32_t* first_rows;

  const SampleSettings* settings;  // null for plain greedy rows, which use nothing below
  const SampleOptions* options;
  const int32_t* positions;
  const Adjustment* adjustments;
  const float* biases;
  const uint32_t* masks;
  const float* proposals;
  const int32_t* latest;  // or null
  int adjustment_count, mask_count, proposal_count;

  int32_t *tokens, *accepted;  // the second may be null
  float* logprobs;             // null, or given with `alternatives`
  int32_t* alternatives;

  ORTGDN_ANYWHERE int Draft(int row) const {
    return drafts && 0 <= row && row < rows && drafts[row] < vocabulary ? drafts[row] : -1;
  }

  // Visits the tokens of the row's reply that its adjustments do not count.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
  template <typename Visit>
  ORTGDN_ANYWHERE void ForEachUncounted(int row, Visit visit) const {
    for (int before = row - 1; Draft(before) >= 0; --before) visit(Draft(before));
    if (latest && 0 <= latest[row] && latest[row] < vocabulary) visit(latest[row]);
  }

  ORTGDN_ANYWHERE bool Allows(const SampleOptions& o, int token) const {
    if (o.mask < 0 || o.mask >= mask_count) return true;
    return masks[int64_t{o.mask} * ((vocabulary + 31) / 32) + token / 32] >> token % 32 & 1;
  }

  // What the row's draft was drawn from, or null.
  ORTGDN_ANYWHERE const float* Proposal(int row) const {
    const int index = options[row].proposal;
    const bool given = 0 <= index && index < proposal_count && Draft(row) >= 0;
    return given ? proposals + int64_t{index} * vocabulary : nullptr;
  }

  // A kept token's score in the draw, from its logit less the highest, over the temperature. Only a
  // row with a proposal needs `total`, the sum of the exponentials of those.
  ORTGDN_ANYWHERE float Score(int row, const Noise& noise, const float* proposal, int token,
                              float scaled, float total) const {
    if (!proposal) return scaled + noise.Gumbel(token);
    const float p = expf(scaled) / total, q = proposal[token];
    if (token == drafts[row] && noise.Uniform(vocabulary) * q < p) return INFINITY;
    return p > q ? logf(p - q) + noise.Gumbel(token) : -INFINITY;
  }

#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
  template <typename TokenOf>
  ORTGDN_ANYWHERE int Accepted(int request, TokenOf token_of) const {
    const int first = first_rows[request];
    if (Draft(first) < 0) return 0;
    int row = first;
    while (Draft(row) >= 0 && token_of(row) == Draft(row)) ++row;
    return row - first + 1;
  }
};

namespace cpu {
void Run(const SampleParams& params, const Pool& pool);
}
namespace cuda {
void Run(const SampleParams& params, const Queue& queue);
}

}  // namespace ortgdn
