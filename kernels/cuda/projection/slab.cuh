// Sixteen rows of weights on their way from memory to the tensor cores, as mma's left operand.
//
// The order of a sum is free, so in each run of 32 columns lane i takes columns 8 * (i % 4) to
// 8 * (i % 4) + 7 of rows i / 4 and i / 4 + 8, and the same columns of token i / 4. Weights and
// activations are then both read as they are stored.
#pragma once

#include "cuda/common/mma.cuh"
#include "cuda/projection/panel.h"

namespace ortgdn::cuda {

inline constexpr int kRunColumns = 32;

// The bytes from token to token of activations in shared memory, which avoid bank conflicts.
ORTGDN_ANYWHERE constexpr int TokenPitch(int columns) { return 2 * columns + 64; }

// The weights of one run, for two products.
struct Run16x32 {
  uint4 first, second;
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

// One step of a slab in shared memory. Each row has its weights or codes, then 16 bytes for its
// scales. Zero points follow the rows: two aligned words that hold them, and where they begin.
template <DType T, int kBits, bool kZeroPoints, int kStep>
class Slab {
 public:
  static constexpr int kColumns = kStep;
  static constexpr int kRuns = kColumns / kRunColumns;
  static constexpr int kBytes = SlabBytes(kBits, kZeroPoints, kColumns);
  static constexpr float kSumScale = kBits ? Codes<T, kBits>::kSumScale : 1;

  // A warp starts to copy the slab that gives the outputs from `row` on. Rows from `end` on are
  // left as they were, which can spoil only their own sums.
  static ORTGDN_DEVICE void Copy(char* to, const Panel& panel, int row, int end, int step) {
    constexpr int kPieces = kDataBytes / 16, kRowsAtOnce = 32 / kPieces;
    const int second = panel.swiglu ? 0 : 8, piece = Lane() % kPieces * 16;
#pragma unroll
    for (int i = 0; i < kSlabRows; i += kRowsAtOnce) {
      const int from = row + i / 8 * second + i % 8 + Lane() / kPieces;
      const char* data = panel.halves[i / 8].data + (step * kDataBytes + piece);
      if (from < end) {
        CopyPiece(to + (i + Lane() / kPieces) * kPitch + piece,
                  data + int64_t{from} * panel.data_stride);
      }
    }
    if constexpr (kBits != 0) {
      const int i = Lane() % 16, word = Lane() / 16 * 4, from = row + i / 8 * second + i % 8;
      if (from >= end) return;
      const int bytes = 16 >> panel.shift;
      const char* scales = (i < 8 ? panel.halves[0].scales : panel.halves[1].scales) +
                           int64_t{from} * panel.scale_stride + step * bytes;
      char* place = to + i * kPitch + kDataBytes;
      if (bytes == 16 && word == 0) CopyPiece(place, scales);
      if (bytes < 16 && word < bytes) CopyWord(place + word, scales + word);
      if constexpr (kZeroPoints) {
        const int zero_bytes = kBits >> panel.shift;
        const char* zeros = (i < 8 ? panel.halves[0].zero_points : panel.halves[1].zero_points) +
                            int64_t{from} * panel.zero_stride + step * zero_bytes;
        const int skipped = reinterpret_cast<uintptr_t>(zeros) % 4;
        place = to + kZerosAt + 12 * i;
        if (word < zero_bytes) CopyWord(place + word, zeros - skipped + word);
        if (word == 0) *reinterpret_cast<int*>(place + 8) = skipped;
      }
    }
  }

  // A slab whose copies are done.
  ORTGDN_DEVICE Slab(const char* data, int shift) : data_(data), shift_(shift) {
    if constexpr (kZeroPoints) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int at = kZerosAt + 12 * (Lane() / 4 + 8 * half);
        const uint32_t* words = reinterpret_cast<const uint32_t*>(data + at);
        zeros_[half] = kBits == 4 ? words[0] >> words[2] % 4 * 8 : at + words[2] % 4;
      }
    }
  }

  ORTGDN_DEVICE Run16x32 Read(int run) const {
    uint2 nibbles{};
    if (kBits == 4) nibbles = LoadHalfBlock(data_ + Lane() % 16 * kPitch + 16 * run);
    const uint4 a = ReadRow(0, run, nibbles.x), b = ReadRow(1, run, nibbles.y);
    return {{a.x, b.x, a.y, b.y}, {a.z, b.z, a.w, b.w}};
  }

 private:
  static_assert(kBits == 0 || kStep == kStepColumns);
  static constexpr int kPitch = SlabPitch(kBits, kColumns), kDataBytes = kPitch - 16;
  static constexpr int kZerosAt = kSlabRows * kPitch;

  ORTGDN_DEVICE uint4 ReadRow(int half, int run, uint32_t nibbles) const {
    const char* row = data_ + (Lane() / 4 + 8 * half) * kPitch;
    if constexpr (kBits == 0) {
      return reinterpret_cast<const uint4*>(row)[4 * run + Lane() % 4];
    } else {
      using Format = Codes<T, kBits>;
      const int block = run >> shift_;
      uint2 codes{nibbles, 0};
      if (kBits == 8) codes = reinterpret_cast<const uint2*>(row)[4 * run + Lane() % 4];
      uint32_t offset = Format::MiddleOffset();
      if constexpr (kZeroPoints) {
        offset = Format::Offset(kBits == 4 ? zeros_[half] >> 4 * block & 15
                                           : static_cast<uint8_t>(data_[zeros_[half] + block]));
      }
      const uint16_t scale = reinterpret_cast<const uint16_t*>(row + kDataBytes)[block];
      return Format::Weights(codes.x, codes.y, offset, Twice(scale));
    }
  }

  const char* data_;
  int shift_;
  uint32_t zeros_[2];  // four-bit ones themselves, or where eight-bit ones lie
};

template <typename Kind>
struct SlabTag {
  using Type = Kind;
};

// Calls body(tag) with the kind of slab that a panel needs. Dense steps have kDenseColumns.
template <DType T, int kDenseColumns, typename Body>
ORTGDN_DEVICE void SwitchSlab(const Panel& panel, Body body) {
  const bool zero_points = panel.halves[0].zero_points;
  if (panel.bits == 0) {
    body(SlabTag<Slab<T, 0, false, kDenseColumns>>{});
  } else if (panel.bits == 4 && !zero_points) {
    body(SlabTag<Slab<T, 4, false, kStepColumns>>{});
  } else if (panel.bits == 4) {
    body(SlabTag<Slab<T, 4, true, kStepColumns>>{});
  } else if (!zero_points) {
    body(SlabTag<Slab<T, 8, false, kStepColumns>>{});
  } else {
    body(SlabTag<Slab<T, 8, true, kStepColumns>>{});
  }
}

}  // namespace ortgdn::cuda
