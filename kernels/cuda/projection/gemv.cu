#include <algorithm>

#include "cuda/common/launch.cuh"
#include "cuda/projection/gemv.cuh"

namespace ortgdn::cuda {
namespace {

template <DType T>
__global__ void __launch_bounds__(kGemvThreads, 2) GemvKernel(const __grid_constant__ Gemv g) {
  extern __shared__ __align__(128) char shared[];
  const Panel& panel = g.panels.OfBlock(blockIdx.x);
  const int begin = (blockIdx.x - panel.first_block) * panel.block_rows;
  if (!g.constant_weights) AwaitPredecessor();
  MultiplyShare<T>(g, panel, {begin, min(begin + panel.block_rows, panel.rows), 0, 0, 0}, shared);
}

// Gives every block about the same bytes to read. Returns the most slabs that a block has.
int Divide(Panels& panels, int blocks) {
  int64_t bytes = 0;
  for (const Panel& panel : panels) bytes += panel.StepBytes();
  Panel& largest = panels.of[&panels.Largest() - panels.of];
  int left = blocks, slabs = 0;
  const auto give = [&](Panel& panel, int64_t share) {
    panel.block_rows = CeilDiv(panel.rows, std::max<int64_t>(share, 1));
    left -= panel.Blocks();
    slabs = std::max(slabs, panel.Slabs(panel.block_rows));
  };
  for (Panel& panel : panels) {
    if (&panel != &largest) give(panel, CeilDiv(panel.StepBytes() * blocks, bytes));
  }
  give(largest, left);
  return slabs;
}

}  // namespace

bool PlanGemv(Gemv& g, int blocks, const Queue& queue) {
  const GemvTuning& t = gemv_tuning;
  if (g.tokens > kGemvTokens || !Aligned(g.input, 16) || !Aligned(g.norm.gain, 16)) return false;
  g.warps = t.warps, g.release = t.release, g.ahead = t.ahead;
  blocks *= t.per_sm                                                                 ? t.per_sm
            : g.panels.Largest().StepBytes() * (g.columns / kStepColumns) > 10 << 20 ? 2
                                                                                     : 1;
  int slabs = Divide(g.panels, blocks);
  for (int waves = 2; slabs * g.tokens > t.most_slabs; ++waves)
    slabs = Divide(g.panels, waves * blocks);
  g.blocks = g.panels.Number();
  int slab_bytes = 0, needed = 0;
  for (const Panel& panel : g.panels) {
    const int step = GemvStep(panel);
    const int steps = CeilDiv(panel.Slabs(panel.block_rows) * (g.columns / step), g.warps);
    slab_bytes = std::max(slab_bytes, panel.BytesOfSlab(step));
    needed = std::max(needed, steps * panel.BytesOfSlab(step));
  }
  const int token_bytes = g.tokens * TokenPitch(g.columns);
  const int gain_bytes = g.norm.gain ? g.columns * SizeOf(g.norm.gain_type) : 0;
  const int square_bytes = g.tokens * g.warps * sizeof(float);
  const int sum_bytes = slabs * kSlabRows * square_bytes;
  const int room = std::min(t.most_shared, queue.shared_bytes) - token_bytes - gain_bytes -
                   square_bytes - sum_bytes;
  g.ring_bytes = std::min({needed, std::max(t.ring, slab_bytes), room / g.warps / 16 * 16});
  g.tokens_at = g.warps * g.ring_bytes;
  g.gain_at = g.tokens_at + token_bytes;
  g.squares_at = g.gain_at + gain_bytes;
  g.sums_at = g.squares_at + square_bytes;
  g.shared_bytes = g.sums_at + sum_bytes;
  return g.ring_bytes >= slab_bytes;
}

void RunGemv(const Gemv& g, const Queue& queue) {
  WithHalfType(g.type, [&](auto type) {
    Launch(GemvKernel<type()>, {g.blocks, 32 * g.warps, static_cast<size_t>(g.shared_bytes)}, queue,
           g);
  });
}

}  // namespace ortgdn::cuda
