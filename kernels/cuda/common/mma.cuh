// Warp-level matrix instructions, and the loads and stores of their operands.
//
// A 16 x 16 accumulator is 8 floats a lane: pair i lies in row Lane() / 4 + 8 * (i % 2), from
// column 2 * (Lane() % 4) + 8 * (i / 2). Wider ones continue the pattern, and wgmma's do too.
// Packing each pair into a word gives the left operand of the next product.
#pragma once

#include "cuda/common/threads.cuh"

namespace ortgdn::cuda {

ORTGDN_DEVICE int PairRow(int pair, unsigned lane = Lane()) { return lane / 4 + 8 * (pair % 2); }
ORTGDN_DEVICE int PairColumn(int pair, unsigned lane = Lane()) {
  return 2 * (lane % 4) + 8 * (pair / 2);
}

// Keeps the compiler from moving accesses to these across, as asynchronous products need.
template <int N>
ORTGDN_DEVICE void Pin(float (&x)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(x[i])::"memory");
}

template <int N>
ORTGDN_DEVICE void Pin(uint4 (&x)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    asm volatile("" : "+r"(x[i].x), "+r"(x[i].y), "+r"(x[i].z), "+r"(x[i].w)::"memory");
  }
}

// Two 8 x 8 quarters, whose rows the first 16 lanes name.
ORTGDN_DEVICE uint2 LoadHalfBlock(const void* row) {
  uint2 x;
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(x.x), "=r"(x.y)
               : "r"(SharedAddress(row))
               : "memory");
  return x;
}

ORTGDN_DEVICE uint4 LoadBlock(const void* row) {
  uint4 x;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
               : "r"(SharedAddress(row))
               : "memory");
  return x;
}

// The inverse of LoadBlock.
ORTGDN_DEVICE void StoreBlock(void* row, const uint4& x) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(SharedAddress(row)),
      "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w)
      : "memory");
#else
  const uint32_t words[4] = {x.x, x.y, x.z, x.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t address = __shfl_sync(kWholeWarp, SharedAddress(row), 8 * i + Lane() / 4);
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(address + Lane() % 4 * 4), "r"(words[i])
                 : "memory");
  }
#endif
}

ORTGDN_DEVICE uint4 LoadBlockTransposed(const void* row) {
  uint4 x;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
               : "r"(SharedAddress(row))
               : "memory");
  return x;
}

template <DType T>
ORTGDN_DEVICE uint4 PackBlock(const float* x) {
  return {Pack<T>(x[0], x[1]), Pack<T>(x[2], x[3]), Pack<T>(x[4], x[5]), Pack<T>(x[6], x[7])};
}

template <DType T>
ORTGDN_DEVICE void UnpackBlock(const uint4& block, float* x) {
  const uint32_t words[4] = {block.x, block.y, block.z, block.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = Unpack<T>(words[i]);
    x[2 * i] = pair.x, x[2 * i + 1] = pair.y;
  }
}

// A block as the sum of two 16-bit blocks.
struct Split {
  uint4 high, low;

  template <DType T>
  static ORTGDN_DEVICE Split Of(const float* x) {
    const uint4 high = PackBlock<T>(x);
    float rest[8];
    UnpackBlock<T>(high, rest);
#pragma unroll
    for (int i = 0; i < 8; ++i) rest[i] = x[i] - rest[i];
    return {high, PackBlock<T>(rest)};
  }
};

#define ORTGDN_MMA(type)                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])               \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))

template <DType T>
ORTGDN_DEVICE void MmaHalf(float* sum, const uint4& a, uint32_t b0, uint32_t b1) {
  if constexpr (T == DType::kFloat16) {
    ORTGDN_MMA("f16");
  } else {
    ORTGDN_MMA("bf16");
  }
}

#undef ORTGDN_MMA

// sum += a b, on 16 x 16 blocks. The quarters of b come in the order of the summed axis first.
template <DType T>
ORTGDN_DEVICE void Mma(float* sum, const uint4& a, const uint4& b) {
  MmaHalf<T>(sum, a, b.x, b.y);
  MmaHalf<T>(sum + 4, a, b.z, b.w);
}

}  // namespace ortgdn::cuda
