// Dot products of bytes: each lane sums four weight codes times four signed activations.
#pragma once

#include "cpu/simd/convert.h"

namespace ortgdn::cpu::ORTGDN_PATH {

ORTGDN_INLINE Vec ToFloats(Ints v) { return __builtin_convertvector(v, Vec); }

// Only VNNI multiplies unsigned bytes by signed ones without saturating. Elsewhere, 8-bit codes
// have their top bit flipped and count as signed.
#ifdef __AVX512VNNI__
inline constexpr bool kUnsignedBytes = true;
#else
inline constexpr bool kUnsignedBytes = false;
#endif

// A sum of at most eight Add calls.
template <int kBits>
class ByteDot {
 public:
#if defined(__AVX512VNNI__)
  ORTGDN_INLINE void Begin(Ints start) { sum_ = start; }
  ORTGDN_INLINE void Add(Bits codes, Bits x) {
#ifdef __clang__  // offered memory for an operand, it always stores it there
    sum_ = Ints(_mm512_dpbusd_epi32(__m512i(sum_), __m512i(codes), __m512i(x)));
#else  // with the intrinsic, GCC 12 copies the sum to another register and back
    asm("vpdpbusd %2, %1, %0" : "+v"(sum_) : "v"(codes), "vm"(x));
#endif
  }
  ORTGDN_INLINE Ints End(Ints) const { return sum_; }
#elif defined(__AVX2__)
  // Sixteen products with 4-bit codes fit in 16 bits, so those are widened only at the end.
  ORTGDN_INLINE void Begin(Ints) { sum_ = Ints{}; }
  ORTGDN_INLINE void Add(Bits codes, Bits x) {
    if constexpr (kBits == 4) {
      sum_ = Ints(Shorts(sum_) + Pairs(codes, x));
    } else {
      sum_ += Widen(Pairs(WithSign(codes, codes), WithSign(x, codes)));
    }
    asm("" : "+v"(sum_));  // or GCC gathers all the products first, and spills them
  }
  ORTGDN_INLINE Ints End(Ints start) const {
    return kBits == 4 ? Widen(Shorts(sum_)) + start : sum_;
  }
#else
  ORTGDN_INLINE void Begin(Ints start) { sum_ = start; }
  ORTGDN_INLINE void Add(Bits codes, Bits x) {
#if defined(__ARM_FEATURE_DOTPROD)
    sum_ = vdotq_s32(sum_, int8x16_t(codes), int8x16_t(x));
#elif defined(__aarch64__)
    const int8x16_t a = int8x16_t(codes), b = int8x16_t(x);
    const int16x8_t low = vmull_s8(vget_low_s8(a), vget_low_s8(b));
    sum_ = vpadalq_s16(sum_, vpaddq_s16(low, vmull_high_s8(a, b)));
#else
    const auto odd = [](Bits v) { return Shorts(v) >> 8; };
    const Bits pairs = Bits(odd(codes) * odd(x) + odd(codes << 8) * odd(x << 8));
    sum_ += (Ints(pairs) >> 16) + (Ints(pairs << 16) >> 16);
#endif
  }
  ORTGDN_INLINE Ints End(Ints) const { return sum_; }
#endif

 private:
  using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));

#if defined(__AVX512F__)
  static ORTGDN_INLINE Shorts Pairs(Bits a, Bits b) {
    return Shorts(_mm512_maddubs_epi16(__m512i(a), __m512i(b)));
  }
  static ORTGDN_INLINE Ints Widen(Shorts v) {
    return Ints(_mm512_madd_epi16(__m512i(v), _mm512_set1_epi16(1)));
  }
  static ORTGDN_INLINE Bits WithSign(Bits v, Bits sign) {
    return Bits(_mm512_mask_sub_epi8(__m512i(v), _mm512_movepi8_mask(__m512i(sign)), __m512i{},
                                     __m512i(v)));
  }
#elif defined(__AVX2__)
  static ORTGDN_INLINE Shorts Pairs(Bits a, Bits b) {
    return Shorts(_mm256_maddubs_epi16(__m256i(a), __m256i(b)));
  }
  static ORTGDN_INLINE Ints Widen(Shorts v) {
    return Ints(_mm256_madd_epi16(__m256i(v), _mm256_set1_epi16(1)));
  }
  static ORTGDN_INLINE Bits WithSign(Bits v, Bits sign) {
    return Bits(_mm256_sign_epi8(__m256i(v), __m256i(sign)));
  }
#endif

  Ints sum_;
};

// What ByteDot takes a code of weight zero for, without zero points.
template <int kBits>
inline constexpr int kDotZero = kBits == 4       ? 8
                                : kUnsignedBytes ? 128
                                                 : 0;

// The codes in stored words, for ByteDot. Of 4-bit codes, the even or the odd ones.
template <int kBits>
ORTGDN_INLINE Bits Codes(Vec words, bool odd) {
  if constexpr (kBits == 4) return Bits(words) >> (odd ? 4 : 0) & 0x0f0f0f0f;
  return kUnsignedBytes ? Bits(words) : Bits(words) ^ 0x80808080;
}

}  // namespace ortgdn::cpu::ORTGDN_PATH
