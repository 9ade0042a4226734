// Hundreds of tokens times a matrix, both in FP8, on wgmma. A block for each multiprocessor takes
// tiles of 128 tokens by 256 rows in turn. One warp fills a ring in shared memory by TMA; the two
// blocks of a cluster share their weights, and each fetches half of them for both.
//
// The tensor cores sum only 128 columns, as far as one scale reaches and their own short sums are
// safe. A warpgroup then scales that part and adds it up in float, while the other one multiplies.
#pragma once

#include "cuda/common/gates.cuh"
#include "cuda/common/tensor_map.cuh"
#include "cuda/common/wgmma.cuh"
#include "cuda/projection/fp8/gemm_sm90.h"
#include "cuda/projection/tile_order.cuh"

namespace ortgdn::cuda {

template <DType T, int kHalves>
class Fp8Block {
 public:
  using Memory = Fp8Memory<kHalves>;
  using Stage = typename Memory::Stage;

  ORTGDN_DEVICE Fp8Block(const Fp8Gemm& g, Memory& m) : g_(g), m_(m) {}

  ORTGDN_DEVICE void Run() {
    if (threadIdx.x < Memory::kStages) {
      m_.filled[threadIdx.x].Init(1);
      m_.emptied[threadIdx.x].Init(kFp8Warps * (32 + g_.cluster - 1));
      PublishBarriers();
    }
    ClusterSync();
    TakeTurn();
    if (Warp() < kFp8Warps) {
      TakeRegisters<232>();
      ForEachTile([&](const Tile& tile) { Multiply(tile); });
    } else {
      YieldRegisters<40>();
      if (Warp() == kFp8Warps) {
        ForEachTile([&](const Tile& tile) { Copy(tile); });
        // The other block's warps arrive on this one's barriers, so it must outlast them.
        for (int i = 0; i < Memory::kStages; ++i, ++turn_) AwaitEmptied();
      }
    }
  }

 private:
  static constexpr int kSums = 64;  // of a thread, in each half
  static constexpr int kBandTokens = 2048;

  struct Tile {
    int matrix, first_row, first_token;
  };

  template <typename Body>
  ORTGDN_DEVICE void ForEachTile(Body body) const {
    const unsigned band_tiles = kBandTokens / kFp8TileTokens / g_.cluster;
    const unsigned cluster = g_.cluster, row_tiles = g_.row_tiles,
                   count = row_tiles * g_.token_tiles;
#pragma unroll 1
    for (unsigned i = blockIdx.x / cluster; i < count; i += gridDim.x / cluster) {
      const TilePlace place = InBands(i, row_tiles, g_.token_tiles, band_tiles);
      const int row_tile = place.row, token_tile = place.token * cluster + Rank();
      int matrix = 0;
      for (int j = 1; j < kMaxMatrices; ++j) {
        matrix += j < g_.count && row_tile >= g_.matrices[j].first_tile;
      }
      const int first_row = (row_tile - g_.matrices[matrix].first_tile) * g_.tile_rows;
      body(Tile{matrix, first_row, token_tile * kFp8TileTokens});
    }
  }

  ORTGDN_DEVICE const Fp8Gemm::Matrix& MatrixOf(const Tile& tile, int half) const {
    return g_.matrices[g_.swiglu ? half : tile.matrix];
  }
  ORTGDN_DEVICE int RowOf(const Tile& tile, int half) const {
    return tile.first_row + (g_.swiglu ? 0 : half * kFp8Tile);
  }

  ORTGDN_DEVICE int Slot() const { return turn_ % Memory::kStages; }
  ORTGDN_DEVICE void AwaitEmptied() const { m_.emptied[Slot()].Wait(turn_ / Memory::kStages + 1); }

  // Those of rows are applied at the end.
  ORTGDN_DEVICE float WeightScale(const Tile& tile, int half, int step) const {
    const Fp8Gemm::Matrix& w = MatrixOf(tile, half);
    const int band = min(RowOf(tile, half), w.rows - 1) / kFp8Tile;
    if (g_.sharing == Fp8Scales::kRow) return 1;
    return w.scales[g_.sharing == Fp8Scales::kTile ? band * g_.steps + min(step, g_.steps - 1) : 0];
  }

