#include "ort/provider.h"

#include <cstring>

#include "cuda/staging.h"
#include "ort/node.h"

namespace ortgdn {
namespace {

class OrtPool final : public cpu::Pool {
 public:
  explicit OrtPool(const abi::OrtKernelContext* context) : context_(context) {}

  void ParallelFor(size_t count, void (*task)(void*, size_t), void* data) const override {
    Check(ort.KernelContext_ParallelFor(context_, task, count, 0, data));
  }

 private:
  const abi::OrtKernelContext* context_;
};

class CpuProvider final : public Provider {
 public:
  explicit CpuProvider(const abi::OrtKernelInfo*) {}

  bool OnHost() const override { return true; }
  void Run(const AnyParams& params, abi::OrtKernelContext* context) const override {
    params.on_cpu(params.data, OrtPool(context));
  }
  void Zero(void* data, size_t bytes, abi::OrtKernelContext*) const override {
    std::memset(data, 0, bytes);
  }
  void Copy(void* to, const void* from, size_t bytes, abi::OrtKernelContext*) const override {
    std::memcpy(to, from, bytes);
  }
};

template <typename Kind>
std::unique_ptr<Provider> Create(const abi::OrtKernelInfo* info) {
  return std::make_unique<Kind>(info);
}

#ifdef ORTGDN_CUDA
void* StreamOf(const abi::OrtKernelContext* context) {
  void* stream;
  Check(ort.KernelContext_GetGPUComputeStream(context, &stream));
  return stream;
}

// ORT's arena ties each buffer to the stream, so one can be freed while its kernels are queued.
class OrtScratch final : public cuda::Scratch {
 public:
  OrtScratch(const abi::OrtKernelContext* context, abi::OrtAllocator* allocator)
      : context_(context), allocator_(allocator) {}
  ~OrtScratch() {
    for (void* buffer : buffers_) {
      if (abi::OrtStatus* status = ort.AllocatorFree(allocator_, buffer)) ort.ReleaseStatus(status);
    }
  }

  void* Allocate(size_t bytes) override {
    if (!bytes) return nullptr;
    const abi::OrtMemoryInfo* memory;
    Check(ort.AllocatorGetInfo(allocator_, &memory));
    void* buffer;
    Check(ort.KernelContext_GetScratchBuffer(context_, memory, bytes, &buffer));
    return buffers_.emplace_back(buffer);
  }

 private:
  const abi::OrtKernelContext* context_;
  abi::OrtAllocator* allocator_;
  std::vector<void*> buffers_;
};

class CudaProvider final : public Provider {
 public:
  explicit CudaProvider(const abi::OrtKernelInfo* info) {
    Check(ort.KernelInfoGetAllocator(info, abi::kProviderMemory, &allocator_));
  }
  ~CudaProvider() override { ort.ReleaseAllocator(allocator_); }

  bool OnHost() const override { return false; }
  void Run(const AnyParams& params, abi::OrtKernelContext* context) const override {
    OrtScratch scratch(context, allocator_);
    cuda::Queue queue = cuda::Open(StreamOf(context), scratch, switches_);
    queue.staging = &staging_;
    params.on_cuda(params.data, queue);
  }
  void Zero(void* data, size_t bytes, abi::OrtKernelContext* context) const override {
    cuda::Zero(data, bytes, StreamOf(context));
  }
  void Copy(void* to, const void* from, size_t bytes,
            abi::OrtKernelContext* context) const override {
    cuda::Copy(to, from, bytes, StreamOf(context));
  }

 private:
  const cuda::Switches switches_ = cuda::SwitchesFromEnvironment();
  mutable cuda::Staging staging_;
  abi::OrtAllocator* allocator_;
};
#endif

}  // namespace

const ProviderKind kCpuProvider{"CPUExecutionProvider", Create<CpuProvider>};
#ifdef ORTGDN_CUDA
const ProviderKind kCudaProvider{"CUDAExecutionProvider", Create<CudaProvider>};
#endif

}  // namespace ortgdn
