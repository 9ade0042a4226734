// Tens of tokens times a matrix. A block takes a tile of the output, and its weights and tokens
// pass step by step through one ring in shared memory. A warp multiplies two weight tiles by up to
// 32 tokens. Where there are too few tiles to fill the GPU, the blocks of a cluster share a tile's
// steps, and add up their sums in a fixed order.
#include <algorithm>

#include "cuda/common/barrier.cuh"
#include "cuda/common/copies.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/projection/scalar.cuh"
#include "cuda/projection/weight_tile.cuh"

namespace ortgdn::cuda {

namespace {

constexpr int kWarps = 8, kStages = 3;
constexpr int kPitch = TokenPitch(kStepColumns);

struct GemmSm80 : TensorCoreProduct {
  int token_tiles, split, stages;
  int tokens_at, stage_bytes;  // a stage has its weight tiles, then its tokens
  int rows_at;                 // the output's row for each token, and then the input's
};

// On one multiprocessor.
constexpr int BlocksAtOnce(int octets) { return octets == 1 ? 3 : 2; }

// The sums of a block in shared memory: [column team][token][row], with this many floats a token.
ORTGDN_ANYWHERE int SumPitch(int row_teams) { return 2 * kWeightTileRows * row_teams + 4; }

ORTGDN_ANYWHERE int ColumnTeams(int row_teams) { return row_teams <= kWarps / 4 ? 4 : 2; }

// kOctets: a tile's tokens, in eights.
template <DType T, int kOctets>
class Block {
 public:
  ORTGDN_DEVICE Block(const GemmSm80& t, char* shared)
      : t_(t),
        shared_(shared),
        rank_(blockIdx.x % t.split),
        tile_(blockIdx.x / t.split % t.token_tiles),
        task_(t.tasks.OfBlock(blockIdx.x / t.split / t.token_tiles)),
        begin_((blockIdx.x / t.split / t.token_tiles - task_.first_block) * task_.share),
        outputs_(min(task_.share, task_.rows - begin_)),
        weight_tiles_(task_.WeightTiles(outputs_)),
        row_teams_((weight_tiles_ + 1) / 2),
        column_teams_(ColumnTeams(row_teams_)),
        rows_(reinterpret_cast<int*>(shared + t.rows_at)) {}

  // False if the block has no tokens.
  ORTGDN_DEVICE bool FindTokens() {
    TokenGroup group{0, tile_ * kTokens, min(kTokens, t_.tokens - tile_ * kTokens)};
    if (t_.routing.experts) group = t_.routing.groups[tile_];
    tokens_ = group.count;
    first_row_ = group.expert * task_.rows + begin_;
    for (int i = threadIdx.x; i < tokens_; i += blockDim.x) {
      rows_[i] = t_.routing.experts ? t_.routing.order[group.first + i] : group.first + i;
      rows_[kTokens + i] = rows_[i] / t_.routing.fan_out;
    }
    __syncthreads();
    return tokens_ > 0;
  }

