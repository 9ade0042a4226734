// The gain of a projection's norm.
#pragma once

#include "cuda/common/mma.cuh"

namespace ortgdn::cuda {

// Eight gains from `column` on, a multiple of 8. Their `type` is T or float.
template <DType T, typename Index>
ORTGDN_DEVICE void LoadGain(const void* gains, DType type, Index column, float (&gain)[8]) {
  if (type == T) {
    UnpackBlock<T>(*reinterpret_cast<const uint4*>(static_cast<const char*>(gains) + 2 * column),
                   gain);
  } else {
    for (int i = 0; i < 8; ++i) gain[i] = static_cast<const float*>(gains)[column + i];
  }
}

}  // namespace ortgdn::cuda
