// What the two blocks of Hopper's chunked prefill share (see pair.cu).
#pragma once

#include "cuda/delta/record.cuh"
#include "cuda/delta/sm90/hopper.cuh"
#include "cuda/delta/writer.cuh"

namespace ortgdn::cuda {

inline constexpr unsigned kStages = 3;  // chunks that the scanning block holds
inline constexpr unsigned kDesks = 4;   // warpgroups of the building block
inline constexpr int kFeederWarps = kChunk / kWriterTokens;
inline constexpr int kSwizzleAlignment = 1024;

// The bytes in the first `slabs` slabs of a Record, apart from their zero squares.
ORTGDN_ANYWHERE constexpr unsigned SentBytes(unsigned slabs) {
  return slabs * sizeof(Slab) - slabs * (slabs - 1) / 2 * sizeof(Square);
}

struct alignas(kSwizzleAlignment) Stage {
  TokenTile query, key, values;
  Record record;
};

struct alignas(kSwizzleAlignment) Desk {
  TokenTile query, key;
  union {
    Workspace work;
    char outbox[SentBytes(kSlabs)];
  };
  Decays decays;
};

// Both blocks have this layout, so that each can name the other's memory.
struct PairMemory {
  union {
    Stage stages[kStages];
    Desk desks[kDesks];
  };
  // The scanning block's:
  Barrier filled[kStages];    // the tiles and the Record have landed
  Barrier consumed[kStages];  // the products are done, and the output is staged in `values`
  // The building block's:
  Barrier loaded[kDesks];     // the tiles have landed
  Barrier admitted[kDesks];   // the stage for the desk's next Record is free
  Barrier delivered[kDesks];  // the outbox is free
};

struct Maps {
  CUtensorMap of[3];  // q, k, v
};

}  // namespace ortgdn::cuda
