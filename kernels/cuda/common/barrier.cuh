// Barriers in shared memory and across a cluster. They need sm_90; elsewhere they must not be used.
#pragma once

#include "cuda/common/threads.cuh"

#if __CUDA_ARCH__ >= 900
#define ORTGDN_SM90_ASM(...) asm volatile(__VA_ARGS__)
#else
#define ORTGDN_SM90_ASM(...) __trap()
#endif

namespace ortgdn::cuda {

struct Barrier {
  uint64_t word;

  ORTGDN_DEVICE void Init(int arrivals) {
    ORTGDN_SM90_ASM("mbarrier.init.shared.b64 [%0], %1;" ::"r"(SharedAddress(this)),
                    "r"(arrivals) : "memory");
  }
  ORTGDN_DEVICE void Arrive() {
    ORTGDN_SM90_ASM("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(SharedAddress(this)) : "memory");
  }
  // The phase then also waits for this many bytes of bulk copies.
  ORTGDN_DEVICE void ArriveExpecting(int bytes) {
    ORTGDN_SM90_ASM("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(SharedAddress(this)),
                    "r"(bytes) : "memory");
  }
  // Arrives when this thread's copies so far have landed (see copies.cuh).
  ORTGDN_DEVICE void ArriveAfterCopies() {
    ORTGDN_SM90_ASM(
        "cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(SharedAddress(this)) : "memory");
  }
  ORTGDN_DEVICE void Wait(unsigned phase) {
    ORTGDN_SM90_ASM(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
        "@!done bra again; }" ::"r"(SharedAddress(this)),
        "r"(phase % 2) : "memory");
  }
};

// Every block of the cluster has read what it reads before this, and set up its Barriers.
ORTGDN_DEVICE void ClusterBarrier() {
  ORTGDN_SM90_ASM(
      "barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" :: : "memory");
}

// Also makes each block's shared memory visible to the others.
ORTGDN_DEVICE void ClusterSync() {
  ORTGDN_SM90_ASM("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" :: : "memory");
}

// Reads what lies at the place of `data` in another block of the cluster.
ORTGDN_DEVICE float4 LoadFromBlock(int rank, const void* data) {
  float4 x{};
  ORTGDN_SM90_ASM(
      "{ .reg .b32 at; mapa.shared::cluster.u32 at, %4, %5;"
      "ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [at]; }" : "=f"(x.x),
      "=f"(x.y), "=f"(x.z), "=f"(x.w) : "r"(SharedAddress(data)), "r"(rank));
  return x;
}

ORTGDN_DEVICE void PublishBarriers() {
  ORTGDN_SM90_ASM("fence.mbarrier_init.release.cluster;" :: : "memory");
}

ORTGDN_DEVICE unsigned Rank() {
  unsigned rank = 0;
  ORTGDN_SM90_ASM("mov.b32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Where `data` lies in another block of the cluster.
ORTGDN_DEVICE uint32_t AddressIn(unsigned rank, const void* data) {
  uint32_t address = SharedAddress(data);
  ORTGDN_SM90_ASM("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// Arrives on the Barrier at an AddressIn, unless `wanted` is 0.
ORTGDN_DEVICE void ArriveAtIf(uint32_t wanted, uint32_t address) {
  ORTGDN_SM90_ASM(
      "{ .reg .pred wanted; setp.ne.b32 wanted, %1, 0;"
      "@wanted mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::"r"(address),
      "r"(wanted) : "memory");
}

// Stores to `slot` in another block of the cluster, and counts the bytes on its `barrier`.
ORTGDN_DEVICE void SendToBlock(unsigned rank, float& slot, float value, Barrier& barrier) {
  ORTGDN_SM90_ASM("st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %2, [%1];" ::"r"(
                      AddressIn(rank, &slot)),
                  "r"(AddressIn(rank, &barrier)), "f"(value) : "memory");
}

// A block's twin is the one whose rank differs in the last bit.
ORTGDN_DEVICE void SendToTwin(float& slot, float value, Barrier& barrier) {
  SendToBlock(Rank() ^ 1, slot, value, barrier);
}

}  // namespace ortgdn::cuda

#undef ORTGDN_SM90_ASM
