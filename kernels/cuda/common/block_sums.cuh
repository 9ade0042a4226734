// Sums over the threads of a block, all of which must call them.
#pragma once

#include "cuda/common/threads.cuh"

namespace ortgdn::cuda {

// The sum over a block of `warps`, in every thread. A barrier must come before a second call.
template <int kMostWarps = 32>
ORTGDN_DEVICE float BlockSum(float value, unsigned warps = kMostWarps) {
  __shared__ float sums[kMostWarps];
  value = LaneSum(value);
  if (Lane() == 0) sums[threadIdx.x / 32] = value;
  __syncthreads();
  return LaneSum(Lane() < warps ? sums[Lane()] : 0);
}

// The sum over the threads before this one.
template <int kWarps>
ORTGDN_DEVICE int SumBefore(int value) {
  __shared__ int totals[kWarps];
  const int through = SumThroughLane(value), warp = Warp();
  __syncthreads();  // the last sum has been read
  if (Lane() == 31) totals[warp] = through;
  __syncthreads();
  const int earlier = static_cast<int>(Lane()) < warp ? totals[Lane()] : 0;
  return __reduce_add_sync(kWholeWarp, earlier) + through - value;
}

}  // namespace ortgdn::cuda
