// Experts: routing, then each chosen expert's feed-forward block on its own tokens.
#include "params/experts.h"

#include <cmath>

#include "cpu/parallel.h"
#include "cpu/projection.h"
#include "cpu/scratch.h"

namespace ortgdn::cpu {
namespace {

struct Choice {
  int expert;
  float weight;
};

// An expert, routed or shared, and the tokens that it serves.
struct Assignment {
  FeedForward block;
  std::vector<int> tokens;
  std::vector<float> weights;
};

void Choose(const ExpertsParams& p, const float* logits, Choice* chosen) {
  int count = 0;  // `chosen` holds the largest logits so far, in order
  for (int e = 0; e < p.experts; ++e) {
    if (count == p.active && !(logits[e] > chosen[count - 1].weight)) continue;
    int at = count < p.active ? count++ : count - 1;
    for (; at > 0 && logits[e] > chosen[at - 1].weight; --at) chosen[at] = chosen[at - 1];
    chosen[at] = {e, logits[e]};
  }
  const float largest = chosen[0].weight;
  float sum = 0;
  for (int i = 0; i < count; ++i) sum += chosen[i].weight = std::exp(chosen[i].weight - largest);
  if (!p.renormalize) {
    sum = 0;
    for (int e = 0; e < p.experts; ++e) sum += std::exp(logits[e] - largest);
  }
  for (int i = 0; i < count; ++i) chosen[i].weight /= sum;
}

// Takes some of the op's tokens through all stages.
class Round {
 public:
  Round(const ExpertsParams& params, int first_token, int tokens, const Pool& pool)
      : p_(params), pool_(pool), first_token_(first_token), tokens_(tokens) {}

  void Run() {
    Route();
    Expand();
    Contract();
  }

 private:
  // Fills assignments_, with the routed experts in order and the shared one last.
  void Route() {
    const bool shared = p_.shared_gate.rows;
    // Rounding could change the choice, so the router's input stays in floats where it can.
    Activations input(input_, nullptr, tokens_, p_.hidden, p_.norm, {rounding_.int8, false});
    const Scratch logits(tokens_, p_.experts + 1);
    std::vector<Product> products{{&input, p_.router, {}, {}, logits.At(0)}};
    if (shared)
      products.push_back({&input, p_.shared_gate, {}, {}, logits.At(0).At(0, p_.experts)});
    for (const Product& product : products) input.Serve(product.weights);
    Prepare(&input, 1, pool_);
    Multiply(products, pool_);

    constexpr int kTaskTokens = 32;
    const int each = p_.active + shared;
    std::vector<Choice> choices(tokens_ * each);
    ParallelFor(pool_, CeilDiv(tokens_, kTaskTokens), [&](int64_t task) {
      const int end = std::min<int>(tokens_, (task + 1) * kTaskTokens);
      for (int token = task * kTaskTokens; token < end; ++token) {
        Choose(p_, logits.Row(token), &choices[token * each]);
        if (!shared) continue;
        const float gate = 1 / (1 + std::exp(-logits.Row(token)[p_.experts]));
        choices[token * each + p_.active] = {p_.experts, gate};
      }
    });

    std::vector<int> places(p_.experts + 1);
    for (const Choice& choice : choices) places[choice.expert] = 1;
    for (int e = 0; e <= p_.experts; ++e) {
      if (!places[e]) continue;
      places[e] = assignments_.size();
      assignments_.push_back({e < p_.experts ? p_.Expert(e) : p_.shared, {}, {}});
    }
    for (size_t i = 0; i < choices.size(); ++i) {
      Assignment& assignment = assignments_[places[choices[i].expert]];
      assignment.tokens.push_back(i / each);
      assignment.weights.push_back(choices[i].weight);
    }
  }

  // Fills middles_ with SiLU(gate x) * up x of each assignment.
  void Expand() {
    std::vector<Activations> inputs;
    std::vector<Scratch> results;
    std::vector<Product> products;
    inputs.reserve(assignments_.size());  // the products point into it
    for (const Assignment& a : assignments_) {
      const int tokens = a.tokens.size(), width = a.block.gate.rows;
      inputs.emplace_back(input_, a.tokens.data(), tokens, p_.hidden, p_.norm, rounding_);
      inputs.back().Serve(a.block.gate);
      const Target result = results.emplace_back(tokens, width).At(0);
      products.push_back({&inputs.back(), a.block.gate, a.block.up, {}, result});
      middles_.emplace_back(result, nullptr, tokens, width, InputNorm{}, rounding_);
      middles_.back().Serve(a.block.down);
    }
    Prepare(inputs.data(), inputs.size(), pool_);
    Multiply(products, pool_);
    Prepare(middles_.data(), middles_.size(), pool_);
  }

  // A task takes some output columns through all experts, so their order of addition is fixed.
  void Contract() const {
    constexpr int kColumns = 4 * kRowTile, kSpan = kTileFloats / kColumns;
    const Products& simd = SimdProducts();
    ParallelFor(pool_, CeilDiv(p_.hidden, kColumns), [&](int64_t task) {
      const int column = task * kColumns, columns = std::min(kColumns, p_.hidden - column);
      const Scratch totals(tokens_, kColumns);
      alignas(kCacheLine) float sums[kSpan][kColumns];
      for (size_t i = 0; i < assignments_.size(); ++i) {
        const Assignment& a = assignments_[i];
        const WeightMatrix& down = a.block.down;
        for (int first = 0; first < middles_[i].Tokens(); first += kSpan) {
          const int count = std::min(kSpan, middles_[i].Tokens() - first);
          MultiplyRows(down, column, columns, middles_[i].For(down, first, count),
                       {sums[0], kColumns});
          for (int t = 0; t < count; ++t) {
            const Target total = totals.At(a.tokens[first + t]);
            simd.scale_and_add(a.weights[first + t], {sums[t], 0}, total, total, 1, columns);
          }
        }
      }
      simd.scale_and_add(1, {totals.Row(0), totals.Stride()},
                         Source{p_.residual, p_.type, p_.hidden}.At(first_token_, column),
                         Target{p_.output, p_.type, p_.hidden}.At(first_token_, column), tokens_,
                         columns);
    });
  }

  const ExpertsParams& p_;
  const Pool& pool_;
  const int first_token_, tokens_;
  const Source input_ = Source{p_.input, p_.type, p_.hidden}.At(first_token_, 0);
  const Rounding rounding_ = Rounding::Of(p_, p_.type);
  std::vector<Assignment> assignments_;
  std::vector<Activations> middles_;
};

}  // namespace

void Run(const ExpertsParams& p, const Pool& pool) {
  for (int first = 0; first < p.tokens; first += kRoundTokens) {
    Round(p, first, std::min(kRoundTokens, p.tokens - first), pool).Run();
  }
}

}  // namespace ortgdn::cpu
