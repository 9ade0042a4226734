// A float vector of the instruction set's width, on the compiler's vector extensions.
//
// Code under simd/ must call no inline function from outside its own namespace, the standard
// library's included, unless that is always inlined: the linker keeps one copy of such a function,
// and could hand the AVX-512 copy to a machine without AVX-512.
#pragma once

#include <cstdint>
#include <utility>

namespace ortgdn::cpu::ORTGDN_PATH {

#if defined(__AVX512F__)
inline constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
inline constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
inline constexpr int kLanes = 4, kRegisters = 32;
#else
inline constexpr int kLanes = 4, kRegisters = 16;
#endif

#define ORTGDN_INLINE inline __attribute__((always_inline))
// An unrolled loop, which lets arrays of vectors live in registers.
#define ORTGDN_EACH(index, count) \
  _Pragma("GCC unroll 16") for (int index = 0; index < (count); ++index)

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));

template <typename To, typename From>
ORTGDN_INLINE To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

template <typename T>
ORTGDN_INLINE T Min(T a, T b) {
  return b < a ? b : a;  // a NaN in `a` stays
}

template <typename T>
ORTGDN_INLINE T Max(T a, T b) {
  return b > a ? b : a;
}

ORTGDN_INLINE Vec Splat(float x) { return x - Vec{}; }

template <typename V = Vec>
ORTGDN_INLINE V Load(const void* from) {
  V v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

// For a value with several uses, which GCC would otherwise load again for each.
ORTGDN_INLINE Vec LoadOnce(const void* from) {
  Vec v = Load(from);
#ifdef __AVX2__
  asm("" : "+v"(v));
#endif
  return v;
}

template <typename V>
ORTGDN_INLINE void Store(void* to, V v) {
  __builtin_memcpy(to, &v, sizeof v);
}

// The address need not be valid.
template <int kCache>
ORTGDN_INLINE void Prefetch(const void* base, int64_t offset) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(base) + offset;
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, kCache == 1 ? 3 : 2);
}

template <int... kLane>
ORTGDN_INLINE Ints LaneNumbers(std::integer_sequence<int, kLane...>) {
  return Ints{kLane...};
}

ORTGDN_INLINE Ints LaneNumbers() { return LaneNumbers(std::make_integer_sequence<int, kLanes>()); }

// Lanes of a, and from kLanes on, of b.
template <int... kFrom>
ORTGDN_INLINE Vec Shuffle(Vec a, Vec b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kFrom...);
#else
  return __builtin_shuffle(a, b, Bits{kFrom...});
#endif
}

template <int kBlock, bool kOdd, int kLane>
inline constexpr int kInterleavedFrom =
    (kLane & kBlock ? kLanes + kLane - kBlock : kLane) + (kOdd ? kBlock : 0);

// Views a and b as alternating blocks of kBlock lanes, and interleaves their even or odd blocks.
template <int kBlock, bool kOdd, int... kLane>
ORTGDN_INLINE Vec Interleave(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
  return Shuffle<kInterleavedFrom<kBlock, kOdd, kLane>...>(a, b);
}

template <int kBlock, bool kOdd>
ORTGDN_INLINE Vec Interleave(Vec a, Vec b) {
  return Interleave<kBlock, kOdd>(a, b, std::make_integer_sequence<int, kLanes>());
}

template <int kBlock = 1>
ORTGDN_INLINE void TransposeSquare(Vec (&rows)[kLanes]) {
  if constexpr (kBlock < kLanes) {
    ORTGDN_EACH(i, kLanes) {
      if (i & kBlock) continue;
      const Vec a = rows[i], b = rows[i + kBlock];
      rows[i] = Interleave<kBlock, false>(a, b);
      rows[i + kBlock] = Interleave<kBlock, true>(a, b);
    }
    TransposeSquare<2 * kBlock>(rows);
  }
}

// Adds neighbouring blocks: a's sums land in the even blocks, and b's in the odd ones.
template <int kBlock>
ORTGDN_INLINE Vec Fold(Vec a, Vec b) {
  return Interleave<kBlock, false>(a, b) + Interleave<kBlock, true>(a, b);
}

// The sum of all blocks, in every block.
template <int kBlock>
ORTGDN_INLINE Vec SumBlocks(Vec v) {
  if constexpr (kBlock < kLanes) return SumBlocks<2 * kBlock>(Fold<kBlock>(v, v));
  return v;
}

ORTGDN_INLINE float Sum(Vec v) { return SumBlocks<1>(v)[0]; }

template <int kBlock = 1>
ORTGDN_INLINE float Highest(Vec v) {
  if constexpr (kBlock == kLanes) {
    return v[0];
  } else {
    return Highest<2 * kBlock>(
        Max(Interleave<kBlock, false>(v, v), Interleave<kBlock, true>(v, v)));
  }
}

}  // namespace ortgdn::cpu::ORTGDN_PATH
