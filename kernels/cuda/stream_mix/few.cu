// A stream mix of a few tokens in two launches, one for each of its dependent products.
//
// The weights are few, so latency sets the pace. A block therefore brings all of its weights into
// shared memory, as T, while the kernel before it still runs. What is left is one round of loads
// and a few tensor-core steps.
//
// A step multiplies 16 rows by 8 tokens over 32 columns. Lane 4g + q holds columns 8q to 8q + 7 of
// rows g and g + 8, and of token g: the order of a sum's terms is free, so each is one 16-byte
// piece. It gets rows g and g + 8 of tokens 2q and 2q + 1.
#include "cuda/common/launch.cuh"
#include "cuda/common/mma.cuh"
#include "cuda/projection/scalar.cuh"
#include "cuda/stream_mix/routes.h"

namespace ortgdn::cuda {
namespace {

constexpr int kRows = 16, kTokens = 8, kColumns = 32;  // of a step
constexpr int kStepPieces = 64;
constexpr int kMostTokens = 4 * kTokens;
constexpr int kDownWarps = 16;
constexpr int kHeld = 5;  // steps whose loads a warp has in flight, and all of one in DownKernel

// What the first launch leaves for the second.
struct Between {
  void* normed;  // [tokens, count, size]
  float* parts;  // [tokens, count, stride]: each stream's share of down * n, then of inject * n
  int stride;
};

// Two rows' pieces from `column` on, for up to kHeld steps that lie `stride` apart.
template <DType T, int kBits>
ORTGDN_DEVICE void StageCodes(const WeightMatrix& w, const int (&rows)[2], int column, int stride,
                              int steps, uint4* to) {
  constexpr uint32_t kTwoTo23 = 0x4b000000;  // a float whose last bits count ones
  uint2 codes[kHeld][2];
  uint32_t scales[kHeld][2], zeros[kHeld][2];
#pragma unroll
  for (int s = 0; s < kHeld; ++s) {
    const int at = column + min(s, steps - 1) * stride * kColumns, block = BlockOf(w, at);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const void* row = w.Data(rows[r]);
      codes[s][r] = kBits == 8 ? static_cast<const uint2*>(row)[at / 8]
                               : uint2{static_cast<const uint32_t*>(row)[at / 8], 0};
      scales[s][r] = LoadBits(w.Scales(rows[r]), T, block);
      zeros[s][r] = ZeroPoint(w, rows[r], block);
    }
  }
#pragma unroll
  for (int s = 0; s < kHeld; ++s) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float scale = Decode(scales[s][r], T), zero = __uint_as_float(kTwoTo23 | zeros[s][r]);
      float x[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const uint32_t word = i * kBits < 32 ? codes[s][r].x : codes[s][r].y;
        const uint32_t code = word >> i * kBits % 32 & ((1 << kBits) - 1);
        x[i] = (__uint_as_float(kTwoTo23 | code) - zero) * scale;
      }
      if (s < steps) to[s * stride * kStepPieces + 32 * r] = PackBlock<T>(x);
    }
  }
}

// Stages a warp's `steps` steps of the tile that starts at `row`. They lie `stride` steps apart,
// from `column` on in the matrix and from `to` on in shared memory. A lane reads back only its own
// pieces, after AwaitCopyGroups. Rows past the last repeat it.
template <DType T>
ORTGDN_DEVICE void Stage(const WeightMatrix& w, int row, int column, int stride, int steps,
                         uint4* to) {
  const int lane = Lane();
  const int rows[2] = {min(row + lane / 4, w.rows - 1), min(row + lane / 4 + 8, w.rows - 1)};
  column += lane % 4 * 8, to += lane;
  for (int s = 0; s < steps; s += w.bits ? kHeld : 1) {
    const int at = column + s * stride * kColumns;
    uint4* const step = to + s * stride * kStepPieces;
    if (w.bits == 8) {
      StageCodes<T, 8>(w, rows, at, stride, steps - s, step);
    } else if (w.bits == 4) {
      StageCodes<T, 4>(w, rows, at, stride, steps - s, step);
    } else {
      CopyPiece(step, Advance(w.Data(rows[0]), T, at));
      CopyPiece(step + 32, Advance(w.Data(rows[1]), T, at));
    }
  }
  CommitCopies();
}

template <DType T>
ORTGDN_DEVICE void MultiplyStep(float (&sum)[4], const uint4* step, const uint4& x) {
  const uint4 a = step[Lane()], b = step[32 + Lane()];
  MmaHalf<T>(sum, {a.x, b.x, a.y, b.y}, x.x, x.y);
  MmaHalf<T>(sum, {a.z, b.z, a.w, b.w}, x.z, x.w);
}

using Tile = float[kTokens][kRows];

ORTGDN_DEVICE int TokenOfSum(int i) { return Lane() % 4 * 2 + i % 2; }
ORTGDN_DEVICE int RowOfSum(int i) { return Lane() / 4 + i / 2 * 8; }

