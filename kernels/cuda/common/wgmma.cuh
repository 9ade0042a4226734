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

// A warpgroup changes its threads' number of registers. It can take only what others have yielded.
template <int kRegisters>
ORTGDN_DEVICE void TakeRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
ORTGDN_DEVICE void YieldRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// clang-format off
#define ORTGDN_NAMES16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define ORTGDN_NAMES32 ORTGDN_NAMES16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define ORTGDN_NAMES48 ORTGDN_NAMES32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define ORTGDN_NAMES64 ORTGDN_NAMES48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define ORTGDN_NAMES80 ORTGDN_NAMES64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define ORTGDN_NAMES96 ORTGDN_NAMES80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define ORTGDN_NAMES112 ORTGDN_NAMES96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define ORTGDN_NAMES128 ORTGDN_NAMES112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define ORTGDN_NAMES192 ORTGDN_NAMES128 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define ORTGDN_NAMES256 ORTGDN_NAMES192 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define ORTGDN_SUM8(i) "+f"(sum[i]), "+f"(sum[i + 1]), "+f"(sum[i + 2]), "+f"(sum[i + 3]), \
                       "+f"(sum[i + 4]), "+f"(sum[i + 5]), "+f"(sum[i + 6]), "+f"(sum[i + 7])
#define ORTGDN_SUMS16 ORTGDN_SUM8(0)
#define ORTGDN_SUMS32 ORTGDN_SUMS16, ORTGDN_SUM8(8)
#define ORTGDN_SUMS48 ORTGDN_SUMS32, ORTGDN_SUM8(16)
#define ORTGDN_SUMS64 ORTGDN_SUMS48, ORTGDN_SUM8(24)
#define ORTGDN_SUMS80 ORTGDN_SUMS64, ORTGDN_SUM8(32)
#define ORTGDN_SUMS96 ORTGDN_SUMS80, ORTGDN_SUM8(40)
#define ORTGDN_SUMS112 ORTGDN_SUMS96, ORTGDN_SUM8(48)
#define ORTGDN_SUMS128 ORTGDN_SUMS112, ORTGDN_SUM8(56)
#define ORTGDN_SUM32(i) ORTGDN_SUM8(i), ORTGDN_SUM8(i + 8), ORTGDN_SUM8(i + 16), ORTGDN_SUM8(i + 24)
#define ORTGDN_SUMS192 ORTGDN_SUMS128, ORTGDN_SUM32(64)
#define ORTGDN_SUMS256 ORTGDN_SUMS192, ORTGDN_SUM32(96)
#define ORTGDN_WGMMA(type, n, operands, flag, by_rows)                                   \
  if constexpr (kWidth == n)                                                             \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, " flag ", 0;"                       \
                 "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type         \
                 " {" ORTGDN_NAMES##n "}, " operands ", add, 1, 1, " by_rows "; }"       \
                 : ORTGDN_SUMS##n                                                        \
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "r"(int{add}), "n"(int{kByRows}))
#define ORTGDN_WGMMAS(type) \
  ORTGDN_WGMMA(type, 16, "{%8, %9, %10, %11}, %12", "%13", "%14"); \
  ORTGDN_WGMMA(type, 32, "{%16, %17, %18, %19}, %20", "%21", "%22"); \
  ORTGDN_WGMMA(type, 48, "{%24, %25, %26, %27}, %28", "%29", "%30"); \
  ORTGDN_WGMMA(type, 64, "{%32, %33, %34, %35}, %36", "%37", "%38"); \
  ORTGDN_WGMMA(type, 80, "{%40, %41, %42, %43}, %44", "%45", "%46"); \
  ORTGDN_WGMMA(type, 96, "{%48, %49, %50, %51}, %52", "%53", "%54"); \
  ORTGDN_WGMMA(type, 112, "{%56, %57, %58, %59}, %60", "%61", "%62"); \
  ORTGDN_WGMMA(type, 128, "{%64, %65, %66, %67}, %68", "%69", "%70"); \
  ORTGDN_WGMMA(type, 192, "{%96, %97, %98, %99}, %100", "%101", "%102"); \
  ORTGDN_WGMMA(type, 256, "{%128, %129, %130, %131}, %132", "%133", "%134")
