// Sixteen rows of weights on their way from memory to the tensor cores, as mma's left operand.
//
// The order of a sum is free, so in each run of 32 columns lane i takes columns 8 * (i % 4) to
// 8 * (i % 4) + 7 of rows i / 4 and i / 4 + 8, and the same columns of token i / 4. Weights and
// activations are then both read as they are stored.
#pragma once

#include "cuda/common/copies.cuh"
#include "cuda/common/mma.cuh"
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

template <DType T>
ORTGDN_DEVICE uint32_t MultiplyAdd(uint32_t a, uint32_t b, uint32_t c) {
  using Pair = std::conditional_t<T == DType::kFloat16, __half2, __nv_bfloat162>;
  const Pair result = __hfma2(reinterpret_cast<const Pair&>(a), reinterpret_cast<const Pair&>(b),
                              reinterpret_cast<const Pair&>(c));
  return reinterpret_cast<const uint32_t&>(result);
}

ORTGDN_DEVICE uint32_t Twice(uint16_t half) {
  uint32_t word;
  asm("mov.b32 %0, {%1, %1};" : "=r"(word) : "h"(half));
  return word;
}

// Unlike __byte_perm, a selector's top bit fills the byte with its sign.
ORTGDN_DEVICE uint32_t Permute(uint32_t a, uint32_t b, uint32_t selectors) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(selectors));
  return a;
}

ORTGDN_DEVICE uint32_t MaskAndSet(uint32_t x, uint32_t mask, uint32_t set) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(x) : "r"(mask), "r"(set));
  return x;
}

// Turns codes into 16-bit floats without a conversion instruction. Taking off the zero point is
// exact, so a weight is rounded once, when it is scaled.
//
// float16: a code in the low bits of 1024, or a high nibble in those of 64, adds itself to that.
// bfloat16: the bits of a code, as they are, mean code * 2^-133. Times 2^127 that is code / 64, and
// kSumScale restores the sums.
template <DType T, int kBits>
struct Codes {
  static constexpr bool kHalf = T == DType::kFloat16;
  static constexpr float kSumScale = kHalf ? 1 : 64;
  static constexpr uint32_t kBase = kBits == 4 ? 0x54006400 : 0x64006400;
  static constexpr uint32_t kSigns = 0x80008000;
  static constexpr uint32_t kFactor = kHalf ? 0x3c003c00 : 0x7f007f00;

  // What Weights adds to take off a zero point.
  static ORTGDN_DEVICE uint32_t Offset(uint32_t zero) {
    if (kHalf) return zero * (kBits == 4 ? 0x00100001 : 0x00010001) + (kBase | kSigns);
    return Multiply<T>(Twice(zero), kFactor | kSigns);
  }
  static ORTGDN_DEVICE uint32_t MiddleOffset() {
    if (kHalf) return Offset(1 << (kBits - 1));
    return kBits == 4 ? 0xbe00be00 : 0xc000c000;
  }

  // Eight codes, in `low` alone if they have four bits.
  static ORTGDN_DEVICE uint4 Weights(uint32_t low, uint32_t high, uint32_t offset, uint32_t scale) {
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (kBits == 8) {
        pairs[i] = Permute(i < 2 ? low : high, kHalf ? kBase : 0, i % 2 ? 0x5352 : 0x5150);
      } else if (kHalf) {
        pairs[i] = MaskAndSet(Permute(low, 0, 0x1111 * i), 0x00f0000f, kBase);
      } else {
        pairs[i] = Permute(low & 0x0f0f0f0f, low >> 4 & 0x0f0f0f0f, 0x8480 + 0x0101 * i);
      }
      pairs[i] = Multiply<T>(MultiplyAdd<T>(pairs[i], kFactor, offset), scale);
    }
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
  }
};

// The same for FP8. A code's bits, moved into place, are a 16-bit float of its value over
// 2^kExponent. Its scale makes up for that, and is rounded to T.
template <DType T>
struct Fp8Codes {
  static constexpr bool kHalf = T == DType::kFloat16;
  static constexpr int kExponent = kHalf ? 8 : 120;
  static constexpr float kSumScale = Codes<T, 8>::kSumScale;

  static ORTGDN_DEVICE uint32_t Pair(uint32_t word, uint32_t selectors) {
    return Permute(word, 0, selectors) << (kHalf ? 7 : 4) & (kHalf ? 0xbf80bf80 : 0x87f087f0);
  }
  static ORTGDN_DEVICE uint4 Pairs(uint32_t low, uint32_t high) {
    return {Pair(low, 0x9180), Pair(low, 0xb3a2), Pair(high, 0x9180), Pair(high, 0xb3a2)};
  }

