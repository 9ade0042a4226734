#include <cstdlib>
#include <map>
#include <tuple>
#include <vector>

#include "cuda/common/launch.cuh"

namespace ortgdn::cuda {
namespace {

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

// The place of the variable's value among `values`, of which the first is the default.
int Choice(const char* name, const std::vector<std::string>& values) {
  const char* found = std::getenv(name);
  if (!found || !*found) return 0;
  std::string listed;
  for (size_t i = 0; i < values.size(); ++i) {
    if (found == values[i]) return i;
    listed += (i ? " or " : "") + values[i];
  }
  throw std::invalid_argument(name + (" must be " + listed + ", not ") + found);
}

}  // namespace

size_t Configure(const void* kernel, const Grid& grid) {
  struct Setting {
    size_t static_bytes;
    int carveout;
  };
  thread_local std::map<std::pair<int, const void*>, Setting> settings;
  int index;
  Check(cudaGetDevice(&index));
  const Device device = CurrentDevice();
  const int carveout = !grid.keeps_cache && grid.blocks <= kSmallGridWaves * device.multiprocessors
                           ? cudaSharedmemCarveoutMaxShared
                           : cudaSharedmemCarveoutDefault;
  const auto last = settings.find({index, kernel});
  size_t static_bytes;
  if (last == settings.end()) {
    cudaFuncAttributes code;
    Check(cudaFuncGetAttributes(&code, kernel));
    static_bytes = code.sharedSizeBytes;
    Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               device.shared_bytes - static_bytes));
  } else {
    static_bytes = last->second.static_bytes;
    if (last->second.carveout == carveout) return static_bytes;
  }
  Check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, carveout));
  settings[{index, kernel}] = {static_bytes, carveout};
  return static_bytes;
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
  return {static_cast<Path>(Choice("ORTGDN_CUDA_PATH", {"auto", "sm80", "sm120"})),
          Choice("ORTGDN_CUDA_PDL", {"1", "0"}) == 0};
}

Queue Open(void* stream, Scratch& scratch, const Switches& switches) {
  const Device device = CurrentDevice();
  const bool whole = switches.path == Path::kAuto;
  const bool modern = device.compiled >= 90 && switches.path != Path::kSm80;
  return {stream,
          scratch,
          device.multiprocessors,
          whole ? device.shared_bytes : std::min(device.shared_bytes, kLeastSharedBytes),
          device.window_bytes,
          modern && switches.overlap,
          modern,
          whole && device.wgmma};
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