  ORTGDN_DEVICE void Copy(const Tile& tile) {
    float2 own;  // lane i has the scales of every 32nd step, from the ith on
#pragma unroll 1
    for (int step = 0; step < g_.steps; ++step, ++turn_) {
      if (step % 32 == 0)
        own = {WeightScale(tile, 0, step + Lane()), WeightScale(tile, 1, step + Lane())};
      const float2 scales{__shfl_sync(kWholeWarp, own.x, step),
                          __shfl_sync(kWholeWarp, own.y, step)};
      AwaitEmptied();
      if (Elected()) {
        m_.weight_scales[Slot()] = scales;
        CopyStep(tile, step);
      }
      if (g_.residual && step == max(g_.steps - Memory::kStages, 0)) PrefetchResidual(tile);
    }
  }

  ORTGDN_DEVICE void CopyStep(const Tile& tile, int step) const {
    Stage& stage = m_.stages[Slot()];
    Barrier& filled = m_.filled[Slot()];
    const uint64_t policy = CachePolicy(false);
    const int column = step * kFp8Tile, own = Rank();
    filled.ArriveExpecting(sizeof stage + sizeof m_.scales[0]);
    if (kHalves > 1 && g_.cluster > 1) {
      CopyBoxToTwins(stage.weights[own], MatrixOf(tile, own).map, RowOf(tile, own), column, filled);
    } else {
      for (int half = 0; half < kHalves; ++half) {
        CopyBox(stage.weights[half], MatrixOf(tile, half).map, RowOf(tile, half), column, policy,
                filled);
      }
    }
    CopyBox(stage.tokens, g_.input, tile.first_token, column, policy, filled);
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
            "r"(SharedAddress(m_.scales[Slot()])),
        "l"(g_.input_scales + int64_t{step} * g_.pitch + tile.first_token),
        "n"(sizeof m_.scales[0]), "r"(SharedAddress(&filled))
        : "memory");
  }

  // `twin` is the address of the other block's barriers in the one lane that tells it, or else 0.
  ORTGDN_DEVICE void Release(int slot, uint32_t twin) const {
    m_.emptied[slot].Arrive();  // each lane has read scales
    ArriveAtIf(twin, twin + slot * 8);
  }

  // In the tile. This thread's other token is eight further on.
  static ORTGDN_DEVICE int OwnToken() { return threadIdx.x / 32 * 16 + Lane() / 4; }

