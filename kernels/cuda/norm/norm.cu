// GatedRMSNorm on its own, where the gate is as dense as the input.
#include "cuda/common/gates.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/common/threads.cuh"
#include "cuda/delta/routes.h"

namespace ortgdn::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kRows = 4;  // for each warp of HeadKernel

// Rows of kHeadSize: a lane holds four elements of each.
template <DType T>
__global__ void __launch_bounds__(32 * kWarps) HeadKernel(const __grid_constant__ NormParams p) {
  const int64_t first = GlobalThread() / 32 * kRows, rows = p.tokens * p.heads - first;
  const int64_t at = first * kHeadSize + 4 * Lane();
  TakeTurn();
  Quad<T> inputs[kRows] = {}, gates[kRows] = {};
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (i < rows) {
      inputs[i] = LoadQuad<T>(p.input, at + i * kHeadSize);
      gates[i] = LoadQuad<T>(p.gate.data, at + i * kHeadSize);
    }
  }
  float weight[4];
  LoadQuad<T>(p.weight, 4 * Lane()).To(weight);
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    float x[4], z[4];
    inputs[i].To(x);
    gates[i].To(z);
    const float inverse =
        InverseRms(p, LaneSum(x[0] * x[0] + x[1] * x[1] + x[2] * x[2] + x[3] * x[3]));
#pragma unroll
    for (int c = 0; c < 4; ++c) x[c] = x[c] * inverse * weight[c] * Swish<T>(z[c], !p.sigmoid);
    if (i < rows) StoreQuad<T>(p.output, at + i * kHeadSize, x);
  }
}

// Any size: a warp takes one row.
template <DType T>
__global__ void __launch_bounds__(32 * kWarps) GenericKernel(const __grid_constant__ NormParams p) {
  const int64_t row = GlobalThread() / 32, at = row * p.size;
  TakeTurn();
  if (row >= p.tokens * p.heads) return;
  float squares = 0;
  for (int c = Lane(); c < p.size; c += 32) {
    const float x = Load(p.input, T, at + c);
    squares += x * x;
  }
  const float inverse = InverseRms(p, LaneSum(squares));
  for (int c = Lane(); c < p.size; c += 32) {
    const float gate = Load(p.weight, T, c) * Swish<T>(Load(p.gate.data, T, at + c), !p.sigmoid);
    Store(p.output, T, at + c, Load(p.input, T, at + c) * inverse * gate);
  }
}

}  // namespace

void Run(const NormParams& p, const Queue& queue) {
  const int64_t rows = p.tokens * p.heads, quad = 4 * SizeOf(p.type);
  const bool tuned = p.size == kHeadSize && Aligned(p.input, quad) && Aligned(p.gate.data, quad) &&
                     Aligned(p.weight, quad) && Aligned(p.output, quad);
  WithType(p.type, [&](auto type) {
    Launch(tuned ? HeadKernel<type()> : GenericKernel<type()>,
           {CeilDiv(rows, tuned ? kWarps * kRows : kWarps), 32 * kWarps}, queue, p);
  });
}

}  // namespace ortgdn::cuda
