// What the mixture-of-experts kernels are given.
#pragma once

#include "params/projection.h"

namespace ortgdn {

inline constexpr int kMaxExperts = 1024;
inline constexpr int kMaxActiveExperts = 16;

// down(SiLU(gate x) * up x). Gate and up are of one size and form.
struct FeedForward {
  WeightMatrix gate, up;  // [width, hidden]
  WeightMatrix down;      // [hidden, width]
};

// With x the normalised input and p = softmax(router x), a token's output is
//   residual + sum of p[e] * Expert(e)(x) over its `active` likeliest experts
//            + sigmoid(shared_gate x) * shared(x).
// Of equal logits, the lower expert wins. NaN logits may choose any experts that exist.
// The routers' input is never rounded to FP8.
struct ExpertsParams : ProductOptions {
  DType type;  // of the activations: input, residual and output
  int tokens;  // at least 1
  int hidden;
  const void* input;  // [tokens, hidden]
  InputNorm norm;
  const void* residual;  // as input, and often the same buffer; or null
  void* output;          // as input; overlaps no input

  int experts, active;
  bool renormalize;     // the chosen p are divided by their sum
  WeightMatrix router;  // [experts, hidden]

  // Every expert's rows, one expert after another. The three agree in bits, block size and type.
  FeedForward routed;

  // Without a shared expert, these have no rows. Each may be dense or quantised.
  FeedForward shared;
  WeightMatrix shared_gate;  // [1, hidden]

  ORTGDN_ANYWHERE int Width() const { return routed.down.columns; }
  ORTGDN_ANYWHERE FeedForward Expert(int64_t e) const {
    return {routed.gate.Slice(e * Width(), Width()), routed.up.Slice(e * Width(), Width()),
            routed.down.Slice(e * hidden, hidden)};
  }
};

namespace cpu {
void Run(const ExpertsParams& params, const Pool& pool);
}  // namespace cpu

namespace cuda {
void Run(const ExpertsParams& params, const Queue& queue);
}  // namespace cuda

}  // namespace ortgdn
