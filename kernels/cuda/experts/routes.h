// The kernels that route.cu chooses among for the mixture of experts.
#pragma once

#include "cuda/projection/routes.h"
#include "params/experts.h"

namespace ortgdn::cuda {

// Up to four tokens in three launches. False, with nothing launched, if it cannot take them.
bool TryFewTokens(const ExpertsParams& p, const Queue& queue);

// Any shape.
void RunGrouped(const ExpertsParams& p, const Queue& queue);

}  // namespace ortgdn::cuda
