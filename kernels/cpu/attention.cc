#include "params/attention.h"

#include <cmath>
#include <vector>

#include "cpu/parallel.h"
#include "cpu/primitives.h"
#include "cpu/scratch.h"

namespace ortgdn::cpu {
namespace {

using Head = float[kLargestAttentionHead];

void Widen(const void* data, DType type, int64_t at, float* x, int count) {
  Simd().copy(Source{data, type, 0}.At(0, at), View(x, 0), 1, count);
}

void Narrow(float* x, void* data, DType type, int64_t at, int count) {
  Simd().copy(View(x, 0), Target{data, type, 0}.At(0, at), 1, count);
}

// A query or key head after its norm and rotation.
void Rotated(const AttentionParams& p, const HeadRows& rows, const float* gain, int64_t token,
             int head, int position, Head& x) {
  Head cos, sin;
  Widen(rows.rows.data, p.type, rows.At(token, head), x, p.size);
  Widen(p.cos, p.table_type, int64_t{position} * p.pairs, cos, p.pairs);
  Widen(p.sin, p.table_type, int64_t{position} * p.pairs, sin, p.pairs);
  float squares = 0;
  for (int c = 0; c < p.size; ++c) squares += x[c] * x[c];
  const float inverse = 1 / std::sqrt(squares / p.size + p.epsilon);
  for (int c = 0; c < p.size; ++c) x[c] *= inverse * gain[c];
  for (int c = 0; c < p.pairs; ++c) {
    const float a = x[c], b = x[c + p.pairs];
    x[c] = a * cos[c] - b * sin[c], x[c + p.pairs] = b * cos[c] + a * sin[c];
  }
}

void Append(const AttentionParams& p, const Context& context, int t) {
  Head x;
  for (int head = 0; head < p.kv_heads; ++head) {
    const int64_t row = p.CacheRow(context, context.past + t, head);
    Rotated(p, p.key, p.key_gain, context.start + t, head, context.past + t, x);
    Narrow(x, p.keys, p.cache_type, row, p.size);
    Widen(p.value.rows.data, p.type, p.value.At(context.start + t, head), x, p.size);
    Narrow(x, p.values, p.cache_type, row, p.size);
  }
}

void Attend(const AttentionParams& p, const Context& context, int t, int head) {
  Head query, x, sum{};
  const int64_t token = context.start + t;
  Rotated(p, p.query, p.query_gain, token, head, context.past + t, query);
  float highest = -INFINITY, total = 0;
  for (int position = 0; position <= context.past + t; ++position) {
    const int64_t row = p.CacheRow(context, position, head / p.Group());
    Widen(p.keys, p.cache_type, row, x, p.size);
    float score = 0;
    for (int c = 0; c < p.size; ++c) score += query[c] * x[c];
    score *= p.scale;
    const float next = std::max(highest, score);
    const float fade = std::exp(highest - next), weight = std::exp(score - next);
    Widen(p.values, p.cache_type, row, x, p.size);
    for (int c = 0; c < p.size; ++c) sum[c] = fade * sum[c] + weight * x[c];
    highest = next, total = fade * total + weight;
  }
  Widen(p.gate.rows.data, p.type, p.gate.At(token, head), x, p.size);
  for (int c = 0; c < p.size; ++c) sum[c] /= total * (1 + std::exp(-x[c]));
  Narrow(sum, p.output, p.type, (token * p.heads + head) * p.size, p.size);
}

}  // namespace

void Run(const AttentionParams& p, const Pool& pool) {
  const int64_t width = int64_t{p.heads} * p.size;
  Zero({p.output, p.type, width}, p.batch.tokens, width);
  for (int64_t i = 0; i < p.batch.requests; ++i) {
    const Context context = p[i];
    ParallelFor(pool, context.length, [&](int64_t t) { Append(p, context, t); });
    ParallelFor(pool, int64_t{context.length} * p.heads,
                [&](int64_t task) { Attend(p, context, task / p.heads, task % p.heads); });
  }
}

}  // namespace ortgdn::cpu
