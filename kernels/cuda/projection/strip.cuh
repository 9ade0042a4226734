// One warp's product of strips of eight rows and up to four tokens, in few instructions a weight.
//
// Codes go to the tensor cores unconverted: masked out of their word, they are subnormal numbers in
// proportion to their values. Scales and zero points are applied to each run's sum, in float:
//   sum over a run of (code - zero) * scale * x = (sum of code * x - zero * sum of x) * scale.
// One product takes two runs of 32 columns, as the upper and the lower half of its left operand.
// Columns 2 * i and 2 * i + 1 of the right one are those runs of token i, so lane 4 * row + i gets
// both sums.
#pragma once

#include "cuda/common/copies.cuh"
#include "cuda/projection/gemv.h"
#include "cuda/projection/scalar.cuh"
#include "cuda/projection/weight_tile.cuh"

namespace ortgdn::cuda {

ORTGDN_DEVICE float PowerOfTwo(int exponent) { return __int_as_float((127 + exponent) << 23); }

// Two FP8 codes as float16 numbers, over 2^kWidenedExponent.
#if __CUDA_ARCH__ >= 890
inline constexpr int kWidenedExponent = 0;
ORTGDN_DEVICE uint32_t WidenFp8(uint16_t codes) {
  uint32_t pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
  return pair;
}
#else
inline constexpr int kWidenedExponent = Fp8Codes<DType::kFloat16>::kExponent;
ORTGDN_DEVICE uint32_t WidenFp8(uint16_t codes) {
  return Fp8Codes<DType::kFloat16>::Pair(codes, 0x9180);
}
#endif

// A warp prepares 256 activations, eight a lane, as `piece`: scaled by a power of two that keeps
// them and their products with codes in range, and in the order of the codes. Each run's `factors`
// are what turns its products into sums of code * x, and the sum of x times the zero point's
// factor.
template <typename Kind>
ORTGDN_DEVICE void StagePiece(float (&x)[8], uint4* piece, float2* factors) {
  constexpr DType T = Kind::kType;
  constexpr int kBits = Kind::kBits;
  constexpr int kCodeExponent = !kBits ? 0 : T == DType::kFloat16 ? -24 : -133;
  int exponent = kBits ? 64 : 0;
  if constexpr (T == DType::kFloat16) {
    float largest = PowerOfTwo(-60);
    for (const float value : x) largest = fmaxf(largest, fabsf(value));
    for (const int lanes : {1, 2})
      largest = fmaxf(largest, __shfl_xor_sync(kWholeWarp, largest, lanes));
    exponent = 14 + 127 - min(__float_as_int(largest) >> 23, 200);
  }
  // A high nibble stands for 16 times its code.
  constexpr float kOdd = kBits == 4 ? 16 : 1;
  const float even = PowerOfTwo(exponent), odd = even / kOdd;
  for (int i = 0; i < 8; ++i) x[i] *= i % 2 ? odd : even;
  const uint4 pairs = kBits == 4 ? uint4{Pack<T>(x[0], x[4]), Pack<T>(x[1], x[5]),
                                         Pack<T>(x[2], x[6]), Pack<T>(x[3], x[7])}
                                 : PackBlock<T>(x);
  *piece = pairs;
  float sums[4] = {};
  if constexpr (kBits != 0) MmaHalf<T>(sums, pairs, Pack<T>(1, 1), Pack<T>(1, 1));
  const float zero = Kind::kZeroPoints ? 1 : (1 << kBits) / 2;
  if (Lane() % 4 == 0) {
    *factors = {PowerOfTwo(-exponent - kCodeExponent),
                (sums[0] + kOdd * sums[2]) * (-zero * PowerOfTwo(-exponent))};
  }
}

// One step of a strip in shared memory. A row has 256 bytes of weights or codes, two pieces for
// scales and one for zero points, which lanes 4 * row to 4 * row + 2 copy. With kWide, a block has
// 64 or 128 columns, not 32. FP8 codes count as wide ones of 8 bits, with float scales.
template <DType T, int kCodeBits, bool kZeros, bool kWide, bool kFp8 = false>
class Strip {
 public:
  static constexpr DType kType = T;  // of the products' operands
  static constexpr int kBits = kCodeBits, kColumns = StripColumns(kBits);
  static constexpr int kRuns = kColumns / kRunColumns;
  static constexpr bool kZeroPoints = kZeros;

  // One lane's part in copying a strip.
  class Source {
   public:
    ORTGDN_DEVICE explicit Source(const MatrixTask& task)
        : task_(task),
          stride_(task.data_stride),
          halved_(kWide && task.shift == 2),
          place_(Kept(Lane() / 16 * kStripPitch + Lane() % 16 * 16)) {}

