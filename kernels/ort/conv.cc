#include "ort/ops.h"

namespace ortgdn {
namespace {

using Uniform = schema::CausalConvWithState;

bool UsesExtendedAttributes(const Uniform& op) {
  return op.input_channels || op.input_channel_offset || op.state_length ||
         op.state_channels_last != -1 || op.state_update_capacity;
}

// The input's channel axes, narrowed to the selected channels.
Shape ChannelAxes(const Uniform& op, const Tensor& input) {
  if (!op.channels_last) {
    input.RequireRank(3, 3, "[B, C, S]");
    return {input.shape[1]};
  }
  input.RequireRank(3, INT32_MAX, "[B, S, C...]");
  if (!UsesExtendedAttributes(op)) return Shape(input.shape.begin() + 2, input.shape.end());
  input.RequireRank(3, 3, "[B, S, width] with the extended attributes");
  const int64_t channels = op.input_channels ? op.input_channels : input.shape[2];
  Require(op.input_channel_offset + channels <= input.shape[2], "input_channel_offset ",
          op.input_channel_offset, " and input_channels ", channels, " do not fit input, which is ",
          input.shape);
  return {channels};
}

// Both ops give their output, state and update in this order.
void Launch(ConvParams& p, const Call& call, const Shape& output, const Shape& state,
            const Tensor& past) {
  p.output = call.Output(Uniform::kOutput, output).data;
  p.present = call.StateOutput(Uniform::kPresentState, state, past).data;
  const Tensor update =
      call.Output(Uniform::kStateUpdate, {p.batch.requests, p.capture.capacity, p.channels});
  if (update.Count()) p.update = update.data;
  if (p.batch.requests && p.channels) call.Run(p);
}

}  // namespace

ConvParams ConvFilter(const Tensor& weight, const Tensor& bias, int64_t channels,
                      int64_t dilation) {
  Require(weight.Rank() == 3 && weight.shape[2] > 0, weight.name, " must be [C, 1, K], not ",
          weight.shape);
  weight.RequireShape({channels, 1, weight.shape[2]}, "[C, 1, K]");
  bias.RequireShape({channels}, "[C]");
  ConvParams p{};
  p.type = weight.Type();
  p.channels = Extent(channels, "the channel count");
  p.width = Extent(weight.shape[2], "the kernel width");
  p.dilation = static_cast<int>(dilation);
  p.state_length = Extent((p.width - 1) * dilation, "(K - 1) * dilation");
  p.weight = weight.data;
  p.bias = bias.data;
  return p;
}

void SetStateLength(ConvParams& conv, int64_t length, const char* name) {
  if (!length) return;
  Require(length >= conv.state_length, name, " must cover the kernel's reach of ",
          conv.state_length, ", not ", length);
  conv.state_length = Extent(length, name);
}

void Compute(const Uniform& op, const Call& call) {
  Require(!UsesExtendedAttributes(op) || (op.channels_last && !op.state_window),
          "input_channels, input_channel_offset, state_length, state_channels_last and "
          "state_update_capacity need channels_last = 1 and state_window = 0");
  const Tensor input = call.Input(op.kInput), past = call.Input(op.kPastState);
  const Shape channel_axes = ChannelAxes(op, input);
  const int64_t requests = input.shape[0], rows = input.shape[op.channels_last ? 1 : 2];

  ConvParams p =
      ConvFilter(call.Input(op.kWeight), call.Input(op.kBias), Product(channel_axes), op.dilation);
  SetStateLength(p, op.state_length, "state_length");
  p.batch = call.UniformBatch(requests, rows);
  p.silu = op.activation != "none";
  p.channels_first = !op.channels_last;
  p.input =
      input.Columns(op.input_channel_offset, op.channels_last ? Product(input.shape, 2) : rows);
  p.state_channels_last = op.state_channels_last < 0 ? op.channels_last : op.state_channels_last;
  p.window = static_cast<int>(op.state_window);
  p.capture.capacity = static_cast<int>(op.state_update_capacity);

  Shape state = p.state_channels_last ? Extend({requests, p.state_length}, channel_axes)
                                      : Shape{requests, p.channels, p.state_length};
  const int64_t slot_size = Product(state);
  if (p.window) state.insert(state.begin(), p.window);
  past.RequireShape(state, p.state_channels_last ? "[(W,) B, L, C...]" : "[(W,) B, C, L]");
  p.past = past.Columns(p.window ? (p.window - 1) * slot_size : 0, 0).data;

  const Shape output = op.channels_last ? Extend({requests, rows}, channel_axes) : input.shape;
  Launch(p, call, output, state, past);
}

void Compute(const schema::VarlenCausalConvWithState& op, const Call& call) {
  const Tensor input = call.Input(op.kInput), past = call.Input(op.kInitialState);
  const Tensor counts = call.Input(op.kCaptureCount);
  input.RequireRank(2, 2, "[tokens, C]");
  counts.RequireIf(op.state_update_capacity > 0, "state_update_capacity is positive");

  ConvParams p =
      ConvFilter(call.Input(op.kWeight), call.Input(op.kBias), input.shape[1], op.dilation);
  p.batch = call.RaggedBatch(call.Input(op.kCumulativeSequenceLength), input.shape[0]);
  p.silu = op.activation != "none";
  p.input = input.Columns(0, p.channels);
  p.capture = MakeCapture(op.state_update_capacity, counts, p.batch);

  const Shape state{p.batch.requests, p.channels, p.state_length};
  past.RequireShape(state, "[B, C, L]");
  p.past = past.data;
  Launch(p, call, input.shape, state, past);
}

}  // namespace ortgdn
