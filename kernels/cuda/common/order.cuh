// Floats as unsigned integers in the same order, which warps reduce in one instruction.
#pragma once

#include "cuda/common/threads.cuh"

namespace ortgdn::cuda {

ORTGDN_DEVICE uint32_t Ordered(float x) {
  const uint32_t bits = __float_as_uint(__fadd_rn(x, 0));  // -0 becomes 0
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

ORTGDN_DEVICE float FromOrdered(uint32_t key) {
  return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key);
}

// A score and its index as one integer: the highest is the first of the highest scores.
using Ranked = uint64_t;

ORTGDN_DEVICE Ranked RankedOf(float score, int index) {
  return uint64_t{Ordered(score)} << 32 | static_cast<uint32_t>(~index);
}
ORTGDN_DEVICE int IndexOf(Ranked ranked) { return ~static_cast<int>(ranked); }
ORTGDN_DEVICE float ScoreOf(Ranked ranked) { return FromOrdered(ranked >> 32); }

ORTGDN_DEVICE Ranked WarpBest(Ranked x) {
  const uint32_t high = x >> 32, top = __reduce_max_sync(kWholeWarp, high);
  const uint32_t low = __reduce_max_sync(kWholeWarp, high == top ? static_cast<uint32_t>(x) : 0);
  return uint64_t{top} << 32 | low;
}

}  // namespace ortgdn::cuda
