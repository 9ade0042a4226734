#include "cuda/common/launch.cuh"
#include "cuda/staging.h"

namespace ortgdn::cuda {

Staging::~Staging() {
  for (void* memory : all_) cudaFreeHost(memory);
}

Staging::Turn Staging::Take(size_t bytes, void* stream) {
  constexpr size_t kLeastBytes = 1 << 20;
  std::unique_lock<std::mutex> lock(mutex_);
  Buffer& latest = latest_[stream];
  if (latest.bytes < bytes) {
    Buffer larger{nullptr, std::max({bytes, 2 * latest.bytes, kLeastBytes})};
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;  // which lets a capture allocate
    Check(cudaThreadExchangeStreamCaptureMode(&mode));
    const cudaError_t status =
        cudaHostAlloc(&larger.memory, larger.bytes, cudaHostAllocMapped | cudaHostAllocPortable);
    Check(cudaThreadExchangeStreamCaptureMode(&mode));
    Check(status);
    all_.push_back(larger.memory);
    latest = larger;
  }
  return {std::move(lock), latest.memory};
}

}  // namespace ortgdn::cuda
