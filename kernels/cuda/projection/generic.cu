// A projection of any shape, type and alignment: a warp sums one output of one token, in float.
#include "cuda/common/launch.cuh"
#include "cuda/common/threads.cuh"
#include "cuda/projection/scalar.cuh"

namespace ortgdn::cuda {
namespace {

constexpr int kWarps = 8;

ORTGDN_DEVICE float Dot(const Product& p, const WeightMatrix& w, int64_t token, int row) {
  const Routing& routing = p.routing;
  const int64_t stored = row + (routing.experts ? int64_t{routing.experts[token]} * w.rows : 0);
  const void* x = Advance(p.input, p.type, token / routing.fan_out * p.columns);
  float sum = 0;
#pragma unroll 4
  for (int c = Lane(); c < p.columns; c += 32) sum += Weight(w, stored, c) * Load(x, p.type, c);
  return LaneSum(sum);
}

__global__ void __launch_bounds__(32 * kWarps) GenericKernel(const __grid_constant__ Product p) {
  TakeTurn();
  const int64_t warp = GlobalThread() / 32, token = warp % p.tokens;
  int64_t row = warp / p.tokens;
  int i = 0;
  while (i < p.Outputs() && row >= p.matrices[i].rows) row -= p.matrices[i++].rows;
  if (i == p.Outputs()) return;
  float y = Dot(p, p.matrices[i], token, row);
  if (p.swiglu) y = SwiGlu(y, Dot(p, p.matrices[1], token, row));
  const int64_t at = token * p.matrices[i].rows + row;
  if (p.residual) y += Load(p.residual, p.type, at);
  if (Lane() == 0) Store(p.outputs[i], p.output_type, at, y);
}

}  // namespace

void RunGeneric(const Product& p, const Queue& queue) {
  int64_t rows = 0;
  for (int i = 0; i < p.Outputs(); ++i) rows += p.matrices[i].rows;
  Launch(GenericKernel, {CeilDiv(rows * p.tokens, kWarps), 32 * kWarps}, queue, p);
}

}  // namespace ortgdn::cuda
