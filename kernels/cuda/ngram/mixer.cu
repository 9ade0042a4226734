// NGramMixer. A stream's gated value and its conv input are both the token's value times a number,
// so one kernel finds those numbers, and the next convolves without either being stored.
#include "cuda/ngram/history.cuh"

namespace ortgdn::cuda {
namespace {

constexpr int kGateWarps = 16;
constexpr int kMixThreads = 256, kChannels = 2;  // for each thread

// A block takes one stream of one token.
template <DType T>
__global__ void __launch_bounds__(32 * kGateWarps)
    GateKernel(const __grid_constant__ NGramMixerParams p, StreamFactors* factors) {
  __shared__ float partial[4][kGateWarps];
  const int64_t row = int64_t{blockIdx.x} * p.hidden;
  const int64_t value = int64_t{blockIdx.x / p.streams} * p.hidden;
  const int gains = blockIdx.x % p.streams * p.hidden;
  TakeTurn();
  float sums[4] = {};
#pragma unroll 5
  for (int c = threadIdx.x; c < p.hidden; c += 32 * kGateWarps) {
    const float k = Load(p.key, T, row + c), x = Load(p.input, T, row + c);
    const float v = Load(p.value, T, value + c);
    sums[0] += k * Load(p.key_gain, T, gains + c) * x * Load(p.query_gain, T, gains + c);
    sums[1] += k * k, sums[2] += x * x, sums[3] += v * v;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float sum = LaneSum(sums[i]);
    if (Lane() == 0) partial[i][threadIdx.x / 32] = sum;
  }
  __syncthreads();
  if (threadIdx.x >= 32) return;
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] = LaneSum(Lane() < kGateWarps ? partial[i][Lane()] : 0.f);
  if (Lane() == 0) factors[blockIdx.x] = StreamFactors::Of(p, sums[0], sums[1], sums[2], sums[3]);
}

// Rounded as the state holds it, so that a prompt gives the same in chunks as whole.
template <DType T>
ORTGDN_DEVICE float ConvInput(const NGramMixerParams& p, const StreamFactors* factors,
                              int64_t token, int stream, int c) {
  const float normed = factors[token * p.streams + stream].normed *
                       Load(p.value, T, token * p.hidden + c) *
                       Load(p.conv_gain, T, stream * p.hidden + c);
  return Decode(Encode(normed, T), T);
}

// A block takes some channels of one stream of one token. Each stream has `parts` blocks.
template <DType T>
__global__ void __launch_bounds__(kMixThreads)
    MixKernel(const __grid_constant__ NGramMixerParams p, const StreamFactors* factors, int parts) {
  const int64_t row = blockIdx.x / parts, token = blockIdx.x / parts / p.streams;
  const int stream = blockIdx.x / parts % p.streams;
  const int first = blockIdx.x % parts * kMixThreads * kChannels + threadIdx.x;
  const History& h = p.history;
  TakeTurn();
  const Place place(p.batch, token);
  float results[kChannels] = {};
#pragma unroll
  for (int i = 0; i < kChannels; ++i) {
    const int c = first + i * kMixThreads, channel = stream * p.hidden + c;
    if (c >= p.hidden || place.index < 0) continue;
    float sum = 0;
#pragma unroll 4
    for (int tap = 0; tap < p.taps; ++tap) {
      const int back = h.length - tap * p.dilation, at = place.index - back;
      const float x = at >= 0 ? ConvInput<T>(p, factors, token - back, stream, c)
                              : Load(h.past, T, h.At(place.request.slot, h.length + at) + channel);
      sum = fmaf(x, Load(p.conv_weight, T, int64_t{channel} * p.taps + tap), sum);
    }
    const float gated = factors[row].gate * Load(p.value, T, token * p.hidden + c);
    results[i] = Load(p.input, T, row * p.hidden + c) + gated + sum / (1 + expf(-sum));
  }
#pragma unroll
  for (int i = 0; i < kChannels; ++i) {
    const int c = first + i * kMixThreads;
    if (c < p.hidden) Store(p.output, T, row * p.hidden + c, results[i]);
  }
}

template <DType T>
__global__ void __launch_bounds__(kHistoryThreads)
    RememberKernel(const __grid_constant__ NGramMixerParams p, const StreamFactors* factors) {
  TakeTurn();
  Remember(p.batch, p.history, [&](int64_t token, int channel) {
    return ConvInput<T>(p, factors, token, channel / p.hidden, channel % p.hidden);
  });
}

}  // namespace

void Run(const NGramMixerParams& p, const Queue& queue) {
  const int64_t rows = p.batch.tokens * p.streams;
  const int parts = static_cast<int>(CeilDiv(p.hidden, kMixThreads * kChannels));
  StreamFactors* factors = Allocate<StreamFactors>(rows, queue);
  WithType(p.type, [&](auto type) {
    Launch(GateKernel<type()>, {rows, 32 * kGateWarps}, queue, p, factors);
    Launch(MixKernel<type()>, {rows * parts, kMixThreads}, queue, p, factors, parts);
    Launch(RememberKernel<type()>, HistoryGrid(p.batch, p.history), queue, p, factors);
  });
}

}  // namespace ortgdn::cuda
