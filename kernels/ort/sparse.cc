// ONNX Runtime's indexer and sparse attention, on the CPU.
#include <algorithm>

#include "cpu/primitives.h"
#include "ort/attention.h"
#include "params/indexer.h"

namespace ortgdn {
namespace {

void Refuse(const Call& call, std::initializer_list<size_t> inputs, size_t output) {
  for (const size_t index : inputs) {
    const Tensor input = call.Input(index);
    Require(!input, input.name, " is not supported on the CPU");
  }
  const Tensor unwritten = call.Output(output, {0});
  Require(!unwritten, unwritten.name, " is not supported on the CPU");
}

std::vector<float> Widened(const Tensor& gain) {
  std::vector<float> wide(gain.Count());
  if (gain)
    cpu::Simd().copy({gain.data, gain.Type(), 0}, cpu::View(wide.data(), 0), 1, wide.size());
  return wide;
}

// As GatedAttention takes it.
std::vector<int32_t> Selection(const AttentionParams& p, const Tensor& indices,
                               const Tensor& counts) {
  const int64_t width = indices.shape[1];
  std::vector<int32_t> selection(p.batch.tokens * p.selection_width, -1);
  for (int64_t token = 0; token < p.batch.tokens; ++token) {
    const Context context = p[token / p.batch.uniform_rows];
    const int own = context.past + token - context.start, count = counts.As<int32_t>()[token];
    Require(0 <= count && count <= width, counts.name, " must be from 0 to ", width);
    const int32_t* from = indices.As<int32_t>() + token * width;
    int32_t* to = &selection[token * p.selection_width];
    int32_t* end = std::copy_if(from, from + count, to, [&](int n) { return 0 <= n && n <= own; });
    std::sort(to, end);
    Require(std::adjacent_find(to, end) == end, indices.name, " must not name a row twice");
  }
  return selection;
}

}  // namespace

void Compute(const schema::SparseAttentionIndexer& op, const Call& call) {
  Refuse(call, {op.kGate, op.kPositionBias, op.kHeadWeights, op.kPositionIds, op.kPastProjBuffer},
         op.kPresentProjBuffer);
  Require(op.token_budget % op.compress_ratio == 0,
          "token_budget must be a multiple of compress_ratio");
  Require(op.scale >= 0 && op.epsilon >= 0, "scale and epsilon must not be negative");
  const Tensor query = call.Input(op.kQuery), key = call.Input(op.kKey);
  const Tensor past = call.Input(op.kPastKey), length = call.Input(op.kPastSequenceLength);
  query.RequireRank(3, 3, "[B, S, H * D]");
  past.RequireRank(3, 3, "[B, length, D]");
  const int64_t width = query.shape[2], size = past.shape[2];
  Require(0 < size && size <= kLargestAttentionHead, "D must be from 1 to 256, not ", size);
  Require(width % size == 0 && width > (key ? 0 : size), "query must be whole heads of ", size,
          ", not ", query.shape);

  MaskedIndexerParams p{};
  p.type = query.Type(), p.size = size, p.epsilon = op.epsilon;
  p.requests = query.shape[0], p.tokens = Extent(query.shape[1], "the sequence length");
  p.heads = Extent(width, "a token's width") / size - !key;
  p.ratio = op.compress_ratio, p.most = op.token_budget / op.compress_ratio;
  p.capacity = op.token_budget + op.compress_ratio - 1;
  key.RequireShape({p.requests, p.tokens, size}, "[B, S, D]");
  p.query = query.Columns(0, width);
  p.key = key ? key.Columns(0, size) : query.Columns(width - size, width);

  past.RequireShape({p.requests, past.shape[1], size}, "[B, length, D]");
  Require(!length || length.Count() == 1, length.name, " must be one number");
  p.old_rows = Extent(past.shape[1], "the rows of a cache");
  p.past = length ? *length.As<int32_t>() : p.old_rows;
  const int total = Extent(int64_t{p.past} + p.tokens, "the rows of a cache");
  p.cache_rows = length ? p.old_rows : total;
  Require(p.past >= 0 && total <= p.cache_rows, length.name, " must leave room for the new keys");
  const Tensor mask = call.Input(op.kMask);
  mask.RequireShape({p.requests, total}, "[B, past + S]");
  p.mask = mask.As<int64_t>();

  p.query_gain = Gain(call, op.kQueryNormWeight, p.size).data;
  p.key_gain = Gain(call, op.kKeyNormWeight, p.size).data;
  const Tensor cos = call.Input(op.kCosCache), sin = call.Input(op.kSinCache);
  cos.RequireRank(2, 3, "[positions, 2 * R], perhaps after B");
  sin.RequireShape(cos.shape, "the shape of cos_cache");
  const int64_t positions = cos.shape[cos.Rank() - 2], rotated = cos.shape.back();
  Require((cos.Rank() == 2 || cos.shape[0] == p.requests) && positions >= total &&
              rotated % 2 == 0 && rotated <= size,
          cos.name, " must have ", total, " positions and an even width up to D, not ", cos.shape);
  p.cos = cos.data, p.sin = sin.data, p.rotated = rotated;
  p.request_positions = cos.Rank() == 3 ? positions : 0;

  p.old_keys = past.data;
  p.keys = call.StateOutput(op.kPresentKey, {p.requests, p.cache_rows, size}, past).data;
  Require(length || !past.Count() || p.keys != past.data, past.name,
          " cannot grow in its own buffer");
  p.selection = call.Output(op.kSelectedIndices, {p.requests, p.tokens, p.capacity}).As<int32_t>();
  call.Run(p);
}

void Compute(const schema::DynamicSparseAttention& op, const Call& call) {
  Refuse(call,
         {op.kAuxiliaryKey, op.kAuxiliaryValue, op.kHeadSink, op.kCommittedLength, op.kKeyScale,
          op.kValueScale},
         op.kValidationStatus);
  Require(op.scale >= 0 && op.qk_norm_epsilon >= 0,
          "scale and qk_norm_epsilon must not be negative");
  const Tensor query = call.Input(op.kQuery), key = call.Input(op.kKey),
               value = call.Input(op.kValue);
  const Tensor keys = call.Input(op.kPastKey), values = call.Input(op.kPastValue);
  Require(keys && values, "past_key and past_value are required on the CPU");
  AttentionParams p =
      ReadStockHeads(query, key, value, keys, values, op.num_heads, op.kv_num_heads);
  if (op.scale) p.scale = op.scale;
  p.epsilon = op.qk_norm_epsilon;

  const Shape tokens{query.shape[0], query.shape[1]};
  const std::vector<float> query_gain = Widened(Gain(call, op.kQNormWeight, p.size));
  const std::vector<float> key_gain = Widened(Gain(call, op.kKNormWeight, p.size));
  if (!query_gain.empty()) p.query_gain = query_gain.data();
  if (!key_gain.empty()) p.key_gain = key_gain.data();

  Places places;
  places.last = call.Input(op.kSeqlensK), places.total = call.Input(op.kTotalSequenceLength);
  if (op.do_rotary) {
    places.cos = call.Input(op.kCosCache), places.sin = call.Input(op.kSinCache);
    places.ids = call.Input(op.kPositionIds);
    Require(static_cast<bool>(places.cos), "do_rotary needs cos_cache");
  }
  ReadPlaces(p, call, tokens, places);

  const Tensor indices = call.Input(op.kSelectedIndices), counts = call.Input(op.kSelectedCounts);
  indices.RequireRank(2, 2, "[B * S, width]");
  indices.RequireShape({p.batch.tokens, indices.shape[1]}, "[B * S, width]");
  counts.RequireShape({p.batch.tokens}, "[B * S]");
  p.selection_width = std::max(Extent(indices.shape[1], "the width of selected_indices"), 1);
  const std::vector<int32_t> selection = Selection(p, indices, counts);
  p.selection = selection.data();
  LaunchAttention(p, call, tokens, keys, values);
}

}  // namespace ortgdn
