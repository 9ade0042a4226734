// TMA's copies of a chunk's q, k or v. For sm_90a only.
#pragma once

#include "cuda/common/tensor_map.cuh"
#include "cuda/common/tile.cuh"

namespace ortgdn::cuda {

// Copies as many tokens as the boxes of `map` have, which are 64 channels wide, to `token` on. It
// takes kHalves halves of the channels, from `first` on.
template <int kHalves = 2>
ORTGDN_DEVICE void TileCopy(TokenTile& to, int token, const CUtensorMap& map, int row, int column,
                            uint64_t policy, Barrier& barrier, int first = 0) {
#pragma unroll
  for (int i = 0; i < kHalves; ++i) {
    const int channel = 64 * (first + i);
    CopyBox(&to.pieces[TokenTile::Index(token & ~7, channel)], map, row + token, column + channel,
            policy, barrier);
  }
}

// Brings what TileCopy will read into L2.
ORTGDN_DEVICE void PrefetchTile(const CUtensorMap& map, int row, int column) {
#pragma unroll
  for (int half = 0; half < 2; ++half) PrefetchBox(map, row, column + 64 * half);
}

}  // namespace ortgdn::cuda
