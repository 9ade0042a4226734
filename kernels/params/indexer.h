// The indexers, as their kernels get them.
#pragma once

#include "params/attention.h"

namespace ortgdn {

// Its cache has planes in the place of key heads, and no values. `output` is the selection.
struct IndexerParams : AttentionParams {
  static constexpr int kRaw = 0, kPooled = 1;

  int ratio, most;  // the tokens of a block, and how many blocks a token gets

  // With a uniform batch, whose cache has no second plane: [requests, MostBlocks(), size].
  void* pooled;

  ORTGDN_ANYWHERE int Capacity() const { return most * ratio + ratio - 1; }
  ORTGDN_ANYWHERE int32_t* Selection(int64_t token) const {
    return static_cast<int32_t*>(output) + token * Capacity();
  }

  // The blocks that the token at a position chooses among, and a bound on that for all tokens.
  ORTGDN_ANYWHERE int Whole(int position) const { return (position + 1) / ratio; }
  ORTGDN_ANYWHERE int MostBlocks() const {
    const int64_t rows = int64_t{last_rows ? 1 : table_size} * block_size;
    return (rows < most_rows ? rows : most_rows) / ratio;
  }

  // Where a block's key starts in Pooled(), or -1.
  ORTGDN_ANYWHERE void* Pooled() const { return last_rows ? pooled : keys; }
  ORTGDN_ANYWHERE int64_t PooledRow(const Context& context, int block) const {
    if (last_rows) return (int64_t{context.first_block} * MostBlocks() + block) * size;
    return CacheRow(context, block * ratio + ratio - 1, kPooled);
  }

  // What a selection has in a slot that no chosen block fills. With no more blocks than it may
  // have, a token takes them all, so that holds for every slot.
  ORTGDN_ANYWHERE int Unranked(int position, int slot) const {
    const int passed = Whole(position) - most, row = slot + (passed > 0 ? passed * ratio : 0);
    return row <= position ? row : -1;
  }
};

// SparseAttentionIndexer, whose tensors all have one type.
struct MaskedIndexerParams {
  static constexpr bool kCpuOnly = true;

  DType type;
  int64_t requests;
  int tokens, past;  // of each request
  int heads, size, ratio, most, capacity;
  Rows query, key;
  const void *query_gain, *key_gain;
  float epsilon;
  const void *cos, *sin;      // [positions, rotated]
  int64_t request_positions;  // from one request's tables to the next's
  int rotated;
  const int64_t* mask;  // [requests, past + tokens], or null

  const void* old_keys;  // [requests, old_rows, size]
  void* keys;            // [requests, cache_rows, size]
  int old_rows, cache_rows;
  int32_t* selection;  // [requests, tokens, capacity]
};

namespace cpu {
void Run(const MaskedIndexerParams& params, const Pool& pool);
void Run(const IndexerParams& params, const Pool& pool);
}  // namespace cpu
namespace cuda {
void Run(const IndexerParams& params, const Queue& queue);
}

}  // namespace ortgdn
