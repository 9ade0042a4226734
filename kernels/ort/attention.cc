#include "ort/attention.h"

#include <algorithm>
#include <cmath>

namespace ortgdn {

AttentionParams ReadSizes(const Tensor& key, const Tensor& keys, const Tensor& values,
                          int64_t heads) {
  const char* layout = "[B or blocks, Hkv, rows, D]";
  keys.RequireRank(4, 4, layout);
  values.RequireShape(keys.shape, layout);
  Require(keys.shape[1] > 0 && 0 < keys.shape[3] && keys.shape[3] <= kLargestAttentionHead,
          "past_key must be ", layout, " with D from 1 to 256, not ", keys.shape);
  Require(heads % keys.shape[1] == 0, "num_heads must be a multiple of Hkv, ", keys.shape[1]);
  AttentionParams p{};
  p.type = p.rotary.type = key.Type(), p.cache_type = keys.Type();
  p.blocks = Extent(keys.shape[0], "the number of blocks");
  p.block_size = Extent(keys.shape[2], "the rows of a cache");
  p.heads = heads, p.kv_heads = Extent(keys.shape[1], "Hkv"), p.size = keys.shape[3];
  p.behind = p.most_rows = INT32_MAX;
  p.scale = 1 / std::sqrt(static_cast<float>(p.size));
  return p;
}

HeadRows ReadHeads(const Tensor& tensor, const Shape& tokens, int64_t column, int64_t stride,
                   int64_t heads, int64_t size) {
  if (!tensor) return {};
  tensor.RequireRank(2, 3, "[tokens..., width]");
  const int64_t width = tensor.shape.back(), needed = column + (heads - 1) * stride + size;
  tensor.RequireShape(Extend(tokens, {width}), "[tokens..., width]");
  Require(width >= needed, tensor.name, " must be at least ", needed, " wide, not ", tensor.shape);
  return {tensor.Columns(column, width), static_cast<int>(stride)};
}

AttentionParams ReadStockHeads(const Tensor& query, const Tensor& key, const Tensor& value,
                               const Tensor& keys, const Tensor& values, int64_t heads,
                               int64_t kv_heads) {
  query.RequireRank(3, 3, "[B, S, Hq * D]");
  value.RequireIf(static_cast<bool>(key), "key is");
  AttentionParams p = ReadSizes(query, keys, values, heads);
  keys.RequireShape({p.blocks, kv_heads, p.block_size, p.size}, "[B, Hkv, length, D]");
  const Shape tokens{query.shape[0], query.shape[1]};
  const auto read = [&](const Tensor& own, int64_t first, int64_t count) {
    const int64_t all = key ? count : heads + 2 * kv_heads;
    const Tensor& from = key ? own : query;
    from.RequireShape(Extend(tokens, {all * p.size}), "[B, S, heads * D]");
    return ReadHeads(from, tokens, key ? 0 : first * p.size, p.size, count, p.size);
  };
  p.query = read(query, 0, heads), p.key = read(key, heads, kv_heads);
  p.value = read(value, heads + kv_heads, kv_heads);
  return p;
}

Tensor Gain(const Call& call, size_t index, int size) {
  const Tensor gain = call.Input(index);
  gain.RequireShape({size}, "[D]");
  return gain;
}

namespace {

using Op = schema::GatedAttention;

void ReadRotary(AttentionParams& p, const Tensor& cos, const Tensor& sin, const Tensor& ids = {}) {
  sin.RequireIf(static_cast<bool>(cos), "the cosines are");
  if (!cos) return;
  cos.RequireRank(2, 2, "[positions, R]");
  sin.RequireShape(cos.shape, "[positions, R]");
  Require(cos.shape[1] <= p.size / 2, cos.name, " must be at most D / 2 wide, not ", cos.shape);
  Rotary& r = p.rotary;
  r.type = cos.Type(), r.cos = cos.data, r.sin = sin.data;
  r.positions = Extent(cos.shape[0], "the number of positions");
  r.pairs = static_cast<int>(cos.shape[1]);
  if (!ids) {
    p.most_rows = r.positions;
    return;
  }
  Require(ids.element == abi::kInt32 || ids.element == abi::kInt64, ids.name,
          " must be int32 or int64");
  Require(r.positions > 0, cos.name, " must not be empty");
  r.ids = ids.As<int32_t>(), r.id_words = ids.element == abi::kInt64 ? 2 : 1;
}

// The token axes of `ids` may lack the leading 1 that those of `key` have, or the reverse.
void CheckIds(AttentionParams& p, const Call& call, const Tensor& ids, const Shape& tokens) {
  Rotary& r = p.rotary;
  const bool alike = ids.Count() == p.batch.tokens;
  Require(ids.Rank() > 0 && ids.shape.back() == tokens.back() &&
              (alike || (ids.shape[0] == r.kAxes && Product(ids.shape, 1) == p.batch.tokens)),
          ids.name, " must be [3, tokens...] or [tokens...] = ", tokens, ", not ", ids.shape);
  r.axis_ids = alike ? 0 : p.batch.tokens;
  for (int64_t i = 0; call.OnHost() && i < p.batch.requests; ++i) {
    const Context context = p[i];
    for (int64_t n = 0; n < int64_t{r.kAxes} * context.length; ++n) {
      const int64_t at = n % r.kAxes * r.axis_ids + context.start + n / r.kAxes;
      const int64_t id = r.id_words == 2 ? ids.As<int64_t>()[at] : r.ids[at];
      Require(0 <= id && id < r.positions, ids.name, " must be below the ", r.positions,
              " positions of cos, not ", id);
    }
  }
}

void ReadPacked(AttentionParams& p, const Call& call, const Shape& tokens, const Places& places) {
  Require(tokens.size() == 1 || tokens[0] == 1, "key must have one token axis, not ", tokens);
  Require(p.block_size > 0, "the blocks of past_key must have rows");
  p.batch = call.RaggedBatch(places.offsets, tokens.back(), places.longest);
  const Tensor &past = places.past, &starts = places.starts, &table = places.table;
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
    for (int64_t at = 0; at < context.end; at += p.block_size) {
      Require(p.CacheRow(context, at, 0) >= 0, "block_table must hold blocks below ", p.blocks);
    }
  }
}

// Each row's cache is one block of a paged cache.
void ReadPadded(AttentionParams& p, const Call& call, const Shape& tokens, const Tensor& last,
                const Tensor& total) {
  Require(tokens.size() == 2 && tokens[0] == p.blocks, "key must be [B, S, width] with the ",
          p.blocks, " rows of past_key, but its tokens are ", tokens);
  Require(last.Count() == p.blocks, last.name, " must be [B], not ", last.shape);
  Require(total.Count() == 1, total.name, " must be one number, not ", total.shape);
  const int length = *total.As<int32_t>(), positions = p.most_rows;
  p.batch = call.UniformBatch(tokens[0], tokens[1]);
  p.last_rows = last.As<int32_t>();
  p.skips_padding = !call.OnHost();  // as the stock kernels do
  p.old_block_size = p.block_size;
  p.block_size = Extent(std::max(p.block_size, length), total.name.c_str());
  p.most_rows = std::min(positions, p.block_size);
  Require(call.OnHost() || length <= positions, total.name, " is ", length,
          ", and the rotary tables have only ", positions, " positions");
  Require(tokens[1] <= p.block_size, total.name, " must count the ", tokens[1], " new tokens");
  for (int64_t i = 0; call.OnHost() && i < p.batch.requests; ++i) {
    const int64_t end = std::max<int64_t>(p.last_rows[i] + int64_t{1}, tokens[1]);
    Require(end <= positions, "row ", i, " has ", end, " positions, and the rotary tables only ",
            positions);
    Require(p[i].length == tokens[1], "the positions of row ", i,
            " must continue past_key, within total_sequence_length");
  }
}

void ReadSelection(AttentionParams& p, const Call& call, const Shape& tokens,
                   const Tensor& selection) {
  selection.RequireRank(2, 3, "[tokens..., width]");
  selection.RequireShape(Extend(tokens, {selection.shape.back()}), "[tokens..., width]");
  Require(selection.shape.back() > 0, selection.name, " must have columns");
  p.selection = selection.As<int32_t>();
  p.selection_width = Extent(selection.shape.back(), "the width of selection");
  for (int64_t i = 0; call.OnHost() && i < p.batch.requests; ++i) {
    const Context context = p[i];
    for (int t = 0; t < context.length; ++t) {
      const int32_t *first = p.Chosen(context.start + t), *end = first + p.selection_width;
      const auto is_seen = [&](int32_t row) { return 0 <= row && row <= context.past + t; };
      const int32_t* rest =
          std::find_if_not(first, first + p.MostChosen(context.past + t), is_seen);
      Require(std::count(rest, end, -1) == end - rest, selection.name,
              " must hold distinct rows up to each token's own, and then -1s");
    }
  }
}

void ReadWanted(AttentionParams& p, const Call& call, const Tensor& wanted) {
  Require(!p.last_rows, wanted.name, " needs cu_seqlens");
  wanted.RequireRank(1, 1, "[n]");
  p.wanted = wanted.As<int32_t>();
  p.wanted_count = Extent(wanted.shape[0], "the size of wanted");
  for (int i = 0; call.OnHost() && i < p.wanted_count; ++i) {
    Require(0 <= p.wanted[i] && p.wanted[i] < p.batch.tokens, wanted.name,
            " must hold tokens below ", p.batch.tokens, ", not ", p.wanted[i]);
  }
}

}  // namespace

