#include <cstdlib>
#include <map>
#include <tuple>

#include "cuda/common/launch.cuh"

namespace ortgdn::cuda {
namespace {

constexpr int kPortableSharedBytes = 99 << 10;
constexpr int kSmallGridWaves = 8;

// Its launch bound tells which code the driver chose. A Hopper GPU runs the plain PTX, which has no
// wgmma, if the build lacks 90a or CUDA_FORCE_PTX_JIT is set.
constexpr int kWgmmaMark = 64;
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
__global__ void __launch_bounds__(kWgmmaMark) Probe() {}
#else
__global__ void __launch_bounds__(2 * kWgmmaMark) Probe() {}
#endif

struct Device {
  int multiprocessors;
  int shared_bytes, window_bytes;
  int compiled;  // the capability of the code that it runs, as in 90
  bool wgmma;
};

Device CurrentDevice() {
  thread_local std::map<int, Device> known;
  int index;
  Check(cudaGetDevice(&index));
  if (!known.count(index)) {
    int multiprocessors, shared_bytes, window_bytes;
    Check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, index));
    Check(cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, index));
    Check(cudaDeviceGetAttribute(&window_bytes, cudaDevAttrMaxAccessPolicyWindowSize, index));
    cudaFuncAttributes code;
    Check(cudaFuncGetAttributes(&code, Probe));
    known[index] = {multiprocessors, shared_bytes, window_bytes, code.ptxVersion,
                    code.maxThreadsPerBlock == kWgmmaMark};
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

void Configure(const void* kernel, const Grid& grid) {
  thread_local std::map<std::pair<int, const void*>, int> carveouts;
  int index;
  Check(cudaGetDevice(&index));
  const Device device = CurrentDevice();
  const int carveout = !grid.keeps_cache && grid.blocks <= kSmallGridWaves * device.multiprocessors
                           ? cudaSharedmemCarveoutMaxShared
                           : cudaSharedmemCarveoutDefault;
  const auto last = carveouts.find({index, kernel});
  if (last == carveouts.end()) {
    cudaFuncAttributes code;
    Check(cudaFuncGetAttributes(&code, kernel));
    Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               device.shared_bytes - code.sharedSizeBytes));
  } else if (last->second == carveout) {
    return;
  }
  Check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, carveout));
  carveouts[{index, kernel}] = carveout;
}

int ClustersAtOnce(const void* kernel, const Grid& grid) {
  thread_local std::map<std::tuple<int, const void*, int>, int> known;
  int index;
  Check(cudaGetDevice(&index));
  const auto [place, fresh] = known.try_emplace({index, kernel, grid.cluster});
  if (fresh) {
    Configure(kernel, grid);
    cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
    cluster.val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
    const cudaLaunchConfig_t config{
        dim3(grid.cluster), dim3(grid.threads), grid.shared_bytes, nullptr, &cluster, 1};
    Check(cudaOccupancyMaxActiveClusters(&place->second, kernel, &config));
  }
  return place->second;
}

Switches SwitchesFromEnvironment() {
  return {IsSet("ORTGDN_CUDA_PATH", "sm80", "auto"), !IsSet("ORTGDN_CUDA_PDL", "0", "1")};
}

Queue Open(void* stream, Scratch& scratch, const Switches& switches) {
  const Device device = CurrentDevice();
  const bool modern = device.compiled >= 90 && !switches.portable;
  return {stream,
          scratch,
          device.multiprocessors,
          switches.portable ? kPortableSharedBytes : device.shared_bytes,
          device.window_bytes,
          modern && switches.overlap,
          modern,
          modern && device.wgmma};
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
