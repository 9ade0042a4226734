// Calls into the cuBLASLt that ONNX Runtime's CUDA provider has loaded.
#pragma once

#include "cuda/entry.h"

namespace ortgdn::cuda {

// output = input weights^T + residual, with sums in float. Strides count elements.
struct Gemm {
  DType type, output_type;
  int tokens, rows, columns;
  const void* input;     // [tokens, columns]
  const void* weights;   // [rows, columns]
  const void* residual;  // laid out as the output; or null
  void* output;          // [tokens, rows]
  int64_t output_stride;
};

inline constexpr size_t kGemmWorkspaceBytes = 32 << 20;

void RunGemm(const Gemm& gemm, void* workspace, const Queue& queue);

}  // namespace ortgdn::cuda
