// Chooses the kernels for a recurrence or a mixer.
#include "cuda/common/launch.cuh"
#include "cuda/delta/routes.h"

namespace ortgdn::cuda {
namespace {

// The longest request that the short kernel finishes sooner than the chunked ones, as timed on
// an H100. Those win from the second step on, as long as all their pairs of blocks run at once.
int ShortLimit(const Recurrence& p, const Queue& queue) {
  return 2 * p.delta.batch.requests * p.delta.heads.value_heads <= queue.multiprocessors ? 8 : 16;
}

void Route(const Recurrence& p, const Queue& queue) {
  if (!FitsShort(p)) {
    RunGeneric(p, queue);
    if (p.mixer) FinishConv(p.conv, false, queue);
    return;
  }
  const Batch& batch = p.delta.batch;
  const int limit = ShortLimit(p, queue);
  if (batch.MostRows() <= limit || !FitsChunked(p)) {
    const bool whole = p.mixer && ShortCanFinishConv(p, queue);
    RunShort(p, {}, whole, queue);
    if (p.mixer && !whole) FinishConv(p.conv, false, queue);
    return;
  }
  Share share{limit};
  // Hopper's plain op copes with a huge state itself, which spares it a launch.
  if (p.delta.type == DType::kFloat16 && p.delta.past && (p.mixer || !queue.wgmma)) {
    share.taken =
        static_cast<uint8_t*>(queue.scratch.Allocate(batch.requests * p.delta.heads.value_heads));
  }
  const bool mixed = !Alike(batch) || p.delta.update || share.taken;
  if (mixed) RunShort(p, share, false, queue);
  RunChunked(p, share, mixed, queue);
  if (p.mixer) FinishConv(p.conv, true, queue);
}

}  // namespace

void Run(const DeltaParams& params, const Queue& queue) { Route({{{}, params, {}}, false}, queue); }

void Run(const MixerParams& params, const Queue& queue) { Route({params, true}, queue); }

}  // namespace ortgdn::cuda
