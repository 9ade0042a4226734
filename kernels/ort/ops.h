// Each op's Compute, which op_table.h declares, validates its tensors, allocates its outputs and
// runs the provider's kernel. These are the steps that several share.
#pragma once

#include "op_table.h"
#include "ort/call.h"
#include "params/delta.h"

namespace ortgdn {

// The filter's part of a conv's parameters, with the shortest state that it needs.
ConvParams ConvFilter(const Tensor& weight, const Tensor& bias, int64_t channels, int64_t dilation);
// Lengthens the state to what the attribute `name` asks for, if not 0.
void SetStateLength(ConvParams& conv, int64_t length, const char* name);

Heads MakeHeads(int64_t key_heads, int64_t value_heads, int64_t key_size, int64_t value_size);
Capture MakeCapture(int64_t capacity, const Tensor& counts, const Batch& batch);
Shape StateShape(const Heads& heads, int64_t rows, bool key_major);
float OutputScale(float attribute, const Heads& heads);

}  // namespace ortgdn
