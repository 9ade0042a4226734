#include "params/attention.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ort/ops.h"

namespace ortgdn {
namespace {

using Op = schema::GatedAttention;

HeadRows ReadHeads(const Tensor& tensor, const Shape& tokens, int64_t column, int64_t stride,
                   int64_t heads, int64_t size) {
  if (!tensor) return {};
  tensor.RequireRank(2, 3, "[tokens, width] or [1, tokens, width]");
  const int64_t width = tensor.shape.back(), needed = column + (heads - 1) * stride + size;
  tensor.RequireShape(Extend(tokens, {width}), "[tokens..., width]");
  Require(width >= needed, tensor.name, " must be at least ", needed, " wide, not ", tensor.shape);
  return {tensor.Columns(column, width), static_cast<int>(stride)};
}

void ReadRotary(AttentionParams& p, const Tensor& cos, const Tensor& sin) {
  cos.RequireRank(2, 2, "[positions, R]");
  sin.RequireShape(cos.shape, "[positions, R]");
  Require(cos.shape[1] <= p.size / 2, cos.name, " must be at most D / 2 wide, not ", cos.shape);
  p.table_type = cos.Type();
  p.cos = cos.data, p.sin = sin.data;
  p.positions = Extent(cos.shape[0], "the number of positions");
  p.pairs = static_cast<int>(cos.shape[1]);
}

void ReadTables(AttentionParams& p, const Call& call) {
  const Tensor past = call.Input(Op::kPastLengths), starts = call.Input(Op::kTableStarts);
  const Tensor table = call.Input(Op::kBlockTable);
  past.RequireShape({p.batch.requests}, "[B]");
  starts.RequireShape({p.batch.requests}, "[B]");
  table.RequireRank(1, 1, "[n]");
  p.past_lengths = past.As<int32_t>(), p.table_starts = starts.As<int32_t>();
  p.table = table.As<int32_t>();
  p.table_size = Extent(table.shape[0], "the size of block_table");
  for (int64_t i = 0; call.OnHost() && i < p.batch.requests; ++i) {
    if (p.table_starts[i] < 0) continue;
    const Context context = p[i];
    Require(context.length == p.batch[i].length, "the positions of request ", i,
            " must lie within cos and block_table");
    for (int64_t at = 0; at < context.past + context.length; at += p.block_size) {
      Require(p.CacheRow(context, at, 0) >= 0, "block_table must hold blocks below ", p.blocks);
    }
  }
}

void* BindCache(const Call& call, const Tensor& past, size_t output) {
  const Tensor present = call.StateOutput(output, past.shape, past);
  call.Carry(past, present);
  return present.data;
}

// On the host: each head's cache in an output with room for `length` positions.
void* GrowCache(const Call& call, const Tensor& past, size_t output, int64_t length) {
  if (length == past.shape[2]) return BindCache(call, past, output);
  const int64_t size = past.shape[3], before = past.shape[2] * size, after = length * size;
  const Tensor present =
      call.StateOutput(output, {past.shape[0], past.shape[1], length, size}, past);
  Require(!past.Count() || present.data != past.data, past.name, " cannot grow in its own buffer");
  for (int64_t head = 0; head < present.Count() / after; ++head) {
    float* to = present.As<float>() + head * after;
    std::fill(std::copy_n(past.As<float>() + head * before, before, to), to + after, 0.0f);
  }
  return present.data;
}

}  // namespace

void Compute(const Op& op, const Call& call) {
  const Tensor query = call.Input(op.kQuery), key = call.Input(op.kKey);
  const Tensor keys = call.Input(op.kPastKey), values = call.Input(op.kPastValue);
  key.RequireRank(2, 3, "[tokens, width] or [1, tokens, width]");
  Require(key.Rank() == 2 || key.shape[0] == 1, "key must have one token axis, not ", key.shape);
  keys.RequireRank(4, 4, "[blocks, Hkv, S, D]");
  values.RequireShape(keys.shape, "[blocks, Hkv, S, D]");
  Require(Product(keys.shape, 1) > 0 && keys.shape[3] <= kLargestAttentionHead,
          "past_key must be [blocks, Hkv, S, D] with D from 1 to 256, not ", keys.shape);
  Require(op.num_heads % keys.shape[1] == 0, "num_heads must be a multiple of Hkv, ",
          keys.shape[1]);
  Require(op.scale >= 0 && op.epsilon >= 0, "scale and epsilon must not be negative");

  AttentionParams p{};
  p.type = key.Type(), p.cache_type = keys.Type();
  p.blocks = Extent(keys.shape[0], "the number of blocks");
  p.block_size = Extent(keys.shape[2], "the block size");
  p.heads = query ? op.num_heads : 0, p.kv_heads = keys.shape[1], p.size = keys.shape[3];
  p.epsilon = op.epsilon;
  p.behind = op.window ? op.window - 1 : INT32_MAX, p.ahead = op.causal ? 0 : p.behind;
  p.scale = op.scale ? op.scale : 1 / std::sqrt(static_cast<float>(p.size));

  const Shape tokens(key.shape.begin(), key.shape.end() - 1);
  const int64_t stride = op.query_stride ? op.query_stride : p.size;
  p.query = ReadHeads(query, tokens, op.query_column, stride, p.heads, p.size);
  p.gate = ReadHeads(call.Input(op.kGate), tokens, op.gate_column, stride, p.heads, p.size);
  p.key = ReadHeads(key, tokens, op.key_column, p.size, p.kv_heads, p.size);
  p.value = ReadHeads(call.Input(op.kValue), tokens, op.value_column, p.size, p.kv_heads, p.size);
  const Tensor query_gain = call.Input(op.kQueryGain), key_gain = call.Input(op.kKeyGain);
  query_gain.RequireShape({p.size}, "[D]");
  key_gain.RequireShape({p.size}, "[D]");
  p.query_gain = query_gain.As<float>(), p.key_gain = key_gain.As<float>();
  p.batch = call.RaggedBatch(call.Input(op.kCuSeqlens), tokens.back(), call.Input(op.kMaxLength));
  Extent(p.batch.tokens * (p.heads + int64_t{2} * p.kv_heads), "tokens times heads");
  ReadRotary(p, call.Input(op.kCos), call.Input(op.kSin));
  ReadTables(p, call);

  p.keys = BindCache(call, keys, op.kPresentKey);
  p.values = BindCache(call, values, op.kPresentValue);
  p.output = call.Output(op.kOutput, Extend(tokens, {int64_t{p.heads} * p.size})).data;
  if (p.batch.requests && p.batch.tokens) call.Run(p);
}

// Each row's cache is one block of a paged cache.
void Compute(const schema::GroupQueryAttention& op, const Call& call) {
  const Tensor query = call.Input(op.kQuery), key = call.Input(op.kKey);
  const Tensor value = call.Input(op.kValue);
  const Tensor keys = call.Input(op.kPastKey), values = call.Input(op.kPastValue);
  const Tensor last = call.Input(op.kSeqlensK), total = call.Input(op.kTotalSequenceLength);
  const Tensor cos = call.Input(op.kCosCache), sin = call.Input(op.kSinCache);
  query.RequireRank(3, 3, "[B, S, Hq * D]");
  keys.RequireRank(4, 4, "[B, Hkv, length, D]");
  const int64_t rows = query.shape[0], tokens = query.shape[1], size = keys.shape[3];
  Require(0 < size && size <= kLargestAttentionHead, "D must be from 1 to 256, not ", size);
  Require(op.num_heads % op.kv_num_heads == 0, "num_heads must be a multiple of kv_num_heads");
  query.RequireShape({rows, tokens, op.num_heads * size}, "[B, S, Hq * D]");
  for (const Tensor* part : {&key, &value}) {
    part->RequireShape({rows, tokens, op.kv_num_heads * size}, "[B, S, Hkv * D]");
  }
  for (const Tensor* cache : {&keys, &values}) {
    cache->RequireShape({rows, op.kv_num_heads, keys.shape[2], size}, "[B, Hkv, length, D]");
  }
  last.RequireShape({rows}, "[B]");
  Require(total.Count() == 1, total.name, " must be one number, not ", total.shape);
  cos.RequireIf(op.do_rotary, "do_rotary is 1");
  sin.RequireIf(op.do_rotary, "do_rotary is 1");

  AttentionParams p{};
  p.type = p.cache_type = p.table_type = DType::kFloat32;
  p.batch = call.UniformBatch(rows, tokens);
  p.heads = op.num_heads, p.kv_heads = op.kv_num_heads, p.size = size;
  Extent(p.batch.tokens * (p.heads + int64_t{2} * p.kv_heads), "tokens times heads");
  p.query = ReadHeads(query, {rows, tokens}, 0, size, p.heads, size);
  p.key = ReadHeads(key, {rows, tokens}, 0, size, p.kv_heads, size);
  p.value = ReadHeads(value, {rows, tokens}, 0, size, p.kv_heads, size);
  p.behind = p.positions = INT32_MAX;
  p.scale = 1 / std::sqrt(static_cast<float>(size));
  if (cos) ReadRotary(p, cos, sin);

  p.blocks = p.table_size = rows;
  p.block_size = Extent(std::max<int64_t>(keys.shape[2], *total.As<int32_t>()), "the length");
  std::vector<int32_t> pasts(rows), own(rows);
  for (int64_t i = 0; i < rows; ++i) {
    const int64_t end = int64_t{last.As<int32_t>()[i]} + 1;
    Require(tokens <= end && end - tokens <= keys.shape[2] && end <= p.block_size,
            "the positions of row ", i, " must continue past_key, within total_sequence_length");
    Require(end <= p.positions, "row ", i, " has ", end, " positions, and cos_cache only ",
            p.positions);
    pasts[i] = end - tokens;
  }
  std::iota(own.begin(), own.end(), 0);
  p.past_lengths = pasts.data(), p.table = p.table_starts = own.data();

  p.keys = GrowCache(call, keys, op.kPresentKey, p.block_size);
  p.values = GrowCache(call, values, op.kPresentValue, p.block_size);
  p.output = call.Output(op.kOutput, query.shape).data;
  if (p.batch.tokens) call.Run(p);
}

}  // namespace ortgdn
