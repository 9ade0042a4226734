// A launch of Hopper's kernel for tens to hundreds of tokens (see gemm_stream_k.cuh).
#pragma once

#include "cuda/projection/routes.h"

namespace ortgdn::cuda {

inline constexpr int kStreamKWarps = 16, kStreamKThreads = 32 * kStreamKWarps;  // that multiply
inline constexpr int kCopyWarps = 4;
inline constexpr int kMostTileTokens = 64, kStreamKStages = 3;

// wgmma's right operand is cores of eight columns, each with 16 bytes for every token. This many
// bytes from core to core let a warp write to eight of them at once.
ORTGDN_ANYWHERE constexpr int CorePitch(int tile_tokens) { return 16 * (tile_tokens + 1); }
ORTGDN_ANYWHERE constexpr int StageBytes(int weight_tile_bytes, int columns, int tile_tokens) {
  return kStreamKWarps * weight_tile_bytes + columns / 8 * CorePitch(tile_tokens);
}

// A tile is kStreamKWarps weight tiles by `tile_tokens` tokens. A task's tiles are numbered along
// its rows first, and a block's share counts steps, on from tile to tile.
struct StreamK : TensorCoreProduct {
  int tile_tokens, token_tiles;
  // The sums of the first and the last tile of each block, unless it has all their steps:
  // [block][2][tile_tokens / 8][thread]. If null, blocks take whole tiles in turn.
  float4* partial;
};

ORTGDN_ANYWHERE int RowTiles(const MatrixTask& task) {
  return (task.WeightTiles(task.rows) + kStreamKWarps - 1) / kStreamKWarps;
}

}  // namespace ortgdn::cuda
