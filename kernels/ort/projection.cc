#include "ort/ops.h"
#include "ort/weights.h"

namespace ortgdn {
namespace {

using Op = schema::Projection;

void ReadMatrices(const Call& call, Fp8Scales fp8, ProjectionParams& p) {
  std::vector<MatrixInputs> inputs;
  for (int i = 0; i < kMaxMatrices; ++i) {
    inputs.emplace_back(call, Op::kWeight0 + 3 * i, fp8);
    if (!inputs[i]) continue;
    Require(p.count == i, inputs[i].weight.name, " must follow the matrix before it");
    ++p.count;
  }
  if (p.swiglu) {
    Require(p.count <= 2, "activation swiglu takes one or two matrices, not ", p.count);
    std::tie(p.matrices[0], p.matrices[1]) = ReadGateAndUp(inputs[0], inputs[1], p.columns, p.type);
    p.count = 2;
    return;
  }
  const WeightMatrix* quantised = nullptr;
  for (int i = 0; i < p.count; ++i) {
    const WeightMatrix& m = p.matrices[i] = inputs[i].Read(p.columns, p.type);
    if (!m.bits) continue;
    Require(!quantised || (m.bits == quantised->bits && m.block_size == quantised->block_size),
            inputs[i].weight.name, " must have the bits and block size of the matrices before it");
    quantised = &m;
  }
}

}  // namespace

void Compute(const Op& op, const Call& call) {
  const Tensor input = call.Input(op.kInput), residual = call.Input(op.kResidual);
  auto p = ReadActivations<ProjectionParams>(op, call, input, op.kWeight0);
  p.columns = ColumnCount(input);
  p.swiglu = op.activation == "swiglu";
  ReadMatrices(call, Fp8ScalesOf(op.fp8_scales), p);

  Shape shape = input.shape;
  shape.back() = p.matrices[0].rows;
  Require(!residual || p.count == 1, "residual goes with one matrix and no activation");
  residual.RequireShape(shape, "the shape of output_0");
  p.residual = residual.data;

  const size_t outputs = p.swiglu ? 1 : p.count;
  Require(call.OutputCount() == outputs, "the node must have ", outputs, " outputs, not ",
          call.OutputCount());
  for (size_t i = 0; i < outputs; ++i) {
    shape.back() = p.matrices[i].rows;
    const Tensor output = call.Output(i, shape);
    Require(static_cast<bool>(output), output.name, " must have a name");
    p.outputs[i] = output.data;
  }
  if (p.tokens) call.Run(p);
}

}  // namespace ortgdn
