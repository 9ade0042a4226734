// Chooses the kernels for a recurrence or a mixer.
#include "cuda/common/launch.cuh"
#include "cuda/conv/conv.cuh"
#include "cuda/delta/routes.h"

namespace ortgdn::cuda {
namespace {

// The longest request that the short kernel finishes sooner than the chunked ones, as timed on
// an H100. Those win from the second step on, as long as all their pairs of blocks run at once.
int ShortLimit(const Recurrence& p, const Queue& queue) {
  return 2 * p.delta.batch.requests * p.delta.heads.value_heads <= queue.multiprocessors ? 8 : 16;
}

bool IsChunked(const Recurrence& p, const Queue& queue) {
  return p.delta.batch.MostRows() > ShortLimit(p, queue) && FitsChunked(p);
}

Share Divide(const Recurrence& p, const Queue& queue) {
  Share share{ShortLimit(p, queue)};
  // Hopper's plain op copes with a huge state itself, which spares it a launch.
  if (p.delta.type == DType::kFloat16 && p.delta.past && (p.mixer || !queue.wgmma)) {
    share.taken = static_cast<uint8_t*>(
        queue.scratch.Allocate(p.delta.batch.requests * p.delta.heads.value_heads));
  }
  return share;
}

void Route(const Recurrence& p, const Queue& queue) {
  if (!FitsShort(p)) {
    RunGeneric(p, queue);
    if (p.mixer) FinishConv(p.conv, false, queue);
    return;
  }
  if (!IsChunked(p, queue)) {
    const bool whole = p.mixer && ShortCanFinishConv(p, queue);
    RunShort(p, {}, whole, queue);
    if (p.mixer && !whole) FinishConv(p.conv, false, queue);
    return;
  }
  const Share share = Divide(p, queue);
  const bool mixed = !Alike(p.delta.batch) || p.delta.update || share.taken;
  if (mixed) RunShort(p, share, false, queue);
  RunChunked(p, share, mixed, queue);
  if (p.mixer) FinishConv(p.conv, true, queue);
}

Recurrence WithoutFirst(int64_t requests, Recurrence p) {
  Batch& batch = p.delta.batch;
  batch.requests -= requests, batch.offsets += requests, batch.slots += requests;
  p.conv.batch = batch;
  p.log.past_lengths += requests;
  return p;
}

}  // namespace

void Run(const DeltaParams& params, const Queue& queue) { Route({{{}, params, {}}, false}, queue); }

void Run(const MixerParams& params, const Queue& queue) { Route({params, true}, queue); }

// Prompts go first. Their scan waits on its own latency and leaves memory idle, so the requests
// that decode, which wait on memory, run beside it.
void Run(const LoggedParams& params, const Queue& queue) {
  const Recurrence p{params.mixer, true, params.log};
  if (!FitsLogged(p)) return RunGeneric(p, queue);
  if (p.delta.batch.MostRows() <= 1) return RunLoggedDecode(p, false, queue);
  const Recurrence prompts = WithoutFirst(params.short_requests, p);
  const Batch& batch = prompts.delta.batch;
  bool chunked = false;
  if (batch.requests && batch.MostRows() > kMaxCapture) {
    chunked = IsChunked(prompts, queue);
    const Share share = chunked ? Divide(prompts, queue) : Share{};
    FoldAndRunShort(prompts, share, queue);
    if (chunked) RunChunked(prompts, share, true, queue);
  }
  if (params.short_length > 1 || !params.short_requests)
    return RunLoggedVerify(p, false, chunked, queue);
  RunLoggedDecode(p, chunked, queue);
  RunLoggedVerify(prompts, true, true, queue);
}

}  // namespace ortgdn::cuda
