#include "cpu/head_log.h"

#include <algorithm>

#include "cpu/replay.h"
#include "cpu/sum.h"

namespace ortgdn::cpu {

HeadLog::HeadLog(const StateLog& log, const DeltaParams& params, int64_t request, int head)
    : keys_(params.heads.key_size), values_(params.heads.value_size) {
  const Request r = params.batch[request];
  state_ = static_cast<float*>(params.present) + params.heads.StateOffset(r.slot, head);
  data_ = log.Of(params.heads, r.slot, head);
  turn_ = LogTurn(data_[kLogStart], log.past_lengths[request], r.length);
  onward_[turn_.count] = 1;
  for (int s = turn_.count - 1; s >= 0; --s) onward_[s] = data_[s] * onward_[s + 1];
}

void HeadLog::FoldIfDue() {
  if (!turn_.folds) return;
  if (turn_.count) {
    const Target entries = View(Entry(0), Entry(1) - Entry(0)), state = View(state_, keys_);
    Replay({turn_.count, {data_, 1}, entries.At(0, keys_), entries}, state, state, values_, keys_);
  }
  data_[kLogStart] = turn_.start;
  turn_.count = 0, onward_[0] = 1;
}

void HeadLog::Recall(const float* probe, float factor, float* sums) const {
  for (int s = 0; s < turn_.count; ++s) {
    const float *key = Entry(s), *delta = key + keys_;
    const float overlap = Sum(keys_, [=](int i) { return key[i] * probe[i]; });
    const float weight = factor * onward_[s + 1] * overlap;
    for (int i = 0; i < values_; ++i) sums[i] += weight * delta[i];
  }
}

void HeadLog::Write(int t, float decay, const float* key, const float* delta) const {
  const int s = turn_.FirstNewEntry() + t;
  data_[s] = decay;
  std::copy_n(delta, values_, std::copy_n(key, keys_, Entry(s)));
}

}  // namespace ortgdn::cpu
