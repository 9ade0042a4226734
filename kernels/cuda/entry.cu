#include <cstdlib>
#include <map>
#include <mutex>

#include "cuda/launch.cuh"
#include "cuda/routes.h"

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

// The longest request that the short kernel finishes sooner than the chunked ones, from a sweep on
// an H100. Those win from the second step on, as long as all their pairs of blocks run at once.
int ShortLimit(const Recurrence& p, const Queue& queue) {
  return 2 * p.delta.batch.requests * p.delta.heads.value_heads <= queue.multiprocessors ? 8 : 16;
}

void Route(const Recurrence& p, const Queue& queue) {
  if (!FitsShort(p)) {
    RunGeneric(p, queue);
    if (p.mixer) FinishConv(p.conv, false, queue);
    return;
  }
  const Batch& batch = p.delta.batch;
  const int limit = ShortLimit(p, queue);
  if (batch.MostRows() <= limit || !FitsChunked(p)) {
    const bool whole = p.mixer && ShortCanFinishConv(p, queue);
    RunShort(p, {}, whole, queue);
    if (p.mixer && !whole) FinishConv(p.conv, false, queue);
    return;
  }
  Share share{limit};
  if (p.delta.type == DType::kFloat16 && p.delta.past) {
    share.taken =
        static_cast<uint8_t*>(queue.scratch.Allocate(batch.requests * p.delta.heads.value_heads));
  }
  if (batch.offsets || batch.lengths || batch.slots || p.delta.update || share.taken) {
    RunShort(p, share, false, queue);
  }
  RunChunked(p, share, queue);
  if (p.mixer) FinishConv(p.conv, true, queue);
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

void Run(const DeltaParams& params, const Queue& queue) { Route({{{}, params, {}}, false}, queue); }

void Run(const MixerParams& params, const Queue& queue) { Route({params, true}, queue); }

}  // namespace ortgdn::cuda
