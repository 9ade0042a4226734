// Chooses a stream mix's kernels.
#include "cuda/stream_mix/routes.h"

namespace ortgdn::cuda {

void Run(const StreamMixParams& p, const Queue& queue) {
  FitsFew(p, queue) ? RunFew(p, queue) : RunStaged(p, queue);
}

}  // namespace ortgdn::cuda
