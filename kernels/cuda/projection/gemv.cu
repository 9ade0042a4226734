#include <algorithm>

#include "cuda/common/launch.cuh"
#include "cuda/projection/gemv.cuh"

namespace ortgdn::cuda {
namespace {

constexpr int kMostSumBytes = 36 << 10;
static_assert(kMostSumBytes / sizeof(float4) <= 1 << 12 && kGemvTokens <= 4,
              "GemvBlock::Output packs the indices of sums and tokens");

template <DType T>
__global__ void __launch_bounds__(kGemvThreads, 2) GemvKernel(const __grid_constant__ Gemv g) {
  extern __shared__ __align__(128) char shared[];
  const int task = g.tasks.IndexOfBlock(blockIdx.x);
  if (!g.constant_weights) AwaitPredecessor();
  const GemvBlock<T> block(g, task, shared);
  SwitchStrip<T>(g.tasks.of[task],
                 [&](auto tag) { block.template Run<typename decltype(tag)::Type>(); });
}

// Gives every block about the same bytes to read. Returns the bytes that its sums need.
int64_t Divide(Gemv& g, int blocks) {
  g.tasks.Divide(blocks);
  int64_t most = 0;
  Gemv::Strips* strips = g.strips;
  for (MatrixTask& task : g.tasks) {
    task.blocks = std::min(task.blocks, task.rows);
    task.share = task.rows / task.blocks;
    const int outputs = CeilDiv(task.rows, task.blocks), bands = CeilDiv(outputs, kStripRows);
    const int count = bands << task.swiglu, steps = g.columns / StripColumns(task.bits);
    *strips++ = {count, static_cast<int>(CeilDiv(int64_t{count} * steps, kGemvTeams)),
                 Divisor::Of(CeilDiv(outputs, bands)), Divisor::Of(steps)};
    most = std::max<int64_t>(most, count);
  }
  return (most + kGemvTeams - 1) * g.tokens * kStripRows * sizeof(float4);
}

}  // namespace

bool PlanGemv(Gemv& g, const Queue& queue) {
  if (g.tokens > kGemvTokens || !Aligned(g.input, 16) || !Aligned(g.norm.gain, 16)) return false;
  for (const MatrixTask& task : g.tasks) {
    if (g.columns % StripColumns(task.bits) || task.rows > 1 << 24) return false;
  }
  const int blocks = queue.multiprocessors;
  int64_t sum_bytes = Divide(g, blocks);
  for (int waves = 2; sum_bytes > kMostSumBytes; ++waves) sum_bytes = Divide(g, waves * blocks);
  g.blocks = g.tasks.Number();

  const int token_bytes = g.tokens * StagedBytes(g.columns);
  const int gain_bytes = g.norm.gain ? g.columns * SizeOf(g.norm.gain_type) : 0;
  const int square_bytes = (1 + g.columns / 256) * kGemvTokens * sizeof(float);

  int steps = 0;  // of a warp
  for (int i = 0; i < g.tasks.count; ++i)
    steps = std::max<int>(steps, CeilDiv(g.strips[i].quarter, kTeamWarps));
  g.slots = std::min(steps, kStripSlots);
  g.tokens_at = kGemvWarps * g.slots * kStripBytes;
  g.gain_at = g.tokens_at + token_bytes;
  g.squares_at = g.gain_at + gain_bytes;
  g.sums_at = g.squares_at + square_bytes;
  g.shared_bytes = g.sums_at + sum_bytes;
  // A launch that starts early would put two blocks on some multiprocessors and none on others.
  // Every second one of a layer has no norm: if only one of its blocks fits, only one of the next
  // fits beside.
  if (!g.norm.gain && queue.overlap)
    g.shared_bytes = std::max(g.shared_bytes, queue.shared_bytes / 2 + 2048);
  return g.shared_bytes <= SharedRoom(queue);
}

void RunGemv(const Gemv& g, const Queue& queue) {
  Grid grid{g.blocks, kGemvThreads, static_cast<size_t>(g.shared_bytes)};
  // This gains 2% with quantised weights, and loses as much with dense ones.
  if (const MatrixTask& w = g.tasks.Largest(); w.bits) {
    grid.streamed = w.halves[0].data;
    grid.streamed_bytes = (size_t{1} << w.swiglu) * w.rows * w.data_stride;
  }
  WithHalfType(g.type, [&](auto type) { Launch(GemvKernel<type()>, grid, queue, g); });
}

}  // namespace ortgdn::cuda
