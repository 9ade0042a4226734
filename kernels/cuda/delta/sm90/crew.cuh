// What the blocks of Hopper's chunked prefill share (see crew.cu).
#pragma once

#include "cuda/delta/record.cuh"
#include "cuda/delta/sm90/hopper.cuh"
#include "cuda/delta/writer.cuh"

namespace ortgdn::cuda {

inline constexpr unsigned kStages = 3;  // chunks that a scanning block holds
inline constexpr unsigned kDesks = 4;   // warpgroups of a building block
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

// Its spare bytes are the outbox of its Records.
using Desk = DeskOf<SentBytes(kSlabs), kSwizzleAlignment>;

// All blocks have this layout, so that each can name the others' memory.
struct CrewMemory {
  union {
    Stage stages[kStages];
    Desk desks[kDesks];
  };
  // A scanning block's:
  Barrier filled[kStages];    // the tiles and the Record have landed
  Barrier consumed[kStages];  // the products are done, and the output is staged in `values`
  Barrier twin_sent[2][kFeederWarps];  // by the parity of the warp's turn
  float twin_squares[2][kFeederWarps][2][32];
  uint4 norm_weights[kHeadSize / 8];
  // A building block's:
  Barrier loaded[kDesks];     // the tiles have landed
  Barrier admitted[kDesks];   // the stages for the desk's next Record are free
  Barrier delivered[kDesks];  // the outbox is free
};

// The blocks of a cluster. The scanners come first, and two take half of the state's rows each.
struct Crew {
  unsigned scanners, builders;

  ORTGDN_ANYWHERE unsigned Size() const { return scanners + builders; }
  ORTGDN_ANYWHERE unsigned Desks() const { return kDesks * builders; }
};

// A chunk's stage, and the phase of that stage's barriers.
struct Ring {
  unsigned at = 0, phase = 0;

  ORTGDN_DEVICE void Advance() {
    if (++at == kStages) at = 0, phase ^= 1;
  }
};

// Goes round the desks as the chunks do: each builder's first, then each one's second, and so on.
struct Rota {
  unsigned builder = 0, desk = 0;

  ORTGDN_DEVICE void Advance(const Crew& crew) {
    if (++builder == crew.builders) builder = 0, desk = (desk + 1) % kDesks;
  }
  ORTGDN_DEVICE void SignalIf(bool wanted, const Crew& crew, Barrier (&barriers)[kDesks]) const {
    ArriveInBlockIf(wanted, crew.scanners + builder, barriers[desk]);
  }
};

struct Maps {
  CUtensorMap of[3];  // q, k, v
};

}  // namespace ortgdn::cuda
