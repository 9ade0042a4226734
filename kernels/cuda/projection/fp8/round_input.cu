// Normalises activations and rounds them to FP8, in one pass. A block holds a token in registers.
#include <cuda_fp8.h>

#include "cuda/common/block_sums.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/common/mma.cuh"
#include "cuda/projection/fp8/rounded.h"
#include "cuda/projection/gain.cuh"

namespace ortgdn::cuda {
namespace {

constexpr int kHeld = 4;  // pieces of eight columns, a thread
constexpr int kMostThreads = 1024;
constexpr float kLargestFp8 = 448;

ORTGDN_DEVICE uint32_t PackFp8(const float* x, float factor) {
  return __nv_fp8x4_e4m3(float4{x[0] * factor, x[1] * factor, x[2] * factor, x[3] * factor}).__x;
}

template <DType T>
__global__ void __launch_bounds__(kMostThreads)
    RoundKernel(const uint4* input, int pieces, const InputNorm norm, const Fp8Input out) {
  const int64_t row = int64_t{blockIdx.x} * pieces;
  const auto piece = [](int i) { return static_cast<int>(i * blockDim.x + threadIdx.x); };
  TakeTurn();
  uint4 held[kHeld] = {};
#pragma unroll
  for (int i = 0; i < kHeld; ++i) LoadWordsIf(piece(i) < pieces, input + row + piece(i), held[i]);
  float x[8], inverse = 1;
  if (norm.gain) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      UnpackBlock<T>(held[i], x);
      for (const float value : x) squares += value * value;
    }
    inverse = rsqrtf(BlockSum(squares, blockDim.x / 32) / (8 * pieces) + norm.epsilon);
  }
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const bool real = piece(i) < pieces;
    UnpackBlock<T>(held[i], x);
    if (norm.gain && real) {
      float gain[8];
      LoadGain<T>(norm.gain, norm.gain_type, int64_t{8} * piece(i), gain);
      for (int c = 0; c < 8; ++c) x[c] *= inverse * gain[c];
      if (out.exact) static_cast<uint4*>(out.exact)[row + piece(i)] = PackBlock<T>(x);
    }
    float largest = 0x1p-80f;
    for (const float value : x) largest = fmaxf(largest, fabsf(value));
#pragma unroll
    for (int lanes = 1; lanes < kFp8Tile / 8; lanes *= 2) {
      largest = fmaxf(largest, __shfl_xor_sync(kWholeWarp, largest, lanes));
    }
    if (!real) continue;
    const float factor = __fdividef(kLargestFp8, largest);
    reinterpret_cast<uint2*>(out.codes)[row + piece(i)] = {PackFp8(x, factor),
                                                           PackFp8(x + 4, factor)};
    if (piece(i) % (kFp8Tile / 8) == 0) {
      out.scales[int64_t{piece(i) / (kFp8Tile / 8)} * out.pitch + blockIdx.x] =
          largest * (1 / kLargestFp8);
    }
  }
}

}  // namespace

bool CanRound(const Product& p) {
  return p.type != DType::kFloat32 && p.columns % kFp8Tile == 0 &&
         p.columns <= 8 * kHeld * kMostThreads && Aligned(p.input, 16) && Aligned(p.norm.gain, 16);
}

Fp8Input RoundInput(const Product& p, bool keep_exact, const Queue& queue) {
  const int64_t count = int64_t{p.tokens} * p.columns;
  const int pitch = CeilDiv(p.tokens, 2 * kFp8TileTokens) * 2 * kFp8TileTokens;
  const Fp8Input out{Allocate<uint8_t>(int64_t{pitch} * p.columns, queue),
                     Allocate<float>(int64_t{pitch} * (p.columns / kFp8Tile), queue), pitch,
                     keep_exact ? Allocate<uint16_t>(count, queue) : nullptr};
  const int pieces = p.columns / 8, threads = 32 * CeilDiv(pieces, 32 * kHeld);
  WithHalfType(p.type, [&](auto type) {
    Launch(RoundKernel<type()>, {p.tokens, threads}, queue, static_cast<const uint4*>(p.input),
           pieces, p.norm, out);
  });
  return out;
}

}  // namespace ortgdn::cuda
