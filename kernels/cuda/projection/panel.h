// A matrix as the tensor-core kernels read it: in slabs of 16 rows, step by step along the columns.
#pragma once

#include <algorithm>
#include <numeric>

#include "params/projection.h"

namespace ortgdn::cuda {

inline constexpr int kSlabRows = 16;
inline constexpr int kStepColumns = 256;

// The columns in which each row of a slab has one 128-byte line.
ORTGDN_ANYWHERE constexpr int LineColumns(int bits) { return 1024 / (bits ? bits : 16); }

// The bytes of a slab in shared memory (see slab.cuh).
ORTGDN_ANYWHERE constexpr int SlabPitch(int bits, int columns) {
  return columns * (bits ? bits : 16) / 8 + 16;
}
ORTGDN_ANYWHERE constexpr int SlabBytes(int bits, bool zero_points, int columns) {
  return kSlabRows * (SlabPitch(bits, columns) + (zero_points ? 16 : 0)) + (bits ? 32 : 0);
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
  // Its blocks in a launch, and how much each of them takes, in that kernel's own unit.
  int first_block, blocks, share;

  // Whether a matrix can be read so, with activations of `type`.
  static bool Fits(const WeightMatrix& w, DType type) {
    const auto aligned = [](const void* data, int bytes) {
      return reinterpret_cast<uintptr_t>(data) % bytes == 0;
    };
    // So no step of a row crosses an aligned 16 bytes that it does not fill.
    const auto piece = [](int64_t row_bytes) { return std::gcd<int64_t>(row_bytes, 16); };
    return type != DType::kFloat32 && w.columns > 0 && w.columns % kStepColumns == 0 &&
           w.columns <= 1 << 20 && aligned(w.data, 16) &&
           (!w.bits || (aligned(w.scales, piece(w.ScaleBytes())) &&
                        aligned(w.zero_points, piece(w.ZeroPointBytes()))));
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
  // Divides about `blocks` blocks among the panels in proportion to cost(panel).
  template <typename Cost>
  void Divide(int blocks, Cost cost) {
    int64_t total = 0;
    for (const Panel& panel : *this) total += cost(panel);
    Panel& largest = of[&Largest() - of];
    int left = blocks;
    for (Panel& panel : *this) {
      panel.blocks = (cost(panel) * blocks + total - 1) / total;
      if (&panel != &largest) left -= panel.blocks;
    }
    largest.blocks = std::max(left, 1);
  }
  // Numbers the blocks, once each panel has its count, and returns how many there are.
  int Number() {
    int blocks = 0;
    for (Panel& panel : *this) panel.first_block = blocks, blocks += panel.blocks;
    return blocks;
  }
  ORTGDN_ANYWHERE int IndexOfBlock(int block) const {
    int index = 0;
    for (int i = 1; i < kMaxMatrices; ++i) index += i < count && block >= of[i].first_block;
    return index;
  }
  ORTGDN_ANYWHERE const Panel& OfBlock(int block) const { return of[IndexOfBlock(block)]; }
};

}  // namespace ortgdn::cuda
