// The kernels that route.cu chooses among for a projection.
#pragma once

#include "cuda/entry.h"
#include "cuda/projection/matrix_task.h"

namespace ortgdn::cuda {

// Consecutive entries of Routing::order that chose one expert.
struct TokenGroup {
  int expert, first, count;
};

// Gives each row of the output its own expert. The matrices are then expert 0's, and the others
// follow them in memory.
struct Routing {
  const int* experts = nullptr;  // [tokens]; null for no routing
  int fan_out = 1;               // token t reads row t / fan_out of the input
  const int* order = nullptr;    // [tokens], sorted by expert
  const TokenGroup* groups = nullptr;
  int group_count = 0, group_size = 0;
  const int* used_groups = nullptr;  // how many come before the empty ones
};

// A projection, with what only the mixture of experts asks of it.
struct Product : ProjectionParams {
  DType output_type;
  Routing routing;

  ORTGDN_ANYWHERE int Outputs() const { return swiglu ? 1 : count; }
};

// What the tiled and the routed kernel take of it.
struct TensorCoreProduct {
  int tokens, columns;
  const void* input;
  const void* residual;
  bool constant_weights;
  Routing routing;
  MatrixTasks tasks;
};

void Run(const Product& p, const Queue& queue);

// Writes the normalised rows to scratch.
const void* Normalize(const void* input, DType type, int tokens, int columns, const InputNorm& norm,
                      const Queue& queue);

// On tensor cores, without a norm. The first takes groups of up to 32. The second takes only routed
// dense matrices, in groups of up to 64, and needs queue.wgmma.
void RunGemmSm80(const Product& p, const MatrixTasks& tasks, const Queue& queue);
void RunRoutedSm90(const Product& p, const MatrixTasks& tasks, const Queue& queue);

// On Hopper, with the norm. False, with nothing launched, if the product is for other kernels.
bool TryGemmSm90(Product p, const MatrixTasks& tasks, const Queue& queue);

// As RunGemmSm80, for one routed matrix with a multiple of 32 columns. False for anything else.
bool TryRuns(const Product& p, const Queue& queue);

// Any shape, type and alignment, without a norm.
void RunGeneric(const Product& p, const Queue& queue);

// FP8 by FP8, on Hopper. False, with nothing launched, if no matrix is FP8, the input may not be
// rounded, or that would gain nothing.
bool TryRoundedFp8(const Product& p, const Queue& queue);

// As RunGeneric, by cuBLASLt, without routing.
void RunCublasLt(const Product& p, const Queue& queue);

// Writes the weights as a dense [rows, columns] of `type`.
void Expand(const WeightMatrix& w, DType type, void* output, const Queue& queue);

}  // namespace ortgdn::cuda
