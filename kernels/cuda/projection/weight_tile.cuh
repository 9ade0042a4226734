// Sixteen rows of weights on their way from memory to the tensor cores, as mma's left operand.
//
// The order of a sum is free, so in each run of 32 columns lane i takes columns 8 * (i % 4) to
// 8 * (i % 4) + 7 of rows i / 4 and i / 4 + 8, and the same columns of token i / 4. Weights and
// activations are then both read as they are stored.
#pragma once

#include "cuda/common/copies.cuh"
#include "cuda/common/mma.cuh"
#include "cuda/projection/codes.cuh"
#include "cuda/projection/matrix_task.h"

namespace ortgdn::cuda {

inline constexpr int kRunColumns = 32;

// The bytes from token to token of activations in shared memory, which avoid bank conflicts.
ORTGDN_ANYWHERE constexpr int TokenPitch(int columns) { return 2 * columns + 64; }

// The weights of one run, for two products.
struct Operands {
  uint4 first, second;

  // From this lane's four pairs in each half.
  static ORTGDN_DEVICE Operands Of(const uint4& a, const uint4& b) {
    return {{a.x, b.x, a.y, b.y}, {a.z, b.z, a.w, b.w}};
  }
};

// The row of scales that belongs to a row of FP8 codes. Few matrices need the slow division.
ORTGDN_DEVICE unsigned TileOfRow(unsigned row, unsigned tile_rows) {
  if (tile_rows == kFp8Tile) return row / kFp8Tile;
  return tile_rows == 1 ? row : row / tile_rows;
}

// One step of a weight tile in shared memory. Each row has its weights or codes, then the piece
// with their scales. After the rows come the pieces with their zero points, and the bytes skipped
// in each piece (see CopyAround).
template <DType T, int kCodeBits, bool kZeros, int kStep, bool kFp8 = false>
class WeightTile {
 public:
  static constexpr int kBits = kCodeBits, kColumns = kStep, kRuns = kColumns / kRunColumns;
  static constexpr bool kZeroPoints = kZeros;
  static constexpr int kBytes = WeightTileBytes(kBits, kZeroPoints, kColumns);
  static constexpr float kSumScale = kBits ? Codes<T, kBits>::kSumScale : 1;

  // One lane's part in copying a task's weight tiles.
  class Source {
   public:
    ORTGDN_DEVICE explicit Source(const MatrixTask& task)
        : second_row_(Held(task.swiglu ? 0 : 8)),
          data_stride_(Held(task.data_stride)),
          shift_(Held(task.shift)) {
      for (int half = 0; half < 2; ++half) {
        const int row = half * second_row_ + Lane() / kPieces;
        data_[half] = Held(task.halves[half].data + (row * data_stride_ + Lane() % kPieces * 16));
      }
      if constexpr (kBits != 0) {
        // The first 16 lanes copy scales, and the others zero points.
        const MatrixTask::Half& half = task.halves[Lane() / 8 % 2];
        const bool scales = Lane() < 16;
        own_row_ =
            Held(scales || kZeroPoints ? Lane() / 8 % 2 * second_row_ + Lane() % 8 : INT32_MAX);
        block_stride_ = Held(scales ? task.scale_stride : task.zero_stride);
        block_step_ = Held((scales ? 16 : kBits) >> shift_);
        blocks_ = Held((scales ? half.scales : half.zero_points) + own_row_ * block_stride_);
        if constexpr (kFp8) {
          blocks_ = Held(half.scales), tile_rows_ = task.fp8_tile_rows;
          block_step_ = shift_ ? sizeof(float) : 0;
        }
      }
    }

    ORTGDN_DEVICE int shift() const { return shift_; }

