// wgmma's description of TokenTiles, in a form that ptxas keeps in uniform registers. For sm_90a
// only.
#pragma once

#include "cuda/common/wgmma.cuh"

namespace ortgdn::cuda {

class Operand {
 public:
  ORTGDN_DEVICE Operand(const TokenTile* tiles, int leading_bytes) {
    const uint64_t whole = Describe(tiles, leading_bytes, 8 * 8 * sizeof(uint4), true);
    low_ = Uniform(static_cast<int>(whole)), high_ = whole >> 32;
  }
  ORTGDN_DEVICE uint64_t operator+(int pieces) const {
    uint64_t whole;
    asm("mov.b64 %0, {%1, %2};" : "=l"(whole) : "r"(low_ + pieces), "r"(high_));
    return whole;
  }

 private:
  uint32_t low_, high_;
};

}  // namespace ortgdn::cuda
