// Reading and writing the three element types. Arithmetic is always float. A load returns raw bits
// and is decoded apart, so that many loads can be in flight before the first is needed. Where
// `type` is a constant, its branches fold away.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "params.h"

#define ORTGDN_DEVICE __device__ __forceinline__

namespace ortgdn::cuda {

ORTGDN_ANYWHERE const void* Advance(const void* data, DType type, int64_t elements) {
  return static_cast<const char*>(data) + elements * SizeOf(type);
}

ORTGDN_ANYWHERE void* Advance(void* data, DType type, int64_t elements) {
  return static_cast<char*>(data) + elements * SizeOf(type);
}

ORTGDN_DEVICE uint32_t LoadBits(const void* data, DType type, int64_t i) {
  if (type == DType::kFloat32) return static_cast<const uint32_t*>(data)[i];
  return static_cast<const uint16_t*>(data)[i];
}

ORTGDN_DEVICE uint32_t LoadBits(const Rows& rows, DType type, int64_t row, int64_t column) {
  return LoadBits(rows.data, type,
                  int64_t{static_cast<int>(row)} * static_cast<int>(rows.stride) + column);
}

ORTGDN_DEVICE void StoreBits(void* data, DType type, int64_t i, uint32_t bits) {
  if (type == DType::kFloat32) {
    static_cast<uint32_t*>(data)[i] = bits;
  } else {
    static_cast<uint16_t*>(data)[i] = static_cast<uint16_t>(bits);
  }
}

ORTGDN_DEVICE float Decode(uint32_t bits, DType type) {
  if (type == DType::kFloat16) return __half2float(__ushort_as_half(static_cast<uint16_t>(bits)));
  return __uint_as_float(type == DType::kBFloat16 ? bits << 16 : bits);
}

ORTGDN_DEVICE uint32_t Encode(float value, DType type) {
  if (type == DType::kFloat16) return __half_as_ushort(__float2half_rn(value));
  if (type == DType::kBFloat16) return __bfloat16_as_ushort(__float2bfloat16_rn(value));
  return __float_as_uint(value);
}

ORTGDN_DEVICE float Load(const void* data, DType type, int64_t i) {
  return Decode(LoadBits(data, type, i), type);
}

ORTGDN_DEVICE void Store(void* data, DType type, int64_t i, float value) {
  StoreBits(data, type, i, Encode(value, type));
}

template <DType T>
using Bits = std::conditional_t<T == DType::kFloat32, uint32_t, uint16_t>;

// Elements a fixed distance apart. kernels/ort keeps every such distance within an int.
template <DType T>
struct Strided {
  Bits<T>* data;
  int step;

  ORTGDN_DEVICE Strided(const void* base, int64_t offset, int64_t step)
      : data(static_cast<Bits<T>*>(const_cast<void*>(base)) + offset),
        step(static_cast<int>(step)) {}
  // One column of a matrix, from `row` on.
  ORTGDN_DEVICE Strided(const Rows& rows, int64_t row, int column)
      : Strided(rows.data, int64_t{static_cast<int>(row)} * static_cast<int>(rows.stride) + column,
                rows.stride) {}

  ORTGDN_DEVICE Bits<T>& operator[](int i) const { return data[int64_t{i} * step]; }
  ORTGDN_DEVICE Strided From(int i) const { return {&(*this)[i], 0, step}; }
};

// Two 16-bit elements in one word.
template <DType T>
ORTGDN_DEVICE uint32_t Pack(float low, float high) {
  uint32_t word;
  if constexpr (T == DType::kFloat16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

template <DType T>
ORTGDN_DEVICE float2 Unpack(uint32_t word) {
  if constexpr (T == DType::kFloat16) {
    return __half22float2(*reinterpret_cast<const __half2*>(&word));
  } else {
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000u)};
  }
}

template <DType T>
ORTGDN_DEVICE uint32_t Multiply(uint32_t a, uint32_t b) {
  using Pair = std::conditional_t<T == DType::kFloat16, __half2, __nv_bfloat162>;
  const Pair product = __hmul2(reinterpret_cast<const Pair&>(a), reinterpret_cast<const Pair&>(b));
  return reinterpret_cast<const uint32_t&>(product);
}

template <DType T>
ORTGDN_DEVICE uint32_t MultiplyAdd(uint32_t a, uint32_t b, uint32_t c) {
  using Pair = std::conditional_t<T == DType::kFloat16, __half2, __nv_bfloat162>;
  const Pair result = __hfma2(reinterpret_cast<const Pair&>(a), reinterpret_cast<const Pair&>(b),
                              reinterpret_cast<const Pair&>(c));
  return reinterpret_cast<const uint32_t&>(result);
}

// Four consecutive elements, moved in one aligned access.
template <DType T>
struct alignas(8) Quad {
  uint32_t low, high;

