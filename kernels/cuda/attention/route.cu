#include "cuda/attention/routes.h"

namespace ortgdn::cuda {

void Run(const AttentionParams& p, const Queue& queue) {
  if (p.fresh) FillCaches(p, queue);
  if (!p.batch.tokens) return;
  void* queries = queue.scratch.Allocate(p.batch.tokens * p.heads * p.size * SizeOf(p.cache_type));
  PrepareAttention(p, queries, queue);
  if (p.heads) (FitsFlash(p) ? RunFlash : RunGenericAttention)(p, queries, queue);
}

}  // namespace ortgdn::cuda
