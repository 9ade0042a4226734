#include <cmath>

#include "ort/ops.h"

namespace ortgdn {
namespace {

using Op = schema::GatedDeltaNet;

constexpr float kStockQkEpsilon = 1e-12f;

// These two set the heads and the q, k and v rows, and return the token axes.
Shape ReadPacked(DeltaParams& p, const Tensor& qkv, const Tensor& past) {
  qkv.RequireRank(2, 3, "[tokens..., 2 * Hk * Dk + Hv * Dv] when it packs q, k and v");
  Require(static_cast<bool>(past), "initial_state is needed to tell the heads of a packed query");
  const int64_t width = qkv.shape.back(), key_size = past.shape[3];
  const int64_t both = width - Product(past.shape, 1, 3);
  Require(key_size > 0 && both > 0 && both % 2 == 0 && both / 2 % key_size == 0,
          "query must be [tokens..., 2 * Hk * Dk + Hv * Dv] for the initial_state ", past.shape,
          ", not ", qkv.shape);
  p.heads = MakeHeads(both / 2 / key_size, past.shape[1], key_size, past.shape[2]);
  p.query = qkv.Columns(0, width);
  p.key = qkv.Columns(both / 2, width);
  p.value = qkv.Columns(both, width);
  return Shape(qkv.shape.begin(), qkv.shape.end() - 1);
}

Shape ReadSeparate(DeltaParams& p, const Tensor& query, const Tensor& key, const Tensor& value) {
  query.RequireRank(3, 4, "[tokens..., Hk, Dk]");
  key.RequireShape(query.shape, "[tokens..., Hk, Dk]");
  value.RequireRank(query.Rank(), query.Rank(), "[tokens..., Hv, Dv]");
  const Shape tokens(query.shape.begin(), query.shape.end() - 2);
  const size_t at = tokens.size();
  value.RequireShape(Extend(tokens, {value.shape[at], value.shape[at + 1]}), "[tokens..., Hv, Dv]");
  p.heads = MakeHeads(query.shape[at], value.shape[at], query.shape[at + 1], value.shape[at + 1]);
  p.query = query.Columns(0, p.heads.KeyWidth());
  p.key = key.Columns(0, p.heads.KeyWidth());
  p.value = value.Columns(0, p.heads.ValueWidth());
  return tokens;
}

Batch ReadBatch(const Call& call, const Shape& tokens, const Tensor& past) {
  if (const Tensor offsets = call.Input(Op::kCuSeqlens)) {
    Require(tokens.size() == 1, "cu_seqlens needs a query with one token axis, not ", tokens);
    return call.RaggedBatch(offsets, tokens[0]);
  }
  if (tokens.size() == 2) return call.UniformBatch(tokens[0], tokens[1]);
  Require(static_cast<bool>(past),
          "a query with one token axis needs cu_seqlens or initial_state to tell the batch size");
  const int64_t requests = past.shape[0], rows = requests ? tokens[0] / requests : 0;
  Require(requests * rows == tokens[0], "the ", tokens[0],
          " tokens of query must divide evenly among the ", requests, " rows of initial_state");
  return call.UniformBatch(requests, rows);
}

void ReadGateActivation(DeltaParams& p, const Op& op, const Call& call) {
  const std::string& name = op.gate_activation;
  p.gate_activation = name == "none"                         ? GateActivation::kNone
                      : name == "softplus" || name == "qwen" ? GateActivation::kSoftplus
                                                             : GateActivation::kSigmoid;
  Require(p.gate_activation != GateActivation::kSigmoid || op.gate_lower_bound < 0,
          "gate_lower_bound must be negative, not ", op.gate_lower_bound);
  p.gate_lower_bound = op.gate_lower_bound;

  const Tensor a_log = call.Input(op.kALog), dt_bias = call.Input(op.kDtBias);
  a_log.RequireIf(name != "none", "there is a gate_activation");
  dt_bias.RequireIf(name != "none", "there is a gate_activation");
  const int64_t heads = p.heads.value_heads, size = p.heads.key_size;
  a_log.RequireShape({heads}, "[Hv]");
  p.per_key_bias = p.per_key_decay &&
                   (dt_bias.shape == Shape{heads, size} || dt_bias.shape == Shape{heads * size});
  if (!p.per_key_bias) dt_bias.RequireShape({heads}, "[Hv]");
  p.a_log = a_log.As<float>();
  p.dt_bias = dt_bias.As<float>();
}

void ReadGates(DeltaParams& p, const Op& op, const Call& call, const Shape& tokens) {
  const Tensor decay = call.Input(op.kDecay), beta = call.Input(op.kBeta);
  const bool both = op.update_rule == "gated_delta";
  decay.RequireIf(both || op.update_rule == "gated", "update_rule is gated or gated_delta");
  beta.RequireIf(both || op.update_rule == "delta", "update_rule is delta or gated_delta");
  const int64_t heads = p.heads.value_heads, size = p.heads.key_size;
  p.per_key_decay = decay.shape.size() == tokens.size() + 2;
  if (p.per_key_decay) {
    decay.RequireShape(Extend(tokens, {heads, size}), "[tokens..., Hv, Dk]");
  } else {
    decay.RequireShape(Extend(tokens, {heads}), "[tokens..., Hv]");
  }
  beta.RequireShape(Extend(tokens, {heads}), "[tokens..., Hv]");
  p.gate_type = decay ? decay.Type() : beta ? beta.Type() : DType::kFloat32;
  p.decay = decay.Columns(0, p.per_key_decay ? heads * size : heads);
  p.beta = beta.Columns(0, heads);
  p.beta_sigmoid = op.beta_activation == "sigmoid";
  ReadGateActivation(p, op, call);
}

void ReadCapture(DeltaParams& p, const Op& op, const Call& call) {
  const Tensor counts = call.Input(op.kCaptureCount), active = call.Input(op.kStateUpdateActive);
  counts.RequireIf(op.state_update_capacity > 0, "state_update_capacity is positive");
  active.RequireShape({1}, "one element");
  p.capture = MakeCapture(op.state_update_capacity, counts, p.batch);
  const CapsuleLayout capsule(p.heads, p.capture.capacity, p.per_key_decay);
  const Tensor update = call.Output(op.kStateUpdate, {p.batch.requests, capsule.size});
  if (active && *active.As<int32_t>() == 0) {
    call.Zero(update);
  } else if (update.Count()) {
    p.update = update.As<float>();
  }
}

}  // namespace

Heads MakeHeads(int64_t key_heads, int64_t value_heads, int64_t key_size, int64_t value_size) {
  Require(key_heads > 0 && value_heads > 0 && value_heads % key_heads == 0, "the ", value_heads,
          " value heads must be a positive multiple of the ", key_heads, " query and key heads");
  Require(key_size > 0 && value_size > 0, "key and value heads must have a positive size, not ",
          key_size, " and ", value_size);
  Extent(Product({value_heads, key_size, value_size}), "Hv * Dk * Dv");
  return {static_cast<int>(key_heads), static_cast<int>(value_heads), static_cast<int>(key_size),
          static_cast<int>(value_size)};
}

Capture MakeCapture(int64_t capacity, const Tensor& counts, const Batch& batch) {
  counts.RequireShape({batch.requests}, "[B]");
  return {static_cast<int>(capacity), counts.As<int32_t>()};
}

Shape StateShape(const Heads& heads, int64_t rows, bool key_major) {
  if (key_major) return {rows, heads.value_heads, heads.key_size, heads.value_size};
  return {rows, heads.value_heads, heads.value_size, heads.key_size};
}

float OutputScale(float attribute, const Heads& heads) {
  return attribute != 0 ? attribute : 1 / std::sqrt(static_cast<float>(heads.key_size));
}

void Compute(const Op& op, const Call& call) {
  const Tensor query = call.Input(op.kQuery), key = call.Input(op.kKey);
  const Tensor value = call.Input(op.kValue), past = call.Input(op.kInitialState);
  value.RequireIf(static_cast<bool>(key), "key is");
  past.RequireRank(4, 4, "[B, Hv, Dv, Dk]");

  DeltaParams p{};
  const Shape tokens = key ? ReadSeparate(p, query, key, value) : ReadPacked(p, query, past);
  p.type = query.Type();
  p.batch = ReadBatch(call, tokens, past);
  p.scale = OutputScale(op.scale, p.heads);
  p.normalize = op.qk_l2_norm;
  p.qk_epsilon = kStockQkEpsilon;
  ReadGates(p, op, call, tokens);

  const Shape state = StateShape(p.heads, p.batch.requests, false);
  past.RequireShape(state, "[B, Hv, Dv, Dk]");
  p.state_type = DType::kFloat32;
  p.past = past.data;
  p.output =
      call.Output(op.kOutput, Extend(tokens, {p.heads.value_heads, p.heads.value_size})).data;
  p.present = call.StateOutput(op.kFinalState, state, past).data;
  ReadCapture(p, op, call);
  if (p.batch.requests) call.Run(p);
}

}  // namespace ortgdn
