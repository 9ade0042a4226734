#include "params/experts.h"

#include "ort/ops.h"
#include "ort/weights.h"

namespace ortgdn {
namespace {

using Op = schema::Experts;

void ReadRouted(const Call& call, Fp8Scales fp8, ExpertsParams& p) {
  const MatrixInputs gate_up(call, Op::kGateUp, fp8), down(call, Op::kDown, fp8);
  std::tie(p.routed.gate, p.routed.up) = gate_up.ReadAlternating(p.hidden, p.type);
  const Shape& shape = gate_up.weight.shape;
  Require(shape[0] == p.experts, "gate_up must be [E, 2 * I, ...] with E = ", p.experts,
          " from router, not ", shape);
  p.routed.down = down.Read(static_cast<int>(shape[1] / 2), p.type, 2);
  Require(down.weight.shape[0] == p.experts && down.weight.shape[1] == p.hidden,
          "down must be [E, H, ...] = [", p.experts, ", ", p.hidden, ", ...], not ",
          down.weight.shape);
  Require(SameForm(p.routed.gate, p.routed.down), "down must have the form of gate_up");
}

void ReadShared(const Call& call, Fp8Scales fp8, ExpertsParams& p) {
  const MatrixInputs router(call, Op::kSharedRouter, fp8), down(call, Op::kSharedDown, fp8);
  const MatrixInputs gate(call, Op::kSharedGate, fp8), up(call, Op::kSharedUp, fp8);
  if (!router && !down && !gate && !up) return;
  p.shared_gate = router.Read(p.hidden, p.type);
  Require(p.shared_gate.rows == 1, "shared_router must be one row, not ", router.weight.shape);
  std::tie(p.shared.gate, p.shared.up) = ReadGateAndUp(gate, up, p.hidden, p.type);
  p.shared.down = down.Read(p.shared.gate.rows, p.type);
  Require(p.shared.down.rows == p.hidden, "shared_down must be H = ", p.hidden, " rows, not ",
          down.weight.shape);
}

}  // namespace

void Compute(const Op& op, const Call& call) {
  const Tensor input = call.Input(op.kInput), residual = call.Input(op.kResidual);
  auto p = ReadActivations<ExpertsParams>(op, call, input, op.kRouter);
  p.hidden = ColumnCount(input);
  residual.RequireShape(input.shape, "the shape of input");
  p.residual = residual.data;

  const Fp8Scales fp8 = Fp8ScalesOf(op.fp8_scales);
  p.router = MatrixInputs(call, op.kRouter, fp8).Read(p.hidden, p.type);
  p.experts = p.router.rows;
  Require(p.experts <= kMaxExperts, "router must be at most ", kMaxExperts, " rows, not ",
          p.experts);
  Require(op.k <= p.experts, "k must be at most the ", p.experts, " experts, not ", op.k);
  p.active = static_cast<int>(op.k);
  p.renormalize = op.normalize_routing_weights;
  Extent(int64_t{p.tokens} * (p.active + 1), "the token count times k + 1");
  ReadRouted(call, fp8, p);
  ReadShared(call, fp8, p);

  p.output = call.Output(op.kOutput, input.shape).data;
  if (p.tokens) call.Run(p);
}

}  // namespace ortgdn
