// Reading quantised weights: FP8 codes, and the scales and zero points of a group of blocks.
#pragma once

#include "cpu/simd/products/operand.h"

namespace ortgdn::cpu::ORTGDN_PATH {

static_assert(kGroupSize <= kOverrun);

template <typename V>
ORTGDN_INLINE V Pick(V from, Ints lanes) {
#if defined(__clang__) && defined(__AVX512F__)
  return V(_mm512_permutexvar_epi32(__m512i(lanes), __m512i(from)));
#elif defined(__clang__) && defined(__AVX2__)
  return V(_mm256_permutevar8x32_epi32(__m256i(from), __m256i(lanes)));
#elif defined(__clang__)
  V picked;
  ORTGDN_EACH(i, kLanes) picked[i] = from[lanes[i]];
  return picked;
#else
  return __builtin_shuffle(from, lanes);
#endif
}

// kLanes FP8 codes, over kFp8Factor: their bits, moved into place, are float16 numbers.
inline constexpr float kFp8Factor = 256;
ORTGDN_INLINE Vec LoadFp8(const void* codes) {
  using Shorts = int16_t __attribute__((vector_size(2 * kLanes)));
  // GCC 12 would widen each half of the vector apart.
#if defined(__AVX512F__)
  const Shorts wide = Shorts(_mm256_cvtepi8_epi16(Load<__m128i>(codes)));
#elif defined(__AVX2__)
  const Shorts wide = Shorts(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(Load<int64_t>(codes))));
#else
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  const Shorts wide = __builtin_convertvector(Load<Bytes>(codes), Shorts);
#endif
  return FromFloat16(Halves(wide) << 7 & 0xbf80);
}

// The same of a row that has `left` more.
ORTGDN_INLINE Vec LoadFp8(const void* codes, int left) {
  if (left >= kLanes) return LoadFp8(codes);
  char padded[kLanes] = {};
  __builtin_memcpy(padded, codes, left);
  return LoadFp8(padded);
}

// Lane i stands for the 32 weights from column + 32 i on, whatever the matrix's own block size.
class BlockReader {
 public:
  ORTGDN_INLINE explicit BlockReader(const WeightMatrix& w)
      : type_(w.type),
        columns_(w.columns),
        shift_(__builtin_ctz(w.block_size)),
        blocks_(LaneNumbers() * kBlockSize >> shift_) {}

  // Zero past the row's end.
  ORTGDN_INLINE Vec Scales(const void* row, int column) const {
    const Vec scales = Pick(LoadAs(type_, row, column >> shift_), blocks_);
    return LaneNumbers() * kBlockSize < columns_ - column ? scales : Vec{};
  }

  // How far the zero points lie below the usual one.
  template <int kBits>
  ORTGDN_INLINE Vec Offsets(const uint8_t* row, int column) const {
    const int first_bit = (column >> shift_) * kBits;
    const Bits words = Load<Bits>(row + first_bit / 8);
    const Ints bits = blocks_ * kBits + first_bit % 8;
    const Bits points = Pick(words, bits >> 5) >> Bits(bits & 31) & ((1 << kBits) - 1);
    return ToFloats((1 << (kBits - 1)) - Ints(points));
  }

 private:
  const DType type_;
  const int columns_, shift_;
  const Ints blocks_;  // each lane's, counted from the first lane's
};

}  // namespace ortgdn::cpu::ORTGDN_PATH
