#include "ort/weights.h"

namespace ortgdn {
namespace {

DType StoredType(const Tensor& tensor, DType activations) {
  Require(activations == DType::kFloat32 || tensor.Type() == activations, tensor.name,
          " must have the type of input, unless that is float");
  return tensor.Type();
}

void ReadBlocks(const MatrixInputs& in, WeightMatrix& m) {
  const int64_t row_bytes = in.weight.Count() / m.rows;
  Require(row_bytes == m.columns || 2 * row_bytes == m.columns, in.weight.name, " must be rows of ",
          m.columns, " codes of 4 or 8 bits, not ", in.weight.shape);
  m.bits = row_bytes == m.columns ? 8 : 4;
  for (const int size : {32, 64, 128}) {
    if (m.columns % size == 0 && in.scales.Count() == int64_t{m.rows} * (m.columns / size)) {
      m.block_size = size;
    }
  }
  Require(m.block_size, in.scales.name,
          " must be one scale for each whole block of 32, 64 or 128 in ", m.rows, " rows of ",
          m.columns, ", not ", in.scales.shape);
  Require(!in.zero_points || in.zero_points.Count() == m.rows * m.ZeroPointBytes(),
          in.zero_points.name, " must be ", m.rows, " rows of ", m.ZeroPointBytes(), " bytes, not ",
          in.zero_points.shape);
  m.scales = in.scales.data;
  m.zero_points = in.zero_points.As<uint8_t>();
}

}  // namespace

int ColumnCount(const Tensor& input) {
  Require(input.Rank() > 0 && input.shape.back() > 0,
          "input must be [tokens..., K] with K positive, not ", input.shape);
  return Extent(input.shape.back(), "the width of input");
}

int TokenCount(const Tensor& input) {
  return Extent(input.Count() / ColumnCount(input), "the token count");
}

InputNorm ReadNorm(const Tensor& gain, float epsilon, const Tensor& input) {
  if (!gain) return {};
  gain.RequireShape({input.shape.back()}, "[K]");
  Require(epsilon >= 0, "epsilon must not be negative");
  return {gain.data, gain.Type(), epsilon};
}

MatrixInputs::MatrixInputs(const Call& call, size_t first)
    : weight(call.Input(first)), scales(call.Input(first + 1)), zero_points(call.Input(first + 2)) {
  const bool quantised = weight.element == abi::kUint8;
  Require(static_cast<bool>(scales) == quantised, scales.name, " must be given exactly when ",
          weight.name, " is uint8");
  Require(quantised || !zero_points, zero_points.name, " must be absent unless ", weight.name,
          " is uint8");
}

WeightMatrix MatrixInputs::Read(int columns, DType activations, int row_axes) const {
  Require(static_cast<bool>(weight), weight.name, " must be given");
  Require(weight.Rank() > row_axes && weight.Count() > 0, weight.name, " must be ",
          row_axes == 1 ? "[N, ...]" : "[E, N, ...]", " and not empty, not ", weight.shape);
  WeightMatrix m;
  m.rows = Extent(Product(weight.shape, 0, row_axes), "the row count of a matrix");
  m.columns = columns;
  m.data = weight.data;
  m.type = StoredType(scales ? scales : weight, activations);
  if (scales) {
    ReadBlocks(*this, m);
  } else {
    const Shape rows(weight.shape.begin(), weight.shape.begin() + row_axes);
    weight.RequireShape(Extend(rows, {columns}), row_axes == 1 ? "[N, K]" : "[E, N, K]");
  }
  return m;
}

std::pair<WeightMatrix, WeightMatrix> ReadGateAndUp(const MatrixInputs& gate,
                                                    const MatrixInputs& up, int columns,
                                                    DType activations) {
  const WeightMatrix first = gate.Read(columns, activations);
  if (!up) {
    Require(first.rows % 2 == 0, gate.weight.name,
            " must be gate and up, an even number of rows, not ", gate.weight.shape);
    const int half = first.rows / 2;
    return {first.Slice(0, half), first.Slice(half, half)};
  }
  const WeightMatrix second = up.Read(columns, activations);
  Require(first.rows == second.rows && SameForm(first, second), up.weight.name,
          " must have the size and form of ", gate.weight.name);
  return {first, second};
}

bool SameForm(const WeightMatrix& a, const WeightMatrix& b) {
  return a.bits == b.bits && a.block_size == b.block_size && a.type == b.type &&
         !a.zero_points == !b.zero_points;
}

}  // namespace ortgdn
