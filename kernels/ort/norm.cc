#include "ort/ops.h"

namespace ortgdn {

void Compute(const schema::GatedRMSNorm& op, const Call& call) {
  const Tensor x = call.Input(op.kX), scale = call.Input(op.kScale), gate = call.Input(op.kGate);
  Require(scale.Count() > 0, "scale must be [C] with C positive, not ", scale.shape);
  Require(x.Rank() > 0 && x.shape.back() % scale.Count() == 0,
          "X must be [..., H * C] with C = ", scale.Count(), " from scale, not ", x.shape);
  gate.RequireShape(x.shape, "the shape of X");

  NormParams p{};
  p.type = x.Type();
  p.size = Extent(scale.Count(), "the length of scale");
  p.heads = x.shape.back() / p.size;
  p.tokens = Product(x.shape, 0, x.Rank() - 1);
  p.input = x.data;
  p.gate = gate.Columns(0, x.shape.back());
  p.weight = scale.data;
  p.output = call.Output(op.kY, x.shape).data;
  p.epsilon = op.epsilon;
  p.sigmoid = op.activation == "sigmoid";
  if (x.Count()) call.Run(p);
}

}  // namespace ortgdn
