// Dequantising in registers, two 16-bit weights to a word.
#pragma once

#include "cuda/common/elements.cuh"

namespace ortgdn::cuda {

ORTGDN_DEVICE uint32_t Twice(uint16_t half) {
  uint32_t word;
  asm("mov.b32 %0, {%1, %1};" : "=r"(word) : "h"(half));
  return word;
}

// One half of a word, twice. It costs nothing as the operand of a product.
ORTGDN_DEVICE uint32_t Both(uint32_t word, int which) {
  uint16_t halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
  return Twice(halves[which]);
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

// For 4-bit codes without zero points, in bfloat16, one instruction gives code * scale - 8 * scale,
// which also rounds once. It works at 2^-32 of the weights' size, as a code's bits mean
// code * 2^-133, and so holds for scales below 2^27.
struct SymmetricCodes {
  static constexpr float kSumScale = 0x1p32f;

  // What multiplies a low nibble, and in the other half a high one: 2^101 and 2^97 times `scales`.
  static ORTGDN_DEVICE uint32_t Factors(uint32_t scales) {
    return Multiply<DType::kBFloat16>(scales, 0x70007200);
  }
  // What is then added: -8 * 2^-32 times `scales`.
  static ORTGDN_DEVICE uint32_t Offsets(uint32_t scales) {
    return Multiply<DType::kBFloat16>(scales, 0xb100b100);
  }
};

// As Codes, for FP8. A code's bits, moved into place, are a 16-bit float of its value over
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

}  // namespace ortgdn::cuda