// A block takes one stream, whose norm it can then find alone, and 16 rows of down or inject. The
// blocks of the first rows also store the stream.
template <DType T>
__global__ void __launch_bounds__(32 * kDownWarps, 2)
    DownKernel(const __grid_constant__ StreamMixParams p, const Between between) {
  extern __shared__ uint4 staged[];  // the weights' steps, then the stream's gain
  __shared__ float squares[kTokens][kDownWarps];
  __shared__ Tile sums[kDownWarps];
  const int stream = blockIdx.x % p.count, row = blockIdx.x / p.count * kRows;
  const int warp = Warp(), lane = Lane(), all_steps = p.size / kColumns;
  const int steps = (all_steps - warp + kDownWarps - 1) / kDownWarps;
  const bool injects = row >= p.down.rows;
  uint4* const gains = staged + all_steps * kStepPieces;
  const auto piece = [&](int s) { return 4 * (warp + s * kDownWarps) + lane % 4; };

  ReleaseSuccessor();
  if (!p.constant_weights) AwaitPredecessor();
  for (int i = threadIdx.x; i < p.size / 8; i += blockDim.x) {
    CopyPiece(gains + i, Advance(p.gain, T, stream * p.size + 8 * i));
  }
  Stage<T>(injects ? p.inject : p.down, injects ? 0 : row, stream * p.size + warp * kColumns,
           kDownWarps, steps, staged + warp * kStepPieces);
  AwaitCopyGroups<0>(0);
  AwaitPredecessor();

  for (int first = 0; first < p.tokens; first += kTokens) {
    const int token = first + lane / 4, at = token * p.count + stream;
    const bool real = token < p.tokens, adds = real && p.block_output;
    const auto* streams = static_cast<const uint4*>(p.streams) + at * (p.size / 8);
    const auto* block = static_cast<const uint4*>(p.block_output) + token * (p.size / 8);
    uint4 held[kHeld] = {}, added[kHeld] = {};
    const uint32_t gate = LoadBitsIf<T>(adds, static_cast<const uint16_t*>(p.block_gate) + at);
#pragma unroll
    for (int s = 0; s < kHeld; ++s) {
      LoadWordsIf(real && s < steps, streams + piece(s), held[s]);
      LoadWordsIf(adds && s < steps, block + piece(s), added[s]);
    }
    float square = 0;
#pragma unroll
    for (int s = 0; s < kHeld; ++s) {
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
    for (int s = 0; s < kHeld; ++s) {
      if (s >= steps) break;
      float x[8], gain[8];
      UnpackBlock<T>(held[s], x), UnpackBlock<T>(gains[piece(s)], gain);
#pragma unroll
      for (int i = 0; i < 8; ++i) x[i] *= inverse * gain[i];
      const uint4 normed = PackBlock<T>(x);
      MultiplyStep<T>(sum, staged + (warp + s * kDownWarps) * kStepPieces, normed);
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
      between.parts[((first + t) * p.count + stream) * between.stride + row + r] = total;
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

// Its rows are apart by an odd multiple of 64 bytes, which spreads a step over all banks.
ORTGDN_ANYWHERE int LowPieces(int rank) { return rank / 8 | 4; }

// A block takes 16 columns of the output, with a warp for each stream's rows of up.
template <DType T>
__global__ void __launch_bounds__(32 * kMaxStreams)
    UpKernel(const __grid_constant__ StreamMixParams p, const Between between) {
  extern __shared__ uint4 staged[];  // each warp's steps, then the tokens' activations
  __shared__ Tile terms[kMaxStreams];
  const int stream = Warp(), lane = Lane(), rank = p.down.rows, steps = rank / kColumns;
  const int column = blockIdx.x * kRows, row = stream * p.size + column;
  uint4* const weights = staged + stream * steps * kStepPieces;
  uint4* const low = staged + p.count * steps * kStepPieces;
  // Only the first block sums inject's rows, which follow those of down.
  const int quads = (rank + (blockIdx.x ? 0 : p.inject.rows) + 3) / 4;

  if (!p.constant_weights) AwaitPredecessor();
  Stage<T>(p.up, row, 0, 1, steps, weights);
  AwaitCopyGroups<0>(0);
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
    for (int s = 0; s < steps; ++s) MultiplyStep<T>(sum, weights + s * kStepPieces, own[4 * s]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      terms[stream][TokenOfSum(i)][RowOfSum(i)] = Decode(normed[i], T) * Sigmoid(sum[i]);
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
  const size_t pieces = p.size / kColumns * kStepPieces + p.size / 8;
  return {Tiles(p) * p.count, 32 * kDownWarps, pieces * sizeof(uint4)};
}

Grid UpGrid(const StreamMixParams& p) {
  const size_t steps = size_t{1} * p.count * p.down.rows / kColumns;
  const size_t pieces = steps * kStepPieces + size_t{kTokens} * LowPieces(p.down.rows);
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
  return p.type != DType::kFloat32 && p.tokens <= kMostTokens && p.down.rows % kColumns == 0 &&
         p.size % kColumns == 0 && p.size <= kDownWarps * kHeld * kColumns &&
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
