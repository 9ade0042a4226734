// What the projection kernels are given.
#pragma once

#include "params.h"

namespace ortgdn {

// What shares a scale in a matrix of FP8 (e4m3) codes. Any other matrix has kNone.
enum class Fp8Scales { kNone, kTensor, kRow, kTile };
inline constexpr int kFp8Tile = 128;

// Weights with one row for each output channel, read in place. Dense, or in MatMulNBits' layout:
// a weight is (code - zero point) * scale, with one scale and one zero point for each block of a
// row. Two 4-bit codes or zero points share a byte, the earlier one in its low half.
//
// Or in FP8, where a weight is code * scale. That has 8 `bits` too, so a reader of integers must
// ask IsInteger. Its scales are floats, and `tile_rows` rows share each row of them.
struct WeightMatrix {
  int rows = 0, columns = 0;
  // How many stored rows lie from one of these rows to the next: 2 where gate and up alternate.
  int row_step = 1;
  int bits = 0;        // 4 or 8; 0 if dense
  int block_size = 0;  // 32, 64 or 128, or all in FP8; it divides `columns`. 0 if dense
  // Of dense weights, or of the scales. But for FP8, it is the activations' type unless that is
  // float.
  DType type = DType::kFloat32;
  const void* data = nullptr;
  const void* scales = nullptr;
  const uint8_t* zero_points = nullptr;  // null: all are 1 << (bits - 1)
  Fp8Scales fp8 = Fp8Scales::kNone;
  int tile_rows = 1;
  int tile_offset = 0;  // the rows of the first tile that a slice has left out

  ORTGDN_ANYWHERE bool IsFp8() const { return fp8 != Fp8Scales::kNone; }
  ORTGDN_ANYWHERE bool IsInteger() const { return bits && !IsFp8(); }
  ORTGDN_ANYWHERE int Blocks() const { return bits ? columns / block_size : 0; }
  // The sizes of one stored row.
  ORTGDN_ANYWHERE int64_t DataBytes() const {
    return bits ? int64_t{columns} * bits / 8 : columns * SizeOf(type);
  }
  ORTGDN_ANYWHERE int64_t ScaleBytes() const { return Blocks() * SizeOf(type); }
  ORTGDN_ANYWHERE int64_t ZeroPointBytes() const { return (Blocks() * bits + 7) / 8; }

  ORTGDN_ANYWHERE const void* Data(int64_t row) const {
    return static_cast<const char*>(data) + row * row_step * DataBytes();
  }
  ORTGDN_ANYWHERE const void* Scales(int64_t row) const {
    return static_cast<const char*>(scales) + row * row_step * ScaleBytes();
  }
  // In place of Scales.
  ORTGDN_ANYWHERE const float* TileScales(int row) const {
    return static_cast<const float*>(Scales((tile_offset + row) / tile_rows));
  }
  ORTGDN_ANYWHERE float Fp8Scale(int row, int column) const {
    return TileScales(row)[fp8 == Fp8Scales::kTile ? column / kFp8Tile : 0];
  }
  ORTGDN_ANYWHERE const uint8_t* ZeroPoints(int64_t row) const {
    return zero_points ? zero_points + row * row_step * ZeroPointBytes() : nullptr;
  }
  // The `count` rows from `first` on, taking each `step`th, which needs tiles of one row.
  ORTGDN_ANYWHERE WeightMatrix Slice(int64_t first, int count, int step = 1) const {
    WeightMatrix part = *this;
    part.rows = count, part.row_step = row_step * step;
    part.data = Data(first), part.scales = Scales(first), part.zero_points = ZeroPoints(first);
    if (tile_rows > 1) {
      part.scales = TileScales(first), part.tile_offset = (tile_offset + first) % tile_rows;
    }
    return part;
  }
};

// x * gain / sqrt(mean(x^2) + epsilon) along each token's row.
struct InputNorm {
  const void* gain = nullptr;         // [columns]; null for no norm
  DType gain_type = DType::kFloat32;  // float, or the activations' type
  float epsilon = 0;
};

// The liberties that an op's products may take.
struct ProductOptions {
  // Whether the input of a quantised matrix may be rounded to 8 bits (accuracy_level 4).
  bool int8_activations;
  // Whether that of a dense bfloat16 matrix may be rounded to bfloat16 (accuracy_level 3).
  bool bfloat16_activations;
  // Whether that of an FP8 matrix may be rounded to FP8.
  bool fp8_activations;
  // Whether the gain and the matrices are constants, which no earlier kernel writes.
  bool constant_weights;
};

inline constexpr int kMaxMatrices = 4;

// Sums are kept in float. What lies between the stages may be rounded to `type`, or not.
struct ProjectionParams : ProductOptions {
  DType type;  // of the activations: input, residual and outputs
  int tokens;  // at least 1
  int columns;
  const void* input;  // [tokens, columns]
  InputNorm norm;

  // Each has at least one row. Dense and quantised ones may be mixed, but the quantised ones agree
  // in bits, block size and `fp8`.
  int count;
  WeightMatrix matrices[kMaxMatrices];
  void* outputs[kMaxMatrices];  // [tokens, matrices[i].rows]; they overlap no input

  // outputs[0] is SiLU(product 0) * product 1, of two matrices of one size and form.
  bool swiglu;
  const void* residual;  // added to outputs[0], with one matrix; or null
};

namespace cpu {
void Run(const ProjectionParams& params, const Pool& pool);
}  // namespace cpu

namespace cuda {
void Run(const ProjectionParams& params, const Queue& queue);
}  // namespace cuda

}  // namespace ortgdn
