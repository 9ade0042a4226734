// The warpgroup that fills the grouped product's rings: codes by TMA, their scales, and the tokens.
#pragma once

#include "cuda/common/copies.cuh"
#include "cuda/common/tensor_map.cuh"
#include "cuda/experts/block_codes.cuh"
#include "cuda/experts/sm90/tiles.cuh"

namespace ortgdn::cuda {

// A warp that issues many instructions for each stage would set the pace. So the work is divided:
// two warps copy weights, and two gather tokens.
class GroupedFetcher {
 public:
  ORTGDN_DEVICE GroupedFetcher(const GroupedGemm& g, GroupedBarriers& barriers, char* ring)
      : g(g), barriers_(barriers), ring_(ring), warp_(Warp() - kMultiplyWarps) {}

  ORTGDN_DEVICE void Run() {
    GroupedTiles tiles(g);
    if (warp_ < kWeightWarps) {
      while (tiles.Any()) CopyWeights(tiles.Take());
    } else if (g.lists) {
      while (tiles.Any()) Gather(tiles.Take());
    } else if (warp_ == kWeightWarps) {
      // The second product's weights are on their way while the first still runs.
      AwaitPredecessor();
      while (tiles.Any()) CopyTokens(tiles.Take());
    }
    AwaitAllCopies();
  }

 private:
  static constexpr int kOctets = kMostGroupTokens / 8;

  ORTGDN_DEVICE const GroupedWeights& WeightsOf(const GroupedTile& tile) const {
    return g.weights[tile.group.expert == g.experts];
  }
  ORTGDN_DEVICE int FirstRow(const GroupedTile& tile) const {
    return tile.group.expert * WeightsOf(tile).expert_rows + tile.row_tile * kHalfRows;
  }

  // Calls fill(chunk, stage, barrier) for each of a tile's stages, once that is free.
  template <typename Fill>
  ORTGDN_DEVICE void ForEachStage(Fill fill) {
    int chunk = 0;
#pragma unroll 1
    do {
      barriers_.emptied[turn_.stage].Wait(turn_.round + 1);
      fill(chunk, ring_ + turn_.stage * g.stage_bytes, barriers_.filled[turn_.stage]);
      turn_.Advance(g.stages);
    } while (++chunk < g.chunks);
  }

  // Calls copy(row, its place in a slab) for this quad's rows of the warp's half.
  template <typename Copy>
  ORTGDN_DEVICE void ForEachRow(Copy copy) const {
    const unsigned quad = Kept(Lane() / 4), place = SlabRow(0, 0, warp_, quad);
    const unsigned own[] = {RowInHalf(g.lists, 0, 0, quad), RowInHalf(g.lists, 0, 1, quad)};
#pragma unroll 4
    for (unsigned warp = 0; warp < kMultiplyWarps; ++warp) {
      const unsigned first = RowInHalf(g.lists, warp, 0, 0);
      for (int i = 0; i < 2; ++i) copy(first + own[i], place + SlabRow(warp, i, 0, 0));
    }
  }

  // Copies the pieces that hold `bytes` of each row.
  ORTGDN_DEVICE void CopyPieces(char* to, int pitch, const char* from, unsigned stride,
                                int bytes) const {
    const int at = Kept(Lane() % 4 * 16), low = LowBits(from) % 16;
    from += at - low;
    ForEachRow([&](unsigned row, unsigned place) {
      const unsigned offset = row * stride + low;
      CopyPieceIf(at - bytes < static_cast<int>(offset % 16), to + at + place * pitch,
                  from + (offset & ~15u));
    });
  }

