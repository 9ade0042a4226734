// A matrix as the tensor-core kernels read it: in slabs of 16 rows, step by step along the columns.
#pragma once

#include <algorithm>

#include "params/projection.h"

namespace ortgdn::cuda {

inline constexpr int kSlabRows = 16;
inline constexpr int kStepColumns = 256;

// The bytes of a slab in shared memory (see slab.cuh).
ORTGDN_ANYWHERE constexpr int SlabPitch(int bits, int columns) {
  return columns * (bits ? bits : 16) / 8 + 16;
}
ORTGDN_ANYWHERE constexpr int SlabBytes(int bits, bool zero_points, int columns) {
  return kSlabRows * (SlabPitch(bits, columns) + (zero_points ? 12 : 0));
}

// A slab has two halves of eight rows. They are consecutive rows of one matrix or, for SwiGLU, the
// same rows of the gate and the up matrix, so that one lane ends with both sums.
struct Panel {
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
  // Its share of a launch, in which each block takes `block_rows` rows of the output.
  int first_block, block_rows;

  // Whether a matrix can be read so, with activations of `type`.
  static bool Fits(const WeightMatrix& w, DType type) {
    const auto aligned = [](const void* data, int bytes) {
      return reinterpret_cast<uintptr_t>(data) % bytes == 0;
    };
    return type != DType::kFloat32 && w.columns > 0 && w.columns % kStepColumns == 0 &&
           w.columns <= 1 << 20 && aligned(w.data, 16) &&
           (!w.bits || (aligned(w.scales, 2 * kStepColumns / w.block_size) &&
                        aligned(w.zero_points, kStepColumns / w.block_size * w.bits / 8)));
  }

  // `up` is null without SwiGLU.
  static Panel Of(const WeightMatrix& w, const WeightMatrix* up, void* output, DType output_type) {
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
            w.block_size / 64,
            up != nullptr,
            w.rows,
            output,
            output_type,
            0,
            0};
  }

  // The rows of the output that one slab gives.
  ORTGDN_ANYWHERE int SlabOutputs() const { return swiglu ? kSlabRows / 2 : kSlabRows; }
  ORTGDN_ANYWHERE int Slabs(int outputs) const {
    return ((outputs << swiglu) + kSlabRows - 1) / kSlabRows;
  }
  ORTGDN_ANYWHERE int BytesOfSlab(int columns) const {
    return SlabBytes(bits, halves[0].zero_points, columns);
  }
  int Blocks() const { return (rows + block_rows - 1) / block_rows; }
  // Its weights' bytes for each step of kStepColumns, near enough.
  int64_t StepBytes() const { return (int64_t{rows} << swiglu) * SlabPitch(bits, kStepColumns); }
};

// The panels of one launch.
struct Panels {
  int count = 0;
  Panel of[kMaxMatrices];

  void Add(const Panel& panel) { of[count++] = panel; }
  Panel* begin() { return of; }
  Panel* end() { return of + count; }
  const Panel* begin() const { return of; }
  const Panel* end() const { return of + count; }
  const Panel& Largest() const {
    return *std::max_element(begin(), end(), [](const Panel& a, const Panel& b) {
      return a.StepBytes() < b.StepBytes();
    });
  }
  // Numbers the blocks, once each panel has its `block_rows`, and returns how many there are.
  int Number() {
    int blocks = 0;
    for (Panel& panel : *this) panel.first_block = blocks, blocks += panel.Blocks();
    return blocks;
  }
  ORTGDN_ANYWHERE const Panel& OfBlock(int block) const {
    int index = 0;
    for (int i = 1; i < kMaxMatrices; ++i) index += i < count && block >= of[i].first_block;
    return of[index];
  }
};

}  // namespace ortgdn::cuda
