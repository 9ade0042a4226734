// The inputs that the ops with products share: activations, norm and matrices.
#pragma once

#include "ort/call.h"
#include "params/projection.h"

namespace ortgdn {

// The accuracy_levels at which activations may be rounded.
inline constexpr int kBFloat16Accuracy = 3, kInt8Accuracy = 4;

// The rows and columns of activations [tokens..., K].
int TokenCount(const Tensor& input);
int ColumnCount(const Tensor& input);

InputNorm ReadNorm(const Tensor& gain, float epsilon, const Tensor& input);

// All but fp8_activations. The inputs from the index `first_matrix` on are those of matrices.
template <typename Op>
void ReadOptions(ProductOptions& options, const Op& op, const Call& call, size_t first_matrix) {
  options.int8_activations = op.accuracy_level == kInt8Accuracy;
  options.bfloat16_activations = op.accuracy_level == kBFloat16Accuracy;
  const auto varies = [&](size_t i) { return !op.constant_inputs[i] && call.Input(i); };
  options.constant_weights = !varies(Op::kGain);
  for (size_t i = first_matrix, count = call.InputCount(); i < count; ++i) {
    if (varies(i)) options.constant_weights = false;
  }
}

// Fills in what Projection's and Experts' parameters say alike of their input and its rounding.
template <typename Params, typename Op>
Params ReadActivations(const Op& op, const Call& call, const Tensor& input, size_t first_matrix) {
  Params p{};
  p.type = input.Type();
  p.tokens = TokenCount(input);
  p.input = input.data;
  p.norm = ReadNorm(call.Input(op.kGain), op.epsilon, input);
  ReadOptions(p, op, call, first_matrix);
  p.fp8_activations = op.fp8_activations;
  return p;
}

// From the attribute fp8_scales.
Fp8Scales Fp8ScalesOf(const std::string& name);

// The three inputs of a matrix, from the index `first` on.
struct MatrixInputs {
  Tensor weight, scales, zero_points;
  Fp8Scales fp8;  // the node's

  MatrixInputs(const Call& call, size_t first, Fp8Scales fp8 = Fp8Scales::kNone);
  explicit operator bool() const { return static_cast<bool>(weight); }
  // The first `row_axes` axes of `weight` count its rows.
  WeightMatrix Read(int columns, DType activations, int row_axes = 1) const;
  // The even and the odd rows of [E, 2 * I, ...].
  std::pair<WeightMatrix, WeightMatrix> ReadAlternating(int columns, DType activations) const;
};

// The two matrices of a SwiGLU. Without `up`, they are the halves of `gate`.
std::pair<WeightMatrix, WeightMatrix> ReadGateAndUp(const MatrixInputs& gate,
                                                    const MatrixInputs& up, int columns,
                                                    DType activations);

// Whether two matrices are stored alike, whatever their sizes.
bool SameForm(const WeightMatrix& a, const WeightMatrix& b);

}  // namespace ortgdn
