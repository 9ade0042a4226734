// Quantised experts on Hopper: the router, the sort, two grouped products and the weighted sum.
// The shared expert is one more of the products' experts, if it is quantised and as wide.
#include "cuda/common/tensor_map.cuh"
#include "cuda/experts/sm90/gemm_grouped.h"
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "cuda/experts/sm90/fetcher.cuh"
#include "cuda/experts/sm90/multiplier.cuh"
#endif

namespace ortgdn::cuda {
namespace {

constexpr int kThreads = 32 * kMultiplyWarps + kFetchThreads;
constexpr int kRingAt = 1024;  // the barriers come first, and the swizzle needs this alignment

template <DType T>
__global__ void __launch_bounds__(kThreads, 1)
    GroupedKernel(const __grid_constant__ GroupedGemm g) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) char shared[];
  // The compiler would find the address anew for each use.
  char* const base = static_cast<char*>(__cvta_shared_to_generic(Uniform(SharedAddress(shared))));
  GroupedBarriers& barriers = *reinterpret_cast<GroupedBarriers*>(base);
  if (threadIdx.x < kGroupedStages) {
    barriers.filled[threadIdx.x].Init(kWeightWarps * (1 + 32) + (g.lists ? kGatherThreads : 1));
    barriers.emptied[threadIdx.x].Init(kMultiplyWarps);
    FenceBeforeCopies();
  }
  if (threadIdx.x / 4 == 8) PrefetchMap(g.weights[threadIdx.x / 2 % 2].codes[threadIdx.x % 2]);
  __syncthreads();
  // So the launches after the first product may read what the sort wrote, before they wait.
  if (g.lists) AwaitPredecessor();
  ReleaseSuccessor();
  if (Warp() < kMultiplyWarps) {
    TakeRegisters<224>();
    GroupedMultiplier<T>(g, barriers, base + kRingAt).Run();
  } else {
    YieldRegisters<56>();
    GroupedFetcher(g, barriers, base + kRingAt).Run();
  }
#endif
}

bool Fits(const FeedForward& f) { return f.up.bits && f.down.bits && FitsChunks(f); }

GroupedWeights WeightsOf(const FeedForward& f, bool swiglu, int experts) {
  GroupedWeights w{{}, {}, {swiglu ? f.gate : f.down, swiglu ? f.up : f.down}};
  WeightMatrix halves[] = {w.whole[0], w.whole[1]};
  for (int i = 0; i < 2 && !swiglu; ++i) {
    halves[i].tile_rows = 1;  // only their codes are used
    halves[i] = halves[i].Slice(i, f.down.rows / 2, 2);
  }
  w.task = MatrixTask::Of(halves[0], &halves[1], nullptr, halves[0].type);
  if (halves[0].fp8 == Fp8Scales::kRow) w.fp8_stride = halves[0].row_step;
  if (halves[0].fp8 == Fp8Scales::kTile && !swiglu) w.fp8_shift = 6, w.fp8_stride = f.down.Blocks();
  w.expert_rows = experts ? halves[0].rows / experts : 0;
  for (int i = 0; i < 2; ++i) {
    w.codes[i] = MapOfLines(halves[i].data, halves[i].rows, halves[i].DataBytes(),
                            w.task.data_stride, kHalfRows, ChunkBytes(w.task.bits));
  }
  return w;
}

// The first half of every expert if `swiglu`, or else the second. Gives a row for each sorted pair.
const void* Multiply(const ExpertsParams& p, const Sorted& s, bool swiglu, const void* input,
                     const Queue& queue) {
  GroupedGemm g{};
  g.weights[0] = WeightsOf(p.routed, swiglu, p.experts);
  g.weights[1] = s.with_shared ? WeightsOf(p.shared, swiglu, 0) : g.weights[0];
  g.experts = p.experts, g.tokens = p.tokens;
  g.chunks = (swiglu ? p.hidden : p.Width()) / kChunkColumns;
  g.row_tiles = g.weights[0].expert_rows / kHalfRows;
  g.groups = s.groups, g.group_count = s.group_count;
  g.lists = swiglu ? s.lists : nullptr;
  g.input = input;
  const int64_t rows = SortedRows(p);
  g.output = Allocate<uint16_t>(rows * (swiglu ? p.Width() : p.hidden), queue);

  const MatrixTask &routed = g.weights[0].task, &shared = g.weights[1].task;
  const bool zero_points = routed.halves[0].zero_points || shared.halves[0].zero_points;
  g.codes_at = s.group_tokens / 8 * kOctetBytes;
  g.stage_bytes = g.codes_at + 2 * kHalfRows * ChunkBytes(std::max(routed.bits, shared.bits));
  g.slab_bytes = kSlabZerosAt + zero_points * 2 * kHalfRows * kZeroPitch;
  for (g.slab_chunks = kMostSlabChunks; g.chunks % g.slab_chunks;) --g.slab_chunks;
  // A slab is filled with its first chunk's stage. By then, the one that it replaces must be done.
  size_t bytes;
  for (g.stages = kGroupedStages;; --g.stages) {
    g.slabs = 1 + CeilDiv(g.stages - 1, g.slab_chunks);
    bytes = kRingAt + g.stages * g.stage_bytes + g.slabs * g.slab_bytes;
    if (bytes <= static_cast<size_t>(queue.shared_bytes)) break;
  }
  g.last_use = s.group_tokens < kMostGroupTokens;
  const Grid grid{queue.multiprocessors, kThreads, bytes};
  WithHalfType(p.type, [&](auto type) { Launch(GroupedKernel<type()>, grid, queue, g); });
  return g.output;
}

// Small groups leave room for a deeper ring.
int GroupTokens(const ExpertsParams& p) {
  const int64_t mean = int64_t{p.tokens} * p.active / p.experts;
  return mean < 8 ? 32 : mean < 24 ? 64 : kMostGroupTokens;
}

}  // namespace

bool TryHopper(const ExpertsParams& p, const Queue& queue) {
  if (!queue.wgmma || p.type == DType::kFloat32 || p.hidden % (2 * kHalfRows) || !Fits(p.routed) ||
      !Aligned(p.input, 16)) {
    return false;
  }
  const bool with_shared = p.shared.up.rows == p.Width() && Fits(p.shared);
  int* const counters = Allocate<int>(SortCounters(p), queue);
  const Scored scored = RunRouter(p, counters, SortCounters(p), queue);
  const void* const apart = p.shared.up.rows && !with_shared
                                ? RunFeedForward(p, p.shared, p.tokens, scored.input, {}, queue)
                                : nullptr;
  const Sorted s = Sort(p, scored, counters, GroupTokens(p), with_shared, queue);
  const void* const outputs = Multiply(p, s, false, Multiply(p, s, true, s.input, queue), queue);
  RunCombine(p,
             {outputs, with_shared ? outputs : apart, s.weights, scored.shared_logits, s.starts,
              s.experts, s.places},
             queue);
  return true;
}

}  // namespace ortgdn::cuda
