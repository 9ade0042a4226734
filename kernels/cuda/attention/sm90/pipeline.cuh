// What the producer and the consumers of Hopper's attention share.
#pragma once

#include <cuda.h>

#include "cuda/attention/sm90/schedule.cuh"
#include "cuda/common/barrier.cuh"

namespace ortgdn::cuda {

inline constexpr int kTeams = 2, kConsumerWarps = 4 * kTeams;

struct CacheMaps {
  CUtensorMap keys, values;
};

// An item for one key head. It has no rows if none is left.
struct Task : Item {
  int kv_head;
};

// Slots that the producer fills and every consumer warp releases, in order. So many lanes of each
// warp arrive.
template <typename Slot, int kSlots, int kLanes>
struct SlotRing {
  // As RingTurn, but with one bit for the round, which spares the consumers instructions.
  struct Cursor {
    int slot = 0, lap = 0;

    ORTGDN_DEVICE void Advance() {
      if (++slot == kSlots) slot = 0, lap ^= 1;
    }
  };

  Slot slots[kSlots];
  Barrier filled[kSlots], released[kSlots];

  ORTGDN_DEVICE void Init() {
    for (int i = 0; i < kSlots; ++i)
      filled[i].Init(kLanes), released[i].Init(kLanes * kConsumerWarps);
  }
  ORTGDN_DEVICE void AwaitRoom(const Cursor& at) { released[at.slot].Wait(at.lap ^ 1); }
  // Returns the slot, and moves on.
  ORTGDN_DEVICE int Take(Cursor& at) {
    const int slot = at.slot;
    filled[slot].Wait(at.lap);
    at.Advance();
    return slot;
  }
  ORTGDN_DEVICE void Release(int slot) {
    if (Lane() < kLanes) released[slot].Arrive();
  }
};

// A head has kHalves times 128 channels.
template <int kHalves>
struct Pipeline {
  using Blocks = SlotRing<TokenTile[kHalves], 10 / kHalves, 1>;
  using Tasks = SlotRing<Task, 2, 32>;

  TokenTile rows[kTeams][kHalves];  // queries, and then the output
  Blocks blocks;                    // of keys and of values
  Tasks tasks;
};

}  // namespace ortgdn::cuda