void BindCaches(AttentionParams& p, const Call& call, const Tensor& keys, const Tensor& values) {
  const Shape shape{p.blocks, p.kv_heads, p.block_size, p.size};
  const Tensor new_keys = call.StateOutput(Op::kPresentKey, shape, keys);
  const Tensor new_values = values ? call.StateOutput(Op::kPresentValue, shape, values) : Tensor{};
  Require(new_keys && (new_values || !values), "present_key and present_value are required");
  p.keys = new_keys.data, p.values = new_values.data;
  const bool shared = keys.Count() && (p.keys == keys.data || (values && p.values == values.data));
  Require(!shared || shape == keys.shape, keys.name, " cannot grow in its own buffer");
  p.fresh = p.last_rows && !shared && new_keys.Count();
  if (p.fresh) {
    p.old_keys = keys.data, p.old_values = values.data;
  } else {
    call.Carry(keys, new_keys);
    call.Carry(values, new_values);
  }
}

void LaunchAttention(AttentionParams& p, const Call& call, const Shape& tokens, const Tensor& keys,
                     const Tensor& values) {
  Extent(p.batch.tokens * (p.heads + int64_t{2} * p.kv_heads), "tokens times heads");
  BindCaches(p, call, keys, values);
  p.output = call.Output(Op::kOutput, Extend(tokens, {int64_t{p.heads} * p.size})).data;
  if (HasWork(p)) call.Run(p);
}

