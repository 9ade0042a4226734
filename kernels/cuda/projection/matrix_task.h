// A matrix as the tensor-core kernels read it: in weight tiles of 16 rows, step by step along the
// columns.
#pragma once

#include <algorithm>
#include <numeric>

#include "cuda/common/launch.cuh"
#include "params/projection.h"

namespace ortgdn::cuda {

inline constexpr int kWeightTileRows = 16;
inline constexpr int kStepColumns = 256;

// The columns in which each row of a weight tile has one 128-byte line.
ORTGDN_ANYWHERE constexpr int LineColumns(int bits) { return 1024 / (bits ? bits : 16); }

// The bytes of a weight tile in shared memory (see weight_tile.cuh).
ORTGDN_ANYWHERE constexpr int WeightTilePitch(int bits, int columns) {
  return columns * (bits ? bits : 16) / 8 + 16;
}
ORTGDN_ANYWHERE constexpr int WeightTileBytes(int bits, bool zero_points, int columns) {
  return kWeightTileRows * (WeightTilePitch(bits, columns) + (zero_points ? 16 : 0)) +
         (bits ? 32 : 0);
}

// A weight tile has two halves of eight rows. They are consecutive rows of one matrix or, for
// SwiGLU, the same rows of the gate and the up matrix, so that one lane ends with both sums.
struct MatrixTask {
  struct Half {
    const char *data, *scales, *zero_points;
  } halves[2];
  int data_stride, scale_stride, zero_stride;  // bytes from row to row
  int bits;
  int shift;  // a block is 32 << shift columns
  bool swiglu;
  int rows;  // of the output
  void* output;
  DType output_type;
  // Its blocks in a launch, and how much each of them takes, in that kernel's own unit.
  int first_block, blocks, share;
  // As in WeightMatrix, and 0 unless the codes are FP8. `shift` is then 2 for tiles, or else 0.
  int fp8_tile_rows;

  // Whether a matrix can be read so, with activations of `type`.
  static bool Fits(const WeightMatrix& w, DType type) {
    // So no step of a row crosses an aligned 16 bytes that it does not fill.
    const auto piece = [](int64_t row_bytes) { return std::gcd<int64_t>(row_bytes, 16); };
    return type != DType::kFloat32 && w.columns > 0 && w.columns % kStepColumns == 0 &&
           w.columns <= 1 << 20 && (w.fp8 != Fp8Scales::kTile || !w.tile_offset) &&
           Aligned(w.data, 16) &&
           (!w.bits || (Aligned(w.scales, piece(w.ScaleBytes())) &&
                        Aligned(w.zero_points, piece(w.ZeroPointBytes()))));
  }

  // `up` is null without SwiGLU.
  static MatrixTask Of(const WeightMatrix& w, const WeightMatrix* up, void* output,
                       DType output_type) {
    const auto half = [](const WeightMatrix& m) {
      return Half{static_cast<const char*>(m.data), static_cast<const char*>(m.scales),
                  reinterpret_cast<const char*>(m.zero_points)};
    };
    const auto stride = [&](int64_t bytes) { return static_cast<int>(bytes * w.row_step); };
    return {{half(w), half(up ? *up : w)},
            stride(w.DataBytes()),
            stride(w.ScaleBytes()),
            stride(w.ZeroPointBytes()),
            w.bits,
            w.IsFp8() && w.fp8 != Fp8Scales::kTile ? 0 : w.block_size / 64,
            up != nullptr,
            w.rows,
            output,
            output_type,
            0,
            0,
            0,
            w.IsFp8() ? w.tile_rows : 0};
  }

  // The rows of the output that one weight tile gives.
  ORTGDN_ANYWHERE int WeightTileOutputs() const {
    return swiglu ? kWeightTileRows / 2 : kWeightTileRows;
  }
  ORTGDN_ANYWHERE int WeightTiles(int outputs) const {
    return ((outputs << swiglu) + kWeightTileRows - 1) / kWeightTileRows;
  }
  ORTGDN_ANYWHERE int BytesOfWeightTile() const {
    return WeightTileBytes(bits, halves[0].zero_points, kStepColumns);
  }

  // Its weights' bytes for each step of kStepColumns, near enough.
  int64_t StepBytes() const {
    return (int64_t{rows} << swiglu) * WeightTilePitch(bits, kStepColumns);
  }
};

// The tasks of one launch.
struct MatrixTasks {
  int count = 0;
  MatrixTask of[kMaxMatrices];

  void Add(const MatrixTask& task) { of[count++] = task; }
  MatrixTask* begin() { return of; }
  MatrixTask* end() { return of + count; }
  const MatrixTask* begin() const { return of; }
  const MatrixTask* end() const { return of + count; }
  const MatrixTask& Largest() const {
    return *std::max_element(begin(), end(), [](const MatrixTask& a, const MatrixTask& b) {
      return a.StepBytes() < b.StepBytes();
    });
  }
  // Divides about `blocks` blocks among the tasks in proportion to their bytes.
  void Divide(int blocks) {
    int64_t total = 0;
    for (const MatrixTask& task : *this) total += task.StepBytes();
    MatrixTask& largest = of[&Largest() - of];
    int left = blocks;
    for (MatrixTask& task : *this) {
      task.blocks = (task.StepBytes() * blocks + total - 1) / total;
      if (&task != &largest) left -= task.blocks;
    }
    largest.blocks = std::max(left, 1);
  }
  // Numbers the blocks, once each task has its count, and returns how many there are.
  int Number() {
    int blocks = 0;
    for (MatrixTask& task : *this) task.first_block = blocks, blocks += task.blocks;
    return blocks;
  }
  ORTGDN_ANYWHERE int IndexOfBlock(int block) const {
    int index = 0;
    for (int i = 1; i < kMaxMatrices; ++i) index += i < count && block >= of[i].first_block;
    return index;
  }
  ORTGDN_ANYWHERE const MatrixTask& OfBlock(int block) const { return of[IndexOfBlock(block)]; }
};

}  // namespace ortgdn::cuda
