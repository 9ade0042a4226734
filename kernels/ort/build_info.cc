// What the library says of itself, to ortgdn/library.py.
#include "ort/build_info.h"

#include <exception>

#include "cpu/cpu.h"
#ifdef ORTGDN_CUDA
#include "cuda/entry.h"
#include "cuda/staging.h"
#endif

ORTGDN_EXPORT const char* OrtgdnCpuPath() {
  try {
    return ortgdn::cpu::PathName();
  } catch (const std::exception&) {
    return "none (ORTGDN_CPU_PATH names no path that this machine can run)";
  }
}

#ifdef ORTGDN_CUDA
ORTGDN_EXPORT const char* OrtgdnCudaArchitectures() { return ORTGDN_CUDA; }
ORTGDN_EXPORT const char* OrtgdnCudaProblem() { return ortgdn::cuda::Problem(); }
ORTGDN_EXPORT bool OrtgdnIsReplayable(void (*host_function)(void*)) {
  return host_function == ortgdn::cuda::GatherOnHost;
}
#else
ORTGDN_EXPORT const char* OrtgdnCudaArchitectures() { return ""; }
ORTGDN_EXPORT const char* OrtgdnCudaProblem() { return ortgdn::platform::kWithoutCuda; }
#endif
