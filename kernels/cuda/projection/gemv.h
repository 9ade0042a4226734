// A launch of the matrix-vector kernel (see gemv.cuh).
#pragma once

#include "cuda/entry.h"
#include "cuda/projection/panel.h"

namespace ortgdn::cuda {

inline constexpr int kGemvTokens = 8;
inline constexpr int kGemvDenseColumns = 128;

inline int GemvStep(const Panel& panel) { return panel.bits ? kStepColumns : kGemvDenseColumns; }

struct Gemv {
  DType type;
  int tokens, columns;
  const void* input;
  InputNorm norm;
  const void* residual;
  bool constant_weights;
  Panels panels;

  // These are set by PlanGemv. Shared memory has the warps' rings, the tokens, the gain, the
  // tokens' squares and the warps' sums, in that order.
  int blocks, warps;
  int ring_bytes;  // of one warp
  int tokens_at, gain_at, squares_at, sums_at, shared_bytes;
  int release, ahead, contiguous;  // TUNE
};

struct GemvTuning {  // TUNE
  int warps = 8, ring = 4 * 2304, per_sm = 0, release = 1, ahead = 0, contiguous = 0,
      most_slabs = 32;
  int max_tokens = 2, most_shared = 113 << 10;
};
inline GemvTuning gemv_tuning;

// Divides the rows among about `blocks` blocks. False if the tokens do not fit in shared memory.
bool PlanGemv(Gemv& g, int blocks, const Queue& queue);
void RunGemv(const Gemv& g, const Queue& queue);

}  // namespace ortgdn::cuda
