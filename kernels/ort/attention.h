// Reading what GatedAttention shares with its kin: the cache, the rotation and the requests.
#pragma once

#include "ort/ops.h"
#include "params/attention.h"

namespace ortgdn {

// What does not depend on how tokens divide into requests.
AttentionParams ReadSizes(const Tensor& key, const Tensor& keys, const Tensor& values,
                          int64_t heads);
HeadRows ReadHeads(const Tensor& tensor, const Shape& tokens, int64_t column, int64_t stride,
                   int64_t heads, int64_t size);
// Both of those for the stock ops' inputs, [B, S, heads * D]. Without `key` and `value`, they
// follow in each row of `query`.
AttentionParams ReadStockHeads(const Tensor& query, const Tensor& key, const Tensor& value,
                               const Tensor& keys, const Tensor& values, int64_t heads,
                               int64_t kv_heads);
// The input that is the gain of a head's norm.
Tensor Gain(const Call& call, size_t index, int size);

// The inputs that tell where each token is.
struct Places {
  Places() = default;
  template <typename Op>
  Places(const Op& op, const Call& call)
      : cos(call.Input(op.kCos)),
        sin(call.Input(op.kSin)),
        ids(call.Input(op.kPositionIds)),
        last(call.Input(op.kSeqlensK)),
        total(call.Input(op.kTotalSequenceLength)),
        offsets(call.Input(op.kCuSeqlens)),
        past(call.Input(op.kPastLengths)),
        table(call.Input(op.kBlockTable)),
        starts(call.Input(op.kTableStarts)),
        longest(call.Input(op.kMaxLength)),
        interleaved(op.mrope_layout == "interleaved"),
        height(op.mrope_height),
        width(op.mrope_width) {}

  Tensor cos, sin, ids, last, total, offsets, past, table, starts, longest;
  bool interleaved = false;
  int height = 0, width = 0;
};

void ReadPlaces(AttentionParams& p, const Call& call, const Shape& tokens, const Places& places);

// Makes the outputs of the caches, which lie where GatedAttention's do. An indexer has no `values`.
void BindCaches(AttentionParams& p, const Call& call, const Tensor& keys, const Tensor& values);

inline bool HasWork(const AttentionParams& p) {
  return p.fresh || (p.batch.requests && p.batch.tokens);
}

// For any op whose first outputs are those of GatedAttention.
void LaunchAttention(AttentionParams& p, const Call& call, const Shape& tokens, const Tensor& keys,
                     const Tensor& values);

}  // namespace ortgdn
