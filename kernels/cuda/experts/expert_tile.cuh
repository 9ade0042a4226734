// Sixteen whole rows of an expert in shared memory, as they are stored, and their products with one
// token. They are two halves of eight, which alternate or come from two matrices.
#pragma once

#include "cuda/common/copies.cuh"
#include "cuda/common/tensor_map.cuh"
#include "cuda/experts/block_codes.cuh"
#include "cuda/projection/scalar.cuh"

namespace ortgdn::cuda {

inline constexpr int kHalfTileRows = kWeightTileRows / 2;

struct TileSource {
  WeightMatrix halves[2];  // the same matrix twice, if the tile is consecutive rows of it
  bool one_matrix, alternate;
  int expert_rows;                          // of each of those; 0 for the shared expert
  int data_bytes, scale_bytes, zero_bytes;  // of a row
  int scales_at, zeros_at, bytes;           // of a tile

  static TileSource Of(const WeightMatrix& first, const WeightMatrix* second, int expert_rows) {
    TileSource s{
        {first, second ? *second : first}, !second, !second || first.row_step == 2, expert_rows};
    s.data_bytes = first.DataBytes(), s.scale_bytes = first.ScaleBytes();
    s.zero_bytes = first.zero_points ? first.ZeroPointBytes() : 0;
    s.scales_at = kWeightTileRows * s.data_bytes;
    s.zeros_at = s.scales_at + kWeightTileRows * s.scale_bytes;
    s.bytes = s.zeros_at + kWeightTileRows * s.zero_bytes;
    return s;
  }
};

// A warp puts a token in shared memory, in the order in which ExpertTile reads it.
ORTGDN_DEVICE void StageToken(uint4* to, const void* from, int columns) {
  constexpr int kAtOnce = 4;
#pragma unroll 1
  for (int first = Lane(); first < columns / 8; first += kAtOnce * 32) {
    uint4 x[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int piece = first + i * 32;
      LoadWordsIf(piece < columns / 8, static_cast<const uint4*>(from) + piece, x[i]);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const unsigned piece = first + i * 32;
      if (piece < columns / 8) to[piece / 16 * 16 + piece % 4 * 4 + piece % 16 / 4] = Paired(x[i]);
    }
  }
}

// Comes before a warp's first ExpertTile::Fetch.
ORTGDN_DEVICE void PrepareBarrier(bool bulk, Barrier& barrier) {
  if (bulk && Lane() == 0) barrier.Init(1), PublishBarriers();
  __syncwarp();
}

// Its methods are a warp's work.
class ExpertTile {
 public:
  // With `bulk`, it uses sm_90's copies and the barrier.
  ORTGDN_DEVICE ExpertTile(const TileSource& source, char* data, bool bulk, Barrier& barrier)
      : source_(source), w_(source.halves[0]), data_(data), bulk_(bulk), barrier_(barrier) {}

  // Starts to copy an expert's rows from `first` on.
  ORTGDN_DEVICE void Fetch(int expert, int first) const {
    const int row = expert * source_.expert_rows + first, runs = 2 - source_.alternate;
    const unsigned stored = row * w_.row_step, rows = kHalfTileRows << source_.alternate;
    const auto from = [&](const void* matrix, unsigned row_bytes) {
      return static_cast<const char*>(matrix) + uint64_t{stored} * row_bytes;
    };
    const int data_bytes = rows * source_.data_bytes;
    const int scale_bytes = w_.IsFp8() ? 0 : rows * source_.scale_bytes;
    if (bulk_ && Elected()) barrier_.ArriveExpecting(runs * (data_bytes + scale_bytes));
#pragma unroll 1
    for (int run = 0; run < runs; ++run) {
      const WeightMatrix& w = source_.halves[run];
      Copy(run * data_bytes, from(w.data, source_.data_bytes), data_bytes);
      Copy(source_.scales_at + run * scale_bytes, from(w.scales, source_.scale_bytes), scale_bytes);
#pragma unroll 1
      for (int at = 4 * Lane(); at < rows * source_.zero_bytes; at += 4 * 32) {
        CopyWord(data_ + source_.zeros_at + run * rows * source_.zero_bytes + at,
                 from(w.zero_points, source_.zero_bytes) + at);
      }
    }
    if (w_.IsFp8()) FetchFp8Scales(row);
    CommitCopies();
  }

