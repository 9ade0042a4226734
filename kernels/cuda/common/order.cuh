// Floats as unsigned integers in the same order, which warps reduce in one instruction.
#pragma once

#include "cuda/common/elements.cuh"

namespace ortgdn::cuda {

ORTGDN_DEVICE uint32_t Ordered(float x) {
  const uint32_t bits = __float_as_uint(__fadd_rn(x, 0));  // -0 becomes 0
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

ORTGDN_DEVICE float FromOrdered(uint32_t key) {
  return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key);
}

}  // namespace ortgdn::cuda
