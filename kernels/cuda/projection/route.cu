// Chooses a projection's kernels.
#include "cuda/projection/routes.h"

namespace ortgdn::cuda {

void Run(const Product& product, const Queue& queue) {
  Product p = product;
  if (p.norm.gain) p.input = Normalize(p.input, p.type, p.tokens, p.columns, p.norm, queue);
  p.norm = {};
  RunGeneric(p, queue);
}

void Run(const ProjectionParams& p, const Queue& queue) { Run(Product{p, p.type, {}}, queue); }

}  // namespace ortgdn::cuda
