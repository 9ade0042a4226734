// HistoryCommit, for one layer.
#include "cuda/ngram/history.cuh"

namespace ortgdn::cuda {
namespace {

__global__ void __launch_bounds__(kHistoryThreads)
    CommitKernel(const __grid_constant__ HistoryCommitParams p) {
  const History& h = p.history;
  const int64_t i = GlobalThread() / h.channels;
  const int channel = static_cast<int>(GlobalThread() % h.channels);
  TakeTurn();
  if (i >= p.batch.requests) return;
  const int64_t slot = p.batch[i].slot;
  const int wanted = p.accepted[i], count = wanted < 0 || wanted > h.capacity ? 0 : wanted;
  if (slot < 0 || (!count && h.past == h.present)) return;
  Append(h, slot, channel, count,
         [&](int t) { return LoadBits(h.update, h.type, h.UpdateAt(i, t) + channel); });
}

}  // namespace

void Run(const HistoryCommitParams& p, const Queue& queue) {
  Launch(CommitKernel, HistoryGrid(p.batch, p.history), queue, p);
}

}  // namespace ortgdn::cuda
