#include "ort/ops.h"

namespace ortgdn {
namespace {

using Op = schema::StateCommit;

struct LayerInputs {
  Tensor conv, recurrent, conv_update, capsule;

  LayerInputs(const Call& call, size_t layer)
      : conv(call.Input(Op::kLayers + 4 * layer)),
        recurrent(call.Input(Op::kLayers + 4 * layer + 1)),
        conv_update(call.Input(Op::kLayers + 4 * layer + 2)),
        capsule(call.Input(Op::kLayers + 4 * layer + 3)) {
    for (const Tensor* tensor : {&conv, &recurrent, &conv_update, &capsule}) {
      Require(static_cast<bool>(*tensor), tensor->name, " must be given");
    }
  }
};

// The sizes and types, which the first layer sets for all.
CommitParams ReadGeometry(const Op& op, const LayerInputs& first) {
  first.conv.RequireRank(3, 3, "a conv state [N, C, L]");
  first.recurrent.RequireRank(4, 4, "a recurrent state of rank 4");
  first.conv_update.RequireRank(3, 3, "a conv update [B, capacity, C]");
  first.capsule.RequireRank(2, 2, "a capsule of rank 2");
  const int64_t capacity = first.conv_update.shape[1];
  Require(1 <= capacity && capacity <= kMaxCapture, first.conv_update.name,
          " must be [B, capacity, C] with a capacity from 1 to 8, not ", first.conv_update.shape);

  CommitParams p{};
  p.capacity = static_cast<int>(capacity);
  p.state_key_major = op.state_layout == "kv";
  p.channels = Extent(first.conv.shape[1], "the channel count");
  p.conv_length = Extent(first.conv.shape[2], "the conv state's length");
  p.conv_type = first.conv.Type();
  p.state_type = first.recurrent.Type();
  const Shape& state = first.recurrent.shape;
  Heads heads =
      MakeHeads(1, state[1], state[p.state_key_major ? 2 : 3], state[p.state_key_major ? 3 : 2]);
  const int64_t keys = first.capsule.shape[1] / capacity - heads.value_heads - heads.ValueWidth();
  Require(keys >= heads.key_size, first.capsule.name,
          " must be [B, capacity * (Hv + Hk * Dk + Hv * Dv)], not ", first.capsule.shape);
  p.heads = MakeHeads(keys / heads.key_size, heads.value_heads, heads.key_size, heads.value_size);
  return p;
}

void RequireLayer(const CommitParams& p, const LayerInputs& layer) {
  const int64_t requests = p.batch.requests, rows = p.batch.state_rows;
  layer.conv.RequireShape({rows, p.channels, p.conv_length}, "a conv state [N, C, L]");
  layer.recurrent.RequireShape(StateShape(p.heads, rows, p.state_key_major), "a recurrent state");
  layer.conv_update.RequireShape({requests, p.capacity, p.channels},
                                 "a conv update [B, capacity, C]");
  layer.capsule.RequireShape({requests, CapsuleLayout(p.heads, p.capacity, false).size},
                             "a capsule [B, capacity * (Hv + Hk * Dk + Hv * Dv)]");
  for (const Tensor* tensor : {&layer.conv, &layer.conv_update}) {
    Require(tensor->Type() == p.conv_type, tensor->name, " must have the type of layers[0]");
  }
  Require(layer.recurrent.Type() == p.state_type, layer.recurrent.name,
          " must have the type of layers[1]");
  Require(layer.capsule.element == abi::kFloat, layer.capsule.name, " must be float");
}

}  // namespace

void Compute(const Op& op, const Call& call) {
  const size_t tensors = call.InputCount() - op.kLayers, count = tensors / 4;
  Require(count > 0 && tensors % 4 == 0, "layers must be four tensors a layer, not ", tensors);
  Require(call.OutputCount() == 2 * count, "states must be two tensors a layer, ", 2 * count,
          ", not ", call.OutputCount());
  std::vector<LayerInputs> inputs;
  for (size_t i = 0; i < count; ++i) inputs.emplace_back(call, i);

  CommitParams p = ReadGeometry(op, inputs[0]);
  const Tensor accepted = call.Input(op.kAccepted), slots = call.Input(op.kStateSlots);
  p.accepted = accepted.As<int32_t>();
  p.batch = call.CommitBatch(accepted, p.capacity, slots, inputs[0].conv.shape[0]);
  for (const LayerInputs& layer : inputs) RequireLayer(p, layer);

  std::vector<CommitLayer> layers;
  for (const LayerInputs& in : inputs) {
    const Tensor conv = call.StateOutput(2 * layers.size(), in.conv.shape, in.conv);
    const Tensor state = call.StateOutput(2 * layers.size() + 1, in.recurrent.shape, in.recurrent);
    if (slots) {
      call.Carry(in.conv, conv);
      call.Carry(in.recurrent, state);
    }
    layers.push_back({slots ? conv.data : in.conv.data, conv.data,
                      slots ? state.data : in.recurrent.data, state.data, in.conv_update.data,
                      in.capsule.As<float>()});
  }
  p.layers = layers.data();
  p.layer_count = static_cast<int>(count);
  if (p.batch.requests) call.Run(p);
}

}  // namespace ortgdn
