// A tile in shared memory, and wide matrix products with it on sm_80's instructions.
#pragma once

#include "cuda/common/mma.cuh"

namespace ortgdn::cuda {

// 64 tokens by 128 channels, in the layout of TMA's and wgmma's 128-byte swizzle: two halves of 64
// channels, each token by token, in pieces of eight channels.
struct TokenTile {
  static constexpr int kTokens = 64, kChannels = 128, kHalf = kTokens * 8;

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

// 16 x 16 elements as four 8 x 8 cores, in the order of an accumulator's pairs.
struct Square {
  uint4 rows[32];
};

// Products of a warp's 16 x 16 block and a tile, into a 16 x 64 sum, which they clear first unless
// `add`. WarpgroupProducts does the same asynchronously, and cannot skip what is not needed.
template <DType T>
struct WarpProducts {
  static ORTGDN_DEVICE void Begin() {}
  static ORTGDN_DEVICE void Commit() {}
  template <int kStillRunning>
  static ORTGDN_DEVICE void Await(float (&)[32]) {}
  // Makes this thread's stores to a tile visible to the products that follow a barrier.
  static ORTGDN_DEVICE void Publish() {}
  // A barrier for the team-th four warps, here the whole block.
  static ORTGDN_DEVICE void Sync(int) { __syncthreads(); }
  // The same, which also tells whether any thread's `x` holds.
  static ORTGDN_DEVICE bool Any(int, bool x) { return __syncthreads_or(x); }

  // Sums over the k-th 16 channels. Only the blocks of tokens [first, last) are needed.
  static ORTGDN_DEVICE void Across(float (&sum)[32], const uint4& a, const TokenTile& tile, int k,
                                   bool add, int first, int last) {
    if (!add) Clear(sum);
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      if (n < first || n >= last) continue;
      Mma<T>(sum + 8 * n, a, LoadBlock(&tile.pieces[TokenTile::ChannelsFirst(16 * n, 16 * k)]));
    }
  }

  // The same with the warp's 16 rows of another tile as the left operand.
  static ORTGDN_DEVICE void Across(float (&sum)[32], const TokenTile& rows, const TokenTile& tile,
                                   int k, bool add) {
    const int piece = TokenTile::TokensFirst(threadIdx.x / 32 % 4 * 16, 16 * k);
    Across(sum, LoadBlock(&rows.pieces[piece]), tile, k, add, 0, 4);
  }

  // Sums over the k-th 16 tokens, for one half of the channels.
  static ORTGDN_DEVICE void Along(float (&sum)[32], const uint4& a, const TokenTile& tile, int k,
                                  int half, bool add, bool needed) {
    if (!add) Clear(sum);
    if (!needed) return;
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const int piece = TokenTile::TokensFirst(16 * k, 64 * half + 16 * n);
      Mma<T>(sum + 8 * n, a, LoadBlockTransposed(&tile.pieces[piece]));
    }
  }

  // To global memory.
  static ORTGDN_DEVICE void Store(Square& square, unsigned lane, const uint4& x) {
    uint32_t* words = reinterpret_cast<uint32_t*>(square.rows) + lane;
    words[0] = x.x, words[32] = x.y, words[64] = x.z, words[96] = x.w;
  }

 private:
  static ORTGDN_DEVICE void Clear(float (&sum)[32]) {
#pragma unroll
    for (int i = 0; i < 32; ++i) sum[i] = 0;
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
