// All that differs between Linux, Windows and macOS.
#pragma once

#include <cstdint>

#if defined(_WIN32)
#define NOGDI
#define WIN32_LEAN_AND_MEAN
#ifndef NOMINMAX
#define NOMINMAX
#endif
#include <windows.h>
#else
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>
#endif
#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

// Marks the functions that the library offers. All others are hidden.
#if defined(_WIN32)
#define ORTGDN_EXPORT extern "C" __declspec(dllexport)
#else
#define ORTGDN_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace ortgdn::platform {

#if defined(__linux__)
inline constexpr const char* kWithoutCuda =
    "ortgdn was built without CUDA; reinstall it with nvcc on the PATH";
#else
inline constexpr const char* kWithoutCuda = "ortgdn has CUDA kernels only on Linux";
#endif

// ORT closes the library with the last session, but keeps pointers to its op table. On Linux, the
// linker has marked the library to stay.
inline void StayLoaded() {
  [[maybe_unused]] static const char kInside = 0;
#if defined(_WIN32)
  HMODULE self;
  GetModuleHandleExA(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN,
                     &kInside, &self);
#elif defined(__APPLE__)
  Dl_info self;
  if (dladdr(&kInside, &self)) dlopen(self.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
#endif
}

inline bool HasCudaDriver() {
#if defined(_WIN32)
  const HMODULE driver = LoadLibraryExA("nvcuda.dll", nullptr, LOAD_LIBRARY_SEARCH_SYSTEM32);
  if (driver) FreeLibrary(driver);
#else
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
  if (driver) dlclose(driver);
#endif
  return driver;
}

// Starts the disk on these bytes of a mapped file, and does not wait for it.
inline void StartReading(const char* data, int bytes) {
#if defined(_WIN32)
  WIN32_MEMORY_RANGE_ENTRY range{const_cast<char*>(data), static_cast<SIZE_T>(bytes)};
  PrefetchVirtualMemory(GetCurrentProcess(), 1, &range, 0);
#else
  static const uintptr_t page = sysconf(_SC_PAGESIZE);
  const uintptr_t start = reinterpret_cast<uintptr_t>(data), before = start % page;
  madvise(reinterpret_cast<void*>(start - before), before + bytes, MADV_WILLNEED);
#endif
}

#if defined(__aarch64__)
inline bool HasDotProduct() {
#if defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__APPLE__) || defined(__ARM_FEATURE_DOTPROD)
  return true;
#else
  return false;
#endif
}
#endif

}  // namespace ortgdn::platform
