// Choosing the instruction set.
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

#include "cpu/cpu.h"
#include "cpu/primitives.h"

namespace ortgdn::cpu {

// clang-format off
namespace avx512 { extern const Primitives kPrimitives; }
namespace avx2 { extern const Primitives kPrimitives; }
namespace neon { extern const Primitives kPrimitives; }
namespace baseline { extern const Primitives kPrimitives; }
// clang-format on

namespace {

// Fastest first.
std::vector<const Primitives*> Runnable() {
#if defined(__aarch64__)
  return {&neon::kPrimitives};
#else
  std::vector<const Primitives*> paths;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    paths.push_back(&avx512::kPrimitives);
  }
  // Every processor with these two also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    paths.push_back(&avx2::kPrimitives);
  }
#endif
  paths.push_back(&baseline::kPrimitives);
  return paths;
#endif
}

const Primitives& Choose() {
  const char* setting = std::getenv("ORTGDN_CPU_PATH");
  const std::string wanted = setting ? setting : "";
  std::string names;
  for (const Primitives* path : Runnable()) {
    if (wanted.empty() || wanted == path->name) return *path;
    names += std::string(names.empty() ? "" : ", ") + path->name;
  }
  throw std::invalid_argument("ORTGDN_CPU_PATH must be one of " + names +
                              " on this machine, not '" + wanted + "'");
}

}  // namespace

const Primitives& Simd() {
  static const Primitives& chosen = Choose();
  return chosen;
}

const char* PathName() { return Simd().name; }

}  // namespace ortgdn::cpu
