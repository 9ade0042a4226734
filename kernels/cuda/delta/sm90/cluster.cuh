// What the blocks of Hopper's chunked prefill share (see chunked.cu).
#pragma once

#include "cuda/common/wgmma.cuh"
#include "cuda/delta/record.cuh"
#include "cuda/delta/sm90/tile_copy.cuh"
#include "cuda/delta/writer.cuh"

namespace ortgdn::cuda {

inline constexpr unsigned kStages = 3;       // chunks that a scanning block holds
inline constexpr unsigned kScratchpads = 4;  // warpgroups of a building block
inline constexpr int kProducerWarps = kChunk / kWriterTokens;
inline constexpr int kSwizzleAlignment = 1024;

// The bytes in the first `sub_chunks` sub-chunks of a Record, apart from their zero squares.
ORTGDN_ANYWHERE constexpr unsigned SentBytes(unsigned sub_chunks) {
  return sub_chunks * sizeof(SubChunk) - sub_chunks * (sub_chunks - 1) / 2 * sizeof(Square);
}

struct alignas(kSwizzleAlignment) Stage {
  TokenTile query, key, values;
  Record record;
};

// Its spare bytes are the outbox of its Records.
using Scratchpad = ScratchpadOf<SentBytes(kSubChunks), kSwizzleAlignment>;

// All blocks have this layout, so that each can name the others' memory.
struct ClusterMemory {
  union {
    Stage stages[kStages];
    Scratchpad scratchpads[kScratchpads];
  };
  // A scanning block's:
  Barrier filled[kStages];    // the tiles and the Record have landed
  Barrier consumed[kStages];  // the products are done, and the output is staged in `values`
  Barrier twin_sent[2][kProducerWarps];  // by the parity of the warp's turn
  float twin_squares[2][kProducerWarps][2][32];
  uint4 norm_weights[kHeadSize / 8];
  // A building block's:
  Barrier loaded[kScratchpads];     // the tiles have landed
  Barrier admitted[kScratchpads];   // the stages for the scratchpad's next Record are free
  Barrier delivered[kScratchpads];  // the outbox is free
};

// The blocks of a cluster. The scanners come first, and two take half of the state's rows each.
struct ClusterShape {
  unsigned scanners, builders;

  ORTGDN_ANYWHERE unsigned Size() const { return scanners + builders; }
  ORTGDN_ANYWHERE unsigned Scratchpads() const { return kScratchpads * builders; }
};

// A chunk's stage, and the phase of that stage's barriers. With RingTurn, the mixer spills more.
struct StageTurn {
  unsigned at = 0, phase = 0;

  ORTGDN_DEVICE void Advance() {
    if (++at == kStages) at = 0, phase ^= 1;
  }
};

// Goes round the scratchpads as the chunks do: each builder's first, then each one's second, and so
// on.
struct RoundRobin {
  unsigned builder = 0, scratchpad = 0;

  ORTGDN_DEVICE void Advance(const ClusterShape& cluster) {
    if (++builder == cluster.builders) builder = 0, scratchpad = (scratchpad + 1) % kScratchpads;
  }
  ORTGDN_DEVICE void SignalIf(bool wanted, const ClusterShape& cluster,
                              Barrier (&barriers)[kScratchpads]) const {
    ArriveAtIf(wanted, AddressIn(cluster.scanners + builder, &barriers[scratchpad]));
  }
};

struct Maps {
  CUtensorMap of[3];  // q, k, v
};

}  // namespace ortgdn::cuda
