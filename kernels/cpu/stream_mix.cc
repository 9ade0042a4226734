// StreamMix: the projection's products, in float, between three passes over each token.
#include "params/stream_mix.h"

#include <cmath>

#include "cpu/parallel.h"
#include "cpu/primitives.h"
#include "cpu/products.h"
#include "cpu/scratch.h"
#include "cpu/sum.h"

namespace ortgdn::cpu {
namespace {

constexpr int kRoundTokens = 256;  // bounds the working memory
constexpr int kWidest = kCacheLine / sizeof(float);

// Unpadded rows, as products take them, with room for a vector to run on past the last.
class DenseRows {
 public:
  DenseRows(int64_t rows, int64_t columns)
      : columns_(columns), data_(new float[rows * columns + kWidest]) {
    std::fill_n((*this)[rows], kWidest, 0.f);
  }
  float* operator[](int64_t row) const { return data_.get() + row * columns_; }

 private:
  int64_t columns_;
  std::unique_ptr<float[]> data_;
};

void WriteAndNormalize(const StreamMixParams& p, int64_t token, const float* gain, float* normed) {
  const Scratch block(2, p.size);
  float* const sum = block.Row(1);
  float gates[kMaxStreams] = {};
  if (p.block_output) {
    Simd().copy(Source{p.block_output, p.type, p.size}.At(token, 0), block.At(0), 1, p.size);
    Simd().copy(Source{p.block_gate, p.type, p.count}.At(token, 0), View(gates, 0), 1, p.count);
  }
  for (int c = 0; c < p.count; ++c, gain += p.size, normed += p.size) {
    const Source stream = Source{p.streams, p.type, p.Width()}.At(token, c * p.size);
    const Target written = Target{p.streams_out, p.type, p.Width()}.At(token, c * p.size);
    SimdProducts().scale_and_add(gates[c], {block.Row(0), 0}, stream, block.At(1), 1, p.size);
    Simd().copy(block.At(1), written, 1, p.size);
    const float squares = Sum(p.size, [sum](int i) { return sum[i] * sum[i]; });
    const float inverse = 1 / std::sqrt(squares / p.size + p.epsilon);
    for (int i = 0; i < p.size; ++i) normed[i] = sum[i] * inverse * gain[i];
  }
}

void Activate(const StreamMixParams& p, int64_t token, float* low, float* injected) {
  const int rank = p.down.rows;
  for (int i = 0; i < rank; ++i) low[i] *= p.silu_alpha;
  Simd().gate(low, 1, View(low, 0), View(low, 0), rank);
  if (!p.post_gate) return;
  for (int c = 0; c < p.count; ++c) {
    injected[c] = p.gate_mul / (1 + std::exp(-injected[c] / p.gate_div));
  }
  Simd().copy(View(injected, 0), Target{p.post_gate, p.type, p.count}.At(token, 0), 1, p.count);
}

void Mix(const StreamMixParams& p, int64_t token, const float* normed, float* logits) {
  Simd().gate(normed, p.reduction_scale, View(logits, 0), View(logits, 0), p.Width());
  for (int c = 1; c < p.count; ++c) {
    for (int i = 0; i < p.size; ++i) logits[i] += logits[c * p.size + i];
  }
  Simd().copy(View(logits, 0), Target{p.output, p.type, p.size}.At(token, 0), 1, p.size);
}

}  // namespace

void Run(const StreamMixParams& p, const Pool& pool) {
  const int most = std::min(p.tokens, kRoundTokens);
  const DenseRows gain(1, p.Width()), normed(most, p.Width()), logits(most, p.Width());
  const DenseRows low(most, p.down.rows), injected(most, p.count);
  Simd().copy({p.gain, p.type, 0}, View(gain[0], 0), 1, p.Width());
  for (int64_t first = 0; first < p.tokens; first += most) {
    const int tokens = std::min<int64_t>(most, p.tokens - first);
    const auto multiply = [&](const WeightMatrix& w, const DenseRows& from, const DenseRows& to) {
      if (w.rows) Run(p.Projection(w, DType::kFloat32, tokens, from[0], to[0]), pool);
    };
    ParallelFor(pool, tokens,
                [&](int64_t i) { WriteAndNormalize(p, first + i, gain[0], normed[i]); });
    multiply(p.down, normed, low);
    multiply(p.inject, normed, injected);
    for (int i = 0; i < tokens; ++i) Activate(p, first + i, low[i], injected[i]);
    multiply(p.up, low, logits);
    ParallelFor(pool, tokens, [&](int64_t i) { Mix(p, first + i, normed[i], logits[i]); });
  }
}

}  // namespace ortgdn::cpu
