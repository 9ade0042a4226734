// The norm, the router and the shared expert's gate. Up to a few hundred tokens take one launch: a
// block normalises some of them for itself, and multiplies them by 16 rows that it already holds.
#include "cuda/common/copies.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/experts/routes.h"
#include "cuda/projection/gain.cuh"
#include "cuda/projection/held_runs.cuh"

namespace ortgdn::cuda {
namespace {

constexpr int kWarps = 16, kThreads = 32 * kWarps, kOctets = 4, kPartColumns = 256;
constexpr int kMostWaves = 2, kMostNormalised = 8;

struct Router {
  int tiles, block_tokens;
  void* normalised;
  float* logits[2];  // the experts', and the shared one's
  int* counters;
  int count;
};

// Shared memory has the warps' sums, the tokens and the gain. The first also serves for the
// squares.
using WarpSums = float[kWarps][kOctets][4][32];

// Normalises the block's tokens in shared memory. Of every `tiles` of them, the `tile`th also goes
// to `copy`.
template <DType T>
ORTGDN_DEVICE void NormalizeTokens(const ExpertsParams& p, char* tokens, int count,
                                   const char* gains, float* squares, void* copy, int tile,
                                   int tiles) {
  const int parts = p.hidden / kPartColumns, pitch = TokenPitch(p.hidden), warp = Warp();
  // With fewer tokens than warps, several warps share each.
  const int shift = max(__clz(count - 1) - __clz(kWarps - 1), 0), member = warp % (1 << shift);
  const auto piece = [&](int token, int part) {
    return reinterpret_cast<uint4*>(tokens + token * pitch) + 32 * part + Lane();
  };
  float x[8];
  for (int token = warp >> shift; token < count; token += kWarps) {
    float sum = 0;
#pragma unroll 2
    for (int part = member; part < parts; part += 1 << shift) {
      UnpackBlock<T>(*piece(token, part), x);
      for (const float value : x) sum += value * value;
    }
    sum = LaneSum(sum);
    if (Lane() == 0) squares[kWarps * token + member] = sum;
  }
  __syncthreads();
  for (int token = warp >> shift; token < count; token += kWarps) {
    const float sum = LaneSum(Lane() < 1 << shift ? squares[kWarps * token + Lane()] : 0);
    const float inverse = rsqrtf(sum / p.hidden + p.norm.epsilon);
#pragma unroll 2
    for (int part = member; part < parts; part += 1 << shift) {
      const int i = 32 * part + Lane();
      float gain[8];
      LoadGain<T>(gains, p.norm.gain_type, 8 * i, gain);
      UnpackBlock<T>(*piece(token, part), x);
      for (int c = 0; c < 8; ++c) x[c] *= inverse * gain[c];
      *piece(token, part) = PackBlock<T>(x);
    }
  }
  __syncthreads();
  for (int token = tile; token < count; token += tiles) {
    uint4* const to = static_cast<uint4*>(Advance(copy, T, int64_t{token} * p.hidden));
    for (int i = threadIdx.x; i < p.hidden / 8; i += kThreads) {
      to[i] = reinterpret_cast<uint4*>(tokens + token * pitch)[i];
    }
  }
}

template <DType T>
__global__ void __launch_bounds__(kThreads)
    RouterKernel(const __grid_constant__ ExpertsParams p, const __grid_constant__ Router r) {
  extern __shared__ __align__(128) char shared[];
  const int warp = Warp(), tile = blockIdx.x % r.tiles,
            first = blockIdx.x / r.tiles * r.block_tokens;
  const int count = min(r.block_tokens, p.tokens - first), pitch = TokenPitch(p.hidden);
  const bool is_shared = tile * kWeightTileRows >= p.experts;
  const WeightMatrix& w = is_shared ? p.shared_gate : p.router;
  const int row = is_shared ? 0 : tile * kWeightTileRows, runs = p.hidden / kRunColumns;
  WarpSums& warp_sums = *reinterpret_cast<WarpSums*>(shared);
  char *const tokens = shared + sizeof(WarpSums), *const gains = tokens + r.block_tokens * pitch;

  if (!p.constant_weights) AwaitPredecessor();
  if (p.norm.gain) {
    for (int at = 16 * threadIdx.x; at < p.hidden * SizeOf(p.norm.gain_type); at += 16 * kThreads) {
      CopyPiece(gains + at, static_cast<const char*>(p.norm.gain) + at);
    }
  }
  const auto left = [&](int run) { return (runs - run + kWarps - 1) / kWarps; };
  HeldRuns<T, 0> held(w, row, w.rows, warp, kWarps, left(warp));
  ReleaseSuccessor();
  AwaitPredecessor();

  // A warp copies 256 columns at a time.
  const int parts = p.hidden / kPartColumns;
#pragma unroll 1
  for (int token = 0, part = warp; token < count; ++token, part -= parts) {
#pragma unroll 1
    for (; part < parts; part += kWarps) {
      const int column = kPartColumns * part + 8 * Lane();
      CopyPiece(tokens + token * pitch + 2 * column,
                Advance(p.input, T, int64_t{first + token} * p.hidden + column));
    }
  }
  CommitCopies();
  for (int i = GlobalThread(); i < r.count; i += gridDim.x * kThreads) r.counters[i] = 0;
  AwaitCopyGroups<0>(0);
  __syncthreads();
  if (p.norm.gain) {
    NormalizeTokens<T>(p, tokens, count, gains, &warp_sums[0][0][0][0],
                       Advance(r.normalised, T, int64_t{first} * p.hidden), tile, r.tiles);
  }

  float sums[kOctets][4] = {};
#pragma unroll 1
  for (int run = warp; run < runs; run += kHeldRuns * kWarps) {
    if (run != warp) held = {w, row, w.rows, run, kWarps, left(run)};
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      if (8 * octet >= count) break;
      const int token = min(8 * octet + static_cast<int>(Lane() / 4), count - 1);
      const uint4* const pieces = reinterpret_cast<uint4*>(tokens + token * pitch) + Lane() % 4;
#pragma unroll
      for (int i = 0; i < kHeldRuns; ++i) {
        const int own = run + i * kWarps;
        if (own < runs) MultiplyRun<T>(sums[octet], held[i], pieces[4 * own]);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 4 * kOctets; ++i) warp_sums[warp][i / 4][i % 4][Lane()] = sums[i / 4][i % 4];
  __syncthreads();
  static_assert(kWarps == 4 * kOctets);
  float logit = 0;
  for (int i = 0; i < kWarps; ++i) logit += warp_sums[i][warp / 4][warp % 4][Lane()];
  const int token = 8 * (warp / 4) + TokenOfSum(warp % 4), own = row + RowOfSum(warp % 4);
  if (token < count && own < w.rows) r.logits[is_shared][(first + token) * w.rows + own] = logit;
}

bool TryOneLaunch(ExpertsParams p, Router& r, const Queue& queue) {
  const auto fits = [&](const WeightMatrix& w) {
    return !w.rows || (!w.bits && FitsRuns(w, p.type));
  };
  if (!fits(p.router) || !fits(p.shared_gate) || p.hidden < kWarps * kRunColumns ||
      p.hidden % kPartColumns || !Aligned(p.input, 16) || !Aligned(p.norm.gain, 16)) {
    return false;
  }
  r.tiles = CeilDiv(p.experts, kWeightTileRows) + p.shared_gate.rows;
  const int64_t other_bytes = sizeof(WarpSums) + p.hidden * sizeof(float);
  const int64_t room = (SharedRoom(queue) - other_bytes) / TokenPitch(p.hidden);
  const int64_t even = CeilDiv(p.tokens, std::max(queue.multiprocessors / r.tiles, 1));
  r.block_tokens = std::min<int64_t>({std::max<int64_t>(even, 4), p.tokens, room, 8 * kOctets});
  if (r.block_tokens < 1) return false;
  const int64_t blocks = r.tiles * CeilDiv(p.tokens, r.block_tokens);
  if (blocks > kMostWaves * queue.multiprocessors) return false;

  // Every tile's blocks would repeat the norm, which for many tokens costs more than a launch.
  if (p.norm.gain && r.block_tokens > kMostNormalised) {
    p.input = Normalize(p.input, p.type, p.tokens, p.hidden, p.norm, queue);
    p.norm = {};
  }
  r.normalised = p.norm.gain ? Allocate<uint16_t>(int64_t{p.tokens} * p.hidden, queue)
                             : const_cast<void*>(p.input);
  r.logits[0] = Allocate<float>(p.tokens * (p.experts + 1), queue);
  r.logits[1] = p.shared_gate.rows ? r.logits[0] + p.tokens * p.experts : nullptr;
  const size_t bytes = other_bytes + r.block_tokens * TokenPitch(p.hidden);
  WithHalfType(p.type, [&](auto type) {
    Launch(RouterKernel<type()>, {blocks, kThreads, bytes}, queue, p, r);
  });
  return true;
}

}  // namespace

Scored RunRouter(const ExpertsParams& p, int* counters, int count, const Queue& queue) {
  Router r{};
  r.counters = counters, r.count = count;
  if (TryOneLaunch(p, r, queue)) {
    return {r.normalised, r.logits[0], r.logits[1]};
  }
  if (count) Zero(counters, count * sizeof(int), queue.stream);
  const void* const x =
      p.norm.gain ? Normalize(p.input, p.type, p.tokens, p.hidden, p.norm, queue) : p.input;
  const Product product =
      PlanProduct(p, DType::kFloat32, p.tokens, x, {p.router, p.shared_gate}, false, queue);
  Run(product, queue);
  return {x, static_cast<float*>(product.outputs[0]), static_cast<float*>(product.outputs[1])};
}

}  // namespace ortgdn::cuda
