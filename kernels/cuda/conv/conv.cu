#include "cuda/common/launch.cuh"
#include "cuda/common/window.cuh"
#include "cuda/conv/conv.cuh"

namespace ortgdn::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kRowQuads = 4;  // for each thread of RowKernel

int64_t ChannelBlocks(const ConvParams& p) { return CeilDiv(p.channels, kThreads); }

// Blocks go over the channels first, and then over `outer`.
struct Place {
  int outer, channel;

  ORTGDN_DEVICE explicit Place(const ConvParams& p) {
    const unsigned blocks = (p.channels + kThreads - 1) / kThreads;
    outer = blockIdx.x / blocks;
    channel = blockIdx.x % blocks * kThreads + threadIdx.x;
  }
};

// Decode and verify: a thread does everything for one channel of one request.
template <DType T, int kTokens>
__global__ void __launch_bounds__(kThreads) StepKernel(const __grid_constant__ ConvParams p) {
  const Place place(p);
  TakeTurn();
  if (place.channel >= p.channels) return;
  const Request r = p.batch[place.outer];
  const Signal<T> signal(p, r, place.channel);
  ChannelStep<T, kTokens> step;
  step.Load(signal, 0, r.length);
  if (p.update) signal.Capture(place.outer, p.capture.Count(place.outer, r.length), step.x);
  const Strided<T> output = signal.Output();
#pragma unroll
  for (int t = 0; t < kTokens; ++t) {
    if (t >= r.length) break;
    const float sum = step.Sum(t);
    output[t] = Encode(p.silu ? Swish<T>(sum) : sum, T);
  }
  if (p.present) step.StoreState(signal, r.length);
}

// Token-major prefill: a block takes 128 channels of one chunk, and each warp a run of it. The
// block with a request's first chunk is the only reader of that past state, so it writes the
// present one.
template <DType T>
__global__ void __launch_bounds__(kThreads)
    TileKernel(const __grid_constant__ ConvParams p, const Window window) {
  const Place place(p);
  TakeTurn();
  const Cell cell = window.At(p.batch, place.outer);
  const Request& r = cell.r;
  if (cell.chunk < 0 || cell.chunk > r.length / kChunk) return;
  const int first = cell.chunk * kChunk + Warp() * kRun;
  const int channel = place.channel - threadIdx.x + 4 * Lane();
  if (first < r.length && channel < p.channels) {
    const Strided<T> output({p.output, p.channels}, r.start + first, channel);
    const auto past = [&](int c, int t) { return Signal<T>(p, r, c).At(t); };
    ConvolveRun<T>(p, r, channel, first, past, [&](int t, float (&y)[4]) {
#pragma unroll
      for (int c = 0; c < 4; ++c) y[c] = p.silu ? Swish<T>(y[c]) : y[c];
      if (first + t < r.length) StoreQuad<T>(&output[t], 0, y);
    });
  }
  if (cell.chunk > 0) return;
  __syncthreads();
  if (place.channel < p.channels) Signal<T>(p, r, place.channel).Finish(cell.request);
}

// Channels-first prefill: a warp takes a stretch of one channel's row. Its quads are aligned in
// memory, so the first and the last may reach outside the row.
template <DType T>
__global__ void __launch_bounds__(kThreads)
    RowKernel(const __grid_constant__ ConvParams p, const unsigned stretches) {
  TakeTurn();
  const unsigned warps = p.channels * stretches, blocks = CeilDiv(32 * int64_t{warps}, kThreads);
  const unsigned warp = blockIdx.x % blocks * (kThreads / 32) + Warp();
  if (warp >= warps) return;
  const Request r = p.batch[blockIdx.x / blocks];
  const Signal<T> signal(p, r, warp / stretches);
  const Bits<T>* input = signal.Input().data;
  Bits<T>* output = signal.Output().data;
  const int misaligned = reinterpret_cast<uintptr_t>(input) / sizeof(*input) % 4;
  const int first = 4 * (warp % stretches * 32 * kRowQuads + Lane()) - misaligned;
  const auto inside = [&](int t) { return t >= 4 && t + 4 <= r.length; };
  Quad<T> before[kRowQuads], own[kRowQuads];
#pragma unroll
  for (int i = 0; i < kRowQuads; ++i) {
    const int t = first + 4 * 32 * i;
    before[i] = LoadQuadIf<T>(inside(t), input + t - 4);
    own[i] = LoadQuadIf<T>(inside(t), input + t);
  }
  float weights[kTaps];
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) weights[tap] = Decode(signal.Weights(kTaps)[tap], T);
  const float bias = Decode(signal.Bias(), T);
  const auto convolve = [&](const float* x) {
    float sum = bias;
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) sum += weights[tap] * x[tap];
    return p.silu ? Swish<T>(sum) : sum;
  };

  // The row's first warp also takes the tokens that no whole quad has, at most 7 and 3.
  const int head = min(4 + (4 - misaligned) % 4, r.length);
  const int edge = Lane() < 8 ? Lane() : r.length + 7 - Lane();
  const bool on_edge =
      warp % stretches == 0 &&
      (Lane() < 8 ? edge < head : edge >= head && Lane() - 8 < (r.length + misaligned) % 4);
  uint32_t edge_bits[kTaps] = {};
  if (on_edge) {
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) edge_bits[tap] = signal.At(edge + tap - (kTaps - 1));
  }

