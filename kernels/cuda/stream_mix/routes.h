// The kernels that route.cu chooses among for a stream mix.
#pragma once

#include "cuda/entry.h"
#include "params/stream_mix.h"

namespace ortgdn::cuda {

// Two launches, for a few tokens in half precision.
bool FitsFew(const StreamMixParams& p, const Queue& queue);
void RunFew(const StreamMixParams& p, const Queue& queue);

// Any shape and type: the projection's products, between three kernels.
void RunStaged(const StreamMixParams& p, const Queue& queue);

}  // namespace ortgdn::cuda