    // A warp starts to copy the weight tile that gives the outputs from `row` on, of which `count`
    // exist. The others' rows are left as they were, which can spoil only their own sums.
    ORTGDN_DEVICE void Copy(char* to, unsigned row, int count, unsigned step) const {
      const uint64_t offset = uint64_t{row} * data_stride_ + step * kDataBytes;
      const int left = count - static_cast<int>(Lane() / kPieces);
      char* const place = to + Lane() / kPieces * kPitch + Lane() % kPieces * 16;
#pragma unroll
      for (int i = 0; i < kWeightTileRows; i += 32 / kPieces) {
        CopyPieceIf<256>(i / 8 * second_row_ + i % 8 < left, place + i * kPitch,
                         data_[i / 8] + offset + i % 8 * data_stride_);
      }
      if constexpr (kFp8) {  // many rows share these, so they come through L1
        const char* const from =
            blocks_ + uint64_t{TileOfRow(row + own_row_, tile_rows_)} * block_stride_;
#pragma unroll
        for (int i = 0; i < kColumns / kFp8Tile && own_row_ < count; ++i) {
          CopyWord(to + Lane() * kPitch + kDataBytes + 4 * i,
                   from + (step * (kColumns / kFp8Tile) + i) * block_step_);
        }
      } else if constexpr (kBits != 0) {
        char* const piece =
            to + (Lane() < 16 ? Lane() * kPitch + kDataBytes : kZerosAt + Lane() % 16 * 16);
        const char* const from = blocks_ + uint64_t{row} * block_stride_ + step * block_step_;
        if (kZeroPoints || shift_) {
          to[kSkippedAt + Lane()] = CopyAround(own_row_ < count, piece, from);
        } else {
          CopyPieceIf(own_row_ < count, piece, from);
        }
      }
    }

   private:
    const char *data_[2], *blocks_;
    int second_row_, own_row_, shift_;
    unsigned data_stride_, block_stride_, block_step_, tile_rows_;
  };

