// What the kernels of LoggedDeltaMixer are given. Its schema explains the log and the ring.
#pragma once

#include "params/delta.h"

namespace ortgdn {

inline constexpr int kLogCapacity = kMaxCapture;
inline constexpr int kLogHeader = 32;  // floats before the entries: the decays, and last the start
inline constexpr int kLogStart = kLogHeader - 1;

struct StateLog {
  float* data;  // [state_rows, value_heads, kLogHeader + kLogCapacity * (key_size + value_size)]
  const int32_t* past_lengths;  // [requests]
  void* ring;                   // [state_rows, RingRows(width), channels]

  ORTGDN_ANYWHERE int64_t Size(const Heads& heads) const {
    return kLogHeader + kLogCapacity * (int64_t{heads.key_size} + heads.value_size);
  }
  ORTGDN_ANYWHERE float* Of(const Heads& heads, int64_t slot, int head) const {
    return data + (slot * heads.value_heads + head) * Size(heads);
  }
};

ORTGDN_ANYWHERE constexpr int RingRows(int width) { return width - 1 + kMaxCapture; }

// The row of the token that lies `t` after the first `past`, for `t` from -rows on.
ORTGDN_ANYWHERE int RingRow(unsigned past, int t, unsigned rows) {
  return static_cast<int>((past % rows + rows + t) % rows);
}

// The first of a request's tokens that goes into the ring.
ORTGDN_ANYWHERE int FirstInRing(int length, int width) {
  return length <= kMaxCapture || length < width ? 0 : length - (width - 1);
}

// What a request's `length` new tokens do to one head's log.
struct LogTurn {
  int count;   // the entries that apply, whatever the inputs never more than the capacity
  bool logs;   // whether the tokens become entries, or go into the state
  bool folds;  // whether the state takes in the old entries, and the log gets a new start
  float start;

  static ORTGDN_ANYWHERE int Count(float start, unsigned past) {
    const bool valid = start >= 0 && start <= kMask;
    return static_cast<int>((past - (valid ? static_cast<unsigned>(start) : 0)) & kMask);
  }

  LogTurn() = default;
  ORTGDN_ANYWHERE LogTurn(float old_start, unsigned past, int length)
      : count(Count(old_start, past) < kLogCapacity ? Count(old_start, past) : kLogCapacity),
        logs(length <= kMaxCapture),
        folds(count + length > kLogCapacity),
        start(static_cast<float>((past + (logs ? 0 : length)) & kMask)) {}

  ORTGDN_ANYWHERE int FirstNewEntry() const { return folds ? 0 : count; }

 private:
  static constexpr unsigned kMask = 0xffff;
};

// The mixer on pools, in place. Its conv has no past and no present, and nothing is captured.
struct LoggedParams {
  MixerParams mixer;
  StateLog log;
  int64_t short_requests, short_length;  // the first so many have at most so many tokens
};

namespace cpu {
void Run(const LoggedParams& params, const Pool& pool);
}  // namespace cpu

namespace cuda {
void Run(const LoggedParams& params, const Queue& queue);
}  // namespace cuda

}  // namespace ortgdn
