// Tens to hundreds of tokens times a matrix, on wgmma. Four warps copy weights and tokens into a
// ring in shared memory. Each of the others dequantises one weight tile in registers, as the left
// operand. A block for each multiprocessor takes an equal run of all tiles' steps, so a tile may be
// shared; a later kernel then adds up its parts, in a fixed order.
#pragma once

#include "cuda/common/barrier.cuh"
#include "cuda/projection/sm90/epilogue.cuh"
#include "cuda/projection/weight_tile.cuh"

namespace ortgdn::cuda {

// clang-format off
#define ORTGDN_SUM4(i) "+f"(sum[i]), "+f"(sum[i + 1]), "+f"(sum[i + 2]), "+f"(sum[i + 3])
#define ORTGDN_SUM16(i) ORTGDN_SUM4(i), ORTGDN_SUM4(i + 4), ORTGDN_SUM4(i + 8), ORTGDN_SUM4(i + 12)
#define ORTGDN_WGMMA(type, n, sums, rest, ...)                                              \
  if constexpr (2 * N == n)                                                                 \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" sums  \
                 "}, " rest ", 1, 1, 1, 0;"                                                 \
                 : __VA_ARGS__ : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b))
#define ORTGDN_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define ORTGDN_32 ORTGDN_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define ORTGDN_WGMMAS(type)                                                                        \
  ORTGDN_WGMMA(type, 8, "%0, %1, %2, %3", "{%4, %5, %6, %7}, %8", ORTGDN_SUM4(0));                 \
  ORTGDN_WGMMA(type, 16, "%0, %1, %2, %3, %4, %5, %6, %7", "{%8, %9, %10, %11}, %12",              \
               ORTGDN_SUM4(0), ORTGDN_SUM4(4));                                                    \
  ORTGDN_WGMMA(type, 32, ORTGDN_16, "{%16, %17, %18, %19}, %20", ORTGDN_SUM16(0));                 \
  ORTGDN_WGMMA(type, 64, ORTGDN_32, "{%32, %33, %34, %35}, %36", ORTGDN_SUM16(0), ORTGDN_SUM16(16))
// clang-format on

// Starts sum += a b, for 2 * N tokens.
template <DType T, int N>
ORTGDN_DEVICE void AddProduct(float (&sum)[N], const uint4& a, uint64_t b) {
  if constexpr (T == DType::kFloat16) {
    ORTGDN_WGMMAS("f16");
  } else {
    ORTGDN_WGMMAS("bf16");
  }
}

#undef ORTGDN_SUM4
#undef ORTGDN_SUM16
#undef ORTGDN_WGMMA
#undef ORTGDN_16
#undef ORTGDN_32
#undef ORTGDN_WGMMAS

// The stages follow these in shared memory.
struct alignas(128) RingBarriers {
  Barrier filled[kStreamKStages], emptied[kStreamKStages];
};

template <DType T, int kTokens, typename Kind>
class StreamKBlock {
 public:
  ORTGDN_DEVICE StreamKBlock(const StreamK& s, const MatrixTask& task, char* shared)
      : s_(s),
        task_(task),
        barriers_(*reinterpret_cast<RingBarriers*>(shared)),
        ring_(shared + sizeof(RingBarriers)),
        steps_(s.columns / Kind::kColumns),
        row_tiles_(RowTiles(task)),
        stride_(s.partial ? 1 : task.blocks) {
    const int block = blockIdx.x - task.first_block;
    const int tiles = row_tiles_ * (s.routing.experts ? *s.routing.used_groups : s.token_tiles);
    if (s.partial) {
      const int first = block * task.share;
      first_ = {first / steps_, first % steps_, min(task.share, tiles * steps_ - first)};
    } else {
      first_ = {block, 0, (tiles - block + stride_ - 1) / stride_ * steps_};
    }
  }

  ORTGDN_DEVICE void Copy(int warp) const {
    const typename Kind::Source source(task_);
    const int weight_tile_outputs = task_.WeightTileOutputs();
    const auto copy_weights = [&](const Rows& rows, int step, int stage) {
#pragma unroll
      for (int i = 0; i < kWeightTilesEach; ++i) {
        source.Copy(Stage(stage) + (kWeightTilesEach * warp + i) * Kind::kBytes,
                    rows.first + i * weight_tile_outputs, rows.count - i * weight_tile_outputs,
                    step);
      }
    };
    // The first step would have to wait for any more weights that were fetched this early.
    if (first_.left > 0) copy_weights(RowsOf(first_.tile, warp), first_.step, 0);
    ReleaseSuccessor();
    AwaitPredecessor();

    Turn turn;
    ForEachTile(first_, [&](int tile, int step, int last) {
      const Rows rows = RowsOf(tile, warp);
      // Lane i finds the input's row for this warp's ith token.
      const TokenGroup group = GroupOf(s_, tile / row_tiles_);
      const int count = (min(group.count, kTokens) - warp + kCopyWarps - 1) / kCopyWarps;
      unsigned row = group.first + warp + kCopyWarps * Lane();
      if (s_.routing.experts && Lane() < count) row = s_.routing.order[row] / s_.routing.fan_out;
#pragma unroll 1
      for (; step < last; ++step, turn.Advance()) {
        if (turn.round) barriers_.emptied[turn.stage].Wait(turn.round - 1);
        if (turn.round || turn.stage) copy_weights(rows, step, turn.stage);
        CopyTokens(Stage(turn.stage) + kTokensAt + 16 * warp, row, count, step);
        Barrier& filled = barriers_.filled[turn.stage];
        asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(SharedAddress(&filled))
                     : "memory");
        filled.Arrive();
      }
    });
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

