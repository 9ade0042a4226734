// What the sampling kernels share. A block takes one slice of one row's vocabulary.
#pragma once

#include "cuda/common/order.cuh"
#include "cuda/common/threads.cuh"
#include "params/sample.h"

namespace ortgdn::cuda {

inline constexpr int kSliceThreads = 256, kSliceEach = 8, kSlice = kSliceThreads * kSliceEach;

inline constexpr Ranked kNothing = 0, kNotFinite = ~kNothing;

ORTGDN_DEVICE int TokenOf(Ranked ranked) { return ranked == kNotFinite ? -1 : IndexOf(ranked); }

// The best of `count`, found by a warp.
ORTGDN_DEVICE Ranked BestOf(const Ranked* all, int count, Ranked below = kNotFinite) {
  Ranked best = kNothing;
#pragma unroll 4
  for (int i = Lane(); i < count; i += 32) {
    if (all[i] <= below) best = max(best, all[i]);
  }
  return WarpBest(best);
}

ORTGDN_DEVICE Ranked BlockBest(Ranked x) {
  __shared__ Ranked warps[kSliceThreads / 32];
  x = WarpBest(x);
  __syncthreads();
  if (Lane() == 0) warps[threadIdx.x / 32] = x;
  __syncthreads();
  return BestOf(warps, kSliceThreads / 32);
}

// Top-k and top-p each find the lowest logit to keep by three passes over its bits. A pass sums
// weights into a histogram, and the next one picks the bin in which the goal is reached. A last
// pass sums what is kept, for rows with a proposal.
inline constexpr int kBins = 2048, kLevels = 3, kPasses = 2 * kLevels + 1;

struct Cut {
  uint32_t floor;   // what earlier filters keep, as Ordered
  uint32_t prefix;  // the bits of this filter's floor that are known
  uint64_t goal;    // the weight still to keep, among the logits with that prefix
  uint64_t total;   // of the last histogram
};

// One row's scratch.
struct Search {
  unsigned long long histograms[kPasses][kBins];
  Cut cuts[kPasses];  // as each pass began
};

struct Workspace {
  int slices;
  Ranked* best;  // [rows][slices], after the adjustments

  // The rest only with settings.
  Ranked* drawn;     // as `best`
  float2* softmax;   // as `best`: the highest given logit, and the sum of exponentials below it
  Ranked* leaders;   // [rows][slices][kMostAlternatives], packed to the number wanted
  float* adjusted;   // [rows][slices * kSlice], -inf past the vocabulary
  Search* searches;  // [rows]

  ORTGDN_DEVICE int Row() const { return blockIdx.x / slices; }
  ORTGDN_DEVICE int Slice() const { return blockIdx.x % slices; }
  ORTGDN_DEVICE int Token(int i) const { return Slice() * kSlice + threadIdx.x * kSliceEach + i; }
  ORTGDN_DEVICE float& Adjusted(int i) const {
    return adjusted[int64_t{blockIdx.x} * kSlice + i * kSliceThreads + threadIdx.x];
  }
  ORTGDN_DEVICE Ranked RowBest(const Ranked* all, int row) const {
    return BestOf(all + int64_t{row} * slices, slices);
  }
};

// Filters the adjusted logits of the rows that have a temperature, and fills `drawn`.
void Draw(const SampleParams& p, const Workspace& w, const Queue& queue);

}  // namespace ortgdn::cuda
