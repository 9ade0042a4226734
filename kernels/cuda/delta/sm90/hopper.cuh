// Hopper's bulk copies. For sm_90a only.
#pragma once

#include <cuda.h>

#include "cuda/common/barrier.cuh"
#include "cuda/common/wgmma.cuh"
#include "cuda/delta/chunked.cuh"

namespace ortgdn::cuda {

// `last_use` makes the copied lines the first to leave L2.
ORTGDN_DEVICE uint64_t CachePolicy(bool last_use) {
  uint64_t first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return last_use ? first : normal;
}

// `to` and `barrier` stand for their places in the cluster's block of this rank.
ORTGDN_DEVICE void CopyToBlock(unsigned rank, void* to, const void* from, int bytes,
                               Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, "
      "[%3];" ::"r"(AddressIn(rank, to)),
      "r"(SharedAddress(from)), "r"(bytes), "r"(AddressIn(rank, &barrier))
      : "memory");
}

ORTGDN_DEVICE void ArriveInBlockIf(bool wanted, unsigned rank, Barrier& barrier) {
  asm volatile(
      "{ .reg .pred wanted; setp.ne.b32 wanted, %1, 0;"
      "@wanted mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::"r"(AddressIn(rank, &barrier)),
      "r"(int{wanted})
      : "memory");
}

// Whether this is the one lane of its warp that issues copies.
ORTGDN_DEVICE bool Elected() {
  int elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.b32 %0, 1, 0, one; }"
               : "=r"(elected));
  return elected;
}

// Copies as many tokens as the boxes of `map` have, which are 64 channels wide, to `token` on. It
// takes kHalves halves of the channels, from `first` on.
template <int kHalves = 2>
ORTGDN_DEVICE void TileCopy(TokenTile& to, int token, const CUtensorMap& map, int row, int column,
                            uint64_t policy, Barrier& barrier, int first = 0) {
#pragma unroll
  for (int i = 0; i < kHalves; ++i) {
    const int channel = 64 * (first + i);
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(
            SharedAddress(&to.pieces[TokenTile::Index(token & ~7, channel)])),
        "l"(&map), "r"(column + channel), "r"(row + token), "r"(SharedAddress(&barrier)),
        "l"(policy)
        : "memory");
  }
}

// Brings what TileCopy will read into L2.
ORTGDN_DEVICE void PrefetchTile(const CUtensorMap& map, int row, int column) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map),
                 "r"(column + 64 * half), "r"(row));
  }
}

ORTGDN_DEVICE void PrefetchMap(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

}  // namespace ortgdn::cuda
