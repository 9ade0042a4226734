// The few declarations needed are written out, so that building needs no cuBLAS headers.
#include <dlfcn.h>

#include <map>
#include <memory>
#include <mutex>

#include "cuda/common/launch.cuh"
#include "cuda/common/loaded.h"
#include "cuda/projection/cublaslt_api.h"

namespace ortgdn::cuda {
namespace {

constexpr int kComputeFloat = 68, kTransposeA = 3, kTranspose = 1;
constexpr int kWorkspaceBytes = 1, kReductionSchemes = 3, kAlignmentOfA = 5;
constexpr uint32_t kReduceInFloat = 2;

struct Heuristic {
  uint64_t algorithm[8];
  size_t workspace_bytes;
  int state;
  float waves;
  int reserved[4];
};

void* Symbol(const std::string& name) {
  static void* const library = LoadedCublasLt();
  if (!library) throw std::runtime_error("long prompts need cuBLASLt, which is not loaded");
  void* const symbol = dlsym(library, name.c_str());
  if (!symbol) throw std::runtime_error(name + " was not found");
  return symbol;
}

// Each argument must have the type that the function declares, or be a pointer.
template <typename... Arguments>
void Call(const std::string& name, Arguments... arguments) {
  if (const int status = reinterpret_cast<int (*)(Arguments...)>(Symbol(name))(arguments...)) {
    throw std::runtime_error(name + " failed with status " + std::to_string(status));
  }
}

// One of the library's descriptions.
class Object {
 public:
  template <typename... Arguments>
  explicit Object(const std::string& kind, Arguments... arguments) : kind_("cublasLt" + kind) {
    destroy_ = reinterpret_cast<int (*)(void*)>(Symbol(kind_ + "Destroy"));
    Call(kind_ + "Create", &handle_, arguments...);
  }
  Object(const Object&) = delete;
  ~Object() { destroy_(handle_); }

  template <typename T>
  void Set(int attribute, T value) {
    Call(kind_ + "SetAttribute", handle_, attribute, &value, sizeof value);
  }
  void* get() const { return handle_; }

 private:
  std::string kind_;
  int (*destroy_)(void*);
  void* handle_ = nullptr;
};

void* Handle() {
  static std::mutex mutex;
  static std::map<int, void*> handles;
  int device;
  Check(cudaGetDevice(&device));
  const std::lock_guard<std::mutex> lock(mutex);
  if (!handles[device]) Call("cublasLtCreate", &handles[device]);
  return handles[device];
}

// Matrices are by columns there, so ours appear transposed.
Object Layout(DType type, uint64_t width, uint64_t height, int64_t stride) {
  const cudaDataType code = type == DType::kFloat32   ? CUDA_R_32F
                            : type == DType::kFloat16 ? CUDA_R_16F
                                                      : CUDA_R_16BF;
  return Object("MatrixLayout", code, width, height, stride);
}

uint32_t Alignment(const void* data) {
  const uintptr_t bits = reinterpret_cast<uintptr_t>(data) | 256;
  return bits & (~bits + 1);
}

}  // namespace

void RunGemm(const Gemm& g, void* workspace, const Queue& queue) {
  Object product("MatmulDesc", kComputeFloat, CUDA_R_32F), preference("MatmulPreference");
  product.Set(kTransposeA, kTranspose);
  const Object weights = Layout(g.type, g.columns, g.rows, g.columns);
  const Object input = Layout(g.type, g.columns, g.tokens, g.columns);
  const Object output = Layout(g.output_type, g.rows, g.tokens, g.output_stride);
  const void* const added = g.residual ? g.residual : g.output;
  preference.Set(kWorkspaceBytes, uint64_t{kGemmWorkspaceBytes});
  preference.Set(kReductionSchemes, kReduceInFloat);
  const void* const operands[] = {g.weights, g.input, added, g.output};
  for (int i = 0; i < 4; ++i) preference.Set(kAlignmentOfA + i, Alignment(operands[i]));

  Heuristic best;
  int found = 0;
  Call("cublasLtMatmulAlgoGetHeuristic", Handle(), product.get(), weights.get(), input.get(),
       output.get(), output.get(), preference.get(), 1, &best, &found);
  if (!found) throw std::runtime_error("cuBLASLt has no kernel for this product");
  const float one = 1, keep = g.residual ? 1 : 0;
  Call("cublasLtMatmul", Handle(), product.get(), &one, g.weights, weights.get(), g.input,
       input.get(), &keep, added, output.get(), g.output, output.get(), best.algorithm, workspace,
       kGemmWorkspaceBytes, queue.stream);
}

}  // namespace ortgdn::cuda
