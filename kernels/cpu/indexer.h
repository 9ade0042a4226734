// What the two indexers share.
#pragma once

#include <algorithm>

#include "cpu/attention_heads.h"
#include "params/indexer.h"

namespace ortgdn::cpu {

// Of row(0), row(1), ...
template <typename Row>
Head MeanOf(int count, int size, Row row) {
  Head mean{}, x;
  for (int i = 0; i < count; ++i) {
    Simd().copy(row(i), x.View(), 1, size);
    SimdProducts().scale_and_add(1.0f / count, {x.x, 0}, mean.View(), mean.View(), 1, size);
  }
  return mean;
}

// A NaN adds nothing, so scores can always be sorted.
inline void AddRelu(const float* from, float* to, int count) {
  for (int i = 0; i < count; ++i) to[i] += std::max(0.0f, from[i]);
}

}  // namespace ortgdn::cpu
