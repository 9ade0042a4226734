// GatedAttention, as its kernels get it.
#pragma once

#include "cpu/cpu.h"
#include "cuda/entry.h"

namespace ortgdn {

inline constexpr int kLargestAttentionHead = 256;

// Heads that lie somewhere in each token's row.
struct HeadRows {
  Rows rows;  // from the first head on
  int head_stride;

  ORTGDN_ANYWHERE int64_t At(int64_t token, int head) const {
    return token * rows.stride + int64_t{head} * head_stride;
  }
};

// One request's new tokens and cached ones.
struct Context {
  int64_t start;          // first token row
  int length, past;       // both 0 if it touches no block
  const int32_t* blocks;  // enough for past + length tokens
};

struct AttentionParams {
  DType type, cache_type, table_type;
  Batch batch;                       // ragged
  int heads, kv_heads, size;         // without query heads, it only appends
  HeadRows query, key, value, gate;  // the first and last may have null data
  const float *query_gain, *key_gain;
  float epsilon, scale;
  int behind, ahead;  // how many positions before and after its own a token sees

  const void *cos, *sin;  // [positions, pairs]
  int positions, pairs;

  void *keys, *values;  // [blocks, kv_heads, block_size, size], updated in place
  int blocks, block_size;
  const int32_t *past_lengths, *table_starts, *table;
  int table_size;

  void* output;  // [tokens, heads, size]

  ORTGDN_ANYWHERE int Group() const { return heads / kv_heads; }

  // The first and the last position that a token sees.
  ORTGDN_ANYWHERE int First(int position) const {
    return position > behind ? position - behind : 0;
  }
  ORTGDN_ANYWHERE int Last(const Context& context, int position) const {
    const int later = context.past + context.length - 1 - position;
    return position + (later < ahead ? later : ahead);
  }

  // Safe for any array contents. The entries of `blocks` still need CacheRow's check.
  ORTGDN_ANYWHERE Context operator[](int64_t i) const {
    const Request r = batch[i];
    const int past = past_lengths[i], first = table_starts[i];
    const int64_t end = int64_t{past} + r.length;
    const bool valid = first >= 0 && past >= 0 && end <= positions &&
                       end <= (int64_t{table_size} - first) * block_size;
    return {r.start, valid ? r.length : 0, valid ? past : 0, table + (valid ? first : 0)};
  }

  // Where a position's key or value starts in its cache, or -1 if the block does not exist.
  ORTGDN_ANYWHERE int64_t CacheRow(const Context& context, int position, int kv_head) const {
    const int block = context.blocks[position / block_size];
    if (block < 0 || block >= blocks) return -1;
    return ((int64_t{block} * kv_heads + kv_head) * block_size + position % block_size) * size;
  }
};

namespace cpu {
void Run(const AttentionParams& params, const Pool& pool);
}
namespace cuda {
void Run(const AttentionParams& params, const Queue& queue);
}

}  // namespace ortgdn
