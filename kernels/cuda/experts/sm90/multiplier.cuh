// The grouped product's two warpgroups that dequantise, multiply and store. For sm_90a only.
#pragma once

#include "cuda/common/wgmma.cuh"
#include "cuda/experts/block_codes.cuh"
#include "cuda/experts/sm90/tiles.cuh"
#include "cuda/projection/scalar.cuh"

namespace ortgdn::cuda {

template <DType T>
class GroupedMultiplier {
 public:
  ORTGDN_DEVICE GroupedMultiplier(const GroupedGemm& g, GroupedBarriers& barriers, char* ring)
      : g(g), barriers_(barriers), ring_(ring), warp_(Warp()), lane_(Kept(Lane())) {
    for (int i = 0; i < 2; ++i) rows_[i] = Held(RowInHalf(g.lists, warp_, i, Lane() / 4));
  }

  ORTGDN_DEVICE void Run() {
    for (GroupedTiles tiles(g); tiles.Any();) {
      const GroupedTile tile = tiles.Take();
      const GroupedWeights& w = g.weights[tile.group.expert == g.experts];
      const MatrixTask& task = w.task;
      const int count = tile.group.count;
      float scale;
      if (w.whole[0].IsFp8()) {
        scale = Multiply<BlockCodes<T, Decoding::kFp8>, 32>(task, count);
      } else if (task.bits == 8) {
        scale = Multiply<BlockCodes<T, Decoding::kInt8>, 32>(task, count);
      } else if (T == DType::kFloat16 || task.halves[0].zero_points) {
        scale = Multiply<BlockCodes<T, Decoding::kInt4>, 16>(task, count);
      } else if constexpr (T == DType::kBFloat16) {
        scale = Multiply<BlockCodes<T, Decoding::kSymmetricInt4>, 16>(task, count);
      }
      g.lists ? StoreSwiGlu(tile, scale) : StoreRows(tile, scale);
    }
  }

 private:
  // Takes the narrowest product that is a multiple of kUnit. Returns the sums' scale.
  template <typename Block, int kUnit, int kTokens = kUnit>
  ORTGDN_DEVICE float Multiply(const MatrixTask& task, int count) {
    if constexpr (kTokens < kMostGroupTokens) {
      if (count > kTokens) return Multiply<Block, kUnit, kTokens + kUnit>(task, count);
    }
    Places places{};
    int chunk = 0, next_slab = 0;
#pragma unroll 1
    do {
      if (chunk == next_slab) places = FindPlaces<Block>(task, chunk), next_slab += g.slab_chunks;
      const char* const stage = ring_ + turn_.stage * g.stage_bytes;
      barriers_.filled[turn_.stage].Wait(turn_.round);
      Block blocks[2][2];
      ReadScales(blocks, task, places, chunk);
      const uint64_t tokens = Describe(stage, 16, kOctetBytes, true);
      // Each 32 columns are dequantised while those before them are multiplied. No product may run
      // on past the loop's end: ptxas 13.0 would reuse the registers of its weights.
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const Operands w[] = {Dequantise(blocks[0], stage, 0, j),
                              Dequantise(blocks[1], stage, 1, j)};
        const uint64_t b = tokens + j / 2 * 64 + j % 2 * 4;
        BeginProducts();
        for (int i = 0; i < 2; ++i) Wgmma<T, kTokens>(sums_[i], w[i].first, b, j || chunk);
        for (int i = 0; i < 2; ++i) Wgmma<T, kTokens>(sums_[i], w[i].second, b + 2, true);
        CommitProducts();
        j < 3 ? AwaitProducts<1>() : AwaitProducts<0>();
      }
      if (lane_ == 0) barriers_.emptied[turn_.stage].Arrive();
      turn_.Advance(g.stages);
    } while (++chunk < g.chunks);
    Pin(sums_[0]), Pin(sums_[1]);
    return Block::kSumScale;
  }

  // Where the first block of this lane's rows would be in a slab: [2 * product + half].
  struct Places {
    const char *scales[4], *zero_points[4];
  };

