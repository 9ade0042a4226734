// What all warps of a block of Hopper's product know: its rings, its tiles and its steps.
#pragma once

#include "cuda/common/stage_ring.cuh"
#include "cuda/projection/sm90/gemm.h"
#include "cuda/projection/tile_order.cuh"

namespace ortgdn::cuda {

using StageBarriers = RingBarriers<kMostParts>;

// A ring as one warp sees it. Each stage has kParts, with barriers of their own.
template <int kParts>
struct StageRing {
  StageBarriers& barriers;
  char* data;
  int stages, stage_bytes;
  RingTurn turn{};

  ORTGDN_DEVICE char* Stage() const { return data + turn.stage * stage_bytes; }
  ORTGDN_DEVICE int Index(int part) const { return turn.stage * kParts + part; }
  ORTGDN_DEVICE Barrier& Filled(int part = 0) const { return barriers.filled[Index(part)]; }
  ORTGDN_DEVICE Barrier& Emptied(int part = 0) const { return barriers.emptied[Index(part)]; }
  ORTGDN_DEVICE void AwaitFilled(int part = 0) const { Filled(part).Wait(turn.round); }
  ORTGDN_DEVICE void AwaitEmptied(int part = 0) const { Emptied(part).Wait(turn.round + 1); }
  ORTGDN_DEVICE void Release(int part = 0) const {
    if (Lane() == 0) Emptied(part).Arrive();
  }
  ORTGDN_DEVICE void Advance() { turn.Advance(stages); }
};

inline constexpr int kGainWarps = 2;  // see folded_norm.cuh

struct GemmHeader {
  StageBarriers tokens, weights;
  // Under a norm, a stage of tokens is copied first, and filled once it has the gain.
  Barrier copied[kMostParts];
  // In a split, each warp's counts the bytes that the same warp of the other blocks sends.
  Barrier sent[4 * (MostGroups(0) + 1)];
  float squares[kMostSplit][kGainWarps][kMostNormTokens];
};
static_assert(offsetof(GemmHeader, squares) <= HeaderBytes(kMostNormTokens + 1) &&
              sizeof(GemmHeader) <= HeaderBytes(kMostNormTokens));

struct GemmTile {
  int task, first_pair, first_token;
};

template <DType T, int kTokens>
class GemmBlock {
 public:
  static constexpr int kParts = TokenParts(kTokens);
  static constexpr bool kCanFold = T == DType::kBFloat16 && kTokens <= kMostNormTokens;

  ORTGDN_DEVICE GemmBlock(const HopperGemm& g, char* shared)
      : g_(g),
        header_(*reinterpret_cast<GemmHeader*>(shared)),
        tokens_{header_.tokens, shared + HeaderBytes(kTokens), g.plan.token_stages,
                TokenStageBytes(kTokens)},
        weights_{header_.weights, tokens_.data + tokens_.stages * tokens_.stage_bytes,
                 g.plan.weight_stages, g.weight_stage_bytes},
        rank_(Twins() ? 0 : Rank()),
        first_step_(rank_ * g.steps / g.plan.split),
        last_step_((rank_ + 1) * g.steps / g.plan.split) {}

  // Each warp takes a few. The lanes of one would take turns, at 60 cycles a barrier.
  ORTGDN_DEVICE void InitBarriers(int warp) const {
    static_assert(kMostParts <= 8, "a block has eight warps or more");
    if (Elected()) {
      header_.sent[warp].Init(1);
      if (warp < kMostParts) {
        header_.copied[warp].Init(1);
        header_.tokens.filled[warp].Init(Folds() ? 32 * kGainWarps : 1);
        header_.tokens.emptied[warp].Init(Multipliers() << Twins());
        header_.weights.filled[warp].Init(1 + 32);
        header_.weights.emptied[warp].Init(Multipliers());
      }
      PublishBarriers();
    }
    __syncthreads();
    if (Twins()) ClusterBarrier();
  }

  ORTGDN_DEVICE int Multipliers() const { return 4 * g_.plan.groups; }  // warps
  ORTGDN_DEVICE bool Twins() const { return kTokens >= kLeastTwinTokens && g_.plan.twins; }
  ORTGDN_DEVICE bool Folds() const { return kCanFold && g_.norm.gain; }

 protected:
  template <typename Body>
  ORTGDN_DEVICE void ForEachTile(Body body) const {
    constexpr unsigned kBandTiles = 1024 / kTokens;
    const unsigned twins = Twins(), row_tiles = g_.row_tiles;
    unsigned tile;
    asm("mov.b32 %0, %%clusterid.x;" : "=r"(tile));
#pragma unroll 1
    for (; tile < row_tiles * g_.token_tiles; tile += gridDim.x >> twins) {
      TilePlace place{tile, 0};
      if (g_.token_tiles > 1) place = InBands(tile, row_tiles, g_.token_tiles, kBandTiles);
      // The last twin may lie beyond the rows. It then copies tokens, and writes nothing.
      const unsigned row_tile = place.row << twins | (blockIdx.x & twins);
      const int index = Uniform(g_.tasks.IndexOfBlock(row_tile));
      const MatrixTask& task = g_.tasks.of[index];
      body(GemmTile{index, static_cast<int>(row_tile - task.first_block) * task.share,
                    static_cast<int>(place.token) * kTokens});
    }
  }

  const HopperGemm& g_;
  GemmHeader& header_;
  StageRing<kParts> tokens_;
  StageRing<1> weights_;
  const unsigned rank_;  // in the split
  const int first_step_, last_step_;
};

}  // namespace ortgdn::cuda
