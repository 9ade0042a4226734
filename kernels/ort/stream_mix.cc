#include "params/stream_mix.h"

#include "ort/ops.h"
#include "ort/weights.h"

namespace ortgdn {
namespace {

using Op = schema::StreamMix;

void ReadMatrices(const Call& call, StreamMixParams& p) {
  p.down = MatrixInputs(call, Op::kDown).Read(p.Width(), p.type);
  p.up = MatrixInputs(call, Op::kUp).Read(p.down.rows, p.type);
  Require(p.up.rows == p.Width(), "up must have ", p.Width(), " rows, not ", p.up.rows);
  if (const MatrixInputs inject(call, Op::kInject); inject) {
    p.inject = inject.Read(p.Width(), p.type);
    Require(p.inject.rows == p.count, "inject must have ", p.count, " rows, not ", p.inject.rows);
  }
}

}  // namespace

void Compute(const Op& op, const Call& call) {
  const Tensor streams = call.Input(op.kStreams), gain = call.Input(op.kGain);
  const Tensor block_output = call.Input(op.kBlockOutput), block_gate = call.Input(op.kBlockGate);
  const int width = ColumnCount(streams);
  Require(width % op.num_branches == 0,
          "streams must be [tokens..., C * H] with C = ", op.num_branches, ", not ", streams.shape);
  Require(op.gate_div != 0, "gate_div must not be zero");

  StreamMixParams p{};
  p.type = streams.Type(), p.tokens = TokenCount(streams);
  p.count = op.num_branches, p.size = width / p.count;
  const auto rows_of = [&](int64_t columns) {
    Shape shape = streams.shape;
    shape.back() = columns;
    return shape;
  };
  block_gate.RequireIf(static_cast<bool>(block_output), "block_output is given");
  block_output.RequireShape(rows_of(p.size), "[tokens..., H]");
  block_gate.RequireShape(rows_of(p.count), "[tokens..., C]");
  p.streams = streams.data, p.gain = ReadNorm(gain, op.epsilon, streams).gain;
  p.block_output = block_output.data, p.block_gate = block_gate.data;
  ReadMatrices(call, p);

  const Tensor output = call.Output(op.kOutput, rows_of(p.size));
  const Tensor streams_out = call.Output(op.kStreamsOut, streams.shape);
  const Tensor post_gate = call.Output(op.kPostGate, rows_of(p.count));
  post_gate.RequireIf(p.inject.rows, "inject is given");
  p.output = output.data, p.streams_out = streams_out.data, p.post_gate = post_gate.data;

  p.epsilon = op.epsilon, p.silu_alpha = op.silu_alpha, p.reduction_scale = op.reduction_scale;
  p.gate_div = op.gate_div, p.gate_mul = op.gate_mul;
  ReadOptions(p, op, call, op.kDown);
  if (p.tokens) call.Run(p);
}

}  // namespace ortgdn