  // A tile's first row is a multiple of 16, so it makes no difference to a place in a piece.
  template <typename Block>
  ORTGDN_DEVICE Places FindPlaces(const MatrixTask& task, int chunk) {
    const char* const slab = TakeSlab(g, ring_, slab_);
    const int block = Block::kFp8 ? chunk : 4 * chunk >> task.shift;
    Places places;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const unsigned row = SlabRow(warp_, i / 2, i % 2, lane_ / 4);
      const auto skipped = [&](const char* first, unsigned stride, int byte) {
        return static_cast<int>((LowBits(first) + rows_[i / 2] * stride + byte) % 16) - byte;
      };
      const MatrixTask::Half& half = task.halves[i % 2];
      places.scales[i] =
          slab + row * kScalePitch +
          (Block::kFp8 ? -4 * block : skipped(half.scales, task.scale_stride, 2 * block));
      places.zero_points[i] = slab + kSlabZerosAt + row * kZeroPitch +
                              skipped(half.zero_points, task.zero_stride, block * Block::kBits / 8);
    }
    return places;
  }

  template <typename Block>
  ORTGDN_DEVICE void ReadScales(Block (&blocks)[2][2], const MatrixTask& task, const Places& places,
                                int chunk) const {
    const unsigned block = Block::kFp8 ? chunk : (4 * chunk + lane_ % 4) >> task.shift;
    uint32_t zeros[4];
    for (uint32_t& zero : zeros) zero = Block::kMiddle;
    if (Block::kZeroPoints && task.halves[0].zero_points) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        zeros[i] = Block::ZeroPoint(places.zero_points[i][block * Block::kBits / 8], block);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      blocks[i / 2][i % 2].Set(places.scales[i] + Block::kScaleBytes * block, zeros[i]);
    }
  }

  template <typename Block>
  ORTGDN_DEVICE Operands Dequantise(Block (&blocks)[2], const char* stage, int product,
                                    int j) const {
    const unsigned row = rows_[product];
    const auto weights = [&](int half) {
      const uint4* const pieces = reinterpret_cast<const uint4*>(
          stage + g.codes_at + (kHalfRows * half + row) * ChunkBytes(Block::kBits));
      // TMA swizzles whole lines only.
      return blocks[half].Weights(j, [&](int i) {
        return pieces[Block::kBits == 4 ? lane_ % 4 : (lane_ % 4 * 2 + i) ^ row % 8];
      });
    };
    return Operands::Of(weights(0), weights(1));
  }

  // Of a product's sums, 4 * octet + i belongs to token 8 * octet + lane_ % 4 * 2 + i in the first
  // half. The second half's is two further on.
  ORTGDN_DEVICE void StoreSwiGlu(const GroupedTile& tile, float scale) const {
    const int octets = (tile.group.count + 7) / 8;
    char* const first = static_cast<char*>(g.output) +
                        int64_t{tile.group.row} * (2 * kChunkColumns * g.row_tiles) +
                        tile.row_tile * octets * kOctetBytes;
    const unsigned token = lane_ % 4 * 2, piece = warp_ % 4 * 2 + lane_ / 4 % 2;
    char* to[2];
    for (int i = 0; i < 2; ++i) {
      to[i] =
          first + warp_ / 4 * 1024 + (token + i) * 128 + (piece ^ (token + i)) * 16 + lane_ / 8 * 4;
    }
#pragma unroll
    for (int octet = 0; octet < kMostGroupTokens / 8; ++octet) {
      if (octet % 2 == 0 && octet >= octets) break;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const auto output = [&](const float* x) { return SwiGlu(scale * x[i], scale * x[i + 2]); };
        const uint32_t pair = Pack<T>(output(sums_[0] + 4 * octet), output(sums_[1] + 4 * octet));
        asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.b32 [%0], %1; }" ::"l"(
                         to[i] + octet * kOctetBytes),
                     "r"(pair), "r"(int{octet % 2 == 0 || octet < octets}));
      }
    }
  }

  ORTGDN_DEVICE void StoreRows(const GroupedTile& tile, float scale) const {
    const unsigned first = lane_ % 4 * 2, row_bytes = 4 * kHalfRows * g.row_tiles;
    char* const to = static_cast<char*>(g.output) + uint64_t{tile.group.row + first} * row_bytes +
                     4 * kHalfRows * tile.row_tile + 64 * warp_ + lane_ / 4 * 8;
    const bool swapped = lane_ / 4 % 2;
    const int left = tile.group.count - first;
#pragma unroll
    for (int octet = 0; octet < kMostGroupTokens / 8; ++octet) {
      if (octet % 2 == 0 && 8 * octet >= tile.group.count) break;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const auto pair = [&](const float* x) { return Pack<T>(scale * x[i], scale * x[i + 2]); };
        const uint32_t a = pair(sums_[0] + 4 * octet), b = pair(sums_[1] + 4 * octet);
        asm volatile(
            "{ .reg .pred p; setp.ne.b32 p, %3, 0; @p st.global.v2.b32 [%0], {%1, %2}; }" ::"l"(
                to + uint64_t{row_bytes} * (8 * octet + i)),
            "r"(swapped ? b : a), "r"(swapped ? a : b), "r"(int{8 * octet + i < left}));
      }
    }
  }

  const GroupedGemm& g;
  GroupedBarriers& barriers_;
  char* const ring_;
  const unsigned warp_, lane_;
  unsigned rows_[2];
  RingTurn turn_;
  int slab_ = 0;
  float sums_[2][kMostGroupTokens / 2] = {};
};

}  // namespace ortgdn::cuda
