#include "params/ngram.h"

#include "ort/ops.h"

namespace ortgdn {
namespace {

// `tokens` is [B, S] or [T].
template <typename Op>
Batch ReadBatch(const Call& call, const Shape& tokens, const Tensor& past) {
  const BatchInputs inputs{call.Input(Op::kCuSeqlens),
                           call.Input(Op::kLengths),
                           call.Input(Op::kStateSlots),
                           call.Input(Op::kFrozen),
                           {}};
  past.RequireRank(3, 3, "of rank 3");
  const Batch batch = call.PooledBatch(tokens, inputs, past);
  Require(batch.requests || !batch.tokens, "cu_seqlens must hold a request for the tokens");
  return batch;
}

// With the output `index` as its successor, but no update.
History ReadHistory(const Call& call, const Batch& batch, const Tensor& past, size_t index) {
  const Tensor present = call.StateOutput(index, past.shape, past);
  if (batch.slots) call.Carry(past, present);
  History history{};
  history.type = past.Type();
  history.length = Extent(past.shape[1], "a state's length");
  history.channels = Extent(past.shape[2], "a state's width");
  history.past = past.data;
  history.present = present.data;
  return history;
}

void AddUpdate(const Call& call, const Batch& batch, int64_t capacity, size_t index,
               History& history) {
  history.capacity = static_cast<int>(capacity);
  history.update = call.Output(index, {batch.requests, capacity, history.channels}).data;
}

void ReadTable(const Call& call, NGramEmbeddingParams& p) {
  using Op = schema::NGramEmbedding;
  const Tensor table = call.Input(Op::kTable), codebook = call.Input(Op::kCodebook);
  const Tensor scales = call.Input(Op::kScales);
  Require(table.Rank() == 2 && table.Count(), "table must be [R, D], not ", table.shape);
  codebook.RequireIf(table.element == abi::kUint8, "table is uint8");
  Require(!codebook || (codebook.Rank() == 2 && codebook.shape[0] == 256 && codebook.Count()),
          "codebook must be [256, P], not ", codebook.shape);
  p.codebook = codebook.As<float>();
  p.per_code = codebook ? Extent(codebook.shape[1], "the codebook's width") : 1;
  p.row_size = p.block = Extent(Product({table.shape[1], p.per_code}), "a row's size");
  if (!codebook) p.table_type = table.Type();
  p.table.rows = table.shape[0];
  p.table.data = table.As<char>();
  p.table.row_bytes = Extent(table.shape[1] * (codebook ? 1 : SizeOf(p.table_type)), "a row");
  if (!scales) return;
  Require(scales.Rank() == 2 && scales.shape[0] == p.table.rows && scales.shape[1] > 0 &&
              p.row_size % scales.shape[1] == 0,
          "scales must be [R, G] with R = ", p.table.rows, " and G a divisor of ", p.row_size,
          ", not ", scales.shape);
  p.scale_type = scales.Type();
  p.block = static_cast<int>(p.row_size / scales.shape[1]);
  p.table.scales = scales.As<char>();
  p.table.scale_bytes = Extent(scales.shape[1] * SizeOf(p.scale_type), "a row's scales");
}

}  // namespace

void Compute(const schema::NGramEmbedding& op, const Call& call) {
  const Tensor ids = call.Input(op.kInputIds), multipliers = call.Input(op.kMultipliers);
  const Tensor sizes = call.Input(op.kVocabSizes), offsets = call.Input(op.kHeadOffsets);
  const Tensor past = call.Input(op.kPastIds);
  ids.RequireRank(1, 2, "[B, S] or [T]");
  const int64_t order = multipliers.Count(), heads = sizes.Count();
  Require(multipliers.Rank() == 1 && 2 <= order && order <= kMaxNGram,
          "multipliers must be [n] with n from 2 to ", kMaxNGram, ", not ", multipliers.shape);
  Require(sizes.Rank() == 1 && heads && heads % (order - 1) == 0,
          "vocab_sizes must be [J] with J a multiple of ", order - 1, ", not ", sizes.shape);
  offsets.RequireShape(sizes.shape, "[J]");

  NGramEmbeddingParams p{};
  p.batch = ReadBatch<schema::NGramEmbedding>(call, ids.shape, past);
  past.RequireShape({p.batch.state_rows, order - 1, 1}, "[N, n - 1, 1]");
  p.order = static_cast<int>(order);
  p.heads = Extent(heads, "the head count");
  p.eos = op.eos_token_id;
  p.ids = ids.As<int64_t>();
  p.multipliers = multipliers.As<int64_t>();
  p.vocab_sizes = sizes.As<int64_t>();
  p.head_offsets = offsets.As<int64_t>();
  ReadTable(call, p);
  for (int head = 0; call.OnHost() && head < p.heads; ++head) {
    const int64_t size = p.vocab_sizes[head], offset = p.head_offsets[head];
    Require(size > 0 && offset >= 0 && size <= p.table.rows - offset, "head ", head,
            " must lie within the table's ", p.table.rows, " rows");
  }
  const int width = Extent(heads * p.row_size, "a token's width");
  p.output = call.Output(op.kOutput, Extend(ids.shape, {width})).As<float>();
  p.history = ReadHistory(call, p.batch, past, op.kPresentIds);
  AddUpdate(call, p.batch, op.state_update_capacity, op.kIdsUpdate, p.history);
  if (p.batch.requests) call.Run(p);
}

void Compute(const schema::NGramMixer& op, const Call& call) {
  const Tensor input = call.Input(op.kInput), key = call.Input(op.kKey);
  const Tensor value = call.Input(op.kValue), key_gain = call.Input(op.kKeyGain);
  const Tensor query_gain = call.Input(op.kQueryGain), conv_gain = call.Input(op.kConvGain);
  const Tensor weight = call.Input(op.kConvWeight), past = call.Input(op.kPastConv);
  input.RequireRank(2, 3, "[B, S, C * H] or [T, C * H]");
  Require(key_gain.Rank() == 2 && key_gain.Count(), "key_gain must be [C, H], not ",
          key_gain.shape);
  const Shape tokens(input.shape.begin(), input.shape.end() - 1);
  const int64_t width = Extent(key_gain.Count(), "a token's width");
  for (const Tensor* x : {&input, &key}) {
    x->RequireShape(Extend(tokens, {width}), "[tokens..., C * H]");
  }
  value.RequireShape(Extend(tokens, {key_gain.shape[1]}), "[tokens..., H]");
  for (const Tensor* gain : {&query_gain, &conv_gain}) gain->RequireShape(key_gain.shape, "[C, H]");
  Require(weight.Rank() == 3 && weight.shape[2] > 1,
          "conv_weight must be [C * H, 1, K] with K at least 2, not ", weight.shape);
  weight.RequireShape({width, 1, weight.shape[2]}, "[C * H, 1, K]");

  NGramMixerParams p{};
  p.type = input.Type();
  p.batch = ReadBatch<schema::NGramMixer>(call, tokens, past);
  p.streams = static_cast<int>(key_gain.shape[0]);
  p.hidden = static_cast<int>(key_gain.shape[1]);
  p.taps = Extent(weight.shape[2], "the conv's width");
  p.dilation = static_cast<int>(op.dilation);
  past.RequireShape({p.batch.state_rows, (p.taps - 1) * op.dilation, width},
                    "[N, (K - 1) * dilation, C * H]");
  p.epsilon = op.epsilon;
  p.input = input.data, p.key = key.data, p.value = value.data;
  p.key_gain = key_gain.data, p.query_gain = query_gain.data, p.conv_gain = conv_gain.data;
  p.conv_weight = weight.data;
  p.output = call.Output(op.kOutput, input.shape).data;
  p.history = ReadHistory(call, p.batch, past, op.kPresentConv);
  AddUpdate(call, p.batch, op.state_update_capacity, op.kConvUpdate, p.history);
  if (p.batch.requests) call.Run(p);
}

void Compute(const schema::HistoryCommit& op, const Call& call) {
  const size_t tensors = call.InputCount() - op.kLayers;
  Require(tensors > 0 && tensors == 2 * call.OutputCount(),
          "layers must be two tensors for each of the ", call.OutputCount(), " states, not ",
          tensors);
  const Tensor accepted = call.Input(op.kAccepted), slots = call.Input(op.kStateSlots);
  std::vector<HistoryCommitParams> layers;
  for (size_t i = 0; i < tensors / 2; ++i) {
    const Tensor past = call.Input(op.kLayers + 2 * i), update = call.Input(op.kLayers + 2 * i + 1);
    Require(past.Rank() == 3, past.name, " must be a state [N, L, C], not ", past.shape);
    Require(update.Rank() == 3 && update.element == past.element, update.name,
            " must be an update [B, capacity, C] of its state's type");
    HistoryCommitParams p{};
    p.accepted = accepted.As<int32_t>();
    const int capacity = Extent(update.shape[1], "the capacity");
    p.batch = call.CommitBatch(accepted, capacity, slots, past.shape[0]);
    past.RequireShape({p.batch.state_rows, past.shape[1], past.shape[2]}, "a state [N, L, C]");
    update.RequireShape({p.batch.requests, capacity, past.shape[2]}, "[B, capacity, C]");
    p.history = ReadHistory(call, p.batch, past, i);
    p.history.capacity = capacity;
    p.history.update = update.data;
    if (p.batch.requests && past.Count()) layers.push_back(p);
  }
  for (const HistoryCommitParams& p : layers) call.Run(p);
}

}  // namespace ortgdn
