// The short kernel for GatedDeltaNet and GatedDeltaMixer.
#include "cuda/delta/short.cuh"

namespace ortgdn::cuda {
namespace short_kernel {
namespace {

constexpr int64_t kMostPrefetched = 32 << 20;

template <DType T, bool kMixer, int N, int kParts>
__global__ void __launch_bounds__(kThreads, 2)
    ShortKernel(const __grid_constant__ Recurrence p, const __grid_constant__ Options options) {
  __shared__ Shared<N> shared;
  Block<T, kMixer ? Op::kMixer : Op::kRecurrence, N, kParts> block(p, options, shared);
  block.Prefetch();
  TakeTurn();
  block.Run();
}

// The heads that must meet in a cluster before their conv history is overwritten.
int SharingHeads(const Recurrence& p) {
  return p.conv.present && p.conv.present == p.conv.past ? p.delta.heads.Group() : 1;
}

bool FitsCluster(int blocks, const Queue& queue) {
  return blocks <= (queue.clusters ? kLargestCluster : 1);
}

template <DType T, bool kMixer>
auto KernelFor(const Plan& plan) {
  const int parts = plan.parts;
  if (plan.decode) return parts == 1 ? ShortKernel<T, kMixer, 1, 1> : ShortKernel<T, kMixer, 1, 2>;
  return parts == 1 ? ShortKernel<T, kMixer, kStep, 1> : ShortKernel<T, kMixer, kStep, 2>;
}

}  // namespace

Plan MakePlan(const Recurrence& p, const Share& share, bool finishes_conv, const Queue& queue) {
  const Batch& batch = p.delta.batch;
  const int64_t heads = batch.requests * p.delta.heads.value_heads;
  const int sharing = finishes_conv ? SharingHeads(p) : 1;
  // Twins stage the same inputs twice, which only the mixer's conv makes costly.
  const bool twins =
      batch.MostRows() <= kStep &&
      (!p.mixer || (2 * heads <= queue.multiprocessors && FitsCluster(2 * sharing, queue)));
  const int parts = twins ? 2 : 1, cluster = p.mixer ? parts * sharing : 1;
  // Asking L2 for the next wave's states keeps memory busy, unless they push each other out.
  const bool cached = heads * kHeadSize * kHeadSize * SizeOf(p.delta.state_type) <= kMostPrefetched;
  const int wave = std::max<int>(queue.multiprocessors / (parts * p.delta.heads.value_heads), 1);
  const Options options{share, finishes_conv, cluster > 1,
                        static_cast<unsigned>(p.delta.heads.Group()), cached ? wave : 0};
  Grid grid{heads * parts, kThreads, 0, cluster};
  // Loads in flight take up L1 cache. Only the mixer's twins are few enough to do without, and lie
  // between projections, with which they can then share multiprocessors.
  grid.keeps_cache = !p.mixer || !twins;
  return {parts, batch.MostRows() == 1, options, grid};
}

}  // namespace short_kernel

bool FitsShort(const Recurrence& p) {
  const DeltaParams& d = p.delta;
  return d.heads.key_size == kHeadSize && d.heads.value_size == kHeadSize && !d.per_key_decay &&
         Aligned(d.past, 16) && Aligned(d.present, 16) && (!p.mixer || FitsChannelStep(p.conv));
}

bool ShortCanFinishConv(const Recurrence& p, const Queue& queue) {
  return short_kernel::FitsCluster(short_kernel::SharingHeads(p), queue);
}

void RunShort(const Recurrence& p, const Share& share, bool finishes_conv, const Queue& queue) {
  using namespace short_kernel;
  const Plan plan = MakePlan(p, share, finishes_conv, queue);
  WithType(p.delta.type, [&](auto type) {
    Launch(p.mixer ? KernelFor<type(), true>(plan) : KernelFor<type(), false>(plan), plan.grid,
           queue, p, plan.options);
  });
}

}  // namespace ortgdn::cuda
