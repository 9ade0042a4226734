// A stream mix of any size: write and norm, two products, activation, a product, and the mix.
#include "cuda/common/block_sums.cuh"
#include "cuda/common/gates.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/stream_mix/routes.h"

namespace ortgdn::cuda {
namespace {

constexpr int kThreads = 256;

// A block for each stream of each token. A thread reads back only what it wrote.
template <DType T, int N>
__global__ void __launch_bounds__(kThreads)
    WriteKernel(const __grid_constant__ StreamMixParams p, void* normed) {
  const int64_t row = int64_t{blockIdx.x} * p.size, block = int64_t{blockIdx.x / p.count} * p.size;
  TakeTurn();
  const float gate = p.block_output ? Load(p.block_gate, T, blockIdx.x) : 0;
  float squares = 0;
#pragma unroll 4
  for (int i = N * threadIdx.x; i < p.size; i += N * kThreads) {
    float sum[N], added[N] = {};
    LoadSome<T>(p.streams, row + i, sum);
    if (p.block_output) LoadSome<T>(p.block_output, block + i, added);
#pragma unroll
    for (int j = 0; j < N; ++j) sum[j] += gate * added[j], squares += sum[j] * sum[j];
    StoreSome<T>(p.streams_out, row + i, sum);
  }
  const float inverse = rsqrtf(BlockSum<kThreads / 32>(squares) / p.size + p.epsilon);
#pragma unroll 4
  for (int i = N * threadIdx.x; i < p.size; i += N * kThreads) {
    float sum[N], gain[N];
    LoadSome<T>(p.streams_out, row + i, sum);
    LoadSome<T>(p.gain, blockIdx.x % p.count * p.size + i, gain);
#pragma unroll
    for (int j = 0; j < N; ++j) sum[j] *= inverse * gain[j];
    StoreSome<T>(normed, row + i, sum);
  }
}

// In place, on `low` and then on the post gate.
__global__ void __launch_bounds__(kThreads)
    ActivateKernel(const __grid_constant__ StreamMixParams p, void* low) {
  const int64_t i = GlobalThread(), lows = int64_t{p.tokens} * p.down.rows;
  TakeTurn();
  if (i < lows) {
    const float x = p.silu_alpha * Load(low, p.type, i);
    Store(low, p.type, i, x * Sigmoid(x));
  } else if (i - lows < int64_t{p.tokens} * p.inject.rows) {
    const float x = Load(p.post_gate, p.type, i - lows);
    Store(p.post_gate, p.type, i - lows, p.gate_mul * Sigmoid(x / p.gate_div));
  }
}

template <DType T, int N>
__global__ void __launch_bounds__(kThreads)
    MixKernel(const __grid_constant__ StreamMixParams p, const void* normed, const void* logits) {
  const int64_t at = N * GlobalThread(), token = at / p.size;
  TakeTurn();
  if (token >= p.tokens) return;
  const int64_t first = at + token * (p.Width() - p.size);
  float sum[N] = {};
#pragma unroll 4
  for (int c = 0; c < p.count; ++c) {
    float n[N], logit[N];
    LoadSome<T>(normed, first + c * p.size, n), LoadSome<T>(logits, first + c * p.size, logit);
#pragma unroll
    for (int j = 0; j < N; ++j) sum[j] += p.reduction_scale * n[j] * Sigmoid(logit[j]);
  }
  StoreSome<T>(p.output, at, sum);
}

template <DType T, int N>
void RunAs(const StreamMixParams& p, const Queue& queue) {
  const int64_t tokens = p.tokens;
  const auto rows = [&](int columns) { return Allocate<Bits<T>>(tokens * columns, queue); };
  void *normed = rows(p.Width()), *low = rows(p.down.rows), *logits = rows(p.Width());
  Launch(WriteKernel<T, N>, {tokens * p.count, kThreads}, queue, p, normed);
  Run(p.Projection(p.down, T, p.tokens, normed, low), queue);
  if (p.post_gate) Run(p.Projection(p.inject, T, p.tokens, normed, p.post_gate), queue);
  const int64_t activated = tokens * (p.down.rows + p.inject.rows);
  Launch(ActivateKernel, {CeilDiv(activated, kThreads), kThreads}, queue, p, low);
  Run(p.Projection(p.up, T, p.tokens, low, logits), queue);
  Launch(MixKernel<T, N>, {CeilDiv(tokens * p.size / N, kThreads), kThreads}, queue, p, normed,
         logits);
}

}  // namespace

void RunStaged(const StreamMixParams& p, const Queue& queue) {
  bool quads = p.size % 4 == 0;
  for (const void* data : std::initializer_list<const void*>{p.streams, p.gain, p.block_output,
                                                             p.output, p.streams_out}) {
    quads &= Aligned(data, 4 * SizeOf(p.type));
  }
  WithType(p.type, [&](auto t) { quads ? RunAs<t(), 4>(p, queue) : RunAs<t(), 1>(p, queue); });
}

}  // namespace ortgdn::cuda
