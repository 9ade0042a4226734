#include <cstdlib>
#include <map>
#include <mutex>

#include "cuda/common/launch.cuh"

namespace ortgdn::cuda {
namespace {

#ifdef ORTGDN_SM90A
constexpr bool kBuiltForHopper = true;
#else
constexpr bool kBuiltForHopper = false;
#endif

__global__ void Probe() {}

struct Device {
  int multiprocessors;
  int capability;  // of the GPU, as in 90
  int compiled;    // of the code that it runs, which may be lower
};

Device CurrentDevice() {
  static std::mutex mutex;
  static std::map<int, Device> known;
  int index;
  Check(cudaGetDevice(&index));
  const std::lock_guard<std::mutex> lock(mutex);
  if (!known.count(index)) {
    int multiprocessors, major, minor;
    Check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, index));
    Check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, index));
    Check(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, index));
    cudaFuncAttributes code;
    Check(cudaFuncGetAttributes(&code, Probe));
    known[index] = {multiprocessors, 10 * major + minor, code.ptxVersion};
  }
  return known[index];
}

// Whether the variable has the one value that turns its switch.
bool IsSet(const char* name, const std::string& value, const std::string& usual) {
  const char* found = std::getenv(name);
  if (!found || !*found || found == usual) return false;
  if (found == value) return true;
  throw std::invalid_argument(name + (" must be " + usual + " or " + value + ", not ") + found);
}

}  // namespace

Switches SwitchesFromEnvironment() {
  return {IsSet("ORTGDN_CUDA_PATH", "sm80", "auto"), !IsSet("ORTGDN_CUDA_PDL", "0", "1")};
}

Queue Open(void* stream, Scratch& scratch, const Switches& switches) {
  const Device device = CurrentDevice();
  const bool modern = device.compiled >= 90 && !switches.portable;
  return {stream,
          scratch,
          device.multiprocessors,
          modern && switches.overlap,
          modern,
          modern && kBuiltForHopper && device.capability == 90};
}

const char* Problem() {
  static const std::string problem = []() -> std::string {
    int count = 0;
    if (cudaGetDeviceCount(&count) != cudaSuccess || !count) {
      return "found no NVIDIA GPU with a driver for CUDA " + std::to_string(CUDART_VERSION / 1000);
    }
    try {
      CurrentDevice();
      return "";
    } catch (const std::runtime_error& error) {
      return error.what() + std::string("; ORTGDN_CUDA_ARCHITECTURES must cover it, from sm_80 up");
    }
  }();
  return problem.c_str();
}

void Zero(void* data, size_t bytes, void* stream) {
  Check(cudaMemsetAsync(data, 0, bytes, static_cast<cudaStream_t>(stream)));
}

void Copy(void* to, const void* from, size_t bytes, void* stream) {
  Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice,
                        static_cast<cudaStream_t>(stream)));
}

}  // namespace ortgdn::cuda
