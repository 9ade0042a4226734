// Choosing the instruction set.
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "cpu/cpu.h"
#include "cpu/primitives.h"
#include "cpu/products.h"

namespace ortgdn::cpu {

// clang-format off
namespace avx512bf16 { extern const Products kProducts; }
namespace avx512vnni { extern const Products kProducts; }
namespace avx512 { extern const Primitives kPrimitives; extern const Products kProducts; }
namespace avx2 { extern const Primitives kPrimitives; extern const Products kProducts; }
namespace neondot { extern const Products kProducts; }
namespace neon { extern const Primitives kPrimitives; extern const Products kProducts; }
namespace baseline { extern const Primitives kPrimitives; extern const Products kProducts; }
// clang-format on

namespace {

struct Path {
  const char* name;
  const Primitives* primitives;
  const Products* products;
  bool runs;
};

// Fastest first.
std::vector<Path> Paths() {
#if defined(__aarch64__)
#if defined(__linux__)
  const bool dot = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__ARM_FEATURE_DOTPROD)
  const bool dot = true;
#else
  const bool dot = false;
#endif
  return {{"neondot", &neon::kPrimitives, &neondot::kProducts, dot},
          {"neon", &neon::kPrimitives, &neon::kProducts, true}};
#else
  const Path baseline{"baseline", &baseline::kPrimitives, &baseline::kProducts, true};
#if defined(__x86_64__)
  // Every processor with these two also has F16C.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  const bool bf16 = vnni && __builtin_cpu_supports("avx512bf16");
  return {{"avx512bf16", &avx512::kPrimitives, &avx512bf16::kProducts, bf16},
          {"avx512vnni", &avx512::kPrimitives, &avx512vnni::kProducts, vnni},
          {"avx512", &avx512::kPrimitives, &avx512::kProducts, avx512},
          {"avx2", &avx2::kPrimitives, &avx2::kProducts, avx2},
          baseline};
#else
  return {baseline};
#endif
#endif
}

Path Choose() {
  const char* setting = std::getenv("ORTGDN_CPU_PATH");
  const std::string wanted = setting ? setting : "";
  std::string names;
  for (const Path& path : Paths()) {
    if (!path.runs) continue;
    if (wanted.empty() || wanted == path.name) return path;
    names += std::string(names.empty() ? "" : ", ") + path.name;
  }
  throw std::invalid_argument("ORTGDN_CPU_PATH must be one of " + names +
                              " on this machine, not '" + wanted + "'");
}

const Path& Chosen() {
  static const Path chosen = Choose();
  return chosen;
}

}  // namespace

const Primitives& Simd() { return *Chosen().primitives; }

const Products& SimdProducts() { return *Chosen().products; }

const char* PathName() { return Chosen().name; }

}  // namespace ortgdn::cpu