    ORTGDN_DEVICE bool halved() const { return halved_; }

    // Turns to `count` rows of one half of the task.
    ORTGDN_DEVICE void Seek(int half, unsigned row, int count) {
      const MatrixTask::Half& from = task_.halves[half];
      data_ = from.data + uint64_t{row + Lane() / 16} * stride_ + Lane() % 16 * 16;
      left_ = count - Lane() / 16;
      if constexpr (kFp8) {
        const unsigned tile = TileOfRow(row + Lane() / 4, task_.fp8_tile_rows);
        blocks_ = from.scales + uint64_t{tile} * task_.scale_stride + Lane() % 4 * 4;
        has_piece_ = static_cast<int>(Lane() / 4) < count && Lane() % 4 <= halved_;
      } else if constexpr (kBits != 0) {
        const bool scales = Lane() % 4 < 2;
        const unsigned stride = scales ? task_.scale_stride : task_.zero_stride;
        blocks_ = (scales ? from.scales + Lane() % 4 * 16 : from.zero_points) +
                  uint64_t{row + Lane() / 4} * stride;
        constexpr unsigned kPieces = 1 | (kScaleBytes > 16) << 1 | kZeroPoints << 2;
        has_piece_ = static_cast<int>(Lane() / 4) < count && kPieces >> Lane() % 4 & 1;
      }
    }

    // Rows past the count are left as they were, which can spoil only their own sums. Returns the
    // bytes skipped in this lane's piece (see CopyAround).
    ORTGDN_DEVICE unsigned Copy(char* to, unsigned step) const {
      const char* data = data_ + 256 * step;
#pragma unroll
      for (int i = 0; i < kStripRows; i += 2, data += 2 * stride_) {
        CopyPieceIf(i < left_, to + place_ + i * kStripPitch, data);
      }
      if constexpr (kFp8) {  // many rows share these, so they come through L1
        char* const word = to + Lane() / 4 * kStripPitch + kScalesAt + Lane() % 4 * 4;
        if (has_piece_) CopyWord(word, blocks_ + step * (8 * halved_));
      } else if constexpr (kBits != 0) {
        char* const piece = to + Lane() / 4 * kStripPitch + kScalesAt + Lane() % 4 * 16;
        const unsigned bytes = kZeroPoints && Lane() % 4 >= 2 ? kZeroBytes : kScaleBytes;
        const char* const from = blocks_ + step * (bytes >> halved_);
        if (kWide || kZeroPoints) return CopyAround(has_piece_, piece, from);
        CopyPieceIf(has_piece_, piece, from);
      }
      return 0;
    }

   private:
    const MatrixTask& task_;
    const unsigned stride_;
    const bool halved_;  // a block has 128 columns
    const int place_;    // in a slot, of this lane's first piece of weights
    const char *data_, *blocks_;
    int left_;
    bool has_piece_;
  };

  // Where this lane reads the staged activations of its token for a step that begins at column 0.
  static ORTGDN_DEVICE int TokenOfLane() { return kBits ? Lane() / 8 : Lane() % 8 / 2; }
  static ORTGDN_DEVICE int PieceOfLane() {
    return kBits ? Lane() % 8 : Lane() % 2 * 4 + Lane() / 8;
  }

  // Adds a copied step's products to this lane's sums. `skipped` is what Copy returned.
  static ORTGDN_DEVICE void Multiply(const char* data, unsigned skipped, bool halved,
                                     const uint4* pieces, const float4* factors, float (&sums)[2]) {
    const char* const row = data + Lane() / 4 * kStripPitch;
    const char* const scales =
        row + kScalesAt + (kWide && !kFp8 ? __shfl_sync(kWholeWarp, skipped, 0, 4) : 0);
    const char* const zeros =
        row + kZerosAt + (kZeroPoints ? __shfl_sync(kWholeWarp, skipped, 2, 4) : 0);
#pragma unroll kUnrolledParts
    for (int part = 0; part < kColumns / kPartColumns; ++part) {
      const Blocks blocks(scales, zeros, part, halved);
      Operands w[2];
      ReadPart(data, part, w);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int pair = 2 * part + i;
        const uint4 x = kBits ? pieces[8 * pair] : LoadBlock(pieces + 8 * pair);
        float products[4] = {};
        MmaHalf<T>(products, w[i].first, x.x, x.y);
        MmaHalf<T>(products, w[i].second, x.z, x.w);
        const float4 f = factors[pair];
        if constexpr (kBits == 0) {
          sums[0] += products[0] * f.x, sums[1] += products[3] * f.z;
        } else if constexpr (kFp8) {
          // The factors are for integer codes.
          constexpr int kExponent = kWidenedExponent - 24;
          const float scale = reinterpret_cast<const float*>(scales)[part * halved];
          sums[i] += fmaf(products[0], f.x, products[3] * f.z) * (scale * PowerOfTwo(kExponent));
        } else if constexpr (kWide) {
          const float offset = blocks.Zero(i) * (f.y + f.w);
          sums[i] += fmaf(products[0], f.x, fmaf(products[3], f.z, offset)) * blocks.Scale(i);
        } else {
          sums[0] += fmaf(products[0], f.x, blocks.Zero(2 * i) * f.y) * blocks.Scale(2 * i);
          sums[1] += fmaf(products[3], f.z, blocks.Zero(2 * i + 1) * f.w) * blocks.Scale(2 * i + 1);
        }
      }
    }
  }

