// The mixture of experts for a few tokens, in three launches:
//   1. the router, the shared expert's gate, and that expert's first half;
//   2. the first half of each token's experts;
//   3. all second halves, and their weighted sum.
// Choosing experts takes less than a launch would, so each block of 2 and 3 does it for itself.
#include <algorithm>

#include "cuda/common/launch.cuh"
#include "cuda/experts/choice.cuh"
#include "cuda/experts/routes.h"
#include "cuda/projection/gemv.cuh"

namespace ortgdn::cuda {
namespace {

constexpr int kDownRows = 2 * kStripRows;  // of a block

// `g` describes one token with expert 0.
template <DType T>
__global__ void __launch_bounds__(kGemvThreads, 2)
    UpKernel(const __grid_constant__ ExpertsParams p, const __grid_constant__ Gemv g,
             const float* logits) {
  extern __shared__ __align__(128) char shared[];
  const int pair = blockIdx.x / g.blocks, token = pair / p.active;
  TakeTurn();
  __shared__ int expert;
  if (threadIdx.x < 32) {
    const Choice choice = Choose(p, logits + token * p.experts);
    if (Lane() == pair % p.active) expert = choice.expert;
  }
  __syncthreads();
  MultiplyShare<T>(g, {0, static_cast<int>(blockIdx.x % g.blocks), expert * p.Width(), token, pair},
                   shared);
}

struct Down {
  MatrixTask tasks[2];  // routed, shared
  int widths[2];