  ORTGDN_DEVICE void FillSlab(const GroupedTile& tile, char* slab, int chunk) const {
    const GroupedWeights& w = WeightsOf(tile);
    const MatrixTask& task = w.task;
    const int64_t first = FirstRow(tile);
    if (w.whole[0].IsFp8()) {
      // Each chunk of each row gets a float, however many share it.
      const bool tiled = w.whole[0].fp8 == Fp8Scales::kTile;
      const float* const scales =
          w.whole[warp_].TileScales(g.lists ? first : 2 * first + warp_) + tiled * chunk;
      return ForEachRow([&](unsigned row, unsigned place) {
        const float* const from = scales + (row >> w.fp8_shift) * w.fp8_stride;
#pragma unroll 1
        for (int i = Lane() % 4; i < g.slab_chunks; i += 4) {
          CopyWord(slab + place * kScalePitch + 4 * i, from + tiled * i);
        }
      });
    }
    const int block = 4 * chunk >> task.shift, blocks = 4 * g.slab_chunks >> task.shift;
    const MatrixTask::Half& half = task.halves[warp_];
    CopyPieces(slab, kScalePitch, half.scales + first * task.scale_stride + 2 * block,
               task.scale_stride, 2 * blocks);
    if (!half.zero_points) return;
    const int byte = block * task.bits / 8;
    CopyPieces(slab + kSlabZerosAt, kZeroPitch, half.zero_points + first * task.zero_stride + byte,
               task.zero_stride, ((block + blocks) * task.bits + 7) / 8 - byte);
  }

  // Each warp copies the codes of one half, and half of the scales.
  ORTGDN_DEVICE void CopyWeights(const GroupedTile& tile) {
    const GroupedWeights& w = WeightsOf(tile);
    const int first = FirstRow(tile), bytes = ChunkBytes(w.task.bits);
    int next_slab = 0;
    ForEachStage([&](int chunk, char* stage, Barrier& filled) {
      if (Elected()) {
        filled.ArriveExpecting(kHalfRows * bytes);
        CopyBox(stage + g.codes_at + warp_ * kHalfRows * bytes, w.codes[warp_], first,
                chunk * bytes, CachePolicy(g.last_use), filled);
      }
      if (chunk == next_slab)
        FillSlab(tile, TakeSlab(g, ring_, slab_), chunk), next_slab += g.slab_chunks;
      filled.ArriveAfterCopies();
    });
  }

  // A thread copies a piece of both lines of one token in each octet.
  ORTGDN_DEVICE void Gather(const GroupedTile& tile) {
    const PairGroup& group = tile.group;
    const unsigned own = threadIdx.x % kGatherThreads / 8, piece = threadIdx.x % 8;
    const int* const list = g.lists + int64_t{group.expert} * g.tokens + group.first + own;
    const int left = group.count - own;
    const int listed = group.expert == g.experts ? 0 : left;
    uint32_t tokens[kOctets];
#pragma unroll
    for (int i = 0; i < kOctets; ++i) {
      tokens[i] = group.first + own + 8 * i;
      if (8 * i < listed) tokens[i] = list[8 * i];
    }
    const unsigned row_bytes = 2 * kChunkColumns * g.chunks, at = own * 128 + (piece ^ own) * 16;
    const char* input = static_cast<const char*>(g.input) + 16 * piece;
    ForEachStage([&](int, char* stage, Barrier& filled) {
#pragma unroll
      for (int i = 0; i < kOctets; ++i) {
        if (i && i % 4 == 0 && 8 * i >= group.count) break;
        // Or the compiler keeps all the products, in twice the registers.
        const char* from;
        asm("mad.wide.u32 %0, %1, %2, %3;"
            : "=l"(from)
            : "r"(tokens[i]), "r"(row_bytes), "l"(input));
        for (int line = 0; line < 2; ++line) {
          CopyPieceIf(8 * i < left, stage + at + kOctetBytes * i + 1024 * line, from + 128 * line);
        }
      }
      input += 2 * kChunkColumns;
      // No proxy fence stands between these copies and wgmma: it compiles to a memory barrier.
      filled.ArriveAfterCopies();
    });
  }

  ORTGDN_DEVICE void CopyTokens(const GroupedTile& tile) {
    const int bytes = (tile.group.count + 7) / 8 * kOctetBytes;
    const char* const input = static_cast<const char*>(g.input) +
                              int64_t{tile.group.row} * (2 * kChunkColumns * g.chunks);
    ForEachStage([&](int chunk, char* stage, Barrier& filled) {
      if (!Elected()) return;
      filled.ArriveExpecting(bytes);
      CopyBulk(stage, input + chunk * bytes, bytes, CachePolicy(false), filled);
    });
  }

  const GroupedGemm& g;
  GroupedBarriers& barriers_;
  char* const ring_;
  const unsigned warp_;
  RingTurn turn_;
  int slab_ = 0;
};

}  // namespace ortgdn::cuda
