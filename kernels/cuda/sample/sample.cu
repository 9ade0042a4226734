// Sample's first and last kernels, which are all that greedy rows need.
#include "cuda/common/block_sums.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/common/mma.cuh"
#include "cuda/sample/slice.cuh"

namespace ortgdn::cuda {
namespace {

using Logits = float[kSliceEach];

// -1 if the row wants no logprobs.
ORTGDN_DEVICE int Alternatives(const SampleParams& p, int row) {
  return p.logprobs ? min(p.options[row].alternatives, kMostAlternatives) : -1;
}

ORTGDN_DEVICE Ranked* Leaders(const Workspace& w, int row) {
  return w.leaders + int64_t{row} * w.slices * kMostAlternatives;
}

// This slice's part of the softmax and of the alternatives.
ORTGDN_DEVICE void Describe(const SampleParams& p, const Workspace& w, const Logits& x,
                            int wanted) {
  Ranked leader = kNotFinite;
  float highest = 0;
  for (int n = 0; n < max(wanted, 1); ++n) {
    Ranked best = kNothing;
#pragma unroll
    for (int i = 0; i < kSliceEach; ++i) {
      const Ranked ranked = RankedOf(x[i], w.Token(i));
      if (w.Token(i) < p.vocabulary && ranked < leader) best = max(best, ranked);
    }
    leader = BlockBest(best);
    if (n == 0) highest = fmaxf(ScoreOf(leader), -1e38f);
    if (threadIdx.x == 0 && n < wanted) Leaders(w, w.Row())[w.Slice() * wanted + n] = leader;
  }
  float sum = 0;
#pragma unroll
  for (const float logit : x) sum += expf(logit - highest);
  sum = BlockSum<kSliceThreads / 32>(sum);
  if (threadIdx.x == 0) w.softmax[blockIdx.x] = {highest, sum};
}

ORTGDN_DEVICE void Adjust(const SampleParams& p, const Workspace& w, Logits& x) {
  __shared__ int counts[kSlice];
  __shared__ float biases[kSlice];
  const int row = w.Row(), first = w.Slice() * kSlice;
  const SampleOptions o = p.options[row];
  const SampleSettings settings = p.settings[row];
  for (int i = threadIdx.x; i < kSlice; i += kSliceThreads) counts[i] = -1, biases[i] = 0;
  __syncthreads();
  const int64_t end = min(int64_t{o.first_adjustment} + o.adjustments, int64_t{p.adjustment_count});
  for (int64_t i = max(o.first_adjustment, 0) + threadIdx.x; i < end; i += kSliceThreads) {
    const auto [token, count] = p.adjustments[i];
    if (first <= token && token < first + kSlice)
      counts[token - first] = count, biases[token - first] = p.biases[i];
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    p.ForEachUncounted(row, [&](int token) {
      const unsigned at = token - first;
      if (at < kSlice) counts[at] = max(counts[at], 0) + 1;
    });
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kSliceEach; ++i) {
    const int token = w.Token(i);
    const bool allowed = token < p.vocabulary && p.Allows(o, token);
    x[i] = allowed ? settings.Penalize(x[i], counts[token - first]) + biases[token - first]
                   : -INFINITY;
    w.Adjusted(i) = x[i];
  }
}

// -inf past the vocabulary.
template <DType T>
ORTGDN_DEVICE void ReadLogits(const SampleParams& p, const Workspace& w, Logits& x) {
  const int first = w.Token(0);
  const auto* own = static_cast<const Bits<T>*>(p.logits) + int64_t{w.Row()} * p.vocabulary + first;
  if constexpr (T != DType::kFloat32) {
    if (first + kSliceEach <= p.vocabulary && reinterpret_cast<uintptr_t>(own) % 16 == 0) {
      return UnpackBlock<T>(*reinterpret_cast<const uint4*>(own), x);
    }
  }
#pragma unroll
  for (int i = 0; i < kSliceEach; ++i) x[i] = Load(own, T, min(i, p.vocabulary - 1 - first));
#pragma unroll
  for (int i = 0; i < kSliceEach; ++i) x[i] = first + i < p.vocabulary ? x[i] : -INFINITY;
}

template <DType T>
__global__ void __launch_bounds__(kSliceThreads)
    ReadKernel(const __grid_constant__ SampleParams p, const __grid_constant__ Workspace w) {
  TakeTurn();
  const int row = w.Row();
  Logits x;
  bool finite = true;
  ReadLogits<T>(p, w, x);
#pragma unroll
  for (const float logit : x) finite &= logit < INFINITY;
  if (p.settings) {
    if (const int wanted = Alternatives(p, row); wanted >= 0) Describe(p, w, x, wanted);
    Adjust(p, w, x);
    unsigned long long* bins = &w.searches[row].histograms[0][0];
    for (int i = w.Slice() * kSliceThreads + threadIdx.x; i < kPasses * kBins;
         i += w.slices * kSliceThreads) {
      bins[i] = 0;
    }
  }
  float highest = -INFINITY;
  int at = 0;
#pragma unroll
  for (int i = 0; i < kSliceEach; ++i) {
    finite &= x[i] < INFINITY;
    if (x[i] > highest) highest = x[i], at = i;
  }
  Ranked best = highest > -INFINITY ? RankedOf(highest, w.Token(at)) : kNothing;
  best = BlockBest(finite ? best : kNotFinite);
  if (threadIdx.x == 0) w.best[blockIdx.x] = best;
}

ORTGDN_DEVICE int Chosen(const SampleParams& p, const Workspace& w, int row) {
  const Ranked best = w.RowBest(w.best, row);
  const Ranked drawn = p.settings ? w.RowBest(w.drawn, row) : kNothing;
  return TokenOf(drawn != kNothing ? drawn : best);
}

ORTGDN_DEVICE void WriteLogprobs(const SampleParams& p, const Workspace& w, int row, int token,
                                 int wanted) {
  const float2* parts = w.softmax + int64_t{row} * w.slices;
  float highest = -INFINITY, sum = 0;
  for (int i = Lane(); i < w.slices; i += 32) highest = fmaxf(highest, parts[i].x);
  highest = ScoreOf(WarpBest(RankedOf(highest, 0)));
  for (int i = Lane(); i < w.slices; i += 32) sum += parts[i].y * expf(parts[i].x - highest);
  const float divisor = highest + logf(LaneSum(sum));
  float* logprobs = p.logprobs + row * (1 + kMostAlternatives);
  if (Lane() == 0)
    logprobs[0] = Load(p.logits, p.type, int64_t{row} * p.vocabulary + token) - divisor;
  Ranked leader = kNotFinite;
  for (int n = 0; n < wanted; ++n) {
    if (leader != kNothing) leader = BestOf(Leaders(w, row), w.slices * wanted, leader - 1);
    if (Lane() > 0) continue;
    p.alternatives[row * kMostAlternatives + n] = TokenOf(leader);
    logprobs[1 + n] = leader == kNothing ? -INFINITY : ScoreOf(leader) - divisor;
  }
}

// A warp for each row, then one for each request.
__global__ void __launch_bounds__(32)
    FinishKernel(const __grid_constant__ SampleParams p, const __grid_constant__ Workspace w) {
  TakeTurn();
  const int row = blockIdx.x;
  if (row >= p.rows) {
    const int count = p.Accepted(row - p.rows, [&](int each) { return Chosen(p, w, each); });
    if (Lane() == 0) p.accepted[row - p.rows] = count;
    return;
  }
  const int token = Chosen(p, w, row), wanted = Alternatives(p, row);
  if (Lane() == 0) p.tokens[row] = token;
  if (token >= 0 && wanted >= 0) WriteLogprobs(p, w, row, token, wanted);
}

}  // namespace

void Run(const SampleParams& p, const Queue& queue) {
  Workspace w{static_cast<int>(CeilDiv(p.vocabulary, kSlice))};
  const int64_t blocks = int64_t{p.rows} * w.slices;
  w.best = Allocate<Ranked>(blocks, queue);
  if (p.settings) {
    w.drawn = Allocate<Ranked>(blocks, queue);
    w.softmax = Allocate<float2>(blocks, queue);
    w.leaders = Allocate<Ranked>(blocks * kMostAlternatives, queue);
    w.adjusted = Allocate<float>(blocks * kSlice, queue);
    w.searches = Allocate<Search>(p.rows, queue);
  }
  WithType(p.type,
           [&](auto type) { Launch(ReadKernel<type()>, {blocks, kSliceThreads}, queue, p, w); });
  if (p.settings) Draw(p, w, queue);
  Launch(FinishKernel, {int64_t{p.rows} + p.requests, 32}, queue, p, w);
}

}  // namespace ortgdn::cuda