  // The other warpgroup's products cover little more than this one's additions. So all else is done
  // while its own run: that is when it opens the next stage.
  ORTGDN_DEVICE void Multiply(const Tile& tile) {
    const int group = Uniform(threadIdx.x / 128), token = Kept(OwnToken());
    const uint32_t twin =
        Kept(Lane() == 0 && g_.cluster > 1 ? AddressIn(Rank() ^ 1, m_.emptied) : 0);
    const uint64_t ring = Describe(m_.stages, 16, 8 * kLineBytes, true);
    float sums[2][kSums] = {}, part[kSums], token_scales[2];
    float2 weight_scales;
    const auto open = [&] {
      m_.filled[Slot()].Wait(turn_ / Memory::kStages);
      token_scales[0] = m_.scales[Slot()][token], token_scales[1] = m_.scales[Slot()][token + 8];
      weight_scales = m_.weight_scales[Slot()];
    };
    open();
#pragma unroll 1
    for (int left = g_.steps; left > 0; --left) {
      const int slot = Slot();
      const auto at = [&](unsigned offset) {  // only the low word of a description changes
        const uint32_t low = ring + slot * (sizeof(Stage) / 16) + offset / 16;
        return ring >> 32 << 32 | low;
      };
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        Pin(part);
        BeginProducts();
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const uint64_t weights =
              at(offsetof(Stage, weights) + half * kFp8Tile * kFp8Tile + 32 * i);
          WgmmaFp8(part, at(group * 64 * kFp8Tile + 32 * i), weights, i);
        }
        CommitProducts();
        const float scale = half ? weight_scales.y : weight_scales.x;
        float factors[] = {token_scales[0] * scale, token_scales[1] * scale};
        Pin(factors);
        const bool last = half == kHalves - 1;
        turn_ += last;
        if (last && left > 1) open();
        AwaitProducts<0>();
        Pin(part);
        if (last) Release(slot, twin);
#pragma unroll
        for (int i = 0; i < kSums; ++i) sums[half][i] += part[i] * factors[i / 2 % 2];
        Pin(sums[half]);
      }
    }
    Finish(tile, sums);
  }

  ORTGDN_DEVICE void Finish(const Tile& tile, float (&sums)[2][kSums]) const {
    if (g_.sharing == Fp8Scales::kRow) ScaleRows(tile, sums);
    if (kHalves > 1 && g_.swiglu) {
#pragma unroll
      for (int i = 0; i < kSums; ++i) sums[0][i] = Swish<T>(sums[0][i]) * sums[1][i];
    }
    Store(tile, 0, sums[0]);
    if (kHalves > 1 && !g_.swiglu) Store(tile, 1, sums[1]);
  }

  ORTGDN_DEVICE void ScaleRows(const Tile& tile, float (&sums)[2][kSums]) const {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const Fp8Gemm::Matrix& w = MatrixOf(tile, half);
#pragma unroll
      for (int i = 0; i < kSums; i += 4) {
        const int row = min(RowOf(tile, half) + PairColumn(i / 2), w.rows - 2);
        const float2 scales = __ldg(reinterpret_cast<const float2*>(w.scales + row));
        for (int j = 0; j < 4; ++j) sums[half][i + j] *= j % 2 ? scales.y : scales.x;
      }
    }
  }

  ORTGDN_DEVICE void PrefetchResidual(const Tile& tile) const {
    const int rows = g_.matrices[0].rows, row = tile.first_row + Lane() % 4 * 64;
    const int end = row < min(rows, tile.first_row + g_.tile_rows)
                        ? min(tile.first_token + kFp8TileTokens, g_.tokens)
                        : 0;
#pragma unroll 1
    for (int token = tile.first_token + Lane() / 4; token < end; token += 8) {
      PrefetchLine(Advance(g_.residual, T, int64_t{token} * rows + row));
    }
    __syncwarp();
  }

  // Among four neighbouring lanes, word j of lane i trades places with word i of lane j.
  static ORTGDN_DEVICE uint4 Transposed(uint4 x) {
    const auto trade = [](uint32_t& low, uint32_t& high, int lanes) {
      const bool upper = Lane() & lanes;
      const uint32_t got = __shfl_xor_sync(kWholeWarp, upper ? low : high, lanes);
      low = upper ? got : low, high = upper ? high : got;
    };
    trade(x.x, x.y, 1), trade(x.z, x.w, 1), trade(x.x, x.z, 2), trade(x.y, x.w, 2);
    return x;
  }

  // A lane writes eight consecutive outputs at a time.
  ORTGDN_DEVICE void Store(const Tile& tile, int half, float (&sums)[kSums]) const {
    const Fp8Gemm::Matrix& w = g_.matrices[tile.matrix];
    const int token = tile.first_token + OwnToken(), row = RowOf(tile, half) + Lane() % 4 * 8;
    const int64_t first = int64_t{token} * w.rows + row;
    const auto real = [&](int i) {
      return token + i % 2 * 8 < g_.tokens && row + i / 2 * 32 < w.rows;
    };
    const auto at = [&](int i) { return first + i % 2 * 8 * int64_t{w.rows} + i / 2 * 32; };
    const auto pair = [&](int i, int j) { return sums + i / 2 * 16 + i % 2 * 2 + 4 * j; };
    if (g_.residual) {
      uint4 added[8] = {};
#pragma unroll
      for (int i = 0; i < 8; ++i) LoadWordsIf(real(i), Advance(g_.residual, T, at(i)), added[i]);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float x[8];
        UnpackBlock<T>(Transposed(added[i]), x);
        for (int j = 0; j < 8; ++j) pair(i, j / 2)[j % 2] += x[j];
      }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const auto word = [&](int j) { return Pack<T>(pair(i, j)[0], pair(i, j)[1]); };
      const uint4 piece = Transposed({word(0), word(1), word(2), word(3)});
      if (real(i)) *static_cast<uint4*>(Advance(w.output, T, at(i))) = piece;
    }
  }

  const Fp8Gemm& g_;
  Memory& m_;
  unsigned turn_ = 0;  // steps through the ring
};

}  // namespace ortgdn::cuda
