#include "params/sample.h"

#include <algorithm>
#include <map>
#include <vector>

#include "cpu/parallel.h"
#include "cpu/primitives.h"
#include "cpu/ranking.h"

namespace ortgdn::cpu {
namespace {

using Logits = std::vector<float>;

// Returns the logarithm of the softmax's divisor.
float WriteAlternatives(const SampleParams& p, int row, const Logits& x, float highest) {
  double total = 0;
  for (const float logit : x) total += std::exp(logit - highest);
  const float divisor = highest + std::log(total);
  const int wanted = p.options[row].alternatives;
  const std::vector<int> order = Ranking(x, wanted);
  const int count = order.size();
  for (int i = 0; i < wanted; ++i) {
    p.alternatives[row * kMostAlternatives + i] = i < count ? order[i] : -1;
    p.logprobs[row * (1 + kMostAlternatives) + 1 + i] =
        i < count ? x[order[i]] - divisor : -INFINITY;
  }
  return divisor;
}

void Adjust(const SampleParams& p, int row, Logits& x) {
  const SampleSettings& settings = p.settings[row];
  const SampleOptions& o = p.options[row];
  std::map<int, int> uncounted;
  p.ForEachUncounted(row, [&](int token) { ++uncounted[token]; });
  for (int i = o.first_adjustment; i < o.first_adjustment + o.adjustments; ++i) {
    auto [token, count] = p.adjustments[i];
    if (const auto more = uncounted.extract(token)) count = std::max(count, 0) + more.mapped();
    x[token] = settings.Penalize(x[token], count) + p.biases[i];
  }
  for (const auto& [token, count] : uncounted) x[token] = settings.Penalize(x[token], count);
  for (int token = 0; o.mask >= 0 && token < p.vocabulary; ++token) {
    if (!p.Allows(o, token)) x[token] = -INFINITY;
  }
}

// The lowest logit that top-k and top-p keep.
float Floor(const Logits& x, float highest, const SampleSettings& settings, int top_k) {
  const auto weight = [&](float logit) {
    return std::exp((logit - highest) / settings.temperature);
  };
  float floor = -INFINITY;
  if (0 < top_k && top_k < static_cast<int>(x.size())) {
    Logits top(top_k);
    std::partial_sort_copy(x.begin(), x.end(), top.begin(), top.end(), std::greater<>());
    floor = top.back();
  }
  if (settings.top_p >= 1) return floor;
  // Tokens lighter than this are outside the nucleus even if they are all there is.
  const float light = (1 - settings.top_p) / x.size();
  double total = 0;
  Logits heavy;
  for (const float logit : x) {
    if (logit < floor) continue;
    const float w = weight(logit);
    total += w;
    if (w >= light) heavy.push_back(logit);
  }
  std::sort(heavy.begin(), heavy.end(), std::greater<>());
  double missing = settings.top_p * total;
  for (const float logit : heavy) {
    if ((missing -= weight(logit)) <= 0) return logit;
  }
  return floor;
}

int Draw(const SampleParams& p, int row, const Logits& x, int best) {
  const SampleSettings& settings = p.settings[row];
  const float highest = x[best], least = std::log(std::max(settings.min_p, 0.0f));
  const float floor = Floor(x, highest, settings, p.options[row].top_k);
  const auto for_each_kept = [&](auto visit) {
    for (int token = 0; token < p.vocabulary; ++token) {
      if (x[token] < floor) continue;
      const float scaled = (x[token] - highest) / settings.temperature;
      if (scaled >= least) visit(token, scaled);
    }
  };
  const Noise noise(p.options[row], p.positions[row]);
  const float* proposal = p.Proposal(row);
  double total = 0;
  if (proposal) for_each_kept([&](int, float scaled) { total += std::exp(scaled); });
  float record = -INFINITY;
  for_each_kept([&](int token, float scaled) {
    const float score = p.Score(row, noise, proposal, token, scaled, total);
    if (score > record) record = score, best = token;
  });
  return best;
}

int Choose(const SampleParams& p, int row) {
  const Source given = Source{p.logits, p.type, p.vocabulary}.At(row, 0);
  int token = Simd().find_best(given, p.vocabulary);
  if (!p.settings || token < 0) return token;
  Logits x(p.vocabulary);
  Simd().copy(given, View(x.data(), 0), 1, p.vocabulary);
  const bool described = p.logprobs && p.options[row].alternatives >= 0;
  const float divisor = described ? WriteAlternatives(p, row, x, x[token]) : 0;
  Adjust(p, row, x);
  if ((token = Simd().find_best(View(x.data(), 0), p.vocabulary)) < 0) return token;
  if (p.settings[row].temperature > 0) token = Draw(p, row, x, token);
  if (described) {
    float* logprob = p.logprobs + row * (1 + kMostAlternatives);
    Simd().copy(given.At(0, token), View(logprob, 0), 1, 1);
    *logprob -= divisor;
  }
  return token;
}

}  // namespace

void Run(const SampleParams& p, const Pool& pool) {
  ParallelFor(pool, p.rows, [&](int64_t row) { p.tokens[row] = Choose(p, row); });
  for (int i = 0; i < p.requests; ++i) {
    p.accepted[i] = p.Accepted(i, [&](int row) { return p.tokens[row]; });
  }
}

}  // namespace ortgdn::cpu