void ReadPlaces(AttentionParams& p, const Call& call, const Shape& tokens, const Places& places) {
  const Tensor &last = places.last, &total = places.total;
  ReadRotary(p, places.cos, places.sin, places.ids);
  p.rotary.interleaved = places.interleaved;
  p.rotary.height = places.height, p.rotary.width = places.width;
  for (const Tensor* packed : {&places.offsets, &places.past, &places.table, &places.starts}) {
    packed->RequireIf(!last, "seqlens_k is not");
  }
  total.RequireIf(static_cast<bool>(last), "seqlens_k is");
  last ? ReadPadded(p, call, tokens, last, total) : ReadPacked(p, call, tokens, places);
  if (places.ids && p.rotary.cos) CheckIds(p, call, places.ids, tokens);
}

void Compute(const Op& op, const Call& call) {
  const Tensor query = call.Input(op.kQuery), key = call.Input(op.kKey);
  const Tensor keys = call.Input(op.kPastKey), values = call.Input(op.kPastValue);
  key.RequireRank(2, 3, "[tokens..., width]");
  AttentionParams p = ReadSizes(key, keys, values, op.num_heads);
  keys.RequireShape({p.blocks, op.kv_num_heads ? op.kv_num_heads : p.kv_heads, p.block_size,
                     op.head_size ? op.head_size : p.size},
                    "[B or blocks, kv_num_heads, rows, head_size]");
  Require(op.scale >= 0 && op.epsilon >= 0, "scale and epsilon must not be negative");
  if (!query) p.heads = 0;
  if (op.scale) p.scale = op.scale;
  if (op.window) p.behind = op.window - 1;
  p.ahead = op.causal ? 0 : p.behind;
  p.epsilon = op.epsilon;

  const Shape tokens(key.shape.begin(), key.shape.end() - 1);
  const int64_t stride = op.query_stride ? op.query_stride : p.size;
  p.query = ReadHeads(query, tokens, op.query_column, stride, p.heads, p.size);
  p.gate = ReadHeads(call.Input(op.kGate), tokens, op.gate_column, stride, p.heads, p.size);
  p.key = ReadHeads(key, tokens, op.key_column, p.size, p.kv_heads, p.size);
  p.value = ReadHeads(call.Input(op.kValue), tokens, op.value_column, p.size, p.kv_heads, p.size);
  p.query_gain = Gain(call, op.kQueryGain, p.size).As<float>();
  p.key_gain = Gain(call, op.kKeyGain, p.size).As<float>();

  Require(!call.Input(op.kSeqlensK) || (op.causal && !op.window),
          "causal and window need cu_seqlens");
  ReadPlaces(p, call, tokens, Places(op, call));
  if (const Tensor selection = call.Input(op.kSelection)) {
    Require(op.causal && !op.window, "selection goes with neither window nor causal=0");
    ReadSelection(p, call, tokens, selection);
  }
  if (const Tensor wanted = call.Input(op.kWanted)) ReadWanted(p, call, wanted);
  LaunchAttention(p, call, tokens, keys, values);
}

void Compute(const schema::GroupQueryAttention& op, const Call& call) {
  const Tensor query = call.Input(op.kQuery), key = call.Input(op.kKey);
  const Tensor value = call.Input(op.kValue), cos = call.Input(op.kCosCache);
  const Tensor keys = call.Input(op.kPastKey), values = call.Input(op.kPastValue);
  AttentionParams p =
      ReadStockHeads(query, key, value, keys, values, op.num_heads, op.kv_num_heads);
  const Shape tokens{query.shape[0], query.shape[1]};
  cos.RequireIf(op.do_rotary, "do_rotary is 1");
  ReadRotary(p, cos, call.Input(op.kSinCache));
  ReadPadded(p, call, tokens, call.Input(op.kSeqlensK), call.Input(op.kTotalSequenceLength));
  LaunchAttention(p, call, tokens, keys, values);
}

}  // namespace ortgdn
