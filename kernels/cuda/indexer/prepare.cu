// A warp takes one query head of a token, or its key and the block that this completes. It reads
// the block's other new keys from the input, so no warp waits for another.
#include "cuda/attention/rowwise.cuh"
#include "cuda/indexer/routes.h"

namespace ortgdn::cuda {
namespace {

ORTGDN_DEVICE Angles AnglesOf(const Rotary& r, int64_t token, int position) {
  TableAngles angles(r, token);
  angles.Load(position);
  return angles;
}

// The angles of a block's first token, as the cache holds them.
ORTGDN_DEVICE Angles BlockAngles(const IndexerParams& p, const Context& context, int first) {
  Angles angles{};
  if (p.last_rows || first >= context.past) {
    angles = AnglesOf(p.rotary, context.start + first - context.past, first);
#pragma unroll
    for (int i = 0; i < kEach / 2; ++i) {
      if (p.last_rows) break;
      angles.cos[i] = Decode(Encode(angles.cos[i], p.type), p.type);
      angles.sin[i] = Decode(Encode(angles.sin[i], p.type), p.type);
    }
  } else if (const int64_t row = p.CacheRow(context, first, p.kPooled); row >= 0) {
#pragma unroll
    for (int i = 0; i < kEach / 2; ++i) {
      const int c = Lane() + 32 * i;
      if (c >= p.rotary.pairs) break;
      angles.cos[i] = Load(p.keys, p.type, row + c);
      angles.sin[i] = Load(p.keys, p.type, row + p.rotary.pairs + c);
    }
  }
  return angles;
}

ORTGDN_DEVICE void PoolBlock(const IndexerParams& p, const Context& context, int block,
                             float* room) {
  const int first = block * p.ratio;
  const Angles angles = BlockAngles(p, context, first);
  float mean[kEach] = {}, x[kEach], gain[kEach];
  LoadRow(p.key_gain, DType::kFloat32, 0, p.size, gain);
#pragma unroll 4
  for (int position = first; position < first + p.ratio; ++position) {
    const bool is_new = position >= context.past;
    const int64_t at = is_new ? p.key.At(context.start + position - context.past, 0)
                              : p.CacheRow(context, position, p.kRaw);
    LoadRow(is_new ? p.key.rows.data : p.keys, p.type, at, at < 0 ? 0 : p.size, x);
#pragma unroll
    for (int i = 0; i < kEach; ++i) mean[i] += x[i] * (1.0f / p.ratio);
  }
  Turn(p, true, gain, angles, room, mean);
  if (const int64_t to = p.PooledRow(context, block); to >= 0) {
    StoreRow(p.Pooled(), p.type, to, p.size, mean);
  }
}

ORTGDN_DEVICE void StoreAngles(const IndexerParams& p, const Context& context, int position) {
  const Angles angles = BlockAngles(p, context, position);
  const int64_t row = p.CacheRow(context, position, p.kPooled);
#pragma unroll
  for (int i = 0; i < kEach / 2; ++i) {
    const int c = Lane() + 32 * i;
    if (row < 0 || c >= p.rotary.pairs) break;
    Store(p.keys, p.type, row + c, angles.cos[i]);
    Store(p.keys, p.type, row + p.rotary.pairs + c, angles.sin[i]);
  }
}

// After the tokens' warps come those that pool a padded batch's past.
__global__ void __launch_bounds__(32 * kWarps)
    PrepareKernel(const __grid_constant__ IndexerParams p, void* queries, IndexedToken* tokens) {
  __shared__ float rooms[kWarps][kLargestAttentionHead];
  const int item = blockIdx.x * kWarps + Warp(), parts = p.heads + 1;
  const int token = item / parts, head = item % parts;
  float* room = rooms[Warp()];
  TakeTurn();
  if (token >= p.batch.tokens) {
    const int old = item - static_cast<int>(p.batch.tokens) * parts, most = p.MostBlocks();
    if (!p.last_rows || old >= p.batch.requests * most) return;
    const Context context = p[old / most];
    if (old % most < context.past / p.ratio) PoolBlock(p, context, old % most, room);
    return;
  }

  float x[kEach], gain[kEach];
  LoadRow(p.query.rows.data, p.type, p.query.At(token, head), p.size, x);  // the key comes last
  LoadRow(p.query_gain, DType::kFloat32, 0, p.size, gain);
  const auto [context, position] = Place(p, token);
  if (head == 0 && Lane() == 0) {
    tokens[token] = {position, context.first_block,
                     static_cast<int>(context.start) + context.length};
  }
  if (position < 0) return;
  if (head < p.heads) {
    Turn(p, true, gain, AnglesOf(p.rotary, token, position), room, x);
    return StoreRow(queries, p.type, (int64_t{token} * p.heads + head) * p.size, p.size, x);
  }
  if (const int64_t to = p.CacheRow(context, position, p.kRaw); to >= 0) {
    StoreRow(p.keys, p.type, to, p.size, x);
  }
  if ((position + 1) % p.ratio == 0) {
    PoolBlock(p, context, position / p.ratio, room);
  } else if (position % p.ratio == 0 && !p.last_rows) {
    StoreAngles(p, context, position);
  }
}

}  // namespace

void PrepareIndexer(const IndexerParams& p, void* queries, IndexedToken* tokens,
                    const Queue& queue) {
  const int64_t old = p.last_rows ? p.batch.requests * p.MostBlocks() : 0;
  Launch(PrepareKernel, WarpEach(p.batch.tokens * (p.heads + 1) + old), queue, p, queries, tokens);
}

}  // namespace ortgdn::cuda