  static ORTGDN_DEVICE Quad Of(const float (&x)[4]) {
    return {Pack<T>(x[0], x[1]), Pack<T>(x[2], x[3])};
  }
  ORTGDN_DEVICE void To(float (&x)[4]) const {
    const float2 a = Unpack<T>(low), b = Unpack<T>(high);
    x[0] = a.x, x[1] = a.y, x[2] = b.x, x[3] = b.y;
  }
};

template <>
struct alignas(16) Quad<DType::kFloat32> {
  float a, b, c, d;

  static ORTGDN_DEVICE Quad Of(const float (&x)[4]) { return {x[0], x[1], x[2], x[3]}; }
  ORTGDN_DEVICE void To(float (&x)[4]) const { x[0] = a, x[1] = b, x[2] = c, x[3] = d; }
};

template <DType T>
ORTGDN_DEVICE Quad<T> LoadQuad(const void* data, int64_t i) {
  return *static_cast<const Quad<T>*>(Advance(data, T, i));
}

// These give zero unless `wanted`. Written as a conditional, the compiler may wait for each load in
// order to select its result.
#define ORTGDN_LOAD_IF(condition, load) \
  "{ .reg .pred wanted; setp.ne.b32 wanted, " condition ", 0; @wanted ld.global." load "; }"

template <DType T>
ORTGDN_DEVICE uint32_t LoadBitsIf(bool wanted, const Bits<T>* at) {
  uint32_t x = 0;
  if constexpr (T == DType::kFloat32) {
    asm volatile(ORTGDN_LOAD_IF("%2", "b32 %0, [%1]")
                 : "+r"(x)
                 : "l"(at), "r"(int{wanted})
                 : "memory");
  } else {
    asm volatile(ORTGDN_LOAD_IF("%2", "u16 %0, [%1]")
                 : "+r"(x)
                 : "l"(at), "r"(int{wanted})
                 : "memory");
  }
  return x;
}

// These leave their destinations alone unless `wanted`.
ORTGDN_DEVICE void LoadWordsIf(bool wanted, const void* at, uint32_t& a, uint32_t& b) {
  asm volatile(ORTGDN_LOAD_IF("%3", "v2.b32 {%0, %1}, [%2]")
               : "+r"(a), "+r"(b)
               : "l"(at), "r"(int{wanted})
               : "memory");
}

ORTGDN_DEVICE void LoadWordsIf(bool wanted, const void* at, uint4& x) {
  asm volatile(ORTGDN_LOAD_IF("%5", "v4.b32 {%0, %1, %2, %3}, [%4]")
               : "+r"(x.x), "+r"(x.y), "+r"(x.z), "+r"(x.w)
               : "l"(at), "r"(int{wanted})
               : "memory");
}

#undef ORTGDN_LOAD_IF

template <DType T>
ORTGDN_DEVICE Quad<T> LoadQuadIf(bool wanted, const void* at) {
  uint4 x{};
  if constexpr (T == DType::kFloat32) {
    LoadWordsIf(wanted, at, x);
    return {__uint_as_float(x.x), __uint_as_float(x.y), __uint_as_float(x.z), __uint_as_float(x.w)};
  } else {
    LoadWordsIf(wanted, at, x.x, x.y);
    return {x.x, x.y};
  }
}

template <DType T>
ORTGDN_DEVICE void StoreQuad(void* data, int64_t i, const float (&x)[4]) {
  *static_cast<Quad<T>*>(Advance(data, T, i)) = Quad<T>::Of(x);
}

// One element, or four that are aligned.
template <DType T, int kWidth>
ORTGDN_DEVICE void LoadSome(const void* data, int64_t i, float (&x)[kWidth]) {
  if constexpr (kWidth == 4) {
    LoadQuad<T>(data, i).To(x);
  } else {
    x[0] = Load(data, T, i);
  }
}

template <DType T, int kWidth>
ORTGDN_DEVICE void StoreSome(void* data, int64_t i, const float (&x)[kWidth]) {
  if constexpr (kWidth == 4) {
    StoreQuad<T>(data, i, x);
  } else {
    Store(data, T, i, x[0]);
  }
}

template <DType T>
struct TypeTag {
  static constexpr DType kType = T;
};

// Branches on a run-time type once, around a whole unrolled loop.
template <typename Body>
ORTGDN_DEVICE void SwitchType(DType type, Body body) {
  if (type == DType::kFloat32) {
    body(TypeTag<DType::kFloat32>{});
  } else if (type == DType::kFloat16) {
    body(TypeTag<DType::kFloat16>{});
  } else {
    body(TypeTag<DType::kBFloat16>{});
  }
}

}  // namespace ortgdn::cuda
