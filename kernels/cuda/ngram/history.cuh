// Moving a history on. A thread owns one channel of one request, so that may be done in place.
#pragma once

#include "cuda/common/launch.cuh"
#include "cuda/common/threads.cuh"
#include "params/ngram.h"

namespace ortgdn::cuda {

inline constexpr int kHistoryThreads = 128;

inline Grid HistoryGrid(const Batch& batch, const History& h) {
  return {CeilDiv(batch.requests * h.channels, kHistoryThreads), kHistoryThreads};
}

// Appends `count` rows, whose bits `fresh(t)` gives. Rows are only ever read ahead of those
// written.
template <typename Fresh>
ORTGDN_DEVICE void Append(const History& h, int64_t slot, int channel, int count, Fresh fresh) {
  constexpr int kAtOnce = 9;
  for (int first = 0; first < h.length; first += kAtOnce) {
    uint32_t bits[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int64_t from = int64_t{first} + i + count;
      if (first + i >= h.length) continue;
      bits[i] = from < h.length ? LoadBits(h.past, h.type, h.At(slot, from) + channel)
                                : fresh(static_cast<int>(from - h.length));
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i >= h.length) continue;
      StoreBits(h.present, h.type, h.At(slot, first + i) + channel, bits[i]);
    }
  }
}

// The body of a kernel on HistoryGrid that writes a step's update and present state.
// `row(token, channel)` gives a value of the history.
template <typename Row>
ORTGDN_DEVICE void Remember(const Batch& batch, const History& h, Row row) {
  const int64_t i = GlobalThread() / h.channels;
  const int channel = static_cast<int>(GlobalThread() % h.channels);
  if (i >= batch.requests) return;
  const Request request = batch[i];
  const auto fresh = [&](int t) { return Encode(row(request.start + t, channel), h.type); };
  uint32_t captured[kMaxCapture] = {};
#pragma unroll
  for (int t = 0; t < kMaxCapture; ++t) {
    if (t < h.capacity && t < request.length) captured[t] = fresh(t);
  }
  if (request.slot >= 0 && !batch.Frozen(i))
    Append(h, request.slot, channel, request.length, fresh);
#pragma unroll
  for (int t = 0; t < kMaxCapture; ++t) {
    if (h.update && t < h.capacity) {
      StoreBits(h.update, h.type, h.UpdateAt(i, t) + channel, captured[t]);
    }
  }
}

}  // namespace ortgdn::cuda
