// The RMS norm before a projection, where the product's kernel does not apply it: a block a token.
#include <algorithm>

#include "cuda/common/block_sums.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/projection/routes.h"

namespace ortgdn::cuda {
namespace {

constexpr int kHeld = 4;  // quads a thread of HeldKernel
constexpr int kMostThreads = 1024;

ORTGDN_DEVICE float InverseRms(float squares, int columns, float epsilon) {
  return rsqrtf(BlockSum(squares, blockDim.x / 32) / columns + epsilon);
}

// Reads the row once, into registers.
template <DType T, DType kGain>
__global__ void __launch_bounds__(kMostThreads)
    HeldKernel(const void* input, int columns, const InputNorm norm, void* output) {
  const int64_t row = int64_t{blockIdx.x} * columns;
  const auto column = [](int i) { return 4 * static_cast<int>(i * blockDim.x + threadIdx.x); };
  ReleaseSuccessor();
  AwaitPredecessor();
  Quad<T> inputs[kHeld];
  Quad<kGain> gains[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    inputs[i] = LoadQuadIf<T>(column(i) < columns, Advance(input, T, row + column(i)));
    gains[i] = LoadQuadIf<kGain>(column(i) < columns, Advance(norm.gain, kGain, column(i)));
  }
  float x[kHeld][4], squares = 0;
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    inputs[i].To(x[i]);
    for (const float value : x[i]) squares += value * value;
  }
  const float inverse = InverseRms(squares, columns, norm.epsilon);
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    float gain[4];
    gains[i].To(gain);
    for (int c = 0; c < 4; ++c) x[i][c] *= inverse * gain[c];
    if (column(i) < columns) StoreQuad<T>(output, row + column(i), x[i]);
  }
}

__global__ void __launch_bounds__(kMostThreads)
    GenericKernel(const void* input, DType type, int columns, const InputNorm norm, void* output) {
  const int64_t row = int64_t{blockIdx.x} * columns;
  TakeTurn();
  float squares = 0;
  for (int c = threadIdx.x; c < columns; c += blockDim.x) {
    const float x = Load(input, type, row + c);
    squares += x * x;
  }
  const float inverse = InverseRms(squares, columns, norm.epsilon);
  for (int c = threadIdx.x; c < columns; c += blockDim.x) {
    const float gain = Load(norm.gain, norm.gain_type, c);
    Store(output, type, row + c, Load(input, type, row + c) * inverse * gain);
  }
}

}  // namespace

const void* Normalize(const void* input, DType type, int tokens, int columns, const InputNorm& norm,
                      const Queue& queue) {
  void* output = queue.scratch.Allocate(int64_t{tokens} * columns * SizeOf(type));
  const int64_t threads = 32 * CeilDiv(columns, 32 * 4 * kHeld);
  const Grid grid{tokens, static_cast<int>(std::clamp<int64_t>(threads, 32, kMostThreads))};
  if (type == DType::kFloat32 || threads > kMostThreads || columns % 4 || !Aligned(input, 8) ||
      !Aligned(norm.gain, 16)) {
    Launch(GenericKernel, grid, queue, input, type, columns, norm, output);
    return output;
  }
  WithHalfType(type, [&](auto t) {
    Launch(norm.gain_type == type ? HeldKernel<t(), t()> : HeldKernel<t(), DType::kFloat32>, grid,
           queue, input, columns, norm, output);
  });
  return output;
}

}  // namespace ortgdn::cuda
