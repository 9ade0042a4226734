// The two launches of a product on Hopper: multiply, and add up the shared tiles.
#include <algorithm>

#include "cuda/common/launch.cuh"
#include "cuda/common/threads.cuh"
#include "cuda/projection/sm90/epilogue.cuh"
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "cuda/common/wgmma.cuh"
#include "cuda/projection/sm90/gemm_stream_k.cuh"
#endif

namespace ortgdn::cuda {

namespace {

constexpr int kThreads = 128;
constexpr int kBarrierBytes = 128;

// It leaves registers for the small kernels before and after it, which can then wait beside it.
template <DType T, int kTokens>
__global__ void __maxnreg__(kTokens > 32 ? 96 : 80)
    StreamKKernel(const __grid_constant__ StreamK s) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  static_assert(sizeof(RingBarriers) == kBarrierBytes);
  extern __shared__ __align__(128) char shared[];
  if (threadIdx.x < kStreamKStages) {
    RingBarriers& barriers = *reinterpret_cast<RingBarriers*>(shared);
    barriers.filled[threadIdx.x].Init(32 * kCopyWarps);
    barriers.emptied[threadIdx.x].Init(kStreamKWarps);
  }
  __syncthreads();
  if (!s.constant_weights || s.routing.experts) AwaitPredecessor();
  const MatrixTask& task = s.tasks.OfBlock(blockIdx.x);
  const int warp = Warp();
  SwitchWeightTile<T, true>(task, [&](auto tag) {
    const StreamKBlock<T, kTokens, typename decltype(tag)::Type> block(s, task, shared);
    warp < kStreamKWarps ? block.Multiply(warp) : block.Copy(warp - kStreamKWarps);
  });
#endif
}

// A thread takes four sums of a tile. The tiles of all tasks are numbered through.
template <DType T>
__global__ void __launch_bounds__(kThreads, 10) AddKernel(const __grid_constant__ StreamK s) {
  ReleaseSuccessor();
  const unsigned octets = s.tile_tokens / 8, all = blockIdx.x * kThreads + threadIdx.x;
  const int thread = all % kStreamKThreads, octet = all / kStreamKThreads % octets;
  int tile = all / kStreamKThreads / octets, index = 0;
  for (; tile >= RowTiles(s.tasks.of[index]) * s.token_tiles; ++index) {
    tile -= RowTiles(s.tasks.of[index]) * s.token_tiles;
  }
  const MatrixTask& task = s.tasks.of[index];
  const int steps = s.columns / LineColumns(task.bits), begin = tile * steps;
  const int first = begin / task.share, count = (begin + steps - 1) / task.share - first + 1;
  const TileOutputs<T> outputs(s, task, tile, thread);
  const int pitch = octets * kStreamKThreads;
  const float4* const parts =
      s.partial + 2 * (task.first_block + first) * pitch + octet * kStreamKThreads + thread;
  AwaitPredecessor();
  if (count == 1 || !outputs.Any(octet)) return;
  const auto places = outputs.Find(octet);
  float4 total = parts[first * task.share < begin ? pitch : 0];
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

void RunStreamK(const Product& p, const MatrixTasks& tasks, const Queue& queue) {
  const bool routed = p.routing.experts;
  StreamK s{p.tokens, p.columns, p.input, p.residual, p.constant_weights, p.routing, tasks};

  s.tile_tokens = routed ? p.routing.group_size : 8;
  while (!routed && s.tile_tokens < std::min(p.tokens, kMostTileTokens)) s.tile_tokens *= 2;
  s.token_tiles = routed ? p.routing.group_count : CeilDiv(p.tokens, s.tile_tokens);
  const auto steps = [&](const MatrixTask& task) {
    return int64_t{RowTiles(task)} * s.token_tiles * (p.columns / LineColumns(task.bits));
  };
  s.tasks.Divide(queue.multiprocessors, steps);
  int tiles = 0, stage_bytes = 0;
  bool shared = false;
  for (MatrixTask& task : s.tasks) {
    task.share = CeilDiv(steps(task), task.blocks);
    task.blocks = CeilDiv(steps(task), task.share);
    tiles += RowTiles(task) * s.token_tiles;
    const int step = LineColumns(task.bits);
    stage_bytes =
        std::max(stage_bytes, StageBytes(task.BytesOfWeightTile(step), step, s.tile_tokens));
    shared |= task.share % (p.columns / LineColumns(task.bits)) != 0;
  }
  const int blocks = s.tasks.Number();
  shared &= !routed;
  if (shared) {
    s.partial = static_cast<float4*>(
        queue.scratch.Allocate(2 * blocks * s.tile_tokens / 8 * kStreamKThreads * sizeof(float4)));
  }

  WithHalfType(p.type, [&](auto type) {
    Launch(s.tile_tokens == 8    ? StreamKKernel<type(), 8>
           : s.tile_tokens == 16 ? StreamKKernel<type(), 16>
           : s.tile_tokens == 32 ? StreamKKernel<type(), 32>
                                 : StreamKKernel<type(), 64>,
           {blocks, kStreamKThreads + 32 * kCopyWarps,
            static_cast<size_t>(kBarrierBytes + kStreamKStages * stage_bytes)},
           queue, s);
    if (shared)
      Launch(AddKernel<type()>, {tiles * s.tile_tokens / 8 * kStreamKThreads / kThreads, kThreads},
             queue, s);
  });
}

}  // namespace ortgdn::cuda
