// Choosing a token's experts from the router's logits. Each function is a warp's work. Unless the
// kernel `kWaited` for its predecessor, L1 may hold older values at the logits' place.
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

struct alignas(8) Candidate {
  float logit;
  int expert;
};

// The shared memory that a warp needs to choose.
struct alignas(16) Shortlist {
  float logits[32];
  Candidate of[32];
};

template <bool kWaited, typename Logits>
ORTGDN_DEVICE Logits LoadLogits(const Logits* logits) {
  return kWaited ? *logits : __ldcg(logits);
}

// Takes a pass over the logits for each winner.
template <bool kWaited>
ORTGDN_DEVICE void ListOneByOne(const ExpertsParams& p, const float* logits, Shortlist& list) {
  Ranked last = 0;
#pragma unroll 1
  for (int slot = 0; slot < p.active; ++slot) {
    Ranked best = 0;
#pragma unroll 2
    for (uint32_t expert = Lane(); expert < p.experts; expert += 32) {
      const Ranked value = RankedOf(LoadLogits<kWaited>(logits + expert), expert);
      if ((slot == 0 || value < last) && value > best) best = value;
    }
    last = WarpBest(best);
    if (Lane() == 0) list.of[slot] = {ScoreOf(last), IndexOf(last)};
  }
}

// How many lanes have a larger value.
ORTGDN_DEVICE int RankAmongLanes(float value, Shortlist& list) {
  list.logits[Lane()] = value;
  __syncwarp();
  float ranks[2] = {};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float4 x = reinterpret_cast<const float4*>(list.logits)[i];
    ranks[0] += (x.x > value ? 1.f : 0) + (x.y > value ? 1.f : 0);
    ranks[1] += (x.z > value ? 1.f : 0) + (x.w > value ? 1.f : 0);
  }
  __syncwarp();
  return ranks[0] + ranks[1];
}

// No winner is below the kth largest of the lanes' maxima, and few others reach that. False if too
// many do, if NaNs leave too few, or if a winner ties.
template <bool kWaited, int kEach>
ORTGDN_DEVICE bool TryListAtOnce(const ExpertsParams& p, const float* logits, Shortlist& list) {
  const int first = kEach * Lane();
  float x[kEach], best = -INFINITY;
#pragma unroll
  for (int i = 0; i < kEach; i += 4) {
    float4 quad{-INFINITY, -INFINITY, -INFINITY, -INFINITY};
    if (first + i < p.experts)
      quad = LoadLogits<kWaited>(reinterpret_cast<const float4*>(logits + first + i));
    x[i] = quad.x, x[i + 1] = quad.y, x[i + 2] = quad.z, x[i + 3] = quad.w;
  }
#pragma unroll
  for (int i = 0; i < kEach; i += 4)
    best = fmaxf(best, fmaxf(fmaxf(x[i], x[i + 1]), fmaxf(x[i + 2], x[i + 3])));
  const bool leads = RankAmongLanes(best, list) < p.active;
  const float least = FromOrdered(__reduce_min_sync(kWholeWarp, leads ? Ordered(best) : ~0u));

  unsigned own = 0, place = 0;
#pragma unroll
  for (const float logit : x) own += logit >= least;
  const unsigned count = __reduce_add_sync(kWholeWarp, own), before = (1u << Lane()) - 1;
#pragma unroll
  for (int bit = 1; bit <= kEach; bit *= 2)
    place += bit * __popc(__ballot_sync(kWholeWarp, own & bit) & before);
  if (count > 32 || count < p.active) return false;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (x[i] >= least) list.of[place++] = {x[i], first + i};
  }
  __syncwarp();
  const Candidate candidate = Lane() < count ? list.of[Lane()] : Candidate{-INFINITY, 0};
  const int rank = RankAmongLanes(candidate.logit, list);
  // Equal logits have equal ranks.
  const bool wins = Lane() < count && rank < p.active;
  const unsigned winners = __popc(__ballot_sync(kWholeWarp, wins));
  if (__popc(__reduce_or_sync(kWholeWarp, wins ? 1u << rank : 0)) != winners) return false;
  if (wins) list.of[rank] = candidate;
  return true;
}

// Lists the p.active likeliest experts in order.
template <bool kWaited>
ORTGDN_DEVICE void ListLikeliest(const ExpertsParams& p, const float* logits, Shortlist& list) {
  const bool listed = p.experts % 4 == 0 && p.experts <= 512 &&
                      (p.experts <= 256 ? TryListAtOnce<kWaited, 8>(p, logits, list)
                                        : TryListAtOnce<kWaited, 16>(p, logits, list));
  if (!listed) ListOneByOne<kWaited>(p, logits, list);
  __syncwarp();
}

// Lane i, below p.active, gets the ith likeliest expert; the others get 0.
template <bool kWaited>
ORTGDN_DEVICE Choice Choose(const ExpertsParams& p, const float* logits, Shortlist& list) {
  ListLikeliest<kWaited>(p, logits, list);
  const bool chosen = Lane() < p.active;
  const Candidate own = list.of[chosen ? Lane() : 0];
  const float largest = list.of[0].logit,
              weight = chosen ? Exp2(kLog2E * (own.logit - largest)) : 0;
  float total = p.renormalize ? weight : 0;
#pragma unroll 4
  for (int expert = Lane(); expert < p.experts && !p.renormalize; expert += 32) {
    total += Exp2(kLog2E * (LoadLogits<kWaited>(logits + expert) - largest));
  }
  return {chosen ? own.expert : 0, __fdividef(weight, LaneSum(total))};
}

}  // namespace ortgdn::cuda
