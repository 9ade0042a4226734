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

// For any op whose first outputs are those of GatedAttention.
void LaunchAttention(AttentionParams& p, const Call& call, const Shape& tokens, const Tensor& keys,
                     const Tensor& values);

}  // namespace ortgdn
