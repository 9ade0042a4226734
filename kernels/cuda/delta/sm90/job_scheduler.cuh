// Which jobs each cluster of a launch takes, decided on the device.
#pragma once

#include "cuda/delta/sm90/cluster.cuh"

namespace ortgdn::cuda {

// A window whose requests differ may have a lead: one so long that it gets larger clusters, in a
// launch of its own.
enum class Pick { kAll, kLead, kRest };

inline constexpr int kStartChunks = 4;  // what starting a request costs

struct JobSchedule {
  ClusterShape cluster;
  Pick pick;
  unsigned clusters;
  // In a pair's time for one chunk: what the lead's clusters save on each, and what a chunk of
  // another request takes when its heads share the GPU.
  float saving, cost;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Clusters take the heads of the chunked requests in rotation. All lanes of a warp call it
// together.
class JobScheduler {
 public:
  ORTGDN_DEVICE JobScheduler(const Recurrence& p, const Pass& pass, const JobSchedule& schedule)
      : p_(p), pass_(pass), schedule_(schedule), request_(pass.window.first_request) {
    if (pass.window.first > 0) request_ = pass.window.RequestOf(p.delta.batch, 0);
    end_ = request_ + pass.window.requests;
    if (schedule.pick != Pick::kAll) lead_ = Lead();
    awaits_ = (schedule.pick == Pick::kLead) == (lead_ >= 0);
    if (schedule.pick == Pick::kLead) request_ = max(lead_, 0), end_ = lead_ + 1, lead_ = -1;
    Skip(blockIdx.x / schedule.cluster.Size());
  }

  ORTGDN_DEVICE bool Done() const { return request_ >= end_; }

  // Whether the launch waits for the one before it. The rest run beside a lead, and a launch that
  // finds no lead leaves the waiting to them.
  ORTGDN_DEVICE bool Awaits() const { return awaits_; }

  template <typename Work>
  ORTGDN_DEVICE void ForEach(Work work) {
#pragma unroll 1
    for (; !Done(); Skip(head_ + schedule_.clusters)) {
      const Job job(p_, pass_, request_, head_);
      if (!Uniform(job.Taken())) work(job);
    }
  }

 private:
  ORTGDN_DEVICE int Chunks(int request) const {
    return request < end_ && request != lead_ ? Job(p_, pass_, request, 0).span.count : 0;
  }

  // To the job that lies this far from the current request's first.
  ORTGDN_DEVICE void Skip(unsigned jobs) {
    const unsigned heads = p_.delta.heads.value_heads;
    int skipped = jobs / heads;
    head_ = jobs % heads;
    if (end_ - request_ <= skipped || Alike(p_.delta.batch) || schedule_.pick == Pick::kLead) {
      request_ += skipped;
      return;
    }
#pragma unroll 1
    for (; request_ < end_; request_ += 32) {
      const unsigned chunked = __ballot_sync(kWholeWarp, Chunks(request_ + Lane()) > 0);
      if (skipped < __popc(chunked)) {
        request_ += __popc(__ballot_sync(kWholeWarp, __popc(chunked << (31 - Lane())) <= skipped));
        return;
      }
      skipped -= __popc(chunked);
    }
  }

  // The longest request, if the others would end within the time that it can save; or -1.
  ORTGDN_DEVICE int Lead() const {
    int total = 0, most = 0, second = 0, longest = -1;
#pragma unroll 1
    for (int request = request_ + Lane(); request < end_; request += 32) {
      const int count = max(Chunks(request), 0);
      total += count ? count + kStartChunks : 0;
      second = max(second, min(count, most));
      if (count > most) most = count, longest = request;
    }
    const int greatest = __reduce_max_sync(kWholeWarp, most);
    const int lead = __reduce_max_sync(kWholeWarp, most == greatest ? longest : -1);
    second = __reduce_max_sync(kWholeWarp, longest == lead ? second : most);
    const int rest = __reduce_add_sync(kWholeWarp, total) - greatest - kStartChunks;
    const float others = fmaxf(second, rest * schedule_.cost);
    return others + kStartChunks <= greatest * schedule_.saving ? lead : -1;
  }

  const Recurrence& p_;
  const Pass& pass_;
  const JobSchedule& schedule_;
  int request_, head_, end_, lead_ = -1;
  bool awaits_;
};

#endif

}  // namespace ortgdn::cuda
