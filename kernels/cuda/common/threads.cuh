// Cooperation within a warp, and between one kernel and the next.
#pragma once

#include "cuda/common/elements.cuh"

namespace ortgdn::cuda {

inline constexpr unsigned kWholeWarp = 0xffffffffu;

ORTGDN_DEVICE unsigned Lane() { return threadIdx.x % 32; }

// Tells the compiler that a value is the same in all lanes.
ORTGDN_DEVICE int Uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }

// Makes the compiler keep a value, where it would read it again from slow special registers.
ORTGDN_DEVICE int Kept(int value) { return __shfl_sync(kWholeWarp, value, Lane()); }

// Keeps a value in a register, where the compiler would compute it again in every round of a loop.
template <typename Value>
ORTGDN_DEVICE Value Held(Value value) {
  if constexpr (sizeof(Value) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
  return value;
}

ORTGDN_DEVICE int Warp() { return Uniform(threadIdx.x / 32); }

ORTGDN_DEVICE int64_t GlobalThread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

// The sum over each aligned run of kLanes lanes, in all of them.
template <int kLanes = 32>
ORTGDN_DEVICE float LaneSum(float value) {
#pragma unroll
  for (int step = kLanes / 2; step; step /= 2) value += __shfl_xor_sync(kWholeWarp, value, step);
  return value;
}

// The sum over this lane and those before it.
template <typename Integer>
ORTGDN_DEVICE Integer SumThroughLane(Integer value) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const Integer below = __shfl_up_sync(kWholeWarp, value, step);
    if (Lane() >= step) value += below;
  }
  return value;
}

// N sums at once over each aligned run of kLanes lanes: lane i gets the sum of values[i % N].
template <int kLanes, int N>
ORTGDN_DEVICE float TransposedSum(const float (&values)[N]) {
  float x[N];
#pragma unroll
  for (int i = 0; i < N; ++i) x[i] = values[i];
#pragma unroll
  for (int step = N / 2; step; step /= 2) {
    const bool upper = threadIdx.x & step;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      if (i >= step) break;
      const float low = x[i], high = x[i + step];
      x[i] = (upper ? high : low) + __shfl_xor_sync(kWholeWarp, upper ? low : high, step);
    }
  }
#pragma unroll
  for (int step = N; step < kLanes; step *= 2) x[0] += __shfl_xor_sync(kWholeWarp, x[0], step);
  return x[0];
}

// Under programmatic dependent launch a kernel starts early. It may prefetch, but it must call this
// before it touches anything that earlier work uses.
ORTGDN_DEVICE void AwaitPredecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel may start once every block has called this or ended.
ORTGDN_DEVICE void ReleaseSuccessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

ORTGDN_DEVICE void TakeTurn() {
  AwaitPredecessor();
  ReleaseSuccessor();
}

// For a kernel that runs beside its predecessor: its successor still waits for both.
ORTGDN_DEVICE void OutlastPredecessor() {
  if (blockIdx.x == gridDim.x - 1) AwaitPredecessor();
}

ORTGDN_DEVICE uint32_t SharedAddress(const void* data) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(data));
}

ORTGDN_DEVICE void PrefetchLine(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace ortgdn::cuda
