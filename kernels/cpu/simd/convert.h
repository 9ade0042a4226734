// Loading and storing float vectors as any element type. Narrowing rounds to nearest even.
#pragma once

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "cpu/matrix.h"
#include "cpu/simd/vector.h"

namespace ortgdn::cpu::ORTGDN_PATH {

using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

#if defined(__AVX512F__)
// The forms without a mask draw a false warning from GCC 12.
ORTGDN_INLINE Vec FromFloat16(Halves h) { return _mm512_maskz_cvtph_ps(-1, BitCast<__m256i>(h)); }
ORTGDN_INLINE Halves ToFloat16(Vec v) {
  return BitCast<Halves>(_mm512_maskz_cvtps_ph(-1, v, _MM_FROUND_TO_NEAREST_INT));
}
#elif defined(__AVX2__)
ORTGDN_INLINE Vec FromFloat16(Halves h) { return _mm256_cvtph_ps(BitCast<__m128i>(h)); }
ORTGDN_INLINE Halves ToFloat16(Vec v) {
  return BitCast<Halves>(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}
#elif defined(__aarch64__)
ORTGDN_INLINE Vec FromFloat16(Halves h) { return vcvt_f32_f16(BitCast<float16x4_t>(h)); }
ORTGDN_INLINE Halves ToFloat16(Vec v) { return BitCast<Halves>(vcvt_f16_f32(v)); }
#else
// A float16 subnormal counts units of 2^-24, as does the mantissa of a float from 0.5 to 1.
inline constexpr uint32_t kOneHalf = 0x3f000000, kRebias = (127 - 15) << 23;

ORTGDN_INLINE Vec FromFloat16(Halves h) {
  const Bits bits = __builtin_convertvector(h, Bits), magnitude = bits & 0x7fff;
  const Bits subnormal = BitCast<Bits>(BitCast<Vec>(magnitude | kOneHalf) - 0.5f);
  const Bits normal = (magnitude << 13) + kRebias;
  const Bits wide = magnitude < 0x400 ? subnormal : magnitude < 0x7c00 ? normal : normal + kRebias;
  return BitCast<Vec>(wide | (bits & 0x8000) << 16);
}

ORTGDN_INLINE Halves ToFloat16(Vec v) {
  const Bits bits = BitCast<Bits>(v), magnitude = bits & 0x7fffffff;
  const Vec size = BitCast<Vec>(magnitude);
  const Bits subnormal = BitCast<Bits>(size + 0.5f) - kOneHalf;
  const Bits normal = (magnitude - kRebias + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Bits infinite_or_nan = size == size ? Bits{} + 0x7c00 : Bits{} + 0x7e00;
  const Bits narrow = size < 0x1p-14f ? subnormal : size < 0x1p16f ? normal : infinite_or_nan;
  return __builtin_convertvector(narrow | (bits >> 16 & 0x8000), Halves);
}
#endif

ORTGDN_INLINE Vec FromBFloat16(Halves h) {
  // GCC 12 would widen each half of the vector apart.
#if defined(__AVX512F__)
  return Vec(Bits(_mm512_maskz_cvtepu16_epi32(-1, __m256i(h))) << 16);
#elif defined(__AVX2__)
  return Vec(Bits(_mm256_cvtepu16_epi32(__m128i(h))) << 16);
#elif defined(__aarch64__)
  return Vec(vshll_n_u16(h, 16));
#else
  return Vec(__builtin_convertvector(h, Bits) << 16);
#endif
}

ORTGDN_INLINE Halves ToBFloat16(Vec v) {
  const Bits bits = BitCast<Bits>(v);
  const Bits rounded = v == v ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000;
  return __builtin_convertvector(rounded >> 16, Halves);
}

ORTGDN_INLINE Vec LoadAs(DType type, const void* row, int64_t column) {
  if (type == DType::kFloat32) return Load(static_cast<const float*>(row) + column);
  const Halves h = Load<Halves>(static_cast<const uint16_t*>(row) + column);
  return type == DType::kFloat16 ? FromFloat16(h) : FromBFloat16(h);
}

ORTGDN_INLINE void StoreAs(DType type, void* row, int64_t column, Vec v) {
  if (type == DType::kFloat32) return Store(static_cast<float*>(row) + column, v);
  Store(static_cast<uint16_t*>(row) + column,
        type == DType::kFloat16 ? ToFloat16(v) : ToBFloat16(v));
}

// Access to the leading lanes of a vector. Code written against `Load` and `Store` of these
// serves both the body of a row and its end.
struct AllFloatLanes {
  ORTGDN_INLINE Vec Load(Source from, int64_t row, int64_t column) const {
    return LoadAs(DType::kFloat32, from.data, row * from.stride + column);
  }
  ORTGDN_INLINE void Store(Target to, int64_t row, int64_t column, Vec v) const {
    StoreAs(DType::kFloat32, to.data, row * to.stride + column, v);
  }
};

struct AllLanes {
  ORTGDN_INLINE Vec Load(Source from, int64_t row, int64_t column) const {
    return LoadAs(from.type, from.data, row * from.stride + column);
  }
  ORTGDN_INLINE void Store(Target to, int64_t row, int64_t column, Vec v) const {
    StoreAs(to.type, to.data, row * to.stride + column, v);
  }
};

struct SomeLanes {
  int64_t count;

  __attribute__((noinline)) Vec Load(Source from, int64_t row, int64_t column) const {
    char bytes[sizeof(Vec)] = {};
    __builtin_memcpy(bytes, from.At(row, column).data, count * SizeOf(from.type));
    return LoadAs(from.type, bytes, 0);
  }
  __attribute__((noinline)) void Store(Target to, int64_t row, int64_t column, Vec v) const {
    char bytes[sizeof(Vec)];
    StoreAs(to.type, bytes, 0, v);
    __builtin_memcpy(to.At(row, column).data, bytes, count * SizeOf(to.type));
  }
};

template <typename... Matrices>
ORTGDN_INLINE bool AllFloat(const Matrices&... matrices) {
  return ((matrices.type == DType::kFloat32) && ...);
}

// Calls body(column, lanes) for each vector of a row. `all_float` spares it the type tests.
template <typename Body>
ORTGDN_INLINE void ForEachVector(int64_t columns, bool all_float, Body body) {
  int64_t column = 0;
  if (all_float) {
    for (; column + kLanes <= columns; column += kLanes) body(column, AllFloatLanes{});
  } else {
    for (; column + kLanes <= columns; column += kLanes) body(column, AllLanes{});
  }
  if (column < columns) body(column, SomeLanes{columns - column});
}

}  // namespace ortgdn::cpu::ORTGDN_PATH