  template <typename Kind>
  ORTGDN_DEVICE void Multiply() {
    const int warp = Warp(), row_team = warp % row_teams_, column_team = warp / row_teams_;
    const bool works = column_team < column_teams_;
    const int all_steps = t_.columns / kStepColumns;
    const int first = all_steps * rank_ / t_.split, last = all_steps * (rank_ + 1) / t_.split;

    const typename Kind::Source source(task_);
    const auto copy_weights = [&](int step, int slot) {
#pragma unroll 1
      for (int weight_tile = warp; weight_tile < 2 * row_teams_; weight_tile += kWarps) {
        const int row = weight_tile * task_.WeightTileOutputs();
        source.Copy(Stage(slot) + weight_tile * Kind::kBytes, first_row_ + row, outputs_ - row,
                    step);
      }
    };
    const auto copy_tokens = [&](int step, int slot) {
      const void* from = Advance(t_.input, T, step * kStepColumns + 8 * Lane());
#pragma unroll 1
      for (int i = kWarps - 1 - warp; i < tokens_; i += kWarps) {
        CopyPiece(Stage(slot) + t_.tokens_at + i * kPitch + 16 * Lane(),
                  Advance(from, T, int64_t{rows_[kTokens + i]} * t_.columns));
      }
    };

    // The first round fills the whole ring. Later ones refill the stage of the round before.
#pragma unroll 1
    for (int i = 0; i < t_.stages && first + i < last; ++i) copy_weights(first + i, i);
    AwaitPredecessor();
#pragma unroll 1
    for (int i = 0; i < t_.stages; ++i) {
      if (first + i < last) copy_tokens(first + i, i);
      CommitCopies();
    }
    ReleaseSuccessor();

    float sums[2][kOctets][4] = {};
    for (int step = first, slot = 0, free = 0; step < last; ++step) {
      AwaitCopyGroups(t_.stages - (step == first ? 1 : 2));
      __syncthreads();
      if (step > first) {
        const int next = step + t_.stages - 1;
        if (next < last) copy_weights(next, free), copy_tokens(next, free);
        CommitCopies();
      }
      if (works) {
        const char* const stage = Stage(slot);
        const Kind weight_tiles[2] = {{stage + 2 * row_team * Kind::kBytes, source.shift()},
                                      {stage + (2 * row_team + 1) * Kind::kBytes, source.shift()}};
        const char* const tokens = stage + t_.tokens_at + Lane() / 4 * kPitch + Lane() % 4 * 16;
#pragma unroll
        for (int run = 0; run < Kind::kRuns; run += 2) {
          if ((run / 2 & (column_teams_ - 1)) != column_team) continue;
          MultiplyRun(sums, weight_tiles, tokens, run);
          MultiplyRun(sums, weight_tiles, tokens, run + 1);
        }
      }
      free = slot, slot = slot + 1 < t_.stages ? slot + 1 : 0;
    }
    __syncthreads();
    if (!works) return;
    const int pitch = SumPitch(row_teams_);
    float* const to = Sums(column_team, PairColumn(0)) + 2 * kWeightTileRows * row_team;
#pragma unroll
    for (int i = 0; i < 2 * kOctets * 4; ++i) {
      const int weight_tile = i / 4 / kOctets, octet = i / 4 % kOctets;
      to[(8 * octet + i % 2) * pitch + kWeightTileRows * weight_tile + PairRow(i / 2)] =
          sums[weight_tile][octet][i % 4] * Kind::kSumScale;
    }
  }

  // Each thread finishes four consecutive outputs at a time.
  ORTGDN_DEVICE void Finish() const {
    t_.split > 1 ? ClusterSync() : __syncthreads();
    const int quads = (outputs_ + 3) / 4, all = quads * tokens_;
    const int last = all * (rank_ + 1) / t_.split;
    const bool whole =
        task_.rows % 4 == 0 && task_.output_type == T &&
        (reinterpret_cast<uintptr_t>(task_.output) | reinterpret_cast<uintptr_t>(t_.residual)) %
                8 ==
            0;
#pragma unroll 1
    for (int i = all * rank_ / t_.split + threadIdx.x; i < last; i += blockDim.x) {
      const int token = i / quads, row = i % quads * 4;
      const int64_t at = int64_t{rows_[token]} * task_.rows + begin_ + row;
      const Quad<T> residual = LoadQuadIf<T>(whole && t_.residual, Advance(t_.residual, T, at));
      float y[4], other[4];
      Total(y, token, task_.swiglu ? row + (row & ~7) : row);
      if (task_.swiglu) {
        Total(other, token, row + (row & ~7) + 8);
        for (int c = 0; c < 4; ++c) y[c] = SwiGlu(y[c], other[c]);
      }
      if (whole) {
        residual.To(other);
        for (int c = 0; c < 4; ++c) y[c] += other[c];
        StoreQuad<T>(task_.output, at, y);
        continue;
      }
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        if (row + c >= outputs_) break;
        if (t_.residual) y[c] += Load(t_.residual, T, at + c);
        Store(task_.output, task_.output_type, at + c, y[c]);
      }
    }
    if (t_.split > 1) ClusterBarrier();
  }

  ORTGDN_DEVICE const MatrixTask& task() const { return task_; }

 private:
  static constexpr int kTokens = 8 * kOctets;

  ORTGDN_DEVICE char* Stage(int slot) const { return shared_ + slot * t_.stage_bytes; }

  ORTGDN_DEVICE float* Sums(int column_team, int token) const {
    return reinterpret_cast<float*>(shared_) +
           (column_team * kTokens + token) * SumPitch(row_teams_);
  }

  template <typename Kind>
  static ORTGDN_DEVICE void MultiplyRun(float (&sums)[2][kOctets][4], const Kind (&weight_tiles)[2],
                                        const char* tokens, int run) {
    const Operands w[2] = {weight_tiles[0].Read(run), weight_tiles[1].Read(run)};
    uint4 x[kOctets];
#pragma unroll
    for (int i = 0; i < kOctets; ++i) {
      x[i] = *reinterpret_cast<const uint4*>(tokens + 8 * i * kPitch + 2 * kRunColumns * run);
    }
#pragma unroll
    for (int i = 0; i < 2 * kOctets; ++i) {
      const int weight_tile = i / kOctets, octet = i % kOctets;
      MmaHalf<T>(sums[weight_tile][octet], w[weight_tile].first, x[octet].x, x[octet].y);
    }
#pragma unroll
    for (int i = 0; i < 2 * kOctets; ++i) {
      const int weight_tile = i / kOctets, octet = i % kOctets;
      MmaHalf<T>(sums[weight_tile][octet], w[weight_tile].second, x[octet].z, x[octet].w);
    }
  }

