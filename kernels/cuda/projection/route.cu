// Chooses a projection's kernels.
#include "cuda/common/launch.cuh"
#include "cuda/projection/gemv.h"
#include "cuda/projection/routes.h"

namespace ortgdn::cuda {

namespace {

// The most tokens at which each kernel beats cuBLASLt on an H100. With dense weights, and on other
// shapes, that is kGemvTokens.
constexpr int kSweepTokens = 320, kTiledTokens = 128;

// None if the tensor-core kernels cannot take the product.
Panels PanelsOf(const Product& p) {
  Panels panels;
  const auto fits = [&](const WeightMatrix& w) { return Panel::Fits(w, p.type); };
  if (!Aligned(p.input, 16) || !std::all_of(p.matrices, p.matrices + p.count, fits)) return panels;
  for (int i = 0; i < p.Outputs(); ++i) {
    panels.Add(
        Panel::Of(p.matrices[i], p.swiglu ? &p.matrices[1] : nullptr, p.outputs[i], p.output_type));
  }
  return panels;
}

}  // namespace

void Run(const Product& product, const Queue& queue) {
  Product p = product;
  const Panels panels = PanelsOf(p);
  const bool routed = p.routing.experts;
  if (panels.count && !routed) {
    Gemv g{p.type, p.tokens, p.columns, p.input, p.norm, p.residual, p.constant_weights, panels};
    if (PlanGemv(g, queue.multiprocessors, queue)) return RunGemv(g, queue);
  }
  if (p.norm.gain) p.input = Normalize(p.input, p.type, p.tokens, p.columns, p.norm, queue);
  p.norm = {};
  const bool quantised = panels.count && panels.Largest().bits;
  const int most = !quantised ? kGemvTokens : queue.wgmma ? kSweepTokens : kTiledTokens;
  if (!routed && p.tokens > most && p.columns > 0) return RunPrefill(p, queue);
  if (!panels.count) return RunGeneric(p, queue);
  queue.wgmma ? RunSweep(p, panels, queue) : RunTiled(p, panels, queue);
}

void Run(const ProjectionParams& p, const Queue& queue) { Run(Product{p, p.type, {}}, queue); }

}  // namespace ortgdn::cuda
