// Hands validated parameters to the CPU or the CUDA kernels.
#pragma once

#include <memory>
#include <variant>

#include "ort/abi.h"
#include "params.h"

namespace ortgdn {

using AnyParams = std::variant<ConvParams, DeltaParams, NormParams, MixerParams, CommitParams>;

// One for each node. Run may be called from several threads at once.
class Provider {
 public:
  virtual ~Provider() = default;
  // Whether tensors are in memory that this code can read.
  virtual bool OnHost() const = 0;
  virtual void Run(const AnyParams& params, abi::OrtKernelContext* context) const = 0;
  virtual void Zero(void* data, size_t bytes, abi::OrtKernelContext* context) const = 0;
  virtual void Copy(void* to, const void* from, size_t bytes,
                    abi::OrtKernelContext* context) const = 0;
};

struct ProviderKind {
  const char* name;
  std::unique_ptr<Provider> (*create)(const abi::OrtKernelInfo* info);
};

extern const ProviderKind kCpuProvider;
#ifdef ORTGDN_CUDA
extern const ProviderKind kCudaProvider;
#endif

}  // namespace ortgdn
