#include "cuda/attention/routes.h"
#include "cuda/common/launch.cuh"
#include "cuda/common/threads.cuh"
#include "cuda/indexer/routes.h"

namespace ortgdn::cuda {

// The host does not know the lengths, so every token gets room for the longest context.
constexpr int64_t kMostScores = 1 << 25;

void Run(const IndexerParams& params, const Queue& queue) {
  IndexerParams p = params;
  if (p.fresh) {
    p.values = p.keys, p.old_values = p.old_keys;
    FillCaches(p, queue);
  }
  const int64_t count = p.batch.tokens, row_bytes = p.size * SizeOf(p.type);
  if (!count) return;
  if (p.last_rows) p.pooled = Allocate<char>(p.batch.requests * p.MostBlocks() * row_bytes, queue);
  void* queries = Allocate<char>(count * p.heads * row_bytes, queue);
  IndexedToken* tokens = Allocate<IndexedToken>(count, queue);
  PrepareIndexer(p, queries, tokens, queue);

  const int64_t stride = CeilDiv(std::max(p.MostBlocks(), 1), 32) * 32;
  const int64_t step = std::clamp<int64_t>(kMostScores / stride, 1, count);
  Round round{tokens, 0, 0, Allocate<float>(step * stride, queue), stride};
  for (; round.begin < count; round.begin = round.end) {
    round.end = static_cast<int>(std::min(round.begin + step, count));
    ScoreBlocks(p, queries, round, queue);
    ChooseBlocks(p, round, queue);
  }
}

}  // namespace ortgdn::cuda
