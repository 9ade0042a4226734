// A launch of Hopper's product for five tokens or more (see gemm.cu).
#pragma once

#include "cuda/common/tensor_map.cuh"
#include "cuda/projection/routes.h"

namespace ortgdn::cuda {

inline constexpr int kTileTokens[] = {16, 32, 64, 96, 128, 192, 256};
inline constexpr int kMostNormTokens = 32;    // of a tile, if the kernel is to apply the norm
inline constexpr int kLeastTwinTokens = 128;  // and if it is to have a twin
inline constexpr int kMostSplit = kLargestCluster;
inline constexpr int kMostParts = 8;  // of all stages of a ring
// Stages of weights on their way at once. More would delay the first stages of later blocks.
inline constexpr int kFlyingStages = 2;
inline constexpr int kGroupThreads = 128;

// A thread multiplies a pair of rows: two neighbours or, for SwiGLU, one of the gate and one of the
// up matrix. All first rows are one half of the task, and all second rows the other.
inline constexpr int kWarpPairs = 8, kGroupPairs = 4 * kWarpPairs;
ORTGDN_ANYWHERE int Pairs(const MatrixTask& task) {
  return task.swiglu ? task.rows : task.rows / 2;
}

// The warpgroups that multiply in one block, as many as have registers for their sums.
ORTGDN_ANYWHERE constexpr int MostGroups(int tile_tokens) {
  return tile_tokens <= 64 ? 5 : tile_tokens <= 128 ? 4 : tile_tokens <= 192 ? 3 : 2;
}

// Shared memory has a header, a ring of tokens and a ring of weights. A stage of either ring has
// kStepColumns, which are this many lines of a row.
ORTGDN_ANYWHERE constexpr int StepLines(int bits) { return kStepColumns / LineColumns(bits); }
ORTGDN_ANYWHERE constexpr int HeaderBytes(int tile_tokens) {
  return tile_tokens <= kMostNormTokens ? 3072 : 1024;
}

// Tokens are [line][token] lines, and then the norm's gain. Their stages are filled and emptied in
// parts.
ORTGDN_ANYWHERE constexpr int TokenStageBytes(int tile_tokens) {
  return kStepColumns * (2 * tile_tokens + (tile_tokens <= kMostNormTokens ? sizeof(float) : 0));
}
ORTGDN_ANYWHERE constexpr int TokenParts(int tile_tokens) {
  return tile_tokens <= 32 ? 1 : tile_tokens <= 96 ? 2 : 4;
}

// Weights are [line][half][pair] lines. Integer codes then have [half][pair] pieces of 16 bytes
// with their scales, and as many with their zero points.
ORTGDN_ANYWHERE bool HasPieces(const MatrixTask& task) { return task.bits && !task.fp8_tile_rows; }
int WeightStageBytes(const MatrixTasks& tasks);

// How a product is cut. A tile is `groups` warpgroups' rows by `tile_tokens` tokens.
struct GemmPlan {
  int tile_tokens, groups;
  // The blocks of a cluster that divide one tile's columns. If 1, blocks take tiles in turn.
  int split;
  // Whether two blocks instead share their tokens, each copying half of them to both.
  bool twins;
  int weight_stages, token_stages;
};

// The bytes that each block of a split needs for the sums that it is sent.
inline int ExchangeBytes(const GemmPlan& plan) {
  const int slots = plan.split == 1 ? 0 : CeilDiv(plan.tile_tokens / 8, plan.split) * plan.split;
  return slots * plan.groups * kGroupThreads * sizeof(float4);
}

// Makes each task's `share` the pairs of its tiles, and its `blocks` the tiles along its rows.
// Returns how many there are along all rows.
int CutIntoTiles(MatrixTasks& tasks, int groups);

struct HopperGemm {
  GemmPlan plan;
  int tokens, steps;
  int row_tiles, token_tiles;  // twins count as one
  int weight_stage_bytes;
  int pairs[2];  // of a dense task's tiles, and of a quantised one's
  bool constant_weights;
  InputNorm norm;
  const void* residual;
  MatrixTasks tasks;  // whose strides lead from pair to pair
  // The last tokens have a box of their own: rows beyond the input would take longer than real
  // ones.
  CUtensorMap input, last_input, weights[kMaxMatrices][2];
};

// How many clusters of `blocks` run at once, if each block fills a multiprocessor.
int GemmClusters(int blocks, const Queue& queue);

void RunGemmSm90(const Product& p, const MatrixTasks& tasks, const GemmPlan& plan,
                 const Queue& queue);

}  // namespace ortgdn::cuda
