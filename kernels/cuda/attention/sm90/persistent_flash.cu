// Hopper's attention for prompts and for many requests. A block stays on each multiprocessor, and
// takes the schedule's items until none is left. One warp copies keys and values by TMA, and two
// teams multiply by wgmma, each while the other takes its softmax.
#include "cuda/attention/sm90/pipeline.cuh"
#include "cuda/common/encode_map.cuh"
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "cuda/attention/sm90/consumer.cuh"
#include "cuda/attention/sm90/producer.cuh"
#endif

namespace ortgdn::cuda {
namespace {

constexpr int kThreads = 128 * (kTeams + 1);

template <DType T, int kHalves, bool kMasked>
__global__ void __launch_bounds__(kThreads, 1)
    PersistentFlashKernel(const __grid_constant__ AttentionParams p,
                          const __grid_constant__ Plan plan, const __grid_constant__ CacheMaps maps,
                          Schedule schedule, const void* queries) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) uint4 tiles[];
  auto& shared = *reinterpret_cast<Pipeline<kHalves>*>(tiles);
  if (threadIdx.x == 0) {
    shared.blocks.Init(), shared.tasks.Init();
    FenceBeforeCopies();
  }
  __syncthreads();
  if (Warp() < kConsumerWarps) {
    TakeRegisters<240>();
    Consumer<T, kHalves, kMasked>(p, plan, shared).Run(queries);
  } else {
    YieldRegisters<24>();
    if (Warp() == kConsumerWarps) Producer<kHalves>(p, maps, shared).Run(schedule);
  }
#endif
}

// A cache as [pages and heads][64 channels at a time][rows][channels]. A box is then TokenTiles.
CUtensorMap MapOf(const AttentionParams& p, void* cache) {
  const cuuint32_t runs = p.size / 64;
  const cuuint64_t rows = p.block_size, row_bytes = 2 * p.size;
  const cuuint64_t extents[] = {64, rows, runs, cuuint64_t(p.blocks) * p.kv_heads};
  const cuuint64_t strides[] = {row_bytes, 128, rows * row_bytes};
  const cuuint32_t box[] = {64, kKeys, runs, 1};
  return EncodeMap(CU_TENSOR_MAP_DATA_TYPE_UINT16, cache, extents, strides, box);
}

template <DType T, int kHalves>
void LaunchTyped(const AttentionParams& p, const Plan& plan, const Schedule& schedule,
                 const void* queries, const Queue& queue) {
  const Grid grid{std::min<int64_t>(schedule.most_items * p.kv_heads, queue.multiprocessors),
                  kThreads, sizeof(Pipeline<kHalves>)};
  const auto kernel = plan.mask.words ? PersistentFlashKernel<T, kHalves, true>
                                      : PersistentFlashKernel<T, kHalves, false>;
  Launch(kernel, grid, queue, p, plan, CacheMaps{MapOf(p, p.keys), MapOf(p, p.values)}, schedule,
         queries);
}

}  // namespace

bool SuitsPersistentFlash(const AttentionParams& p, const Queue& queue) {
  const bool large = p.batch.MostRows() * p.Group() > kTeamRows ||
                     p.batch.requests * p.kv_heads > queue.multiprocessors / 2;
  return queue.wgmma && large && p.type == p.cache_type &&
         int64_t{p.blocks} * p.kv_heads <= INT32_MAX && Aligned(p.gate.rows, p.type, 8) &&
         p.gate.head_stride % 8 == 0;
}

void RunPersistentFlash(const AttentionParams& p, const void* queries, const KeyMask& mask,
                        const Queue& queue) {
  Plan plan{kTeams * kTeamRows, std::max(queue.multiprocessors / p.kv_heads, 1)};
  plan.keys = mask.words ? Keys::kMasked : Keys::kAll, plan.mask = mask;
  const Schedule schedule = MakeSchedule(p, plan, queue);
  if (schedule.most_splits) AllocatePartials(p, plan, schedule.most_splits, queue);
  WithHalfType(p.type, [&](auto type) {
    (p.size == 128 ? LaunchTyped<type(), 1> : LaunchTyped<type(), 2>)(p, plan, schedule, queries,
                                                                      queue);
  });
  if (schedule.most_splits) MergeSplits(p, plan, schedule, queue);
}

}  // namespace ortgdn::cuda
