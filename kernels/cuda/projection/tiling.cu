// Chooses the tiled kernel's tiles.
#include <algorithm>

#include "cuda/common/threads.cuh"
#include "cuda/projection/tiled.h"

namespace ortgdn::cuda {

Tiling ChooseTiling(const Product& p, const Panels& panels, const Queue& queue) {
  const Panel& largest = panels.Largest();
  const int tokens = p.routing.experts ? p.routing.group_size : p.tokens;
  Tiling tiling{largest.bits == 4   ? 8
                : largest.bits == 8 ? 4
                                    : 2,
                1, largest.bits == 4 ? 2 : 4, 1, tokens <= 8 ? 4 : 3};
  if (p.routing.experts) tiling.token_teams = CeilDiv(tokens, kTeamTokens);
  int64_t blocks = 0;
  for (const Panel& panel : panels) blocks += CeilDiv(panel.Slabs(panel.rows), tiling.slabs);
  blocks *= p.routing.experts ? p.routing.group_count : CeilDiv(tokens, kTeamTokens);
  if (queue.clusters) {
    tiling.split = std::clamp<int64_t>(2 * queue.multiprocessors / blocks, 1,
                                       std::min(8, p.columns / kStepColumns));
  }
  return tiling;
}

}  // namespace ortgdn::cuda
