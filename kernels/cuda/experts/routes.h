// The kernels that route.cu chooses among for the mixture of experts.
#pragma once

#include "cuda/projection/routes.h"
#include "params/experts.h"

namespace ortgdn::cuda {

template <typename T>
T* Allocate(int64_t count, const Queue& queue) {
  return static_cast<T*>(queue.scratch.Allocate(count * sizeof(T)));
}

// Up to four tokens in three launches. False, with nothing launched, if it cannot take them.
bool TryFewTokens(const ExpertsParams& p, const Queue& queue);

// Any shape.
void RunGrouped(const ExpertsParams& p, const Queue& queue);

}  // namespace ortgdn::cuda
