// Finding a library among those that the process has loaded. Nothing is loaded here.
#pragma once

#include <dlfcn.h>
#include <link.h>

#include <string>
#include <utility>

namespace ortgdn::cuda {

// The first library whose file's name starts with `prefix`, or null.
inline void* LoadedLibrary(const std::string& prefix) {
  std::pair<std::string, std::string> search{prefix, ""};
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t, void* data) -> int {
        auto& [wanted, found] = *static_cast<std::pair<std::string, std::string>*>(data);
        const std::string path = library->dlpi_name;
        if (path.compare(path.rfind('/') + 1, wanted.size(), wanted) == 0) found = path;
        return !found.empty();
      },
      &search);
  return search.second.empty() ? nullptr : dlopen(search.second.c_str(), RTLD_LAZY | RTLD_NOLOAD);
}

// A handle through which dlsym finds the cuBLASLt of ONNX Runtime's CUDA provider, whichever other
// versions are installed or loaded. Null if there is none.
inline void* LoadedCublasLt() {
  // dlsym also searches what a library depends on. A runtime in one piece has no such provider.
  for (const char* prefix : {"libonnxruntime_providers_cuda", "libcublasLt"}) {
    void* const library = LoadedLibrary(prefix);
    if (library && dlsym(library, "cublasLtCreate")) return library;
  }
  return nullptr;
}

}  // namespace ortgdn::cuda