#define ORTGDN_WGMMA_SHARED(type)                                            \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %34, 0;"                  \
               "wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type   \
               " {" ORTGDN_NAMES64 "}, %32, %33, add, 1, 1, 0, 0; }"         \
               : ORTGDN_SUMS64 : "l"(a), "l"(b), "r"(int{add}))
// clang-format on

// Starts sum = a b, plus the old sum if `add`. The output is kWidth wide: any multiple of 16 up to
// 128, 192 or 256. It leaves further sums alone. With kByRows, b's rows run along the output axis.
template <DType T, int kWidth, bool kByRows = false, int N>
ORTGDN_DEVICE void Wgmma(float (&sum)[N], const uint4& a, uint64_t b, bool add) {
  static_assert(kWidth <= 2 * N && kWidth % (kWidth <= 128 ? 16 : 64) == 0);
  if constexpr (T == DType::kFloat16) {
    ORTGDN_WGMMAS("f16");
  } else {
    ORTGDN_WGMMAS("bf16");
  }
}

// The same with both operands in shared memory, their rows along the summed axis.
template <DType T>
ORTGDN_DEVICE void Wgmma(float (&sum)[32], uint64_t a, uint64_t b, bool add) {
  if constexpr (T == DType::kFloat16) {
    ORTGDN_WGMMA_SHARED("f16");
  } else {
    ORTGDN_WGMMA_SHARED("bf16");
  }
}

// The same in FP8, which sums over 32 columns.
ORTGDN_DEVICE void WgmmaFp8(float (&sum)[64], uint64_t a, uint64_t b, bool add) {
  asm volatile(
      "{ .reg .pred add; setp.ne.b32 add, %66, 0;"
      "wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3"
      " {" ORTGDN_NAMES128 "}, %64, %65, add, 1, 1; }"
      : ORTGDN_SUMS128
      : "l"(a), "l"(b), "r"(int{add}));
}

#undef ORTGDN_NAMES16
#undef ORTGDN_NAMES32
#undef ORTGDN_NAMES48
#undef ORTGDN_NAMES64
#undef ORTGDN_NAMES80
#undef ORTGDN_NAMES96
#undef ORTGDN_NAMES112
#undef ORTGDN_NAMES128
#undef ORTGDN_NAMES192
#undef ORTGDN_NAMES256
#undef ORTGDN_SUM8
#undef ORTGDN_SUM32
#undef ORTGDN_SUMS16
#undef ORTGDN_SUMS32
#undef ORTGDN_SUMS48
#undef ORTGDN_SUMS64
#undef ORTGDN_SUMS80
#undef ORTGDN_SUMS96
#undef ORTGDN_SUMS112
#undef ORTGDN_SUMS128
#undef ORTGDN_SUMS192
#undef ORTGDN_SUMS256
#undef ORTGDN_WGMMA
#undef ORTGDN_WGMMAS
#undef ORTGDN_WGMMA_SHARED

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
    Wgmma<T, 64>(sum, a, Channels(tile, k), add);
  }

  static ORTGDN_DEVICE void Across(float (&sum)[32], const TokenTile& rows, const TokenTile& tile,
                                   int k, bool add) {
    Wgmma<T>(sum, Channels(rows, k), Channels(tile, k), add);
  }

  static ORTGDN_DEVICE void Along(float (&sum)[32], const uint4& a, const TokenTile& tile, int k,
                                  int half, bool add, bool) {
    const uint64_t base = Describe(&tile, kEightTokens, kEightTokens, true);
    Wgmma<T, 64, true>(sum, a, base + half * TokenTile::kHalf + k * 2 * kEightTokens / 16, add);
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
