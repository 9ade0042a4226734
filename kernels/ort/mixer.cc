#include "ort/ops.h"
#include "params/log.h"

namespace ortgdn {
namespace {

using Op = schema::GatedDeltaMixer;
using Logged = schema::LoggedDeltaMixer;

Batch ReadBatch(const Call& call, const Shape& tokens, const Tensor& past_conv,
                const Tensor& past_recurrent) {
  const BatchInputs inputs{call.Input(Op::kCuSeqlens), call.Input(Op::kLengths),
                           call.Input(Op::kStateSlots), call.Input(Op::kFrozen),
                           call.Input(Op::kMaxLength)};
  Require(!inputs.slots || (past_conv && past_recurrent),
          "state_slots needs past_conv and past_recurrent");
  past_conv.RequireRank(3, 3, "[N, C, L]");
  return call.PooledBatch(tokens, inputs, past_conv);
}

// Finds qkv, z, b and a, in the projection or in inputs of their own.
template <typename Op>
void ReadProjections(MixerParams& p, const Call& call, const Tensor& projection,
                     const Shape& tokens) {
  const Tensor z = call.Input(Op::kZ), gates = call.Input(Op::kGates);
  const int64_t heads = p.delta.heads.value_heads, values = p.delta.heads.ValueWidth();
  z.RequireShape(Extend(tokens, {values}), "[tokens..., Hv * Dv]");
  gates.RequireShape(Extend(tokens, {2 * heads}), "[tokens..., 2 * Hv]");
  const int64_t width = projection.shape.back(), gates_at = p.conv.channels + (z ? 0 : values);
  const int64_t needed = gates_at + (gates ? 0 : 2 * heads);
  Require(width >= needed, "projection must be at least ", needed, " wide, not ", projection.shape);

  p.conv.input = projection.Columns(0, width);
  p.norm.gate = z ? z.Columns(0, values) : projection.Columns(p.conv.channels, width);
  p.delta.beta = gates ? gates.Columns(0, 2 * heads) : projection.Columns(gates_at, width);
  p.delta.decay =
      gates ? gates.Columns(heads, 2 * heads) : projection.Columns(gates_at + heads, width);
}

template <typename Op>
DeltaParams ReadRecurrence(const Op& op, const Call& call, DType type) {
  DeltaParams p{};
  p.type = p.gate_type = type;
  p.heads = MakeHeads(op.num_key_heads, op.num_value_heads, op.key_head_size, op.value_head_size);
  p.scale = OutputScale(op.scale, p.heads);
  Require(op.qk_epsilon >= 0 && op.qk_min_norm >= 0,
          "qk_epsilon and qk_min_norm must not be negative");
  p.normalize = p.beta_sigmoid = true;
  p.qk_epsilon = op.qk_epsilon;
  p.qk_min_norm = op.qk_min_norm;
  p.gate_activation = GateActivation::kSoftplus;
  const Tensor a_log = call.Input(op.kALog), dt_bias = call.Input(op.kDtBias);
  a_log.RequireShape({p.heads.value_heads}, "[Hv]");
  dt_bias.RequireShape({p.heads.value_heads}, "[Hv]");
  p.a_log = a_log.As<float>();
  p.dt_bias = dt_bias.As<float>();
  return p;
}

template <typename Op>
NormParams ReadNorm(const Op& op, const Call& call, const DeltaParams& delta) {
  const Tensor weight = call.Input(op.kNormWeight);
  weight.RequireShape({delta.heads.value_size}, "[Dv]");
  NormParams p{};
  p.type = delta.type;
  p.tokens = delta.batch.tokens;
  p.heads = delta.heads.value_heads;
  p.size = delta.heads.value_size;
  p.weight = weight.data;
  p.epsilon = op.norm_epsilon;
  p.sigmoid = op.norm_activation == "sigmoid";
  return p;
}

// All but the states, the updates and the output.
template <typename Op>
MixerParams ReadLayer(const Op& op, const Call& call, const Tensor& projection, const Shape& tokens,
                      const Batch& batch) {
  MixerParams p{};
  p.delta = ReadRecurrence(op, call, projection.Type());
  p.conv = ConvFilter(call.Input(op.kConvWeight), call.Input(op.kConvBias),
                      2 * p.delta.heads.KeyWidth() + p.delta.heads.ValueWidth(), 1);
  p.conv.silu = true;
  p.conv.batch = p.delta.batch = batch;
  p.norm = ReadNorm(op, call, p.delta);
  ReadProjections<Op>(p, call, projection, tokens);
  return p;
}

// The output, which now holds the pool.
Tensor UpdatedPool(const Call& call, const Tensor& past, size_t output, const Shape& shape,
                   const char* layout) {
  past.RequireShape(shape, layout);
  const Tensor present = call.StateOutput(output, shape, past);
  call.Carry(past, present);
  return present;
}

void RequireLogged(const LoggedParams& p) {
  const DeltaParams& d = p.mixer.delta;
  for (int64_t i = 0; i < d.batch.requests; ++i) {
    const Request r = d.batch[i];
    Require(i >= p.short_requests || r.rows <= p.short_length, "one of the short_requests has ",
            r.rows, " tokens");
    const int past = p.log.past_lengths[i];
    for (int head = 0; r.length && head < d.heads.value_heads; ++head) {
      const float start = p.log.Of(d.heads, r.slot, head)[kLogStart];
      Require(past >= 0 && LogTurn::Count(start, past) <= kLogCapacity,
              "past_lengths must lie within each request's log, but ", past,
              " is not in one that starts at ", start);
    }
  }
}

void BindStates(MixerParams& p, const Call& call, const Tensor& past_conv,
                const Tensor& past_recurrent) {
  const Batch& batch = p.delta.batch;
  const Shape conv_shape{batch.state_rows, p.conv.channels, p.conv.state_length};
  const Shape shape = StateShape(p.delta.heads, batch.state_rows, p.delta.state_key_major);
  past_conv.RequireShape(conv_shape, "[N, C, L]");
  past_recurrent.RequireShape(shape,
                              p.delta.state_key_major ? "[N, Hv, Dk, Dv]" : "[N, Hv, Dv, Dk]");
  const Tensor conv = call.StateOutput(Op::kPresentConv, conv_shape, past_conv);
  const Tensor recurrent = call.StateOutput(Op::kPresentRecurrent, shape, past_recurrent);
  p.delta.state_type = past_recurrent ? past_recurrent.Type()
                       : recurrent    ? recurrent.Type()
                                      : DType::kFloat32;
  p.conv.past = past_conv.data;
  p.conv.present = conv.data;
  p.delta.past = past_recurrent.data;
  p.delta.present = recurrent.data;
  if (!call.Input(Op::kStateSlots)) return;
  call.Carry(past_conv, conv);
  call.Carry(past_recurrent, recurrent);
  if (conv) p.conv.past = conv.data;
  if (recurrent) p.delta.past = recurrent.data;
}

void BindUpdates(MixerParams& p, const Op& op, const Call& call) {
  const Batch& batch = p.delta.batch;
  const Tensor counts = call.Input(op.kCaptureCount);
  Require(!counts || op.state_update_capacity,
          "capture_count needs a positive state_update_capacity");
  p.conv.capture = p.delta.capture = MakeCapture(op.state_update_capacity, counts, batch);
  const int capacity = p.conv.capture.capacity;
  const CapsuleLayout capsule(p.delta.heads, capacity, false);
  const Tensor conv = call.Output(op.kConvUpdate, {batch.requests, capacity, p.conv.channels});
  const Tensor recurrent = call.Output(op.kRecurrentUpdate, {batch.requests, capsule.size});
  if (conv.Count()) p.conv.update = conv.data;
  if (recurrent.Count()) p.delta.update = recurrent.As<float>();
}

}  // namespace

void Compute(const Op& op, const Call& call) {
  const Tensor projection = call.Input(op.kProjection);
  const Tensor past_conv = call.Input(op.kPastConv), past_recurrent = call.Input(op.kPastRecurrent);
  projection.RequireRank(2, 3, "[B, S, width] or [tokens, width]");
  const Shape tokens(projection.shape.begin(), projection.shape.end() - 1);

  MixerParams p =
      ReadLayer(op, call, projection, tokens, ReadBatch(call, tokens, past_conv, past_recurrent));
  p.delta.state_key_major = op.state_layout == "kv";
  SetStateLength(p.conv, op.conv_state_length, "conv_state_length");
  BindUpdates(p, op, call);
  BindStates(p, call, past_conv, past_recurrent);
  p.norm.output = call.Output(op.kOutput, Extend(tokens, {p.delta.heads.ValueWidth()})).data;
  if (p.delta.batch.requests) call.Run(p);
}

void Compute(const Logged& op, const Call& call) {
  const Tensor projection = call.Input(op.kProjection), ring = call.Input(op.kPastConv);
  const Tensor pasts = call.Input(op.kPastLengths), shorts = call.Input(op.kShortRequests);
  projection.RequireRank(2, 2, "[tokens, width]");
  ring.RequireRank(3, 3, "[N, R, C]");
  const int64_t tokens = projection.shape[0], rows = ring.shape[0];
  Batch batch = call.RaggedBatch(call.Input(op.kCuSeqlens), tokens, call.Input(op.kMaxLength));
  call.AddSlots(batch, call.Input(op.kStateSlots), rows);
  pasts.RequireShape({batch.requests}, "[B]");
  shorts.RequireShape({2}, "[2]");

  LoggedParams p{ReadLayer(op, call, projection, {tokens}, batch), {}, 0, 0};
  if (shorts) p.short_requests = shorts.As<int32_t>()[0], p.short_length = shorts.As<int32_t>()[1];
  Require(0 <= p.short_requests && p.short_requests <= batch.requests && 0 <= p.short_length &&
              p.short_length <= kMaxCapture,
          "short_requests must be a count of at most B = ", batch.requests,
          " and a length of at most 8");
  const ConvParams& conv = p.mixer.conv;
  DeltaParams& d = p.mixer.delta;
  p.log.past_lengths = pasts.As<int32_t>();
  p.log.ring = UpdatedPool(call, ring, op.kPresentConv, {rows, RingRows(conv.width), conv.channels},
                           "[N, R, C]")
                   .data;
  d.state_type = DType::kFloat32;
  d.past = d.present = UpdatedPool(call, call.Input(op.kPastRecurrent), op.kPresentRecurrent,
                                   StateShape(d.heads, rows, false), "[N, Hv, Dv, Dk]")
                           .data;
  p.log.data =
      UpdatedPool(call, call.Input(op.kPastLog), op.kPresentLog,
                  {rows, d.heads.value_heads, p.log.Size(d.heads)}, "[N, Hv, 32 + 8 * (Dk + Dv)]")
          .As<float>();
  p.mixer.norm.output = call.Output(op.kOutput, {tokens, d.heads.ValueWidth()}).data;
  if (call.OnHost()) RequireLogged(p);
  if (batch.requests) call.Run(p);
}

}  // namespace ortgdn
