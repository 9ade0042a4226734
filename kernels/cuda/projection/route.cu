// Chooses a projection's kernels.
#include "cuda/common/launch.cuh"
#include "cuda/projection/gemv.h"
#include "cuda/projection/tiled.h"

namespace ortgdn::cuda {
namespace {

// The most tokens that each kernel takes, from sweeps on an H100.
constexpr int kGenericTokens = 4;
constexpr int kTiledDenseTokens = 8, kTiledQuantisedTokens = 128;

}  // namespace

bool AddPanels(const Product& p, Panels& panels) {
  for (int i = 0; i < p.count; ++i) {
    if (!Panel::Fits(p.matrices[i], p.type)) return false;
  }
  for (int i = 0; i < p.Outputs(); ++i) {
    panels.Add(
        Panel::Of(p.matrices[i], p.swiglu ? &p.matrices[1] : nullptr, p.outputs[i], p.output_type));
  }
  return Aligned(p.input, 16);
}

void Run(const Product& product, const Queue& queue) {
  Product p = product;
  Panels panels;
  const bool tuned = AddPanels(p, panels), routed = p.routing.experts;
  if (tuned && !routed && p.tokens <= gemv_tuning.max_tokens) {
    Gemv g{p.type, p.tokens, p.columns, p.input, p.norm, p.residual, p.constant_weights, panels};
    if (PlanGemv(g, queue.multiprocessors, queue)) return RunGemv(g, queue);
  }
  if (p.norm.gain) p.input = Normalize(p.input, p.type, p.tokens, p.columns, p.norm, queue);
  p.norm = {};
  if (tuned &&
      (routed || p.tokens <= (panels.Largest().bits ? kTiledQuantisedTokens : kTiledDenseTokens))) {
    return RunTiled(p, panels, ChooseTiling(p, panels, queue), queue);
  }
  if (routed || p.tokens <= kGenericTokens || p.columns == 0) return RunGeneric(p, queue);
  RunPrefill(p, queue);
}

void Run(const ProjectionParams& p, const Queue& queue) { Run(Product{p, p.type, {}}, queue); }

}  // namespace ortgdn::cuda
