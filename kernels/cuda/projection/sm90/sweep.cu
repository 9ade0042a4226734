// The two launches of a product on Hopper: sweep the weights, and add up the shared tiles.
#include <algorithm>

#include "cuda/common/launch.cuh"
#include "cuda/common/threads.cuh"
#include "cuda/projection/sm90/finish.cuh"
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "cuda/common/wgmma.cuh"
#include "cuda/projection/sm90/sweep.cuh"
#endif

namespace ortgdn::cuda {

namespace {

constexpr int kThreads = 128;
constexpr int kBarrierBytes = 128;

// It leaves registers for the small kernels before and after it, which can then wait beside it.
template <DType T, int kTokens>
__global__ void __maxnreg__(kTokens > 32 ? 96 : 80) SweepKernel(const __grid_constant__ Sweep s) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  static_assert(sizeof(RingBarriers) == kBarrierBytes);
  extern __shared__ __align__(128) char shared[];
  if (threadIdx.x < kSweepStages) {
    RingBarriers& barriers = *reinterpret_cast<RingBarriers*>(shared);
    barriers.filled[threadIdx.x].Init(32 * kCopyWarps);
    barriers.emptied[threadIdx.x].Init(kSweepWarps);
  }
  __syncthreads();
  if (!s.constant_weights || s.routing.experts) AwaitPredecessor();
  const Panel& panel = s.panels.OfBlock(blockIdx.x);
  const int warp = Warp();
  SwitchSlab<T, true>(panel, [&](auto tag) {
    const SweepBlock<T, kTokens, typename decltype(tag)::Type> block(s, panel, shared);
    warp < kSweepWarps ? block.Multiply(warp) : block.Copy(warp - kSweepWarps);
  });
#endif
}

// A thread takes four sums of a tile. The tiles of all panels are numbered through.
template <DType T>
__global__ void __launch_bounds__(kThreads, 10) AddKernel(const __grid_constant__ Sweep s) {
  ReleaseSuccessor();
  const unsigned octets = s.tile_tokens / 8, all = blockIdx.x * kThreads + threadIdx.x;
  const int thread = all % kSweepThreads, octet = all / kSweepThreads % octets;
  int tile = all / kSweepThreads / octets, index = 0;
  for (; tile >= RowTiles(s.panels.of[index]) * s.token_tiles; ++index) {
    tile -= RowTiles(s.panels.of[index]) * s.token_tiles;
  }
  const Panel& panel = s.panels.of[index];
  const int steps = s.columns / LineColumns(panel.bits), begin = tile * steps;
  const int first = begin / panel.share, count = (begin + steps - 1) / panel.share - first + 1;
  const TileOutputs<T> outputs(s, panel, tile, thread);
  const int pitch = octets * kSweepThreads;
  const float4* const parts =
      s.partial + 2 * (panel.first_block + first) * pitch + octet * kSweepThreads + thread;
  AwaitPredecessor();
  if (count == 1 || !outputs.Any(octet)) return;
  const auto places = outputs.Find(octet);
  float4 total = parts[first * panel.share < begin ? pitch : 0];
#pragma unroll 1
  for (int i = 1; i < count; i += 6) {
    uint4 bits[6] = {};
#pragma unroll
    for (int j = 0; j < 6; ++j) LoadWordsIf(i + j < count, parts + 2 * (i + j) * pitch, bits[j]);
#pragma unroll
    for (const uint4& x : bits) {
      total.x += __uint_as_float(x.x), total.y += __uint_as_float(x.y);
      total.z += __uint_as_float(x.z), total.w += __uint_as_float(x.w);
    }
  }
  outputs.Store(places, total);
}

}  // namespace

void RunSweep(const Product& p, const Panels& panels, const Queue& queue) {
  const bool routed = p.routing.experts;
  Sweep s{p.tokens, p.columns, p.input, p.residual, p.constant_weights, p.routing, panels};

  s.tile_tokens = routed ? p.routing.group_size : 8;
  while (!routed && s.tile_tokens < std::min(p.tokens, kMostTileTokens)) s.tile_tokens *= 2;
  s.token_tiles = routed ? p.routing.group_count : CeilDiv(p.tokens, s.tile_tokens);
  const auto steps = [&](const Panel& panel) {
    return int64_t{RowTiles(panel)} * s.token_tiles * (p.columns / LineColumns(panel.bits));
  };
  s.panels.Divide(queue.multiprocessors, steps);
  int tiles = 0, stage_bytes = 0;
  bool shared = false;
  for (Panel& panel : s.panels) {
    panel.share = CeilDiv(steps(panel), panel.blocks);
    panel.blocks = CeilDiv(steps(panel), panel.share);
    tiles += RowTiles(panel) * s.token_tiles;
    const int step = LineColumns(panel.bits);
    stage_bytes = std::max(stage_bytes, StageBytes(panel.BytesOfSlab(step), step, s.tile_tokens));
    shared |= panel.share % (p.columns / LineColumns(panel.bits)) != 0;
  }
  const int blocks = s.panels.Number();
  shared &= !routed;
  if (shared) {
    s.partial = static_cast<float4*>(
        queue.scratch.Allocate(2 * blocks * s.tile_tokens / 8 * kSweepThreads * sizeof(float4)));
  }

  WithHalfType(p.type, [&](auto type) {
    Launch(s.tile_tokens == 8    ? SweepKernel<type(), 8>
           : s.tile_tokens == 16 ? SweepKernel<type(), 16>
           : s.tile_tokens == 32 ? SweepKernel<type(), 32>
                                 : SweepKernel<type(), 64>,
           {blocks, kSweepThreads + 32 * kCopyWarps,
            static_cast<size_t>(kBarrierBytes + kSweepStages * stage_bytes)},
           queue, s);
    if (shared)
      Launch(AddKernel<type()>, {tiles * s.tile_tokens / 8 * kSweepThreads / kThreads, kThreads},
             queue, s);
  });
}

}  // namespace ortgdn::cuda
