// Reading the scales and zero points of quantised weights, a group of blocks at a time.
#pragma once

#include "cpu/simd/products/operand.h"

namespace ortgdn::cpu::ORTGDN_PATH {

template <typename V>
ORTGDN_INLINE V Pick(V from, Ints lanes) {
#ifdef __clang__
  V picked;
  ORTGDN_EACH(i, kLanes) picked[i] = from[lanes[i]];
  return picked;
#else
  return __builtin_shuffle(from, lanes);
#endif
}

// Loads may run on from a row into the next, but not past the end of the array.
class Bounded {
 public:
  ORTGDN_INLINE Bounded(const void* last_row, int64_t row_bytes)
      : end_(last_row ? static_cast<const char*>(last_row) + row_bytes : nullptr) {}

  // `at` itself, or a copy in `spare` that is padded with zeros.
  template <int kBytes>
  ORTGDN_INLINE const char* Read(const void* at, char (&spare)[kBytes]) const {
    const char* bytes = static_cast<const char*>(at);
    if (__builtin_expect(end_ - bytes >= kBytes, 1)) return bytes;
    Pad(bytes, end_ - bytes, spare, kBytes);
    return spare;
  }

 private:
  __attribute__((noinline, cold)) static void Pad(const char* from, int64_t count, char* to,
                                                  int size) {
    __builtin_memset(to, 0, size);
    __builtin_memcpy(to, from, count);
  }

  const char* end_;
};

// Lane i stands for the 32 weights from column + 32 i on, whatever the matrix's own block size.
class BlockReader {
 public:
  ORTGDN_INLINE explicit BlockReader(const WeightMatrix& w)
      : w_(w),
        shift_(__builtin_ctz(w.block_size)),
        blocks_(LaneNumbers() * kBlockSize >> shift_),
        scales_(w.Scales(w.rows - 1), w.ScaleBytes()),
        zero_points_(w.ZeroPoints(w.rows - 1), w.ZeroPointBytes()) {}

  // Zero past the row's end.
  ORTGDN_INLINE Vec Scales(const void* row, int column) const {
    char spare[sizeof(Vec)];
    const char* at = static_cast<const char*>(row) + (column >> shift_) * SizeOf(w_.type);
    const Vec scales = Pick(LoadAs(w_.type, scales_.Read(at, spare), 0), blocks_);
    return LaneNumbers() * kBlockSize < w_.columns - column ? scales : Vec{};
  }

  // How far the zero points lie below the usual one.
  template <int kBits>
  ORTGDN_INLINE Vec Offsets(const uint8_t* row, int column) const {
    char spare[sizeof(Bits)];
    const int first_bit = (column >> shift_) * kBits;
    const Bits words = Load<Bits>(zero_points_.Read(row + first_bit / 8, spare));
    const Ints bits = blocks_ * kBits + first_bit % 8;
    const Bits points = Pick(words, bits >> 5) >> Bits(bits & 31) & ((1 << kBits) - 1);
    return ToFloats((1 << (kBits - 1)) - Ints(points));
  }

 private:
  const WeightMatrix w_;
  const int shift_;
  const Ints blocks_;  // each lane's, counted from the first lane's
  const Bounded scales_, zero_points_;
};

}  // namespace ortgdn::cpu::ORTGDN_PATH
