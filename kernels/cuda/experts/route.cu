// The mixture of experts as projections. A pair is one token with one of its experts.
#include <initializer_list>

#include "cuda/common/launch.cuh"
#include "cuda/experts/choice.cuh"
#include "cuda/projection/routes.h"

namespace ortgdn::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads)
    ChooseKernel(const __grid_constant__ ExpertsParams p, const float* logits, int* experts,
                 float* weights) {
  TakeTurn();
  const int64_t token = GlobalThread() / 32;
  if (token >= p.tokens) return;
  const Choice choice = Choose(p, logits + token * p.experts);
  if (Lane() < p.active) {
    experts[token * p.active + Lane()] = choice.expert;
    weights[token * p.active + Lane()] = choice.weight;
  }
}

__global__ void __launch_bounds__(kThreads)
    CombineKernel(const __grid_constant__ ExpertsParams p, const void* routed, const float* weights,
                  const void* shared, const float* shared_logits) {
  TakeTurn();
  const int64_t at = GlobalThread(), token = at / p.hidden, column = at % p.hidden;
  if (token >= p.tokens) return;
  float y = p.residual ? Load(p.residual, p.type, at) : 0;
  if (shared) y += Sigmoid(shared_logits[token]) * Load(shared, p.type, at);
  for (int64_t pair = token * p.active; pair < (token + 1) * p.active; ++pair) {
    y += weights[pair] * Load(routed, p.type, pair * p.hidden + column);
  }
  Store(p.output, p.type, at, y);
}

template <typename T>
T* Allocate(int64_t count, const Queue& queue) {
  return static_cast<T*>(queue.scratch.Allocate(count * sizeof(T)));
}

// With outputs in scratch.
Product Plan(DType type, DType output_type, int tokens, const void* input,
             std::initializer_list<WeightMatrix> matrices, bool swiglu, const Queue& queue) {
  Product p{};
  p.type = type, p.output_type = output_type, p.tokens = tokens, p.input = input, p.swiglu = swiglu;
  for (const WeightMatrix& w : matrices) {
    if (w.rows) p.matrices[p.count++] = w, p.columns = w.columns;
  }
  for (int i = 0; i < p.Outputs(); ++i) {
    p.outputs[i] = Allocate<char>(tokens * SizeOf(output_type) * p.matrices[i].rows, queue);
  }
  return p;
}

const void* Feed(const FeedForward& f, DType type, int rows, const void* input,
                 const Routing& routing, const Queue& queue) {
  Product up = Plan(type, type, rows, input, {f.gate, f.up}, true, queue);
  Product down = Plan(type, type, rows, up.outputs[0], {f.down}, false, queue);
  up.routing = down.routing = routing;
  down.routing.fan_out = 1;
  Run(up, queue);
  Run(down, queue);
  return down.outputs[0];
}

}  // namespace

void Run(const ExpertsParams& p, const Queue& queue) {
  const int64_t pairs = int64_t{p.tokens} * p.active;
  if (pairs > INT32_MAX / 2) throw std::invalid_argument("the batch is too large for one launch");
  const void* x =
      p.norm.gain ? Normalize(p.input, p.type, p.tokens, p.hidden, p.norm, queue) : p.input;
  const Product logits =
      Plan(p.type, DType::kFloat32, p.tokens, x, {p.router, p.shared_gate}, false, queue);
  Run(logits, queue);
  int* experts = Allocate<int>(pairs, queue);
  float* weights = Allocate<float>(pairs, queue);
  Launch(ChooseKernel, {CeilDiv(p.tokens, kThreads / 32), kThreads}, queue, p,
         static_cast<const float*>(logits.outputs[0]), experts, weights);
  const void* routed = Feed(p.Expert(0), p.type, pairs, x, {experts, p.active}, queue);
  const void* shared = p.shared.up.rows ? Feed(p.shared, p.type, p.tokens, x, {}, queue) : nullptr;
  Launch(CombineKernel, {CeilDiv(int64_t{p.tokens} * p.hidden, kThreads), kThreads}, queue, p,
         routed, weights, shared, static_cast<const float*>(logits.outputs[1]));
}

}  // namespace ortgdn::cuda
