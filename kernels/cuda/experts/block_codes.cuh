// One lane's 32 consecutive weights of a row, which share a scale, on their way to the tensor
// cores. Codes i and i + 4 of each eight make a pair, because that takes the fewest instructions.
#pragma once

#include "cuda/experts/chunks.h"
#include "cuda/projection/weight_tile.cuh"

namespace ortgdn::cuda {

ORTGDN_DEVICE uint32_t LowBits(const void* address) { return reinterpret_cast<uintptr_t>(address); }

// Eight 16-bit numbers in the order of the codes' pairs.
ORTGDN_DEVICE uint4 Paired(const uint4& x) {
  return {__byte_perm(x.x, x.z, 0x5410), __byte_perm(x.x, x.z, 0x7632),
          __byte_perm(x.y, x.w, 0x5410), __byte_perm(x.y, x.w, 0x7632)};
}

enum class Decoding {
  kDense,
  // As in Codes.
  kInt4,
  kInt8,
  kSymmetricInt4,  // as in SymmetricCodes
  kFp8,            // as in Fp8Codes
};

template <DType T, Decoding kDecoding>
class BlockCodes {
 public:
  static constexpr bool kFp8 = kDecoding == Decoding::kFp8;
  static constexpr bool kOneStep = kDecoding == Decoding::kSymmetricInt4;
  static constexpr bool kDense = kDecoding == Decoding::kDense;
  static constexpr bool kZeroPoints = kDecoding == Decoding::kInt4 || kDecoding == Decoding::kInt8;
  static constexpr int kBits = kDense ? 16 : kFp8 || kDecoding == Decoding::kInt8 ? 8 : 4;
  static constexpr uint32_t kMiddle = 1 << (kBits - 1);
  using Code = Codes<T, kBits>;
  static constexpr int kScaleBytes = kFp8 ? 4 : 2;
  static constexpr float kSumScale = kDense     ? 1
                                     : kOneStep ? SymmetricCodes::kSumScale
                                                : Code::kSumScale;

  // From the byte that holds it.
  static ORTGDN_DEVICE uint32_t ZeroPoint(uint8_t byte, unsigned block) {
    return kBits == 4 ? byte >> block % 2 * 4 & 15 : byte;
  }

  ORTGDN_DEVICE void Set(const char* scale, uint32_t zero) {
    if constexpr (kFp8) {
      scale_ = Fp8Codes<T>::Factor(*reinterpret_cast<const float*>(scale));
    } else if constexpr (!kDense) {
      const uint32_t both = Twice(*reinterpret_cast<const uint16_t*>(scale));
      scale_ = kOneStep ? SymmetricCodes::Factors(both) : both;
      offset_ = kOneStep ? SymmetricCodes::Offsets(both) : Code::Offset(zero);
    }
  }

  // The four pairs of the jth eight, over kSumScale. `j` is a constant that counts up from 0, and
  // load(i) gives the ith 16 bytes of the lane's weights.
  template <typename Load>
  ORTGDN_DEVICE uint4 Weights(int j, Load load) {
    if (kDense) return Paired(load(j));
    const int first = j * kBits / 4 % 4;
    if (first == 0) {
      const uint4 x = load(j * kBits / 16);
      words_[0] = x.x, words_[1] = x.y, words_[2] = x.z, words_[3] = x.w;
    }
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (kBits == 8) {
        const uint32_t both = Permute(words_[first], words_[first + 1], i < 2 ? 0x5410 : 0x7632);
        const uint32_t codes =
            Permute(both, Code::kHalf ? Code::kBase : 0, i % 2 ? 0x5351 : 0x5250);
        pairs[i] = Multiply<T>(kFp8 ? Fp8Codes<T>::Pair(both, i % 2 ? 0xb391 : 0xa280)
                                    : MultiplyAdd<T>(codes, Code::kFactor, offset_),
                               scale_);
      } else {
        // An odd code stays in the high half of its byte, where it counts 16 times.
        const uint32_t word = words_[first] >> i / 2 * 8, mask = i % 2 ? 0x00f000f0 : 0x000f000f;
        if constexpr (kOneStep) {
          pairs[i] = MultiplyAdd<T>(word & mask, Both(scale_, i % 2), offset_);
        } else if constexpr (Code::kHalf) {
          const uint32_t codes = MaskAndSet(word, mask, i % 2 ? 0x54005400 : 0x64006400);
          pairs[i] =
              Multiply<T>(MultiplyAdd<T>(codes, Code::kFactor, Both(offset_, i % 2)), scale_);
        } else {
          const uint32_t factor = i % 2 ? 0x7d007d00 : Code::kFactor;
          pairs[i] = Multiply<T>(MultiplyAdd<T>(word & mask, factor, offset_), scale_);
        }
      }
    }
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
  }

 private:
  uint32_t words_[4], scale_, offset_ = 0;
};

// Calls body(tag) with the BlockCodes that a matrix needs.
template <DType T, typename Body>
ORTGDN_DEVICE void SwitchDecoding(const WeightMatrix& w, Body body) {
  if constexpr (T == DType::kBFloat16) {
    if (w.bits == 4 && !w.zero_points) return body(Tag<BlockCodes<T, Decoding::kSymmetricInt4>>{});
  }
  if (w.bits == 4) return body(Tag<BlockCodes<T, Decoding::kInt4>>{});
  if (w.IsFp8()) return body(Tag<BlockCodes<T, Decoding::kFp8>>{});
  if (w.bits == 8) return body(Tag<BlockCodes<T, Decoding::kInt8>>{});
  body(Tag<BlockCodes<T, Decoding::kDense>>{});
}

}  // namespace ortgdn::cuda
