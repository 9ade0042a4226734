// One warp's product of strips of eight rows and up to four tokens, in few instructions a weight.
//
// Codes go to the tensor cores unconverted: masked out of their word, they are subnormal numbers in
// proportion to their values. Scales and zero points are applied to each run's sum, in float:
//   sum over a run of (code - zero) * scale * x = (sum of code * x - zero * sum of x) * scale.
// One product takes two runs of 32 columns, as the upper and the lower half of its left operand.
// Columns 2 * i and 2 * i + 1 of the right one are those runs of token i, so lane 4 * row + i gets
// both sums.
#pragma once

#include "cuda/projection/gemv.h"
#include "cuda/projection/slab.cuh"

namespace ortgdn::cuda {

ORTGDN_DEVICE float PowerOfTwo(int exponent) { return __int_as_float((127 + exponent) << 23); }

// A warp prepares 256 activations, eight a lane, as `piece`: scaled by a power of two that keeps
// them and their products with codes in range, and in the order of the codes. Each run's `factors`
// are what turns its products into sums of code * x, and the sum of x times the zero point's
// factor.
template <DType T, typename Kind>
ORTGDN_DEVICE void StagePiece(float (&x)[8], uint4* piece, float2* factors) {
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
// scales and one for zero points. The bytes skipped in each piece follow the rows (see CopyAround).
// With kWide, a block has 64 or 128 columns, not 32.
template <DType T, int kCodeBits, bool kZeros, bool kWide>
class Strip {
 public:
  static constexpr int kBits = kCodeBits, kColumns = StripColumns(kBits);
  static constexpr int kRuns = kColumns / kRunColumns;
  static constexpr bool kZeroPoints = kZeros;

  // One lane's part in copying a strip.
  class Source {
   public:
    ORTGDN_DEVICE explicit Source(const Panel& panel)
        : panel_(panel), stride_(panel.data_stride), halved_(kWide && panel.shift == 2) {}

    ORTGDN_DEVICE bool halved() const { return halved_; }

    // Turns to `count` rows of one half of the panel.
    ORTGDN_DEVICE void Seek(int half, unsigned row, int count) {
      const Panel::Half& from = panel_.halves[half];
      data_ = from.data + uint64_t{row + Lane() / 16} * stride_ + Lane() % 16 * 16;
      left_ = count - Lane() / 16;
      if constexpr (kBits != 0) {
        const bool scales = Lane() % 4 < 2;
        const unsigned stride = scales ? panel_.scale_stride : panel_.zero_stride;
        blocks_ = (scales ? from.scales + Lane() % 4 * 16 : from.zero_points) +
                  uint64_t{row + Lane() / 4} * stride;
        constexpr unsigned kPieces = 1 | (kScaleBytes > 16) << 1 | kZeroPoints << 2;
        has_piece_ = static_cast<int>(Lane() / 4) < count && kPieces >> Lane() % 4 & 1;
      }
    }

    // Rows past the count are left as they were, which can spoil only their own sums.
    ORTGDN_DEVICE void Copy(char* to, unsigned step) const {
      const char* data = data_ + 256 * step;
#pragma unroll
      for (int i = 0; i < kStripRows; i += 2, data += 2 * stride_) {
        CopyPieceIf(i < left_, to + (i + Lane() / 16) * kStripPitch + Lane() % 16 * 16, data);
      }
      if constexpr (kBits != 0) {
        char* const piece = to + Lane() / 4 * kStripPitch + kScalesAt + Lane() % 4 * 16;
        const unsigned bytes = kZeroPoints && Lane() % 4 >= 2 ? kZeroBytes : kScaleBytes;
        const char* const from = blocks_ + step * (bytes >> halved_);
        if constexpr (kWide || kZeroPoints) {
          CopyAround(has_piece_, piece, from, to[kSkippedAt + Lane()]);
        } else {
          CopyPieceIf(has_piece_, piece, from);
        }
      }
    }

   private:
    const Panel& panel_;
    const unsigned stride_;
    const bool halved_;  // a block has 128 columns
    const char *data_, *blocks_;
    int left_;
    bool has_piece_;
  };

  // Where this lane reads the staged activations of its token for a step that begins at column 0.
  static ORTGDN_DEVICE int TokenOfLane() { return kBits ? Lane() / 8 : Lane() % 8 / 2; }
  static ORTGDN_DEVICE int PieceOfLane() {
    return kBits ? Lane() % 8 : Lane() % 2 * 4 + Lane() / 8;
  }

  // Adds a copied step's products to this lane's sums.
  static ORTGDN_DEVICE void Multiply(const char* data, bool halved, const uint4* pieces,
                                     const float4* factors, float (&sums)[2]) {
    const char* const row = data + Lane() / 4 * kStripPitch;
    const Blocks blocks(data, halved);
    uint4 nibbles{};
#pragma unroll
    for (int pair = 0; pair < kRuns / 2; ++pair) {
      Operands w;
      if constexpr (kBits == 4) {
        if (pair % 2 == 0)
          nibbles = LoadBlock(data + Lane() % 8 * kStripPitch + Lane() / 8 * 16 + 32 * pair);
        w = Operands::Of(Nibbles(pair % 2 ? nibbles.z : nibbles.x),
                         Nibbles(pair % 2 ? nibbles.w : nibbles.y));
      } else if constexpr (kBits == 8) {
        const uint2* const codes = reinterpret_cast<const uint2*>(row) + 8 * pair + Lane() % 4;
        w = Operands::Of(Bytes(codes[0]), Bytes(codes[4]));
      } else {
        const char* const at =
            data + Lane() % 8 * kStripPitch + Lane() / 8 % 2 * 64 + Lane() / 16 * 16;
        w = {LoadBlock(at + 128 * pair), LoadBlock(at + 128 * pair + 32)};
      }
      const uint4 x = kBits ? pieces[8 * pair] : LoadBlock(pieces + 8 * pair);
      float products[4] = {};
      MmaHalf<T>(products, w.first, x.x, x.y);
      MmaHalf<T>(products, w.second, x.z, x.w);
      const float4 f = factors[pair];
      if constexpr (kBits == 0) {
        sums[0] += products[0] * f.x, sums[1] += products[3] * f.z;
      } else if constexpr (kWide) {
        const float offset = blocks.Zero(pair) * (f.y + f.w);
        sums[pair % 2] +=
            fmaf(products[0], f.x, fmaf(products[3], f.z, offset)) * blocks.Scale(pair);
      } else {
        sums[0] += fmaf(products[0], f.x, blocks.Zero(2 * pair) * f.y) * blocks.Scale(2 * pair);
        sums[1] +=
            fmaf(products[3], f.z, blocks.Zero(2 * pair + 1) * f.w) * blocks.Scale(2 * pair + 1);
      }
    }
  }

 private:
  static constexpr int kBlocks = kWide ? kRuns / 2 : kRuns;  // a block of 128 counts as two
  static constexpr unsigned kScaleBytes = 2 * kBlocks, kZeroBytes = kBlocks * kBits / 8;
  static constexpr int kScalesAt = 256, kZerosAt = kScalesAt + 32, kSkippedAt = kStripBytes - 32;

  static ORTGDN_DEVICE uint4 Nibbles(uint32_t a) {
    return {a & 0x000f000f, a & 0x00f000f0, a >> 8 & 0x000f000f, a >> 8 & 0x00f000f0};
  }
  static ORTGDN_DEVICE uint4 Bytes(uint2 a) {
    return {Permute(a.x, 0, 0x4140), Permute(a.x, 0, 0x4342), Permute(a.y, 0, 0x4140),
            Permute(a.y, 0, 0x4342)};
  }

  // A row's scales and zero points. `block` must be a constant.
  class Blocks {
   public:
    ORTGDN_DEVICE Blocks(const char* data, bool halved) {
      const char* const row = data + Lane() / 4 * kStripPitch;
      const uint8_t* const skipped =
          reinterpret_cast<const uint8_t*>(data) + kSkippedAt + Lane() / 4 * 4;
      const char* const scales = row + kScalesAt + (kWide ? skipped[0] : 0);
      if (kWide && halved) {
#pragma unroll
        for (int i = 0; i < kBlocks / 2; ++i)
          scales_.pairs[i] = Twice(reinterpret_cast<const uint16_t*>(scales)[i]);
      } else if (kBits != 0) {
        scales_ = *reinterpret_cast<const Scales*>(scales);
      }
      if constexpr (kZeroPoints) {
        const char* const zeros = row + kZerosAt + skipped[2];
        const uint2 words = !kWide ? *reinterpret_cast<const uint2*>(zeros)
                                   : uint2{halved ? *reinterpret_cast<const uint16_t*>(zeros)
                                                  : *reinterpret_cast<const uint32_t*>(zeros)};
        const uint32_t first = words.x;
        if constexpr (kBits == 8) {
          zeros_[0] = halved ? Permute(first, 0, 0x1100) : first, zeros_[1] = words.y;
        } else {
          zeros_[0] = first & 0x0f0f0f0f, zeros_[1] = first >> 4 & 0x0f0f0f0f;
          zeros_[2] = words.y & 0x0f0f0f0f, zeros_[3] = words.y >> 4 & 0x0f0f0f0f;
          if (halved) zeros_[0] = zeros_[1] = Permute(zeros_[0], zeros_[1], 0x5140);
        }
      }
    }

    ORTGDN_DEVICE float Scale(int block) const {
      const float2 pair = Unpack<T>(scales_.pairs[block / 2]);
      return block % 2 ? pair.y : pair.x;
    }
    // Without zero points, StagePiece has multiplied by the middle code.
    ORTGDN_DEVICE float Zero(int block) const {
      if (!kZeroPoints) return 1;
      const int word = kBits == 8 ? block / 4 : block / 8 * 2 + block % 2;
      const int byte = kBits == 8 ? block % 4 : block % 8 / 2;
      return __uint_as_float(Permute(zeros_[word], 0x4b000000, 0x7650 + byte)) - PowerOfTwo(23);
    }

   private:
    struct alignas(kScaleBytes < 16 ? kScaleBytes : 16) Scales {
      uint32_t pairs[kBlocks / 2];
    } scales_;
    uint32_t zeros_[4];  // a byte each; four-bit ones with the even blocks apart from the odd
  };
};

// Calls body(tag) with the kind of strip that a panel needs.
template <DType T, typename Body>
ORTGDN_DEVICE void SwitchStrip(const Panel& panel, Body body) {
  SwitchFormat(panel, [&](auto format) {
    using F = decltype(format);
    if constexpr (F::kBits != 0) {
      if (panel.shift) return body(Tag<Strip<T, F::kBits, F::kZeroPoints, true>>{});
    }
    body(Tag<Strip<T, F::kBits, F::kZeroPoints, false>>{});
  });
}

// The outputs [row, row + count) in strips of `height`. With SwiGLU, the gate's and the other
// matrix's strips alternate.
struct StripRange {
  int row, count, height, steps;
};

// Takes a warp's steps through its ring: `count` of them, each kStride-th from one on, counting on
// from strip to strip.
template <typename Kind, int kStride>
class StripStream {
 public:
  struct Place {
    int strip, step, count;
  };

  // Starts to fill the ring, which needs only one slot for one step.
  ORTGDN_DEVICE StripStream(const Panel& panel, const StripRange& range, const Place& first,
                            char* ring)
      : source_(panel),
        range_(range),
        swiglu_(panel.swiglu),

        ring_(ring),
        copied_(first),
        read_(first) {
    Seek();
#pragma unroll 1
    for (int slot = 0; slot < kStripSlots; ++slot) CopyNext(ring_ + slot * kStripBytes);
  }

  // Calls finish(strip, sum) with the warp's part of each strip that it has a step of.
  template <typename Finish>
  ORTGDN_DEVICE void Multiply(const uint4* pieces, const float4* factors, Finish finish) {
    static_assert(kStripSlots == 2);
    char* data = ring_;
#pragma unroll 1
    while (read_.count > 0) {
      float sums[2] = {};
#pragma unroll 1
      do {
        AwaitCopyGroups(kStripSlots - 1);
        __syncwarp();
        Kind::Multiply(data, source_.halved(), pieces + read_.step * (4 * Kind::kRuns),
                       factors + read_.step * (Kind::kRuns / 2), sums);
        __syncwarp();
        CopyNext(data);
        data = data == ring_ ? ring_ + kStripBytes : ring_;
        read_.step += kStride;
      } while (--read_.count > 0 && read_.step < range_.steps);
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

  ORTGDN_DEVICE void CopyNext(char* slot) {
    if (copied_.count > 0) {
      if (copied_.step >= range_.steps) Wrap(copied_), Seek();
      source_.Copy(slot, copied_.step);
      --copied_.count, copied_.step += kStride;
    }
    CommitCopies();
  }

  typename Kind::Source source_;
  const StripRange range_;
  const int swiglu_;
  char* const ring_;
  Place copied_, read_;
};

}  // namespace ortgdn::cuda