  ORTGDN_DEVICE void Multiply(int warp) const {
    ReleaseSuccessor();
    AwaitPredecessor();
    const int shift = task_.shift;
    Turn turn;
    ForEachTile(first_, [&](int tile, int step, int last) {
      const bool whole = step == 0 && last == steps_;
      const bool works =
          (tile % row_tiles_ * kStreamKWarps + warp / 4 * 4) * task_.WeightTileOutputs() <
          task_.rows;
      float sums[kTokens / 2] = {};
#pragma unroll 1
      for (; step < last; ++step, turn.Advance()) {
        barriers_.filled[turn.stage].Wait(turn.round);
        if (works) {
          const char* const stage = Stage(turn.stage);
          MultiplyStep(sums, Kind(stage + warp * Kind::kBytes, shift, step), stage + kTokensAt);
        }
        if (Lane() == 0) barriers_.emptied[turn.stage].Arrive();
      }
      if (!works) return;
      Pin(sums);
      const auto four = [&](int octet) {
        const float* const x = sums + 4 * octet;
        constexpr float kScale = Kind::kSumScale;
        return float4{x[0] * kScale, x[1] * kScale, x[2] * kScale, x[3] * kScale};
      };
      if (whole) {
        const TileOutputs<T> outputs(s_, task_, tile, threadIdx.x);
#pragma unroll
        for (int octet = 0; octet < kTokens / 8; ++octet)
          outputs.Store(outputs.Find(octet), four(octet));
        return;
      }
      float4* const to =
          s_.partial + (2 * blockIdx.x + (tile != first_.tile)) * (kTokens / 8) * kStreamKThreads;
#pragma unroll
      for (int octet = 0; octet < kTokens / 8; ++octet)
        to[octet * kStreamKThreads + threadIdx.x] = four(octet);
    });
  }

 private:
  static constexpr int kWeightTilesEach = kStreamKWarps / kCopyWarps;
  static constexpr int kTokensAt = kStreamKWarps * Kind::kBytes, kCorePitch = CorePitch(kTokens);

  struct Place {
    int tile, step, left;
  };
  struct Rows {
    int first, count;
  };
  struct Turn {
    int stage = 0;
    unsigned round = 0;

    ORTGDN_DEVICE void Advance() {
      if (++stage == kStreamKStages) stage = 0, ++round;
    }
  };

  ORTGDN_DEVICE char* Stage(int stage) const {
    return ring_ + stage * StageBytes(Kind::kBytes, Kind::kColumns, kTokens);
  }

  // Calls body(tile, first step, last step).
  template <typename Body>
  ORTGDN_DEVICE void ForEachTile(Place place, Body body) const {
#pragma unroll 1
    for (; place.left > 0; place.tile += stride_, place.step = 0) {
      const int last = min(steps_, place.step + place.left);
      body(place.tile, place.step, last);
      place.left -= last - place.step;
    }
  }

  // Of a copying warp's first weight tile.
  ORTGDN_DEVICE Rows RowsOf(int tile, int warp) const {
    const int row =
        (tile % row_tiles_ * kStreamKWarps + kWeightTilesEach * warp) * task_.WeightTileOutputs();
    return {GroupOf(s_, tile / row_tiles_).expert * task_.rows + row, task_.rows - row};
  }

  // A lane holds eight consecutive weights (see weight_tile.cuh), which wgmma takes as one pair of
  // each of four cores. So the words of each 32 activations are transposed.
  ORTGDN_DEVICE void CopyTokens(char* to, unsigned row, int count, int step) const {
    to += (Lane() / 16 * 4 + Lane() % 4) * kCorePitch + Lane() % 16 / 4 * 4;
    const uint32_t* const first =
        static_cast<const uint32_t*>(s_.input) + step * (Kind::kColumns / 2) + Lane();
#pragma unroll 2
    for (int i = 0; i < count; ++i) {
      const uint32_t* const from =
          first + uint64_t{__shfl_sync(kWholeWarp, row, i)} * static_cast<unsigned>(s_.columns / 2);
#pragma unroll
      for (int j = 0; j < Kind::kColumns / 64; ++j)
        CopyWord(to + 16 * kCopyWarps * i + 8 * j * kCorePitch, from + 32 * j);
    }
  }

  // Each two runs are dequantised while the two before them are multiplied.
  static ORTGDN_DEVICE void MultiplyStep(float (&sums)[kTokens / 2], const Kind& weight_tile,
                                         const char* tokens) {
    const uint64_t base = Describe(tokens, kCorePitch, 128, false);
#pragma unroll
    for (int run = 0; run < Kind::kRuns; run += 2) {
      const Operands w[2] = {weight_tile.Read(run), weight_tile.Read(run + 1)};
      if (run == 0) FenceBeforeCopies();
      BeginProducts();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        AddProduct<T>(sums, i % 2 ? w[i / 2].second : w[i / 2].first,
                      base + (2 * run + i) * 2 * kCorePitch / 16);
      }
      CommitProducts();
      run + 2 < Kind::kRuns ? AwaitProducts<1>() : AwaitProducts<0>();
    }
  }

  const StreamK& s_;
  const MatrixTask& task_;
  RingBarriers& barriers_;
  char* const ring_;
  const int steps_, row_tiles_, stride_;
  Place first_;
};

}  // namespace ortgdn::cuda
