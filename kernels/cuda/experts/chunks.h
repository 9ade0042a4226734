// The experts' own kernels take 128 columns at a time, a chunk. Each lane of a quad takes 32 of
// them.
#pragma once

#include "cuda/common/launch.cuh"
#include "params/experts.h"

namespace ortgdn::cuda {

inline constexpr int kChunkColumns = 128;

ORTGDN_ANYWHERE constexpr int ChunkBytes(int bits) {
  return kChunkColumns * (bits ? bits : 16) / 8;
}

// Where gate and up alternate, only the gate's scales and zero points need be aligned.
inline bool FitsChunks(const WeightMatrix& w, bool follows = false) {
  return w.columns && w.columns % kChunkColumns == 0 && Aligned(w.data, 16) &&
         (follows || w.IsFp8() || (Aligned(w.scales, 16) && Aligned(w.zero_points, 16)));
}

inline bool FitsChunks(const FeedForward& f) {
  return FitsChunks(f.gate) && FitsChunks(f.up, f.up.row_step == 2) && FitsChunks(f.down);
}

}  // namespace ortgdn::cuda
