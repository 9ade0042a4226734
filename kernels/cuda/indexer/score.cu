// Scoring blocks. A warp holds 16 pooled keys in registers, and passes a tile's tokens by them.
#include "cuda/common/launch.cuh"
#include "cuda/common/mma.cuh"
#include "cuda/indexer/routes.h"

namespace ortgdn::cuda {
namespace {

constexpr int kWarps = 4, kKeys = 16, kTileTokens = 32, kMostSplits = 256;

// Tokens of one request, and a warp's blocks from `block` on. Those from `blocks` on do not exist.
struct Patch {
  Context context;
  int begin, end, block, blocks;

  ORTGDN_DEVICE int64_t Row(const IndexerParams& p, int key) const {
    return block + key < blocks ? p.PooledRow(context, block + key) : -1;
  }
};

// A head has kPieces times 32 channels. A dot product may take them in any order, so each lane
// takes eight that lie together, of keys and queries alike, straight from global memory.
template <DType T, int kPieces>
struct OnTensorCores {
  static ORTGDN_DEVICE void Score(const IndexerParams& p, const void* queries, const Round& round,
                                  const Patch& patch) {
    const int group = Lane() / 4, member = Lane() % 4;
    uint4 keys[2][kPieces];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t row = patch.Row(p, group + 8 * half);
      const uint4* from = static_cast<const uint4*>(p.Pooled()) + row / 8 + member;
#pragma unroll
      for (int k = 0; k < kPieces; ++k) keys[half][k] = row < 0 ? uint4{} : from[4 * k];
    }
    for (int first = patch.begin; first < patch.end; first += 8) {
      const int64_t own = min(first + group, patch.end - 1);
      const uint4* from = static_cast<const uint4*>(queries) + own * p.heads * 4 * kPieces + member;
      float total[4] = {};
#pragma unroll 2
      for (int head = 0; head < p.heads; ++head, from += 4 * kPieces) {
        float sum[4] = {};
#pragma unroll
        for (int k = 0; k < kPieces; ++k) {
          const uint4 q = from[4 * k], &a = keys[0][k], &b = keys[1][k];
          MmaHalf<T>(sum, {a.x, b.x, a.y, b.y}, q.x, q.y);
          MmaHalf<T>(sum, {a.z, b.z, a.w, b.w}, q.z, q.w);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) total[i] += fmaxf(sum[i], 0);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int token = first + 2 * member + i % 2, block = patch.block + group + i / 2 * 8;
        if (token < patch.end && block < patch.blocks) round.Scores(token)[block] = total[i];
      }
    }
  }
};

struct AnyShape {
  static ORTGDN_DEVICE void Score(const IndexerParams& p, const void* queries, const Round& round,
                                  const Patch& patch) {
    const int key = Lane() % kKeys;
    if (patch.block + key >= patch.blocks) return;
    const int64_t row = patch.Row(p, key);
    for (int token = patch.begin + Lane() / kKeys; token < patch.end; token += 32 / kKeys) {
      float total = 0;
      for (int head = 0; row >= 0 && head < p.heads; ++head) {
        const int64_t query = (int64_t{token} * p.heads + head) * p.size;
        float sum = 0;
        for (int c = 0; c < p.size; ++c) {
          sum += Load(queries, p.type, query + c) * Load(p.Pooled(), p.type, row + c);
        }
        total += fmaxf(sum, 0);
      }
      round.Scores(token)[patch.block + key] = total;
    }
  }
};

// A tile's keys are dealt out to the warps of `splits` blocks. It may span several requests.
template <typename Method>
__global__ void __launch_bounds__(32 * kWarps)
    ScoreKernel(const __grid_constant__ IndexerParams p, const void* queries,
                const __grid_constant__ Round round, int tile_tokens, int splits) {
  const int first = round.begin + blockIdx.x / splits * tile_tokens;
  const int last = min(first + tile_tokens, round.end);
  const int own = (blockIdx.x % splits * kWarps + Warp()) * kKeys;
  TakeTurn();
  Patch patch{};
  for (patch.begin = first; patch.begin < last; patch.begin = patch.end) {
    const IndexedToken token = round.tokens[patch.begin];
    patch.end = token.position < 0 ? patch.begin + 1 : min(token.end, last);
    patch.context.first_block = token.first_block;
    patch.blocks = p.Whole(token.position + patch.end - 1 - patch.begin);
    if (patch.blocks <= p.most) continue;
    for (patch.block = own; patch.block < patch.blocks; patch.block += splits * kWarps * kKeys) {
      Method::Score(p, queries, round, patch);
    }
  }
}

}  // namespace

void ScoreBlocks(const IndexerParams& p, const void* queries, const Round& round,
                 const Queue& queue) {
  if (p.MostBlocks() <= p.most) return;
  const int tile_tokens = std::clamp<int64_t>(p.batch.MostRows(), 1, kTileTokens);
  const int64_t tiles = CeilDiv(round.end - round.begin, tile_tokens);
  const int splits = std::min<int64_t>({CeilDiv(8 * queue.multiprocessors, tiles),
                                        CeilDiv(p.MostBlocks(), kWarps * kKeys), kMostSplits});
  auto kernel = ScoreKernel<AnyShape>;
  if (p.type != DType::kFloat32 && Aligned(p.Pooled(), 16)) {
    WithHalfType(p.type, [&](auto type) {
      if (p.size == 128) kernel = ScoreKernel<OnTensorCores<type(), 4>>;
      if (p.size == 256) kernel = ScoreKernel<OnTensorCores<type(), 8>>;
    });
  }
  Grid grid{tiles * splits, 32 * kWarps};
  grid.keeps_cache = tile_tokens > 8;  // where the queries stay
  Launch(kernel, grid, queue, p, queries, round, tile_tokens, splits);
}

}  // namespace ortgdn::cuda
