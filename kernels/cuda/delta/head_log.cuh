// One head's log at head size 128, as a block reads and extends it.
#pragma once

#include "cuda/common/copies.cuh"
#include "cuda/delta/routes.h"

namespace ortgdn::cuda {

inline constexpr int kEntrySize = 2 * kHeadSize;  // a key and a delta
// In shared memory. The padding puts neighbours into different banks.
using LogEntries = float[kLogCapacity][kEntrySize + 8];

class HeadLog {
 public:
  LogTurn turn;

  // Starts to load the header, a float to a lane.
  ORTGDN_DEVICE void Fetch(const Recurrence& p, int64_t slot, int head) {
    data_ = Address(p, slot, head);
    header_ = LoadBitsIf<DType::kFloat32>(true, reinterpret_cast<uint32_t*>(data_) + Lane());
  }

  // Starts to copy the first entries. Where latency counts, a block takes all and spares the wait
  // for the header: those that do not apply may hold anything.
  ORTGDN_DEVICE void FetchEntries(LogEntries& entries, int count, int threads) const {
    constexpr int kThreadsEach = kEntrySize / 4;
    const int at = 4 * (threadIdx.x % kThreadsEach);
#pragma unroll
    for (int i = 0; i < kLogCapacity; i += threads / kThreadsEach) {
      const int s = i + threadIdx.x / kThreadsEach;
      CopyPieceIf(s < count, entries[s] + at, data_ + kLogHeader + s * kEntrySize + at);
    }
    CommitCopies();
  }

  // Reads the header.
  ORTGDN_DEVICE void Open(unsigned past, int length) {
    const float own = __uint_as_float(header_);
    turn = LogTurn(__shfl_sync(kWholeWarp, own, kLogStart), past, length);
    onward_ = Lane() < turn.count ? own : 1;
#pragma unroll
    for (int step = 1; step < kLogCapacity; step *= 2) {
      onward_ *= __shfl_down_sync(kWholeWarp, onward_, step);
    }
  }

  // A barrier must come between this and reading the entries.
  ORTGDN_DEVICE void Await() const { AwaitCopyGroups<0>(0); }

  // The product of the decays from entry s on. The whole warp calls it.
  ORTGDN_DEVICE float Onward(int s) const { return __shfl_sync(kWholeWarp, onward_, s); }

  // Where new token t's parts go. No thread may still be reading the log.
  ORTGDN_DEVICE float& Decay(int t) const { return data_[turn.FirstNewEntry() + t]; }
  ORTGDN_DEVICE float* Key(int t) const {
    return data_ + kLogHeader + (turn.FirstNewEntry() + t) * kEntrySize;
  }
  ORTGDN_DEVICE void WriteStart() const {
    if (turn.folds) data_[kLogStart] = turn.start;
  }

  static ORTGDN_DEVICE void Prefetch(const Recurrence& p, int slot, int head) {
    const int at = 32 * threadIdx.x;
    if (at < kSize) PrefetchLine(Address(p, slot, head) + at);
  }

 private:
  static constexpr int kSize = kLogHeader + kLogCapacity * kEntrySize;

  static ORTGDN_DEVICE float* Address(const Recurrence& p, int64_t slot, int head) {
    return p.log.data + (slot * p.delta.heads.value_heads + head) * kSize;
  }

  float* data_;
  uint32_t header_;
  float onward_;
};

}  // namespace ortgdn::cuda
