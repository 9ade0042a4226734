// Hopper's warpgroup matrix products. For sm_90a only.
#pragma once

#include "cuda/common/tile.cuh"

namespace ortgdn::cuda {

// Orders this thread's shared-memory accesses before later bulk copies.
ORTGDN_DEVICE void FenceBeforeCopies() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// wgmma's description of a right operand: the bytes between its 8 x 8 cores along each axis.
ORTGDN_DEVICE uint64_t Describe(const void* data, int along_sum, int along_output, bool swizzled) {
  const uint32_t low = SharedAddress(data) / 16 % (1 << 14) | along_sum / 16 << 16;
  const uint32_t high = along_output / 16 | swizzled << 30;
  return uint64_t{high} << 32 | low;
}

ORTGDN_DEVICE void BeginProducts() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
ORTGDN_DEVICE void CommitProducts() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kStillRunning>
ORTGDN_DEVICE void AwaitProducts() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
}

// clang-format off
#define ORTGDN_SUM8(i) "+f"(sum[i]), "+f"(sum[i + 1]), "+f"(sum[i + 2]), "+f"(sum[i + 3]), \
                       "+f"(sum[i + 4]), "+f"(sum[i + 5]), "+f"(sum[i + 6]), "+f"(sum[i + 7])
#define ORTGDN_SUM32(i) ORTGDN_SUM8(i), ORTGDN_SUM8(i + 8), ORTGDN_SUM8(i + 16), ORTGDN_SUM8(i + 24)
#define ORTGDN_OPERANDS "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "r"(int{add}), "n"(int{kByRows})
#define ORTGDN_FIRST32 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, " \
  "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define ORTGDN_NEXT32 \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, " \
  "%49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define ORTGDN_WGMMA(type)                                                                  \
  if constexpr (N == 32) {                                                                  \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %37, 0;"                               \
                 "wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type                \
                 " {" ORTGDN_FIRST32 "}, {%32, %33, %34, %35}, %36, add, 1, 1, %38; }"      \
                 : ORTGDN_SUM32(0) : ORTGDN_OPERANDS);                                      \
  } else {                                                                                  \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %69, 0;"                               \
                 "wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type               \
                 " {" ORTGDN_FIRST32 ", " ORTGDN_NEXT32 "}, {%64, %65, %66, %67}, %68,"     \
                 " add, 1, 1, %70; }"                                                       \
                 : ORTGDN_SUM32(0), ORTGDN_SUM32(32) : ORTGDN_OPERANDS);                    \
  }
#define ORTGDN_WGMMA_SHARED(type)                                            \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %34, 0;"                  \
               "wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type   \
               " {" ORTGDN_FIRST32 "}, %32, %33, add, 1, 1, 0, 0; }"         \
               : ORTGDN_SUM32(0) : "l"(a), "l"(b), "r"(int{add}));
// clang-format on

// Starts sum = a b, plus the old sum if `add`. With kByRows, b's rows run along the output axis.
template <DType T, bool kByRows, int N>
ORTGDN_DEVICE void Wgmma(float (&sum)[N], const uint4& a, uint64_t b, bool add) {
  static_assert(N == 32 || N == 64);
  if constexpr (T == DType::kFloat16) {
    ORTGDN_WGMMA("f16")
  } else {
    ORTGDN_WGMMA("bf16")
  }
}

// The same with both operands in shared memory, their rows along the summed axis.
template <DType T>
ORTGDN_DEVICE void Wgmma(float (&sum)[32], uint64_t a, uint64_t b, bool add) {
  if constexpr (T == DType::kFloat16) {
    ORTGDN_WGMMA_SHARED("f16")
  } else {
    ORTGDN_WGMMA_SHARED("bf16")
  }
}

#undef ORTGDN_WGMMA_SHARED
#undef ORTGDN_SUM8
#undef ORTGDN_SUM32
#undef ORTGDN_OPERANDS
#undef ORTGDN_FIRST32
#undef ORTGDN_NEXT32
#undef ORTGDN_WGMMA

// WarpProducts (see tile.cuh) for four warps at once.
template <DType T>
struct WarpgroupProducts {
  static ORTGDN_DEVICE void Begin() { BeginProducts(); }
  static ORTGDN_DEVICE void Commit() { CommitProducts(); }
  template <int kStillRunning, int N>
  static ORTGDN_DEVICE void Await(float (&sum)[N]) {
    AwaitProducts<kStillRunning>();
    Pin(sum);
  }
  static ORTGDN_DEVICE void Publish() { FenceBeforeCopies(); }
  static ORTGDN_DEVICE void Sync(int team) {
    asm volatile("bar.sync %0, 128;" ::"r"(1 + team) : "memory");
  }
  static ORTGDN_DEVICE bool Any(int team, bool x) {
    int any = x;
    asm volatile(
        "{ .reg .pred x; setp.ne.b32 x, %0, 0; bar.red.or.pred x, %1, 128, x;"
        "selp.b32 %0, 1, 0, x; }"
        : "+r"(any)
        : "r"(1 + team)
        : "memory");
    return any;
  }

  static ORTGDN_DEVICE void Across(float (&sum)[32], const uint4& a, const TokenTile& tile, int k,
                                   bool add, int, int) {
    Wgmma<T, false>(sum, a, Channels(tile, k), add);
  }

  static ORTGDN_DEVICE void Across(float (&sum)[32], const TokenTile& rows, const TokenTile& tile,
                                   int k, bool add) {
    Wgmma<T>(sum, Channels(rows, k), Channels(tile, k), add);
  }

  static ORTGDN_DEVICE void Along(float (&sum)[32], const uint4& a, const TokenTile& tile, int k,
                                  int half, bool add, bool) {
    const uint64_t base = Describe(&tile, kEightTokens, kEightTokens, true);
    Wgmma<T, true>(sum, a, base + half * TokenTile::kHalf + k * 2 * kEightTokens / 16, add);
  }

  // To shared memory.
  static ORTGDN_DEVICE void Store(Square& square, unsigned lane, const uint4& x) {
    StoreBlock(&square.rows[lane], x);
  }

 private:
  static constexpr int kEightTokens = 8 * 8 * sizeof(uint4);  // bytes, in one half of a tile

  static ORTGDN_DEVICE uint64_t Channels(const TokenTile& tile, int k) {
    return Describe(&tile, 16, kEightTokens, true) + k / 4 * TokenTile::kHalf + k % 4 * 2;
  }
};

}  // namespace ortgdn::cuda
