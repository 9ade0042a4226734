// A ring of stages in shared memory, which some warps fill and others empty. It needs sm_90.
#pragma once

#include "cuda/common/barrier.cuh"

namespace ortgdn::cuda {

template <int kStages>
struct RingBarriers {
  Barrier filled[kStages], emptied[kStages];
};

// One warp's place in a ring. Its stage is full after phase `round` of `filled`, and free after the
// phase before that of `emptied`.
struct RingTurn {
  int stage = 0;
  unsigned round = 0;

  ORTGDN_DEVICE void Advance(int stages) {
    if (++stage == stages) stage = 0, ++round;
  }
};

}  // namespace ortgdn::cuda
