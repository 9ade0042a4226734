// Products of activations with weights, shared out over the threads in tiles.
#pragma once

#include "cpu/activations.h"

namespace ortgdn::cpu {

struct Product {
  const Activations* input;  // prepared, and serving these weights
  WeightMatrix weights;
  WeightMatrix up;  // if it has rows, the result is SiLU(weights x) * (up x)
  Source residual;  // added, unless null
  Target output;
};

// y[token][i] = x[token] . weights[first + i], on this thread.
void MultiplyRows(const WeightMatrix& weights, int first, int count, const Operand& x,
                  FloatRows<float> y);

void Multiply(const std::vector<Product>& products, const Pool& pool);

// How many tokens an op takes through all its stages at once. It bounds the working memory.
inline constexpr int kRoundTokens = 1024;

// A tile is a multiple of kRowTile rows by some tokens, and has at most this many results.
inline constexpr int kTileFloats = 8192;

}  // namespace ortgdn::cpu