  // For the warp that fetched.
  ORTGDN_DEVICE void Await(int earlier_fetches) const {
    if (bulk_) barrier_.Wait(earlier_fetches);
    AwaitCopyGroups<0>(0);
    __syncwarp();
  }

  // Gives lane 4 * i + half the sum of that half's row i over some chunks.
  template <DType T>
  ORTGDN_DEVICE float Multiply(const uint4* token, int first, int count) const {
    float sum;
    SwitchDecoding<T>(w_, [&](auto tag) {
      using Block = typename decltype(tag)::Type;
      constexpr int kPieces = Block::kBits / 4;  // of a lane's in a chunk
      const unsigned shift = w_.block_size / 64, run = 4 * first + Lane() % 4;
      const uint4* codes[2];
      const char *scales[2], *zeros[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = Row(half, Lane() / 4);
        codes[half] =
            reinterpret_cast<const uint4*>(data_ + row * source_.data_bytes) + run * kPieces;
        scales[half] = data_ + source_.scales_at + row * source_.scale_bytes;
        zeros[half] = data_ + source_.zeros_at + row * source_.zero_bytes;
      }
      const bool zero_points = source_.zero_bytes, tiled = w_.fp8 == Fp8Scales::kTile;
      const uint4* const x = token + 16 * first + Lane() % 4;
      float products[2][4] = {};
#pragma unroll 2
      for (int i = 0; i < count; ++i) {
        Block blocks[2];
        const unsigned block = Block::kFp8 ? tiled * (first + i) : (run + 4 * i) >> shift;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const uint32_t zero = Block::kZeroPoints && zero_points
                                    ? Block::ZeroPoint(zeros[half][block * Block::kBits / 8], block)
                                    : Block::kMiddle;
          blocks[half].Set(scales[half] + block * Block::kScaleBytes, zero);
        }
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const auto weights = [&](int half) {
            return blocks[half].Weights(
                j, [&](int piece) { return codes[half][4 * kPieces * i + piece]; });
          };
          const Operands w = Operands::Of(weights(0), weights(1));
          const uint4 pairs = x[16 * i + 4 * j];
          MmaHalf<T>(products[0], w.first, pairs.x, pairs.y);
          MmaHalf<T>(products[1], w.second, pairs.z, pairs.w);
        }
      }
      // Every column of the products is the one token.
      sum = Block::kSumScale *
            (Lane() % 2 ? products[0][2] + products[1][2] : products[0][0] + products[1][0]);
    });
    return sum;
  }

 private:
  // In the tile.
  ORTGDN_DEVICE int Row(int half, int i) const {
    return source_.alternate ? 2 * i + half : kHalfTileRows * half + i;
  }

  ORTGDN_DEVICE void Copy(int to, const char* from, int bytes) const {
    if (bulk_) {
      if (bytes && Elected()) CopyBulk(data_ + to, from, bytes, CachePolicy(true), barrier_);
      return;
    }
#pragma unroll 2
    for (int at = 16 * Lane(); at < bytes; at += 16 * 32) CopyPiece(data_ + to + at, from + at);
  }

  // Each row gets its own, however many share them.
  ORTGDN_DEVICE void FetchFp8Scales(int first) const {
    const int half = Lane() % 2, i = Lane() / 2 % kHalfTileRows;
    const float* const from =
        source_.halves[half].TileScales(first + (source_.one_matrix ? 2 * i + half : i));
    char* const to = data_ + source_.scales_at + Row(half, i) * source_.scale_bytes;
#pragma unroll 1
    for (int at = Lane() / 16; 4 * at < source_.scale_bytes; at += 2)
      CopyWord(to + 4 * at, from + at);
  }

  const TileSource& source_;
  const WeightMatrix& w_;
  char* const data_;
  const bool bulk_;
  Barrier& barrier_;
};

}  // namespace ortgdn::cuda
