// Five tokens or more times a matrix, on wgmma, in one launch. One warpgroup copies weights and
// tokens into two rings in shared memory, and the others dequantise and multiply.
//
// Where tiles are too few to fill the GPU, a cluster's blocks divide a tile's columns. They then
// send one another their sums, and each adds up and writes its part, in a fixed order.
#include "cuda/projection/sm90/gemm.h"
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "cuda/projection/sm90/gemm_copier.cuh"
#include "cuda/projection/sm90/gemm_multiplier.cuh"
#endif

namespace ortgdn::cuda {
namespace {

template <DType T, int kTokens>
__global__ void __launch_bounds__((MostGroups(kTokens) + 1) * kGroupThreads, 1)
    GemmKernel(const __grid_constant__ HopperGemm g) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  // The registers that each thread starts with, and those that a multiplier takes from the copiers.
  constexpr int kGroups = MostGroups(kTokens), kRegisters = 512 / (kGroups + 1) / 8 * 8;
  constexpr int kTaken = kTokens <= kMostNormTokens ? 0 : (kRegisters - 32) / kGroups / 8 * 8;
  extern __shared__ __align__(1024) char rings[];
  const GemmBlock<T, kTokens> block(g, rings);
  const int warp = Warp();
  if (warp < 2 * g.tasks.count && Elected()) PrefetchMap(g.weights[warp / 2][warp % 2]);
  block.InitBarriers(warp);
  ReleaseSuccessor();
  if (warp < block.Multipliers()) {
    if (kTaken) TakeRegisters<kRegisters + kTaken>();
    GemmMultiplier<T, kTokens>(block).Run(warp);
  } else {
    constexpr int kLeft = kRegisters - kGroups * kTaken;
    if (kTaken) YieldRegisters<kLeft>();
    GemmCopier<T, kTokens>(block).Run(warp - block.Multipliers());
  }
#endif
}

template <DType T, size_t kIndex = 0>
auto KernelFor(int tile_tokens) {
  if constexpr (kIndex + 1 < std::size(kTileTokens)) {
    if (tile_tokens != kTileTokens[kIndex]) return KernelFor<T, kIndex + 1>(tile_tokens);
  }
  return GemmKernel<T, kTileTokens[kIndex]>;
}

// Without SwiGLU, the even rows become the first half and the odd ones the second.
void PairRows(MatrixTask& task) {
  if (task.swiglu) return;
  MatrixTask::Half& second = task.halves[1];
  second.data += task.data_stride;
  task.data_stride *= 2;
  if (!HasPieces(task)) return;
  second.scales += task.scale_stride;
  if (second.zero_points) second.zero_points += task.zero_stride;
  task.scale_stride *= 2, task.zero_stride *= 2;
}

HopperGemm LaunchOf(const Product& p, const MatrixTasks& tasks, const GemmPlan& plan) {
  HopperGemm g{plan, p.tokens, p.columns / kStepColumns};
  g.constant_weights = p.constant_weights, g.norm = p.norm, g.residual = p.residual;
  g.tasks = tasks;
  g.row_tiles = CeilDiv(CutIntoTiles(g.tasks, plan.groups), 1 + plan.twins);
  g.token_tiles = CeilDiv(p.tokens, plan.tile_tokens);
  g.weight_stage_bytes = WeightStageBytes(g.tasks);
  const int box = plan.tile_tokens >> plan.twins, row_bytes = 2 * p.columns;
  if (p.tokens >= box) g.input = MapOfLines(p.input, p.tokens, row_bytes, row_bytes, box);
  if (const int rest = p.tokens % box)
    g.last_input = MapOfLines(p.input, p.tokens, row_bytes, row_bytes, rest);
  for (int i = 0; i < tasks.count; ++i) {
    MatrixTask& task = g.tasks.of[i];
    PairRows(task);
    g.pairs[task.bits != 0] = task.share;
    for (int half = 0; half < 2; ++half) {
      g.weights[i][half] = MapOfLines(task.halves[half].data, Pairs(task),
                                      g.steps * StepLines(task.bits) * kLineBytes, task.data_stride,
                                      task.share, kLineBytes, g.token_tiles > 1);
    }
  }
  return g;
}

}  // namespace

int GemmClusters(int blocks, const Queue& queue) {
  if (blocks == 1) return queue.multiprocessors;
  const Grid grid{blocks, kGroupThreads, static_cast<size_t>(SharedRoom(queue)), blocks};
  return ClustersAtOnce(reinterpret_cast<const void*>(KernelFor<DType::kBFloat16>(16)), grid);
}

void RunGemmSm90(const Product& p, const MatrixTasks& tasks, const GemmPlan& plan,
                 const Queue& queue) {
  const HopperGemm g = LaunchOf(p, tasks, plan);
  const int cluster = plan.split << plan.twins;
  int64_t clusters = int64_t{g.row_tiles} * g.token_tiles;
  if (plan.split == 1) clusters = std::min<int64_t>(clusters, GemmClusters(cluster, queue));
  const int ring_bytes = plan.token_stages * TokenStageBytes(plan.tile_tokens) +
                         plan.weight_stages * g.weight_stage_bytes;
  size_t bytes = HeaderBytes(plan.tile_tokens) + std::max(ring_bytes, ExchangeBytes(plan));
  const Grid grid{clusters * cluster, (plan.groups + 1) * kGroupThreads, bytes, cluster};
  WithHalfType(p.type,
               [&](auto type) { Launch(KernelFor<type()>(plan.tile_tokens), grid, queue, g); });
}

}  // namespace ortgdn::cuda
