// Choosing a token's experts from the router's logits.
#pragma once

#include "cuda/common/gates.cuh"
#include "cuda/common/order.cuh"
#include "cuda/common/threads.cuh"
#include "params/experts.h"

namespace ortgdn::cuda {

struct Choice {
  int expert;
  float weight;
};

// No float gives 0, which marks an expert that is taken.
ORTGDN_DEVICE uint32_t SortKey(float x) { return max(Ordered(x), 1u); }

template <int kEach>
ORTGDN_DEVICE Choice ChooseAmong(const ExpertsParams& p, const float* logits) {
  uint32_t keys[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int expert = 32 * i + Lane();
    keys[i] = expert < p.experts ? SortKey(__ldcg(logits + min(expert, p.experts - 1))) : 0;
  }
  Choice mine{0, 0};
  float largest = 0;
  for (int slot = 0; slot < p.active; ++slot) {
    uint32_t best = 0, expert = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (keys[i] > best) best = keys[i], expert = 32 * i + Lane();
    }
    const uint32_t top = __reduce_max_sync(kWholeWarp, best);
    expert = __reduce_min_sync(kWholeWarp, best == top ? expert : kMaxExperts);
#pragma unroll
    for (int i = 0; i < kEach; ++i) keys[i] = 32 * i + Lane() == expert ? 0 : keys[i];
    if (slot == 0) largest = FromOrdered(top);
    if (slot == Lane()) mine = {static_cast<int>(expert), __expf(FromOrdered(top) - largest)};
  }
  float total = mine.weight;
  if (!p.renormalize) {
#pragma unroll
    for (const uint32_t key : keys) total += key ? __expf(FromOrdered(key) - largest) : 0;
  }
  mine.weight /= LaneSum(total);
  return mine;
}

// A warp's work. Lane i, below p.active, gets the ith likeliest expert; the others get 0.
ORTGDN_DEVICE Choice Choose(const ExpertsParams& p, const float* logits) {
  return p.experts <= 256 ? ChooseAmong<8>(p, logits) : ChooseAmong<kMaxExperts / 32>(p, logits);
}

}  // namespace ortgdn::cuda