#pragma unroll
  for (int i = 0; i < kRowQuads; ++i) {
    float left[4], right[4], y[4];
    before[i].To(left);
    own[i].To(right);
    const float x[] = {left[1], left[2], left[3], right[0], right[1], right[2], right[3]};
#pragma unroll
    for (int c = 0; c < 4; ++c) y[c] = convolve(x + c);
    if (const int t = first + 4 * 32 * i; inside(t)) StoreQuad<T>(output, t, y);
  }
  float x[kTaps];
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) x[tap] = Decode(edge_bits[tap], T);
  if (on_edge) output[edge] = Encode(convolve(x), T);
}

// Any filter and layout: a block takes 128 channels of one chunk, along the contiguous axis.
template <DType T>
__global__ void __launch_bounds__(kThreads)
    GenericKernel(const __grid_constant__ ConvParams p, const Window window) {
  const Place place(p);
  TakeTurn();
  const auto [request, r, chunk] = window.At(p.batch, place.outer);
  if (chunk < 0 || chunk > r.length / kChunk) return;
  const int tokens = min(r.length - chunk * kChunk, kChunk);
  for (int i = threadIdx.x; i < tokens * kThreads; i += kThreads) {
    const int t = chunk * kChunk + (p.channels_first ? i % tokens : i / kThreads);
    const int channel = p.channels_first ? place.channel - threadIdx.x + i / tokens : place.channel;
    if (channel >= p.channels) return;
    const Signal<T> signal(p, r, channel);
    signal.Output()[t] = Encode(signal.Convolve(t), T);
  }
}

template <DType T>
__global__ void __launch_bounds__(kThreads)
    FinishKernel(const __grid_constant__ ConvParams p, const bool beside) {
  const Place place(p);
  if (!beside) AwaitPredecessor();
  ReleaseSuccessor();
  if (place.channel < p.channels) {
    const Request r = p.batch[place.outer];
    Signal<T>(p, r, place.channel).Finish(place.outer);
  }
  if (beside) OutlastPredecessor();
}

bool FitsTiles(const ConvParams& p) {
  const int64_t quad = 4 * SizeOf(p.type);
  return HasTunedFilter(p) && !p.channels_first && p.channels % 4 == 0 &&
         Aligned(p.input, p.type, 4) && Aligned(p.weight, quad) && Aligned(p.output, quad);
}

bool FitsRows(const ConvParams& p) {
  const int64_t quad = 4 * SizeOf(p.type);
  return HasTunedFilter(p) && p.channels_first && Aligned(p.input.data, quad) &&
         Aligned(p.output, quad);
}

}  // namespace

void FinishConv(const ConvParams& p, bool beside, const Queue& queue) {
  if (!p.present && !p.update) return;
  WithType(p.type, [&](auto type) {
    Launch(FinishKernel<type()>, {p.batch.requests * ChannelBlocks(p), kThreads}, queue, p, beside);
  });
}

void Run(const ConvParams& p, const Queue& queue) {
  const Batch& batch = p.batch;
  const Window window = Window::Whole(batch);
  const Grid tiles{window.Cells(batch) * ChannelBlocks(p), kThreads};
  WithType(p.type, [&](auto type) {
    if (FitsChannelStep(p) && batch.MostRows() <= kStep) {
      return Launch(batch.MostRows() == 1 ? StepKernel<type(), 1> : StepKernel<type(), kStep>,
                    {batch.requests * ChannelBlocks(p), kThreads}, queue, p);
    }
    if (FitsTiles(p) && tiles.blocks) return Launch(TileKernel<type()>, tiles, queue, p, window);
    if (FitsRows(p)) {
      const unsigned stretches = CeilDiv(batch.uniform_rows, 4 * 32 * kRowQuads);
      const int64_t blocks = CeilDiv(32 * int64_t{p.channels} * stretches, kThreads);
      Launch(RowKernel<type()>, {batch.requests * blocks, kThreads}, queue, p, stretches);
    } else {
      Launch(GenericKernel<type()>, tiles, queue, p, window);
    }
    FinishConv(p, false, queue);
  });
}

}  // namespace ortgdn::cuda