  // Four rows' sums over all blocks and column teams.
  ORTGDN_DEVICE void Total(float (&y)[4], int token, int row) const {
    y[0] = y[1] = y[2] = y[3] = 0;
#pragma unroll 1
    for (int rank = 0; rank < t_.split; rank += 2) {
      float4 parts[8] = {};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (i % 4 >= column_teams_ || rank + i / 4 >= t_.split) continue;
        const float* at = Sums(i % 4, token) + row;
        parts[i] =
            t_.split > 1 ? LoadFromBlock(rank + i / 4, at) : *reinterpret_cast<const float4*>(at);
      }
#pragma unroll
      for (const float4& x : parts) y[0] += x.x, y[1] += x.y, y[2] += x.z, y[3] += x.w;
    }
  }

  const GemmSm80& t_;
  char* const shared_;
  const int rank_, tile_;
  const MatrixTask& task_;
  const int begin_, outputs_, weight_tiles_, row_teams_, column_teams_;
  int* const rows_;
  int tokens_, first_row_;
};

template <DType T, int kOctets>
__global__ void __launch_bounds__(32 * kWarps, BlocksAtOnce(kOctets))
    GemmSm80Kernel(const __grid_constant__ GemmSm80 t) {
  extern __shared__ __align__(128) char shared[];
  Block<T, kOctets> block(t, shared);
  if (!t.constant_weights || t.routing.experts) AwaitPredecessor();
  if (!block.FindTokens()) return;
  SwitchWeightTile<T>(block.task(),
                      [&](auto tag) { block.template Multiply<typename decltype(tag)::Type>(); });
  block.Finish();
}

// Gives each task's blocks up to eight weight tiles, and no more than `bytes` of them a step.
int64_t Divide(GemmSm80& t, int bytes) {
  t.tokens_at = 0;
  for (MatrixTask& task : t.tasks) {
    const int pair_bytes = 2 * task.BytesOfWeightTile();
    const int pairs = std::clamp(bytes / pair_bytes, 1, kWarps / 2);
    task.share = 2 * pairs * task.WeightTileOutputs();
    task.blocks = CeilDiv(task.rows, task.share);
    t.tokens_at = std::max(t.tokens_at, pairs * pair_bytes);
  }
  return int64_t{t.tasks.Number()} * t.token_tiles;
}

}  // namespace

void RunGemmSm80(const Product& p, const MatrixTasks& tasks, const Queue& queue) {
  const int tokens = p.routing.experts ? p.routing.group_size : p.tokens;
  const int octets = tokens <= 8 ? 1 : tokens <= 16 ? 2 : 4, capacity = 8 * octets;
  GemmSm80 t{p.tokens, p.columns, p.input, p.residual, p.constant_weights, p.routing, tasks};
  t.token_tiles = p.routing.experts ? p.routing.group_count : CeilDiv(p.tokens, capacity);
  // Without clusters, only lower tiles can make more.
  int bytes = kWarps * WeightTileBytes(4, true, kStepColumns);
  int64_t tiles = Divide(t, bytes);
  for (int i = 0; i < 2 && !queue.clusters && tiles < queue.multiprocessors; ++i) {
    tiles = Divide(t, bytes /= 2);
  }
  const int most_split = queue.clusters ? std::min(kLargestCluster, p.columns / kStepColumns) : 1;
  t.split =
      std::clamp<int64_t>(BlocksAtOnce(octets) * queue.multiprocessors / tiles, 1, most_split);
  t.stage_bytes = t.tokens_at + capacity * kPitch;
  const int table_bytes = 2 * capacity * sizeof(int);
  t.stages = std::min(kStages, (SharedRoom(queue) - table_bytes) / t.stage_bytes);
  const int sum_bytes = ColumnTeams(2) * capacity * SumPitch(2) * sizeof(float);  // the most
  t.rows_at = std::max(t.stages * t.stage_bytes, sum_bytes);
  const Grid grid{tiles * t.split, 32 * kWarps, static_cast<size_t>(t.rows_at + table_bytes),
                  t.split};
  WithHalfType(p.type, [&](auto type) {
    Launch(octets == 1   ? GemmSm80Kernel<type(), 1>
           : octets == 2 ? GemmSm80Kernel<type(), 2>
                         : GemmSm80Kernel<type(), 4>,
           grid, queue, t);
  });
}

}  // namespace ortgdn::cuda
