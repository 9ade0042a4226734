// The arithmetic under products with weights. simd/products/ implements it for each instruction
// set.
#pragma once

#include "cpu/matrix.h"
#include "params/projection.h"

namespace ortgdn::cpu {

// How the activations that enter a product are held.
enum class Form {
  kFloat,
  kBFloat16,
  kInt8,  // with a scale for each 32
  // Three planes of kInt8, each holding what those before it lost: as exact as a float.
  kInt24,
};

// Activations, cut into pieces of columns. A piece of every token precedes the next piece of any.
struct Operand {
  Form form;
  int bits;  // of the weights that integer forms are arranged for
  int tokens;
  char* data;
  int64_t piece_stride;  // in bytes
};

// One token's share of a piece. The last piece is padded with zeros.
struct Piece {
  int columns, bytes;
};

// The rows of a product's result have room for a multiple of this many floats.
inline constexpr int kRowTile = 32;

// How many bytes a product may read past a quantised row's scales or zero points, and past its
// codes unless the columns are a multiple of this.
inline constexpr int kOverrun = 512;

struct Products {
  bool has_bfloat16;  // whether Form::kBFloat16 exists
  // Up to this many tokens, weights are used as they stream by. More pay for packing them first.
  int most_streamed;

  Piece (*piece)(Form form);
  // Normalises one token's row into the first token of `to`.
  void (*prepare)(Source row, int columns, const InputNorm& norm, const Operand& to);
  // y[token][row] = x[token] . weights[row]. Integer forms go with quantised weights only.
  void (*multiply)(const WeightMatrix& weights, const Operand& x, FloatRows<float> y);
  // gates[i] = SiLU(gates[i]) * ups[i]. Without `ups`, gates and ups alternate in the input.
  void (*swiglu)(float* gates, const float* ups, int64_t count);
  // to = factor * x + addend, where the addend may be null or `to`.
  void (*scale_and_add)(float factor, Floats x, Source addend, Target to, int64_t rows,
                        int64_t columns);
};

// Those of the instruction set that Simd() uses.
const Products& SimdProducts();

}  // namespace ortgdn::cpu
