#include "cuda/experts/routes.h"

namespace ortgdn::cuda {

void Run(const ExpertsParams& p, const Queue& queue) {
  if (!TryFewTokens(p, queue)) RunGrouped(p, queue);
}

}  // namespace ortgdn::cuda
