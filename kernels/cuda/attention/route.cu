#include "cuda/attention/routes.h"

namespace ortgdn::cuda {

void Run(const AttentionParams& p, const Queue& queue) {
  if (p.fresh) FillCaches(p, queue);
  if (!p.batch.tokens) return;
  void* queries = queue.scratch.Allocate(p.batch.tokens * p.heads * p.size * SizeOf(p.cache_type));
  const bool flash = p.heads && FitsFlash(p);
  const KeyMask mask = flash ? MaskKeys(p, queue) : KeyMask{};
  PrepareAttention(p, queries, queue);
  if (flash) return RunFlash(p, queries, mask, queue);
  if (p.heads) RunGenericAttention(p, queries, queue);
}

}  // namespace ortgdn::cuda
