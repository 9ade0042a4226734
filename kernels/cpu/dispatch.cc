// Choosing the instruction set.
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

#include "cpu/cpu.h"
#include "cpu/primitives.h"
#include "cpu/products.h"
#include "platform.h"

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

#if defined(__x86_64__)
// The processor is asked directly, since not every compiler's runtime answers
// __builtin_cpu_supports.
struct Cpuid {
  explicit Cpuid(uint32_t leaf, uint32_t part = 0) {
    if (leaf && leaf > Cpuid(0).a) return;
    asm("cpuid" : "=a"(a), "=b"(b), "=c"(c), "=d"(d) : "a"(leaf), "c"(part));
  }
  uint32_t a = 0, b = 0, c = 0, d = 0;
};

template <int... kBit>
bool Has(uint32_t flags) {
  return ((flags >> kBit & 1) && ...);
}

// A bit for each kind of register that the system saves when it switches threads.
uint32_t SavedRegisters() {
  constexpr int kOsxsave = 27;
  uint32_t low = 0, high;
  if (Has<kOsxsave>(Cpuid(1).c)) asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}
#endif

// Fastest first.
std::vector<Path> Paths() {
#if defined(__aarch64__)
  return {{"neondot", &neon::kPrimitives, &neondot::kProducts, platform::HasDotProduct()},
          {"neon", &neon::kPrimitives, &neon::kProducts, true}};
#else
  const Path baseline{"baseline", &baseline::kPrimitives, &baseline::kProducts, true};
#if defined(__x86_64__)
  enum { kXmm = 1, kYmm = 2, kMasks = 5, kZmmLow = 6, kZmmHigh = 7 };
  enum { kFma = 12, kF16c = 29, kAvx2 = 5, kF = 16, kDq = 17, kBw = 30, kVl = 31 };
  enum { kVnni = 11, kBf16 = 5 };
  const uint32_t saved = SavedRegisters();
  const Cpuid extended(7);
  const bool avx2 =
      Has<kXmm, kYmm>(saved) && Has<kFma, kF16c>(Cpuid(1).c) && Has<kAvx2>(extended.b);
  const bool avx512 =
      avx2 && Has<kMasks, kZmmLow, kZmmHigh>(saved) && Has<kF, kDq, kBw, kVl>(extended.b);
  const bool vnni = avx512 && Has<kVnni>(extended.c);
  const bool bf16 = vnni && extended.a >= 1 && Has<kBf16>(Cpuid(7, 1).a);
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
