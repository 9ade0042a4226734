// Hands validated parameters to the CPU or the CUDA kernels.
#pragma once

#include <memory>
#include <type_traits>

#include "cpu/cpu.h"
#include "cuda/entry.h"
#include "ort/abi.h"

namespace ortgdn {

template <typename Params, typename = void>
inline constexpr bool kIsCpuOnly = false;
template <typename Params>
inline constexpr bool kIsCpuOnly<Params, std::enable_if_t<Params::kCpuOnly>> = true;

// An op's parameters, with the `cpu::Run` and `cuda::Run` that take them.
struct AnyParams {
  template <typename Params>
  AnyParams(const Params& params) : data(&params) {
    on_cpu = [](const void* p, const cpu::Pool& pool) {
      Run(*static_cast<const Params*>(p), pool);
    };
#ifdef ORTGDN_CUDA
    if constexpr (!kIsCpuOnly<Params>) {
      on_cuda = [](const void* p, const cuda::Queue& queue) {
        Run(*static_cast<const Params*>(p), queue);
      };
    }
#endif
  }

  const void* data;
  void (*on_cpu)(const void*, const cpu::Pool&);
  void (*on_cuda)(const void*, const cuda::Queue&) = nullptr;
};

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