  // A weight tile whose copies are done. It spreads its blocks' scales and zero points over the
  // runs.
  ORTGDN_DEVICE WeightTile(const char* data, int shift) : data_(data) {
    if constexpr (kFp8) {
#pragma unroll
      for (int i = 0; i < kRuns / 2; ++i) {
        const float* row = reinterpret_cast<const float*>(Row(i % 2) + kDataBytes);
        scales_[i % 2].pairs[i / 2] = Fp8Codes<T>::Factor(row[i / 2]);
      }
    } else if constexpr (kBits != 0) {
      if (shift == 0) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          scales_[half] = *reinterpret_cast<const Scales*>(Row(half) + kDataBytes);
        }
      } else {
#pragma unroll
        for (int i = 0; i < kRuns; ++i) {
          const uint16_t* row =
              reinterpret_cast<const uint16_t*>(Row(i % 2) + kDataBytes + Skipped(8 * (i % 2)));
          scales_[i % 2].pairs[i / 2] = Twice(row[i / 2 * 2 >> shift]);
        }
      }
      if constexpr (kZeroPoints) SpreadZeroPoints(0, shift), SpreadZeroPoints(1, shift);
    }
  }

  // Of this lane's row in one half. `run` must be a constant.
  ORTGDN_DEVICE uint32_t ZeroPoint(int half, int run) const {
    return Permute(zeros_[half][kBits == 4 ? run % 2 : run / 4], 0,
                   0x7650 + (kBits == 4 ? run / 2 : run % 4));
  }

  // This lane's eight codes or weights of the run in each half, in as many words as they fill.
  struct Stored {
    uint4 halves[2];
  };
  ORTGDN_DEVICE Stored ReadStored(int run) const {
    if constexpr (kBits == 4) {
      const uint2 words = LoadHalfBlock(data_ + Lane() % 16 * kPitch + 16 * run);
      return {{{words.x}, {words.y}}};
    } else {
      using Piece = std::conditional_t<kBits == 8, uint2, uint4>;
      Stored stored;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        reinterpret_cast<Piece&>(stored.halves[half]) =
            reinterpret_cast<const Piece*>(Row(half))[4 * run + Lane() % 4];
      }
      return stored;
    }
  }

  // The weights, over kSumScale.
  ORTGDN_DEVICE Operands Read(int run) const {
    Stored w = ReadStored(run);
    if constexpr (kFp8) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t factor = scales_[half].pairs[run * kRunColumns / kFp8Tile];
        w.halves[half] = Fp8Codes<T>::Weights(w.halves[half].x, w.halves[half].y, factor);
      }
    } else if constexpr (kBits != 0) {
      using Code = Codes<T, kBits>;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t offset =
            kZeroPoints ? Code::Offset(ZeroPoint(half, run)) : Code::MiddleOffset();
        w.halves[half] = Code::Weights(w.halves[half].x, w.halves[half].y, offset,
                                       Both(scales_[half].pairs[run / 2], run % 2));
      }
    }
    return Operands::Of(w.halves[0], w.halves[1]);
  }

 private:
  static constexpr int kPitch = WeightTilePitch(kBits, kColumns), kDataBytes = kPitch - 16;
  static constexpr int kPieces = kDataBytes / 16, kZerosAt = kWeightTileRows * kPitch,
                       kSkippedAt = kBytes - 32;
  static_assert(kBits == 0 || kColumns == kStepColumns, "only dense tiles have shorter steps");

  struct alignas(2 * kRuns) Scales {
    uint32_t pairs[kRuns / 2];
  };

  ORTGDN_DEVICE const char* Row(int half) const { return data_ + (Lane() / 4 + 8 * half) * kPitch; }

  ORTGDN_DEVICE unsigned Skipped(int first) const {
    return static_cast<uint8_t>(data_[kSkippedAt + first + Lane() / 4]);
  }

  // A byte for each run: the even runs and the odd ones for four bits, or else four runs a word.
  ORTGDN_DEVICE void SpreadZeroPoints(int half, int shift) {
    const unsigned skipped = Skipped(16 + 8 * half);
    const uint32_t* words =
        reinterpret_cast<const uint32_t*>(data_ + kZerosAt + 16 * (Lane() / 4 + 8 * half)) +
        skipped / 4;
    const uint32_t word = __funnelshift_r(words[0], 0, 8 * skipped);
    if constexpr (kBits == 4) {
      const uint32_t even = word & 0x0f0f0f0f, odd = word >> 4 & 0x0f0f0f0f;
      zeros_[half][0] = Permute(even, odd, shift == 0 ? 0x3210 : shift == 1 ? 0x5140 : 0x4400);
      zeros_[half][1] = shift == 0 ? odd : zeros_[half][0];
    } else {
#pragma unroll
      for (int i = 0; i < kRuns / 4; ++i) {
        const int byte = 4 * i >> shift;
        const int selectors = shift == 0 ? 0x3210 : shift == 1 ? 0x1100 : 0;
        zeros_[half][i] = Permute(word, shift ? 0 : words[1], 0x1111 * byte + selectors);
      }
    }
  }

  const char* data_;
  Scales scales_[2];
  uint32_t zeros_[2][2];
};

template <typename Kind>
struct Tag {
  using Type = Kind;
};

template <int kCodeBits, bool kZeros>
struct Format {
  static constexpr int kBits = kCodeBits;
  static constexpr bool kZeroPoints = kZeros;
};

template <typename Body>
ORTGDN_DEVICE void SwitchFormat(const MatrixTask& task, Body body) {
  const bool zero_points = task.halves[0].zero_points;
  if (task.bits == 4) return zero_points ? body(Format<4, true>{}) : body(Format<4, false>{});
  if (task.bits == 8) return zero_points ? body(Format<8, true>{}) : body(Format<8, false>{});
  body(Format<0, false>{});
}

// Calls body(tag) with the kind of weight tile that a task needs, in steps of kStepColumns.
template <DType T, typename Body>
ORTGDN_DEVICE void SwitchWeightTile(const MatrixTask& task, Body body) {
  if (task.fp8_tile_rows) return body(Tag<WeightTile<T, 8, false, kStepColumns, true>>{});
  SwitchFormat(task, [&](auto format) {
    using F = decltype(format);
    body(Tag<WeightTile<T, F::kBits, F::kZeroPoints, kStepColumns>>{});
  });
}

}  // namespace ortgdn::cuda