  // What Weights takes for a scale.
  static ORTGDN_DEVICE uint32_t Factor(float scale) {
    scale *= (kHalf ? 0x1p8f : 0x1p120f) / kSumScale;
    return Pack<T>(scale, scale);
  }
  static ORTGDN_DEVICE uint4 Weights(uint32_t low, uint32_t high, uint32_t factor) {
    const uint4 x = Pairs(low, high);
    return {Multiply<T>(x.x, factor), Multiply<T>(x.y, factor), Multiply<T>(x.z, factor),
            Multiply<T>(x.w, factor)};
  }
};

// The row of scales that belongs to a row of FP8 codes. Few matrices need the slow division.
ORTGDN_DEVICE unsigned TileOfRow(unsigned row, unsigned tile_rows) {
  if (tile_rows == kFp8Tile) return row / kFp8Tile;
  return tile_rows == 1 ? row : row / tile_rows;
}

// Keeps a value in a register, where the compiler would compute it again in every round of a loop.
template <typename Value>
ORTGDN_DEVICE Value Held(Value value) {
  if constexpr (sizeof(Value) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
  return value;
}

// One step of a weight tile in shared memory. Each row has its weights or codes, then the piece
// with the scales of the kStepColumns that they lie in. After the rows come the pieces with those
// columns' zero points, and the bytes skipped in each piece (see CopyAround).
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
        const char* const from =
            blocks_ + uint64_t{row} * block_stride_ + step / kParts * block_step_;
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
  ORTGDN_DEVICE WeightTile(const char* data, int shift, int step) : data_(data) {
    if constexpr (kFp8) {
#pragma unroll
      for (int i = 0; i < kRuns / 2; ++i) {
        const float* row = reinterpret_cast<const float*>(Row(i % 2) + kDataBytes);
        scales_[i % 2].pairs[i / 2] = Fp8Codes<T>::Factor(row[i / 2]);
      }
    } else if constexpr (kBits != 0) {
      const int first = step % kParts * kRuns;
      if (shift == 0) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          scales_[half] = reinterpret_cast<const Scales*>(Row(half) + kDataBytes)[step % kParts];
        }
      } else {
#pragma unroll
        for (int i = 0; i < kRuns; ++i) {
          const uint16_t* row =
              reinterpret_cast<const uint16_t*>(Row(i % 2) + kDataBytes + Skipped(8 * (i % 2)));
          scales_[i % 2].pairs[i / 2] = Twice(row[(first + i / 2 * 2) >> shift]);
        }
      }
      if constexpr (kZeroPoints)
        SpreadZeroPoints(0, shift, first), SpreadZeroPoints(1, shift, first);
    }
  }

  // These give what belongs to this lane's row in one half. `run` must be a constant.
  ORTGDN_DEVICE uint16_t Scale(int half, int run) const {
    uint16_t halves[2];
    asm("mov.b32 {%0, %1}, %2;"
        : "=h"(halves[0]), "=h"(halves[1])
        : "r"(scales_[half].pairs[run / 2]));
    return halves[run % 2];
  }
  // In the low byte of `fill`.
  ORTGDN_DEVICE uint32_t ZeroPoint(int half, int run, uint32_t fill) const {
    return Permute(zeros_[half][kBits == 4 ? run % 2 : run / 4], fill,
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
            kZeroPoints ? Code::Offset(ZeroPoint(half, run, 0)) : Code::MiddleOffset();
        w.halves[half] =
            Code::Weights(w.halves[half].x, w.halves[half].y, offset, Twice(Scale(half, run)));
      }
    }
    return Operands::Of(w.halves[0], w.halves[1]);
  }

 private:
  static constexpr int kPitch = WeightTilePitch(kBits, kColumns), kDataBytes = kPitch - 16;
  static constexpr int kPieces = kDataBytes / 16, kZerosAt = kWeightTileRows * kPitch,
                       kSkippedAt = kBytes - 32;
  static constexpr unsigned kParts = kStepColumns / kColumns;

  struct alignas(2 * kRuns) Scales {
    uint32_t pairs[kRuns / 2];
  };

  ORTGDN_DEVICE const char* Row(int half) const { return data_ + (Lane() / 4 + 8 * half) * kPitch; }

  ORTGDN_DEVICE unsigned Skipped(int first) const {
    return static_cast<uint8_t>(data_[kSkippedAt + first + Lane() / 4]);
  }

  // A byte for each run: the even runs and the odd ones for four bits, or else four runs a word.
  ORTGDN_DEVICE void SpreadZeroPoints(int half, int shift, int first) {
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
        const int byte = (first + 4 * i) >> shift;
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
