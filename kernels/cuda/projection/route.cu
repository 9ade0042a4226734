// Chooses a projection's kernels.
#include "cuda/common/launch.cuh"
#include "cuda/projection/gemv.h"
#include "cuda/projection/routes.h"

namespace ortgdn::cuda {

namespace {

// The most tokens at which the tiled kernel beats cuBLASLt on an H100. With dense weights, and on
// other shapes, that is kGemvTokens.
constexpr int kGemmSm80Tokens = 128;

// None if the tensor-core kernels cannot take the product.
MatrixTasks TasksOf(const Product& p) {
  MatrixTasks tasks;
  const auto fits = [&](const WeightMatrix& w) { return MatrixTask::Fits(w, p.type); };
  if (!Aligned(p.input, 16) || !std::all_of(p.matrices, p.matrices + p.count, fits)) return tasks;
  for (int i = 0; i < p.Outputs(); ++i) {
    tasks.Add(MatrixTask::Of(p.matrices[i], p.swiglu ? &p.matrices[1] : nullptr, p.outputs[i],
                             p.output_type));
  }
  return tasks;
}

}  // namespace

void Run(const Product& product, const Queue& queue) {
  Product p = product;
  if (TryRoundedFp8(p, queue)) return;
  const MatrixTasks tasks = TasksOf(p);
  const bool routed = p.routing.experts;
  if (tasks.count && !routed) {
    Gemv g{p.type, p.tokens, p.columns, p.input, p.norm, p.residual, p.constant_weights, tasks};
    if (PlanGemv(g, queue)) return RunGemv(g, queue);
  }
  if (TryGemmSm90(p, tasks, queue)) return;
  if (p.norm.gain) p.input = Normalize(p.input, p.type, p.tokens, p.columns, p.norm, queue);
  p.norm = {};
  const bool quantised = tasks.count && tasks.Largest().bits;
  const int most = !quantised ? kGemvTokens : kGemmSm80Tokens;
  if (!routed && p.tokens > most && p.columns > 0) return RunCublasLt(p, queue);
  if (!tasks.count && TryRuns(p, queue)) return;
  if (!tasks.count) return RunGeneric(p, queue);
  if (routed && queue.wgmma && !quantised) return RunRoutedSm90(p, tasks, queue);
  RunGemmSm80(p, tasks, queue);
}

void Run(const ProjectionParams& p, const Queue& queue) { Run(Product{p, p.type, {}}, queue); }

}  // namespace ortgdn::cuda
