// A stream mix of a few tokens in two launches, one for each of its dependent products.
//
// The weights are few, so latency sets the pace. A block therefore brings all of its weights into
// shared memory, as T, while the kernel before it still runs. What is left is one round of loads
// and a few tensor-core steps.
//
// Products go in runs of 16 rows, 32 columns and 8 tokens: see held_runs.cuh.
#include "cuda/common/copies.cuh"
#include "cuda/projection/held_runs.cuh"
#include "cuda/stream_mix/routes.h"

namespace ortgdn::cuda {
namespace {

constexpr int kRows = kWeightTileRows, kTokens = 8;
constexpr int kRunPieces = 64;
constexpr int kMostTokens = 4 * kTokens;
constexpr int kDownWarps = 16;

// What the first launch leaves for the second.
struct Between {
  void* normed;  // [tokens, count, size]
  float* parts;  // [tokens, count, stride]: each stream's share of down * n, then of inject * n
  int stride;
};

// Stages `count` runs of the tile that begins at `row`. They lie `stride` runs apart, from `first`
// on in the matrix and from `to` on in shared memory. A lane reads back only what it wrote.
template <DType T>
ORTGDN_DEVICE void Stage(const WeightMatrix& w, int row, int first, int stride, int count,
                         uint4* to) {
  SwitchRuns<T>(w, [&](auto tag) {
#pragma unroll 1
    for (int done = 0; done < count; done += kHeldRuns) {
      const typename decltype(tag)::Type held(w, row, w.rows, first + done * stride, stride,
                                              count - done);
#pragma unroll
      for (int i = 0; i < kHeldRuns; ++i) {
        if (done + i >= count) break;
        const Operands weights = held[i];
        uint4* const run = to + (done + i) * stride * kRunPieces + Lane();
        run[0] = weights.first, run[32] = weights.second;
      }
    }
  });
}

ORTGDN_DEVICE Operands Staged(const uint4* run) { return {run[Lane()], run[32 + Lane()]}; }

using Tile = float[kTokens][kRows];

// A block takes one stream, whose norm it can then find alone, and 16 rows of down or inject. The
// blocks of the first rows also store the stream.
template <DType T>
__global__ void __launch_bounds__(32 * kDownWarps, 2)
    DownKernel(const __grid_constant__ StreamMixParams p, const Between between) {
  extern __shared__ uint4 staged[];  // the weights' runs, then the stream's gain
  __shared__ float squares[kTokens][kDownWarps];
  __shared__ Tile sums[kDownWarps];
  const int stream = blockIdx.x % p.count, row = blockIdx.x / p.count * kRows;
  const int warp = Warp(), lane = Lane(), all_runs = p.size / kRunColumns;
  const int runs = (all_runs - warp + kDownWarps - 1) / kDownWarps;
  const bool injects = row >= p.down.rows;
  const WeightMatrix& w = injects ? p.inject : p.down;
  uint4* const gains = staged + all_runs * kRunPieces;
  const auto piece = [&](int s) { return 4 * (warp + s * kDownWarps) + lane % 4; };

  ReleaseSuccessor();
  if (!p.constant_weights) AwaitPredecessor();
  for (int i = threadIdx.x; i < p.size / 8; i += blockDim.x) {
    CopyPiece(gains + i, Advance(p.gain, T, stream * p.size + 8 * i));
  }
  CommitCopies();
  Stage<T>(w, injects ? 0 : row, stream * all_runs + warp, kDownWarps, runs,
           staged + warp * kRunPieces);
  AwaitCopyGroups<0>(0);
  AwaitPredecessor();

  for (int first = 0; first < p.tokens; first += kTokens) {
    const int token = first + lane / 4, at = token * p.count + stream;
    const bool real = token < p.tokens, adds = real && p.block_output;
    const auto* streams = static_cast<const uint4*>(p.streams) + at * (p.size / 8);
    const auto* block = static_cast<const uint4*>(p.block_output) + token * (p.size / 8);
    uint4 held[kHeldRuns] = {}, added[kHeldRuns] = {};
    const uint32_t gate = LoadBitsIf<T>(adds, static_cast<const uint16_t*>(p.block_gate) + at);
#pragma unroll
    for (int s = 0; s < kHeldRuns; ++s) {
      LoadWordsIf(real && s < runs, streams + piece(s), held[s]);
      LoadWordsIf(adds && s < runs, block + piece(s), added[s]);
    }
    float square = 0;
#pragma unroll
    for (int s = 0; s < kHeldRuns; ++s) {
      float x[8], y[8];
      UnpackBlock<T>(held[s], x), UnpackBlock<T>(added[s], y);
#pragma unroll
      for (int i = 0; i < 8; ++i) x[i] += Decode(gate, T) * y[i], square += x[i] * x[i];
      held[s] = PackBlock<T>(x);
    }
    square = LaneSum<4>(square);
    if (lane % 4 == 0) squares[lane / 4][warp] = square;
    __syncthreads();

    square = 0;
#pragma unroll
    for (int i = 0; i < kDownWarps / 4; ++i) square += squares[lane / 4][lane % 4 * 4 + i];
    square = LaneSum<4>(square);
    const float inverse = real ? rsqrtf(square / p.size + p.epsilon) : 0;
    float sum[4] = {};
#pragma unroll
    for (int s = 0; s < kHeldRuns; ++s) {
      if (s >= runs) break;
      float x[8], gain[8];
      UnpackBlock<T>(held[s], x), UnpackBlock<T>(gains[piece(s)], gain);
#pragma unroll
      for (int i = 0; i < 8; ++i) x[i] *= inverse * gain[i];
      const uint4 normed = PackBlock<T>(x);
      MultiplyRun<T>(sum, Staged(staged + (warp + s * kDownWarps) * kRunPieces), normed);
      if (real && row == 0) {
        static_cast<uint4*>(p.streams_out)[at * (p.size / 8) + piece(s)] = held[s];
        static_cast<uint4*>(between.normed)[at * (p.size / 8) + piece(s)] = normed;
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[warp][TokenOfSum(i)][RowOfSum(i)] = sum[i];
    __syncthreads();

    const int t = threadIdx.x / kRows, r = threadIdx.x % kRows;
    if (t < kTokens && first + t < p.tokens) {
      float total = 0;
#pragma unroll
      for (int i = 0; i < kDownWarps; ++i) total += sums[i][t][r];
      between.parts[((first + t) * p.count + stream) * between.stride + row + r] =
          RunScale<T>(w) * total;
    }
  }
}

// Four elements of down * n and inject * n, from `column` on.
ORTGDN_DEVICE void SumParts(const StreamMixParams& p, const Between& between, int token, int column,
                            float (&sum)[4]) {
  Quad<DType::kFloat32> parts[kMaxStreams];
#pragma unroll
  for (int c = 0; c < kMaxStreams; ++c) {
    const float* part = between.parts + (token * p.count + c) * between.stride + column;
    parts[c] = LoadQuadIf<DType::kFloat32>(c < p.count, part);
  }
#pragma unroll
  for (const auto& part : parts) {
    sum[0] += part.a, sum[1] += part.b, sum[2] += part.c, sum[3] += part.d;
  }
}

// Its rows are apart by an odd multiple of 64 bytes, which spreads a run over all banks.
ORTGDN_ANYWHERE int LowPieces(int rank) { return rank / 8 | 4; }

// A block takes 16 columns of the output, with a warp for each stream's rows of up.
template <DType T>
__global__ void __launch_bounds__(32 * kMaxStreams)
    UpKernel(const __grid_constant__ StreamMixParams p, const Between between) {
  extern __shared__ uint4 staged[];  // each warp's runs, then the tokens' activations
  __shared__ Tile terms[kMaxStreams];
  const int stream = Warp(), lane = Lane(), rank = p.down.rows, runs = rank / kRunColumns;
  const int column = blockIdx.x * kRows, row = stream * p.size + column;
  uint4* const weights = staged + stream * runs * kRunPieces;
  uint4* const low = staged + p.count * runs * kRunPieces;
  // Only the first block sums inject's rows, which follow those of down.
  const int quads = (rank + (blockIdx.x ? 0 : p.inject.rows) + 3) / 4;

  if (!p.constant_weights) AwaitPredecessor();
  Stage<T>(p.up, row, 0, 1, runs, weights);
  ReleaseSuccessor();
  AwaitPredecessor();

  for (int first = 0; first < p.tokens; first += kTokens) {
    const int tokens = min(kTokens, p.tokens - first);
    uint32_t normed[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int at = (first + TokenOfSum(i)) * p.Width() + row + RowOfSum(i);
      normed[i] =
          LoadBitsIf<T>(TokenOfSum(i) < tokens, static_cast<uint16_t*>(between.normed) + at);
    }
    for (int i = threadIdx.x; i < tokens * quads; i += blockDim.x) {
      const int t = i / quads, at = i % quads * 4;
      float x[4] = {};
      SumParts(p, between, first + t, at, x);
      if (at < rank) {
#pragma unroll
        for (float& each : x) each = p.silu_alpha * each * Sigmoid(p.silu_alpha * each);
        StoreQuad<T>(low + t * LowPieces(rank), at, x);
        continue;
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int c = at - rank + j;
        const float gate = p.gate_mul * Sigmoid(x[j] / p.gate_div);
        if (c < p.count) Store(p.post_gate, T, (first + t) * p.count + c, gate);
      }
    }
    __syncthreads();

    const uint4* const own = low + min(lane / 4, tokens - 1) * LowPieces(rank) + lane % 4;
    float sum[4] = {};
#pragma unroll 2
    for (int s = 0; s < runs; ++s)
      MultiplyRun<T>(sum, Staged(weights + s * kRunPieces), own[4 * s]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      terms[stream][TokenOfSum(i)][RowOfSum(i)] =
          Decode(normed[i], T) * Sigmoid(RunScale<T>(p.up) * sum[i]);
    }
    __syncthreads();

    for (int i = threadIdx.x; i < tokens * kRows; i += blockDim.x) {
      const int t = i / kRows, r = i % kRows;
      float total = 0;
      for (int c = 0; c < p.count; ++c) total += terms[c][t][r];
      Store(p.output, T, (first + t) * p.size + column + r, p.reduction_scale * total);
    }
  }
}

int Tiles(const StreamMixParams& p) { return p.down.rows / kRows + (p.inject.rows > 0); }

Grid DownGrid(const StreamMixParams& p) {
  const size_t pieces = p.size / kRunColumns * kRunPieces + p.size / 8;
  return {Tiles(p) * p.count, 32 * kDownWarps, pieces * sizeof(uint4)};
}

Grid UpGrid(const StreamMixParams& p) {
  const size_t runs = size_t{1} * p.count * p.down.rows / kRunColumns;
  const size_t pieces = runs * kRunPieces + size_t{kTokens} * LowPieces(p.down.rows);
  return {p.size / kRows, 32 * p.count, pieces * sizeof(uint4)};
}

}  // namespace

bool FitsFew(const StreamMixParams& p, const Queue& queue) {
  for (const void* data :
       std::initializer_list<const void*>{p.streams, p.gain, p.block_output, p.streams_out,
                                          p.down.data, p.up.data, p.inject.data}) {
    if (!Aligned(data, 16)) return false;
  }
  const size_t room = SharedRoom(queue);
  return p.type != DType::kFloat32 && p.tokens <= kMostTokens && p.down.rows % kRunColumns == 0 &&
         p.size % kRunColumns == 0 && p.size <= kDownWarps * kHeldRuns * kRunColumns &&
         DownGrid(p).shared_bytes + kDownWarps * sizeof(Tile) <= room &&
         UpGrid(p).shared_bytes + kMaxStreams * sizeof(Tile) <= room;
}

void RunFew(const StreamMixParams& p, const Queue& queue) {
  const int stride = Tiles(p) * kRows;
  const Between between{Allocate<uint16_t>(p.tokens * p.Width(), queue),
                        Allocate<float>(p.tokens * p.count * stride, queue), stride};
  WithHalfType(p.type, [&](auto type) {
    Launch(DownKernel<type()>, DownGrid(p), queue, p, between);
    Launch(UpKernel<type()>, UpGrid(p), queue, p, between);
  });
}

}  // namespace ortgdn::cuda
