// Writes a tile's finished sums.
#pragma once

#include "cuda/projection/scalar.cuh"
#include "cuda/projection/sm90/gemm_stream_k.h"

namespace ortgdn::cuda {

// The count may exceed a tile.
ORTGDN_DEVICE TokenGroup GroupOf(const StreamK& s, int token_tile) {
  const int first = token_tile * s.tile_tokens;
  return s.routing.experts ? s.routing.groups[token_tile] : TokenGroup{0, first, s.tokens - first};
}

// The outputs whose sums one thread of a block holds: two rows by two of each eight tokens.
template <DType T>
class TileOutputs {
 public:
  ORTGDN_DEVICE TileOutputs(const StreamK& s, const MatrixTask& task, int tile, unsigned thread)
      : s_(s), task_(task), token_(thread % 4 * 2) {
    const int token_tile = tile / RowTiles(task);
    const int weight_tile = (tile - token_tile * RowTiles(task)) * kStreamKWarps + thread / 32;
    row_ = weight_tile * task.WeightTileOutputs() + thread % 32 / 4;
    group_ = GroupOf(s, token_tile);
  }

  ORTGDN_DEVICE bool Any(int octet) const {
    return row_ < task_.rows && 8 * octet + token_ < group_.count;
  }

  // Where the sums of one eight go, and what is added to them.
  struct Places {
    int64_t at[2];  // negative for no token
    uint32_t added[4];
  };

  ORTGDN_DEVICE Places Find(int octet) const {
    Places places;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = 8 * octet + token_ + i, place = group_.first + token;
      const bool real = row_ < task_.rows && token < group_.count;
      const int64_t row = real && s_.routing.experts ? s_.routing.order[place] : place;
      places.at[i] = real ? row * task_.rows + row_ : -1;
      const Bits<T>* const residual = static_cast<const Bits<T>*>(s_.residual) + places.at[i];
      places.added[i] = LoadBitsIf<T>(real && s_.residual, residual);
      places.added[2 + i] = LoadBitsIf<T>(real && s_.residual && HasSecondRow(), residual + 8);
    }
    return places;
  }

  ORTGDN_DEVICE void Store(const Places& places, const float4& sums) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (places.at[i] < 0) return;
      const float upper = i ? sums.y : sums.x, lower = i ? sums.w : sums.z;
      StoreOutput<T>(task_, places.at[i],
                     task_.swiglu ? SwiGlu(upper, lower) : upper + Decode(places.added[i], T));
      if (HasSecondRow())
        StoreOutput<T>(task_, places.at[i] + 8, lower + Decode(places.added[2 + i], T));
    }
  }

 private:
  ORTGDN_DEVICE bool HasSecondRow() const { return !task_.swiglu && row_ + 8 < task_.rows; }

  const StreamK& s_;
  const MatrixTask& task_;
  const int token_;
  int row_;
  TokenGroup group_;
};

}  // namespace ortgdn::cuda
