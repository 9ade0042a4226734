// Host helpers for launching kernels.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "cuda/entry.h"

namespace ortgdn::cuda {

inline constexpr int kLeastSharedBytes = 99 << 10;  // that every GPU offers a block
inline constexpr int kLargestCluster = 8;

inline void Check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

template <typename T>
T* Allocate(int64_t count, const Queue& queue) {
  return static_cast<T*>(queue.scratch.Allocate(count * sizeof(T)));
}

inline bool Aligned(const void* data, int64_t bytes) {
  return reinterpret_cast<uintptr_t>(data) % bytes == 0;
}

// Whether every row can be read `elements` at a time.
inline bool Aligned(const Rows& rows, DType type, int elements) {
  return Aligned(rows.data, elements * SizeOf(type)) && rows.stride % elements == 0;
}

// These turn a run-time value into a template argument: body(constant), with `constant()`
// constexpr.
template <typename Body>
void WithHalfType(DType type, Body body) {
  if (type == DType::kFloat16) return body(std::integral_constant<DType, DType::kFloat16>{});
  body(std::integral_constant<DType, DType::kBFloat16>{});
}

template <typename Body>
void WithType(DType type, Body body) {
  if (type == DType::kFloat32) return body(std::integral_constant<DType, DType::kFloat32>{});
  WithHalfType(type, body);
}

// The most dynamic shared memory that a route may plan with. The rest is for static variables.
inline int SharedRoom(const Queue& queue) { return queue.shared_bytes - 1024; }

struct Grid {
  int64_t blocks;
  int threads;
  size_t shared_bytes = 0;
  int cluster = 1;
  // What the kernel reads only once, which is then the first to leave L2.
  const void* streamed = nullptr;
  size_t streamed_bytes = 0;
  bool keeps_cache = false;  // however small it is: see Configure
};

// Lets a kernel have all the shared memory that the current device offers. Two kernels can share a
// multiprocessor only if they divide its memory alike, so small grids all ask for the most. Large
// ones keep the default, and with it more L1 cache. Returns the bytes of its static variables.
size_t Configure(const void* kernel, const Grid& grid);

// How many of the grid's clusters the current device runs at once.
int ClustersAtOnce(const void* kernel, const Grid& grid);

// The kernel may start before its predecessor ends: see AwaitPredecessor.
template <typename... Parameters, typename... Arguments>
void Launch(void (*kernel)(Parameters...), const Grid& grid, const Queue& queue,
            const Arguments&... arguments) {
  if (grid.blocks == 0) return;
  if (grid.blocks > INT32_MAX) throw std::invalid_argument("the batch is too large for one launch");
  // A device that poses as a lesser one must fail where that one would.
  const size_t static_bytes = Configure(reinterpret_cast<const void*>(kernel), grid);
  if (static_bytes + grid.shared_bytes > static_cast<size_t>(queue.shared_bytes) ||
      (grid.cluster > 1 && !queue.clusters)) {
    throw std::logic_error("a kernel needs shared memory or clusters that this GPU lacks");
  }
  cudaLaunchAttribute attributes[3];
  unsigned count = 0;
  if (queue.overlap) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (const size_t bytes = std::min<size_t>(grid.streamed_bytes, queue.window_bytes)) {
    attributes[count].id = cudaLaunchAttributeAccessPolicyWindow;
    attributes[count++].val.accessPolicyWindow = {const_cast<void*>(grid.streamed), bytes, 1,
                                                  cudaAccessPropertyStreaming,
                                                  cudaAccessPropertyStreaming};
  }
  if (grid.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  }
  const cudaLaunchConfig_t config{
      dim3(static_cast<unsigned>(grid.blocks)), dim3(grid.threads), grid.shared_bytes,
      static_cast<cudaStream_t>(queue.stream),  attributes,         count};
  Check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

}  // namespace ortgdn::cuda
