// One weight, and one output, at a time.
#pragma once

#include "cuda/common/gates.cuh"
#include "cuda/projection/codes.cuh"
#include "cuda/projection/routes.h"

namespace ortgdn::cuda {

ORTGDN_DEVICE int Code(const void* codes, int bits, int i) {
  const uint8_t* bytes = static_cast<const uint8_t*>(codes);
  return bits == 8 ? bytes[i] : bytes[i / 2] >> i % 2 * 4 & 15;
}

ORTGDN_DEVICE int ZeroPoint(const WeightMatrix& w, int64_t row, int block) {
  return w.zero_points ? Code(w.ZeroPoints(row), w.bits, block) : 1 << (w.bits - 1);
}

ORTGDN_DEVICE int BlockOf(const WeightMatrix& w, int column) {
  return column >> (__ffs(w.block_size) - 1);
}

ORTGDN_DEVICE float DecodeFp8(uint8_t code) {
  using Format = Fp8Codes<DType::kFloat16>;
  return Decode(Format::Pair(code, 0x9180), DType::kFloat16) * (1 << Format::kExponent);
}

ORTGDN_DEVICE float Weight(const WeightMatrix& w, int64_t row, int column) {
  if (!w.bits) return Load(w.Data(row), w.type, column);
  if (w.IsFp8()) {
    return DecodeFp8(static_cast<const uint8_t*>(w.Data(row))[column]) * w.Fp8Scale(row, column);
  }
  const int block = BlockOf(w, column);
  return (Code(w.Data(row), w.bits, column) - ZeroPoint(w, row, block)) *
         Load(w.Scales(row), w.type, block);
}

ORTGDN_DEVICE float SwiGlu(float gate, float up) { return gate * Sigmoid(gate) * up; }

// A task's output is of the activations' type, or float.
template <DType T>
ORTGDN_DEVICE void StoreOutput(const MatrixTask& task, int64_t at, float value) {
  if (task.output_type == T) return Store(task.output, T, at, value);
  Store(task.output, DType::kFloat32, at, value);
}

}  // namespace ortgdn::cuda
