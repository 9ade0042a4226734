// The shared-memory tile that feeds the chunked kernels' matrix products.
#pragma once

#include "cuda/common/mma.cuh"
#include "cuda/delta/routes.h"
#include "cuda/delta/window.cuh"

namespace ortgdn::cuda {

// 64 tokens of one head, in the layout of TMA's and wgmma's 128-byte swizzle: two halves of 64
// channels, each token by token, in pieces of eight channels.
struct TokenTile {
  static constexpr int kHalf = kChunk * 8;

  uint4 pieces[2 * kHalf];

  static ORTGDN_DEVICE int Index(unsigned token, unsigned channel) {
    return channel / 64 * kHalf + token * 8 + (channel / 8 ^ token) % 8;
  }
  // The piece that this lane names to ldmatrix for a 16 x 16 block, whose four quarters then come
  // in the order of the tokens first, or of the channels first. `token` is a multiple of 16.
  static ORTGDN_DEVICE int TokensFirst(unsigned token, unsigned channel) {
    return Index(token, 0) + Index(Lane() % 16, channel + Lane() / 16 * 8);
  }
  static ORTGDN_DEVICE int ChannelsFirst(unsigned token, unsigned channel) {
    return Index(token, 0) + Index(Lane() % 8 + Lane() / 16 * 8, channel + (Lane() & 8));
  }
};

// Starts sum = rows times the transpose of a tile. Only the first `blocks` blocks are needed.
template <typename Products>
ORTGDN_DEVICE void Project(float (&sum)[32], const uint4 (&rows)[8], const TokenTile& tile,
                           int blocks = 4) {
  Products::Begin();
#pragma unroll
  for (int k = 0; k < 8; ++k) Products::Across(sum, rows[k], tile, k, k > 0, 0, blocks);
  Products::Commit();
}

}  // namespace ortgdn::cuda