  const void* inputs[2];
  const float *logits, *shared_logits;
  int warp_bytes;  // a warp has its ring, then its input
};

// A block takes kDownRows of one token's output, with a warp for each expert. It starts only after
// UpKernel has seen the logits finished, so it can fetch its weights while that kernel runs.
template <DType T>
__global__ void __launch_bounds__(32 * (kMaxActiveExperts + 1))
    DownKernel(const __grid_constant__ ExpertsParams p, const __grid_constant__ Down d) {
  extern __shared__ __align__(128) char shared[];
  const int warp = Warp(), warps = blockDim.x / 32, is_shared = warp == p.active;
  const int token = blockIdx.x % p.tokens, begin = blockIdx.x / p.tokens * kDownRows;
  const int width = d.widths[is_shared], input_row = is_shared ? token : token * p.active + warp;
  const int64_t at = int64_t{token} * p.hidden + begin + threadIdx.x;
  char *const ring = shared + warp * d.warp_bytes, *const input = ring + kStripSlots * kStripBytes;
  float* const sums = reinterpret_cast<float*>(shared + warps * d.warp_bytes);
  const Choice choice = Choose(p, d.logits + token * p.experts);
  const int first = begin + __shfl_sync(kWholeWarp, choice.expert, warp) * p.hidden;
  float weight = __shfl_sync(kWholeWarp, choice.weight, warp);
  if (is_shared) weight = Sigmoid(__ldcg(d.shared_logits + token));
  uint32_t residual;

  const MatrixTask& task = d.tasks[is_shared];
  SwitchStrip<T>(task, [&](auto tag) {
    using Kind = typename decltype(tag)::Type;
    const int steps = width / Kind::kColumns;
    StripStream<Kind, 1> stream(task, {first, kDownRows, kStripRows, steps}, {0, 0},
                                kDownRows / kStripRows * steps, ring);
    uint4* const pieces = reinterpret_cast<uint4*>(input);
    float2* const factors = reinterpret_cast<float2*>(input + 2 * width);
    TakeTurn();
#pragma unroll 1
    for (int i = Lane(); i < width / 8; i += 32) {
      CopyPiece(pieces + i, Advance(d.inputs[is_shared], T, input_row * width + 8 * i));
    }
    CommitCopies();
    residual = LoadBitsIf<T>(p.residual && threadIdx.x < kDownRows,
                             static_cast<const Bits<T>*>(p.residual) + at);
    AwaitCopyGroups<0>(0);
#pragma unroll 1
    for (int i = Lane(); i < width / 8; i += 32) {
      float x[8];
      UnpackBlock<T>(pieces[i], x);
      StagePiece<T, Kind>(x, pieces + i, factors + i / 4);
    }
    stream.Multiply(pieces + Kind::PieceOfLane(), reinterpret_cast<const float4*>(factors),
                    [&](int strip, float sum) {
                      if (Lane() % 4 == 0)
                        sums[warp * kDownRows + strip * kStripRows + Lane() / 4] = weight * sum;
                    });
  });
  __syncthreads();
  if (threadIdx.x >= kDownRows) return;
  float y = Decode(residual, T);
  for (int i = 0; i < warps; ++i) y += sums[i * kDownRows + threadIdx.x];
  Store(p.output, T, at, y);
}

}  // namespace

bool TryFewTokens(const ExpertsParams& p, const Queue& queue) {
  if (p.tokens > kGemvTokens) return false;
  const FeedForward expert = p.Expert(0);
  for (const WeightMatrix& w : {p.router, expert.gate, expert.up, expert.down}) {
    if (!MatrixTask::Fits(w, p.type)) return false;
  }
  for (const WeightMatrix& w : {p.shared_gate, p.shared.gate, p.shared.up, p.shared.down}) {
    if (w.rows && !MatrixTask::Fits(w, p.type)) return false;
  }
  const int pairs = p.tokens * p.active, shared_width = p.shared.up.rows;
  float* const logits = Allocate<float>(p.tokens * (p.experts + 1), queue);
  float* const shared_logits = logits + p.tokens * p.experts;
  uint16_t* const routed = Allocate<uint16_t>(pairs * p.Width() + p.tokens * shared_width, queue);
  uint16_t* const shared = routed + pairs * p.Width();

  Gemv first{p.type, p.tokens, p.hidden, p.input, p.norm, nullptr, p.constant_weights};
  Gemv second = first;
  first.tasks.Add(MatrixTask::Of(p.router, nullptr, logits, DType::kFloat32));
  second.tokens = 1;
  second.tasks.Add(MatrixTask::Of(expert.gate, &expert.up, routed, p.type));
  Down down{{MatrixTask::Of(expert.down, nullptr, nullptr, p.type)},
            {p.Width(), shared_width},
            {routed, shared},
            logits,
            shared_logits};
  if (shared_width) {
    first.tasks.Add(MatrixTask::Of(p.shared_gate, nullptr, shared_logits, DType::kFloat32));
    first.tasks.Add(MatrixTask::Of(p.shared.gate, &p.shared.up, shared, p.type));
    down.tasks[1] = MatrixTask::Of(p.shared.down, nullptr, nullptr, p.type);
  }
  for (int i = 0; i < (shared_width ? 2 : 1); ++i) {
    if (down.widths[i] % StripColumns(down.tasks[i].bits)) return false;
  }
  down.warp_bytes = kStripSlots * kStripBytes + StagedBytes(std::max(p.Width(), shared_width));
  const int warps = p.active + (shared_width > 0);
  const int down_bytes = warps * (down.warp_bytes + kDownRows * sizeof(float));
  if (down_bytes > SharedRoom(queue) || !PlanGemv(first, queue.multiprocessors, queue) ||
      !PlanGemv(second, std::max(queue.multiprocessors / pairs, 1), queue)) {
    return false;
  }

  RunGemv(first, queue);
  WithHalfType(p.type, [&](auto type) {
    Launch(UpKernel<type()>,
           {pairs * second.blocks, kGemvThreads, static_cast<size_t>(second.shared_bytes)}, queue,
           p, second, static_cast<const float*>(logits));
    Launch(DownKernel<type()>,
           {p.tokens * p.hidden / kDownRows, 32 * warps, static_cast<size_t>(down_bytes)}, queue, p,
           down);
  });
  return true;
}

}  // namespace ortgdn::cuda
