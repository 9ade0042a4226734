// Hopper's bulk copies into shared memory (TMA). The device's part needs sm_90.
#pragma once

#include "cuda/common/barrier.cuh"
#include "cuda/common/encode_map.cuh"

namespace ortgdn::cuda {

inline constexpr int kLineBytes = 128;

// Describes boxes of `box_rows` lines, with columns counted in bytes. A box's 16-byte pieces
// arrive swizzled, piece i of row r at i ^ r % 8, and are zeros beyond the matrix. Narrower boxes
// are not swizzled. For `ahead`, see EncodeMap.
inline CUtensorMap MapOfLines(const void* data, int64_t rows, int64_t row_bytes, int64_t stride,
                              int box_rows, cuuint32_t box_bytes = kLineBytes, bool ahead = true) {
  const cuuint64_t extents[] = {static_cast<cuuint64_t>(row_bytes), static_cast<cuuint64_t>(rows)};
  const cuuint64_t pitch = stride;
  const cuuint32_t box[] = {box_bytes, static_cast<cuuint32_t>(box_rows)};
  return EncodeMap(CU_TENSOR_MAP_DATA_TYPE_UINT8, data, extents, &pitch, box,
                   box_bytes == kLineBytes, ahead);
}

// `last_use` makes the copied lines the first to leave L2.
ORTGDN_DEVICE uint64_t CachePolicy(bool last_use) {
  uint64_t first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return last_use ? first : normal;
}

// Whether this is the one lane of its warp that issues copies.
ORTGDN_DEVICE bool Elected() {
  int elected = Lane() == 0;
#if __CUDA_ARCH__ >= 900
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.b32 %0, 1, 0, one; }"
               : "=r"(elected));
#endif
  return elected;
}

ORTGDN_DEVICE void PrefetchMap(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// `to` is aligned to 1,024 bytes. The barrier counts the whole box's bytes.
ORTGDN_DEVICE void CopyBox(void* to, const CUtensorMap& map, int row, int column, uint64_t policy,
                           Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(SharedAddress(to)),
      "l"(&map), "r"(column), "r"(row), "r"(SharedAddress(&barrier)), "l"(policy)
      : "memory");
}

// The same into both blocks of a cluster of two, each with its own barrier.
ORTGDN_DEVICE void CopyBoxToTwins(void* to, const CUtensorMap& map, int row, int column,
                                  Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(SharedAddress(to)),
      "l"(&map), "r"(column), "r"(row), "r"(SharedAddress(&barrier)), "h"(uint16_t{3})
      : "memory");
}

// As CopyBox, for consecutive bytes. Their number and both places are multiples of 16.
ORTGDN_DEVICE void CopyBulk(void* to, const void* from, int bytes, uint64_t policy,
                            Barrier& barrier) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(SharedAddress(to)),
      "l"(from), "r"(bytes), "r"(SharedAddress(&barrier)), "l"(policy)
      : "memory");
#endif
}

// From this block's shared memory to another's. `to` and `barrier` stand for their places there.
ORTGDN_DEVICE void CopyToBlock(unsigned rank, void* to, const void* from, int bytes,
                               Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, "
      "[%3];" ::"r"(AddressIn(rank, to)),
      "r"(SharedAddress(from)), "r"(bytes), "r"(AddressIn(rank, &barrier))
      : "memory");
}

// Brings a box into L2.
ORTGDN_DEVICE void PrefetchBox(const CUtensorMap& map, int row, int column) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map),
               "r"(column), "r"(row));
}

}  // namespace ortgdn::cuda