 private:
  static constexpr int kBlocks = kWide ? kRuns / 2 : kRuns;  // a block of 128 counts as two
  static constexpr unsigned kScaleBytes = 2 * kBlocks, kZeroBytes = kBlocks * kBits / 8;
  static constexpr int kScalesAt = 256, kZerosAt = kScalesAt + 32;
  static constexpr int kPartColumns = 4 * kRunColumns;
  // Unrolling hides the reads of zero points. Without those it only spills registers.
  static constexpr int kUnrolledParts = kZeroPoints ? 4 : 1;

  static ORTGDN_DEVICE uint4 Nibbles(uint32_t a) {
    return {a & 0x000f000f, a & 0x00f000f0, a >> 8 & 0x000f000f, a >> 8 & 0x00f000f0};
  }
  static ORTGDN_DEVICE uint4 Bytes(uint2 a) {
    if constexpr (kFp8)
      return {WidenFp8(a.x), WidenFp8(a.x >> 16), WidenFp8(a.y), WidenFp8(a.y >> 16)};
    return {Permute(a.x, 0, 0x4140), Permute(a.x, 0, 0x4342), Permute(a.y, 0, 0x4140),
            Permute(a.y, 0, 0x4342)};
  }

  // The weights of a part's two pairs of runs.
  static ORTGDN_DEVICE void ReadPart(const char* data, int part, Operands (&w)[2]) {
    const char* const line = data + Lane() % 8 * kStripPitch;
    if constexpr (kBits == 4) {
      const uint4 words = LoadBlock(line + Lane() / 8 * 16 + 64 * part);
      w[0] = Operands::Of(Nibbles(words.x), Nibbles(words.y));
      w[1] = Operands::Of(Nibbles(words.z), Nibbles(words.w));
    } else if constexpr (kBits == 8) {
      const uint2* const codes =
          reinterpret_cast<const uint2*>(data + Lane() / 4 * kStripPitch) + 16 * part + Lane() % 4;
      for (int i = 0; i < 2; ++i) w[i] = Operands::Of(Bytes(codes[8 * i]), Bytes(codes[8 * i + 4]));
    } else {
      const char* const at = line + Lane() / 8 % 2 * 64 + Lane() / 16 * 16;
      for (int i = 0; i < 2; ++i) w[i] = {LoadBlock(at + 128 * i), LoadBlock(at + 128 * i + 32)};
    }
  }

  // The scales and zero points of one part of a row. `block` must be a constant.
  class Blocks {
   public:
    ORTGDN_DEVICE Blocks(const char* scales, const char* zeros, int part, bool halved) {
      if constexpr (kBits == 0 || kFp8) return;
      if constexpr (!kWide) {
        scales_ = Read<uint2>(scales, part);
        zeros_ = kBits == 4 ? Read<uint16_t>(zeros, part) : Read<uint32_t>(zeros, part);
      } else if (!halved) {
        scales_.x = Read<uint32_t>(scales, part);
        zeros_ = kBits == 4 ? Read<uint8_t>(zeros, part) : Read<uint16_t>(zeros, part);
      } else {
        scales_.x = Twice(Read<uint16_t>(scales, part));
        zeros_ = Code(zeros, kBits, part) * (1 + (1 << kBits));
      }
    }

