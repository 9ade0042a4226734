// The mixture of experts as projections. Pairs are sorted by expert into groups, and the tiled
// kernel takes each group with that expert's weights.
#include <algorithm>

#include "cuda/common/block_sums.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/experts/choice.cuh"
#include "cuda/experts/routes.h"

namespace ortgdn::cuda {

namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads)
    ChooseKernel(const __grid_constant__ ExpertsParams p, const float* logits, int* experts,
                 float* weights) {
  __shared__ Shortlist lists[kThreads / 32];
  TakeTurn();
  const int64_t token = GlobalThread() / 32;
  if (token >= p.tokens) return;
  const Choice choice = Choose<true>(p, logits + token * p.experts, lists[threadIdx.x / 32]);
  if (Lane() < p.active) {
    experts[token * p.active + Lane()] = choice.expert;
    weights[token * p.active + Lane()] = choice.weight;
  }
}

// One block, with a thread for each expert. The order within an expert varies from run to run, but
// no pair's result depends on its place.
__global__ void __launch_bounds__(kMaxExperts)
    SortKernel(const Routing routing, int pairs, int* order, TokenGroup* groups, int* used_groups) {
  __shared__ int counts[kMaxExperts];
  const int expert = threadIdx.x, size = routing.group_size;
  counts[expert] = 0;
  TakeTurn();
  for (int i = threadIdx.x; i < routing.group_count; i += kMaxExperts) groups[i] = {};
  __syncthreads();
#pragma unroll 8
  for (int i = threadIdx.x; i < pairs; i += kMaxExperts) atomicAdd(&counts[routing.experts[i]], 1);
  __syncthreads();
  const int count = counts[expert], first = SumBefore<kMaxExperts / 32>(count);
  TokenGroup* group = groups + SumBefore<kMaxExperts / 32>((count + size - 1) / size);
  for (int i = 0; i < count; i += size) *group++ = {expert, first + i, min(size, count - i)};
  counts[expert] = first;
  if (expert == kMaxExperts - 1) *used_groups = group - groups;
  __syncthreads();
#pragma unroll 8
  for (int i = threadIdx.x; i < pairs; i += kMaxExperts) {
    order[atomicAdd(&counts[routing.experts[i]], 1)] = i;
  }
}

Routing Sort(const ExpertsParams& p, const int* experts, int pairs, const Queue& queue) {
  const int mean = pairs / p.experts;
  const bool wide = queue.wgmma && !p.routed.up.bits && !p.routed.down.bits;
  const int size = mean < 4 ? 8 : mean < 12 ? 16 : mean < 28 || !wide ? 32 : 64;
  const int most = std::min(pairs, pairs / size + p.experts);
  int* const order = Allocate<int>(pairs + 1, queue);
  TokenGroup* const groups = Allocate<TokenGroup>(most, queue);
  const Routing routing{experts, p.active, order, groups, most, size, order + pairs};
  Launch(SortKernel, {1, kMaxExperts}, queue, routing, pairs, order, groups, order + pairs);
  return routing;
}

}  // namespace

Product PlanProduct(const ExpertsParams& e, DType output_type, int tokens, const void* input,
                    std::initializer_list<WeightMatrix> matrices, bool swiglu, const Queue& queue) {
  Product p{};
  p.type = e.type, p.constant_weights = e.constant_weights, p.fp8_activations = e.fp8_activations;
  p.output_type = output_type, p.tokens = tokens, p.input = input, p.swiglu = swiglu;
  for (const WeightMatrix& w : matrices) {
    if (w.rows) p.matrices[p.count++] = w, p.columns = w.columns;
  }
  for (int i = 0; i < p.Outputs(); ++i) {
    p.outputs[i] = Allocate<char>(tokens * SizeOf(output_type) * p.matrices[i].rows, queue);
  }
  return p;
}

const void* RunFeedForward(const ExpertsParams& p, const FeedForward& f, int rows,
                           const void* input, const Routing& routing, const Queue& queue) {
  Product up = PlanProduct(p, p.type, rows, input, {f.gate, f.up}, true, queue);
  Product down = PlanProduct(p, p.type, rows, up.outputs[0], {f.down}, false, queue);
  up.routing = down.routing = routing;
  down.routing.fan_out = 1;
  Run(up, queue);
  Run(down, queue);
  return down.outputs[0];
}

void RunGrouped(const ExpertsParams& p, const Queue& queue) {
  const int pairs = p.tokens * p.active;
  const Scored scored = RunRouter(p, nullptr, 0, queue);
  int* const experts = Allocate<int>(pairs, queue);
  float* const weights = Allocate<float>(pairs, queue);
  Launch(ChooseKernel, {CeilDiv(p.tokens, kThreads / 32), kThreads}, queue, p, scored.logits,
         experts, weights);
  const Routing routing = Sort(p, experts, pairs, queue);
  Terms terms{RunFeedForward(p, p.Expert(0), pairs, scored.input, routing, queue), nullptr, weights,
              scored.shared_logits};
  if (p.shared.up.rows)
    terms.shared = RunFeedForward(p, p.shared, p.tokens, scored.input, {}, queue);
  RunCombine(p, terms, queue);
}

}  // namespace ortgdn::cuda
