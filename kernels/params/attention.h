// GatedAttention, as its kernels get it.
#pragma once

#include "params.h"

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
  int64_t start;     // first token row
  int length, past;  // both 0 if it touches no block
  int end;           // cache rows that its tokens may see: past + length, less any padding
  int first_block;   // an index into the block table or, without one, its only block
};

// The angles that turn queries and keys.
struct Rotary {
  static constexpr int kAxes = 3;  // time, height, width

  DType type;
  const void *cos, *sin;  // [positions, pairs]
  int positions, pairs;

  const int32_t* ids;  // null if a token's position is its cache row
  int id_words;        // 2 for int64, of which the low word is read
  int64_t axis_ids;    // from one axis to the next; 0 if all are alike
  bool interleaved;
  int height, width;

  // Unchecked, and only with `ids`.
  ORTGDN_ANYWHERE int Id(int64_t token, int axis) const {
    return ids[(axis * axis_ids + token) * id_words];
  }

  ORTGDN_ANYWHERE int Axis(int pair) const {
    if (!interleaved) return (pair >= pairs - width - height) + (pair >= pairs - width);
    const int axis = pair % kAxes;
    return pair / kAxes < (axis == 1 ? height : width) ? axis : 0;
  }
};

struct AttentionParams {
  DType type, cache_type;
  Batch batch;
  int heads, kv_heads, size;           // without query heads, it only appends
  HeadRows query, key, value, gate;    // the first and last may have null data
  const float *query_gain, *key_gain;  // or null
  float epsilon, scale;
  int behind, ahead;  // how many cache rows before and after its own a token sees
  Rotary rotary;
  int most_rows;  // of one request's cache

  void *keys, *values;  // [blocks, kv_heads, block_size, size], updated in place
  int blocks, block_size;

  // With a ragged batch.
  const int32_t *past_lengths, *table_starts, *table;
  int table_size;

  // With a uniform batch, whose request i has block i.
  const int32_t* last_rows;
  bool skips_padding;  // rather than cache it and let it see the real tokens
  bool fresh;  // the caches are unwritten: each request's past is copied in, and the rest zeroed
  const void *old_keys, *old_values;  // [blocks, kv_heads, old_block_size, size]
  int old_block_size;

  const int32_t* selection;  // [tokens, selection_width], or null
  int selection_width;

  const int32_t* wanted;  // the only tokens whose output is read
  int wanted_count = -1;  // negative for all

  void* output;  // [tokens, heads, size]

  // A token's selection, and the most rows that it can name from a position.
  ORTGDN_ANYWHERE const int32_t* Chosen(int64_t token) const {
    return selection + token * selection_width;
  }
  ORTGDN_ANYWHERE int MostChosen(int position) const {
    return position < selection_width ? position + 1 : selection_width;
  }

  ORTGDN_ANYWHERE int Group() const { return heads / kv_heads; }

  // The first and the last cache row that a token sees.
  ORTGDN_ANYWHERE int First(int position) const {
    return position > behind ? position - behind : 0;
  }
  ORTGDN_ANYWHERE int Last(const Context& context, int position) const {
    const int later = context.end - 1 - position;
    return position + (later < ahead ? later : ahead);
  }

  // Safe for any array contents. The entries of `table` still need CacheRow's check.
  ORTGDN_ANYWHERE Context operator[](int64_t i) const {
    // The loads come first, so that none waits for another.
    const int given = (last_rows ? last_rows : past_lengths)[i];
    const int first = last_rows ? static_cast<int>(i) : table_starts[i];
    const Request r = batch.Uncut(i);
    const int past = !last_rows ? given : given < r.length ? 0 : given - r.length + 1;
    const int64_t end = int64_t{past} + r.length;
    const bool fits =
        last_rows ? past <= old_block_size : end <= (int64_t{table_size} - first) * block_size;
    if (!(fits && first >= 0 && given >= 0 && end <= most_rows)) return {r.start, 0, 0, 0, 0};
    const int seen = last_rows ? given + 1 : static_cast<int>(end);
    return {r.start, skips_padding ? seen - past : r.length, past, seen, first};
  }

  // A request from its first wanted token on. Those before count as its past.
  ORTGDN_ANYWHERE Context Wanted(const Context& c) const {
    if (wanted_count < 0 || c.length <= kMaxCapture) return c;
    int skipped = c.length;
    for (int i = 0; i < wanted_count; ++i) {
      const int64_t t = wanted[i] - c.start;
      if (0 <= t && t < skipped) skipped = static_cast<int>(t);
    }
    return {c.start + skipped, c.length - skipped, c.past + skipped, c.end, c.first_block};
  }

  // Where a position's key or value starts in its cache, or -1 if the block does not exist.
  ORTGDN_ANYWHERE int64_t CacheRow(const Context& context, int position, int kv_head) const {
    const int index = context.first_block + position / block_size;
    const int block = last_rows ? index : table[index];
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