    ORTGDN_DEVICE float Scale(int block) const {
      const float2 pair = Unpack<T>(block < 2 ? scales_.x : scales_.y);
      return block % 2 ? pair.y : pair.x;
    }
    // Without zero points, StagePiece has multiplied by the middle code.
    ORTGDN_DEVICE float Zero(int block) const {
      if (!kZeroPoints) return 1;
      // The code goes into the mantissa of a power of two, where its last bit is worth 1.
      const float base = PowerOfTwo(kBits == 4 ? 23 - 4 * block : 23);
      const uint32_t bits = __float_as_uint(base);
      return __uint_as_float(kBits == 4 ? MaskAndSet(zeros_, 15 << 4 * block, bits)
                                        : Permute(zeros_, bits, 0x7650 + block)) -
             base;
    }

   private:
    template <typename Word>
    static ORTGDN_DEVICE Word Read(const char* words, int i) {
      return reinterpret_cast<const Word*>(words)[i];
    }

    uint2 scales_;
    uint32_t zeros_;
  };
};

// Calls body(tag) with the kind of strip that a task needs.
template <DType T, typename Body>
ORTGDN_DEVICE void SwitchStrip(const MatrixTask& task, Body body) {
  // FP8 is quickest to widen to float16, into whose range StagePiece brings any activations.
  if (task.fp8_tile_rows) return body(Tag<Strip<DType::kFloat16, 8, false, true, true>>{});
  SwitchFormat(task, [&](auto format) {
    using F = decltype(format);
    if constexpr (F::kBits != 0) {
      if (task.shift) return body(Tag<Strip<T, F::kBits, F::kZeroPoints, true>>{});
    }
    body(Tag<Strip<T, F::kBits, F::kZeroPoints, false>>{});
  });
}

// The outputs [row, row + count) in strips of `height`. With SwiGLU, the gate's and the other
// matrix's strips alternate.
struct StripRange {
  int row, count, height, steps;
};

// Takes a warp's steps through its ring: `count` of them, each kTeamWarps-th from one on, counting
// on from strip to strip.
template <typename Kind>
class StripStream {
 public:
  struct Place {
    int strip, step;
  };

  // Starts to fill the ring, which needs only one slot for one step.
  ORTGDN_DEVICE StripStream(const MatrixTask& task, const StripRange& range, const Place& first,
                            int count, char* ring)
      : source_(task),
        range_(range),
        swiglu_(task.swiglu),
        ring_(ring),
        copied_(first),
        read_(first),
        left_(count) {
    Seek();
#pragma unroll 1
    for (int slot = 0; slot < kStripSlots; ++slot)
      CopyNext(ring_ + slot * kStripBytes, slot < left_);
  }

  // Calls finish(strip, sum) with the warp's part of each strip that it has a step of.
  template <typename Finish>
  ORTGDN_DEVICE void Multiply(const uint4* pieces, const float4* factors, Finish finish) {
    static_assert(kStripSlots == 2);
    char* data = ring_;
#pragma unroll 1
    while (left_ > 0) {
      float sums[2] = {};
#pragma unroll 1
      do {
        AwaitCopyGroups(kStripSlots - 1);
        __syncwarp();
        Kind::Multiply(data, skipped_ >> 4 & 15, source_.halved(),
                       pieces + read_.step * (4 * Kind::kRuns),
                       factors + read_.step * (Kind::kRuns / 2), sums);
        __syncwarp();
        CopyNext(data, left_ > kStripSlots);
        data = data == ring_ ? ring_ + kStripBytes : ring_;
        read_.step += kTeamWarps;
      } while (--left_ > 0 && read_.step < range_.steps);
      finish(read_.strip, sums[0] + sums[1]);
      Wrap(read_);
    }
  }

 private:
  ORTGDN_DEVICE void Wrap(Place& place) const {
#pragma unroll 1
    for (; place.step >= range_.steps; place.step -= range_.steps) ++place.strip;
  }

  ORTGDN_DEVICE void Seek() {
    const int done = (copied_.strip >> swiglu_) * range_.height;
    source_.Seek(copied_.strip & swiglu_, range_.row + done,
                 min(range_.count - done, range_.height));
  }

  ORTGDN_DEVICE void CopyNext(char* slot, bool wanted) {
    skipped_ <<= 4;
    if (wanted) {
      if (copied_.step >= range_.steps) Wrap(copied_), Seek();
      skipped_ |= source_.Copy(slot, copied_.step);
      copied_.step += kTeamWarps;
    }
    CommitCopies();
  }

  typename Kind::Source source_;
  const StripRange range_;
  const int swiglu_;
  char* const ring_;
  Place copied_, read_;
  int left_;              // steps to multiply
  unsigned skipped_ = 0;  // four bits for each slot, the latest lowest
};

}  // namespace ortgdn::cuda
