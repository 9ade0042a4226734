// Asynchronous copies from global to shared memory (cp.async), in pieces of 16 bytes or in words.
#pragma once

#include "cuda/common/threads.cuh"

namespace ortgdn::cuda {

// Writes zeros unless `real`.
ORTGDN_DEVICE void CopyPiece(void* to, const void* from, bool real = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(SharedAddress(to)), "l"(from),
               "r"(real ? 16 : 0)
               : "memory");
}

// Copies 16 bytes, or leaves them alone, without a branch. The rest of the aligned kLine bytes come
// into L2. It takes no cache policy: ptxas 13.0 miscompiles that form.
#define ORTGDN_COPY_IF(line)                                                                       \
  asm volatile(                                                                                    \
      "{ .reg .pred wanted; setp.ne.b32 wanted, %2, 0;"                                            \
      "@wanted cp.async.cg.shared.global.L2::" line " [%0], [%1], 16; }" ::"r"(SharedAddress(to)), \
      "l"(from), "r"(int{wanted})                                                                  \
      : "memory")
template <int kLine = 128>
ORTGDN_DEVICE void CopyPieceIf(bool wanted, void* to, const void* from) {
  if constexpr (kLine == 256) {
    ORTGDN_COPY_IF("256B");
  } else {
    ORTGDN_COPY_IF("128B");
  }
}
#undef ORTGDN_COPY_IF

// Copies the aligned 16 bytes that hold `from`, and returns how many it skips before that.
// Smaller copies would pass through L1, which has room for few at a time.
ORTGDN_DEVICE unsigned CopyAround(bool wanted, char* to, const char* from) {
  const unsigned skipped = reinterpret_cast<uintptr_t>(from) % 16;
  CopyPieceIf(wanted, to, from - skipped);
  return skipped;
}

ORTGDN_DEVICE void CopyWord(void* to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(SharedAddress(to)), "l"(from)
               : "memory");
}

// Closes a group of this thread's copies.
ORTGDN_DEVICE void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all groups but the last `pending`, or the last kMost if that is fewer.
template <int kMost = 3>
ORTGDN_DEVICE void AwaitCopyGroups(int pending) {
  if constexpr (kMost > 0) {
    if (pending < kMost) return AwaitCopyGroups<kMost - 1>(pending);
  }
  asm volatile("cp.async.wait_group %0;" ::"n"(kMost) : "memory");
}

// Waits for all of this thread's copies, in a closed group or not.
ORTGDN_DEVICE void AwaitAllCopies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace ortgdn::cuda
