#include "ort/accelerators.h"

#include <algorithm>
#include <memory>

#include "ort/build_info.h"
#include "ort/node.h"
#include "platform.h"

namespace ortgdn {
namespace {

// GetAvailableProviders lists only the providers that are compiled into the runtime.
bool HasPluginProvider(bool unless_replaced) {
  abi::OrtEnv* shared;  // the process has one, which counts its owners
  Check(ort.CreateEnv(abi::kWarnings, "ortgdn", &shared));
  const std::unique_ptr<abi::OrtEnv, decltype(ort.ReleaseEnv)> env(shared, ort.ReleaseEnv);
  const abi::OrtEpDevice* const* devices;
  size_t count;
  Check(ort.GetEpDevices(env.get(), &devices, &count));
  return std::any_of(devices, devices + count, [&](const abi::OrtEpDevice* device) {
    const std::string name = ort.EpDevice_EpName(device);
    return name != "CPUExecutionProvider" &&
           (!unless_replaced || name != "CUDAExecutionProvider" || *OrtgdnCudaProblem());
  });
}

bool Promises(const abi::OrtSessionOptions* options, const char* entry) {
  int given;
  Check(ort.HasSessionConfigEntry(options, entry, &given));
  return given;
}

bool IsAvailable(const std::string& provider) {
  int count;
  char** names;
  Check(ort.GetAvailableProviders(&names, &count));
  const bool found = std::find(names, names + count, provider) != names + count;
  Check(ort.ReleaseAvailableProviders(names, count));
  return found;
}

bool CouldUseCuda() { return IsAvailable("CUDAExecutionProvider") && platform::HasCudaDriver(); }

}  // namespace

bool WouldDisplaceAccelerator(const abi::OrtSessionOptions* options) {
  if (Promises(options, "ortgdn.cpu_only") || Promises(options, "ortgdn.cuda_only")) return false;
  return IsAvailable("WebGpuExecutionProvider") || (CouldUseCuda() && *OrtgdnCudaProblem()) ||
         HasPluginProvider(true);
}

bool HasCpuAlone(const abi::OrtSessionOptions* options) {
  if (Promises(options, "ortgdn.cpu_only")) return true;
  return !Promises(options, "ortgdn.cuda_only") && !CouldUseCuda() && !HasPluginProvider(false);
}

}  // namespace ortgdn
