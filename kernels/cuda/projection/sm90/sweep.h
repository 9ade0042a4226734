// A launch of Hopper's kernel for tens to hundreds of tokens (see sweep.cuh).
#pragma once

#include "cuda/projection/routes.h"

namespace ortgdn::cuda {

inline constexpr int kSweepWarps = 16, kSweepThreads = 32 * kSweepWarps;  // that multiply
inline constexpr int kCopyWarps = 4;
inline constexpr int kMostTileTokens = 64, kSweepStages = 3;

// wgmma's right operand is cores of eight columns, each with 16 bytes for every token. This many
// bytes from core to core let a warp write to eight of them at once.
ORTGDN_ANYWHERE constexpr int CorePitch(int tile_tokens) { return 16 * (tile_tokens + 1); }
ORTGDN_ANYWHERE constexpr int StageBytes(int slab_bytes, int columns, int tile_tokens) {
  return kSweepWarps * slab_bytes + columns / 8 * CorePitch(tile_tokens);
}

// A tile is kSweepWarps slabs by `tile_tokens` tokens. A panel's tiles are numbered along its rows
// first, and a block's share counts steps, on from tile to tile.
struct Sweep : PanelProduct {
  int tile_tokens, token_tiles;
  // The sums of the first and the last tile of each block, unless it has all their steps:
  // [block][2][tile_tokens / 8][thread]. If null, blocks take whole tiles in turn.
  float4* partial;
};

ORTGDN_ANYWHERE int RowTiles(const Panel& panel) {
  return (panel.Slabs(panel.rows) + kSweepWarps - 1) / kSweepWarps;
}

}  // namespace ortgdn::cuda
