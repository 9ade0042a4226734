// The kernels in which a warp takes one head of one token.
#include "cuda/attention/routes.h"
#include "cuda/attention/rowwise.cuh"
#include "cuda/common/gates.cuh"

namespace ortgdn::cuda {
namespace {

template <DType T, DType kCache>
__global__ void __launch_bounds__(32 * kWarps)
    PrepareKernel(const __grid_constant__ AttentionParams p, void* queries) {
  __shared__ float rows[kWarps][kLargestAttentionHead];
  const int item = blockIdx.x * kWarps + Warp(), parts = p.heads + 2 * p.kv_heads;
  const int token = item / parts, part = item % parts;
  const bool is_query = part < p.heads, is_value = part >= p.heads + p.kv_heads;
  const int head = is_query ? part : (part - p.heads) % p.kv_heads;
  TakeTurn();
  if (token >= p.batch.tokens) return;

  float x[kEach], gain[kEach];
  const HeadRows& from = is_query ? p.query : is_value ? p.value : p.key;
  LoadRow(from.rows.data, T, from.At(token, head), p.size, x);
  const float* gains = is_query ? p.query_gain : p.key_gain;
  if (gains) LoadRow(gains, DType::kFloat32, 0, p.size, gain);
  TableAngles angles(p.rotary, token);
  const Place place(p, token);
  int64_t to = (int64_t{token} * p.heads + head) * p.size;
  if (place.position < 0) {
    if (is_query) StoreRow(p.output, T, to, p.size, {});
    return;
  }
  if (!is_query) to = p.CacheRow(place.context, place.position, head);
  if (!is_value) {
    angles.Load(place.position);
    Turn(p, gains != nullptr, gain, angles, rows[Warp()], x);
  }
  if (to >= 0) StoreRow(is_query ? queries : is_value ? p.values : p.keys, kCache, to, p.size, x);
}

__global__ void __launch_bounds__(32 * kWarps)
    GenericKernel(const __grid_constant__ AttentionParams p, const void* queries) {
  const int item = blockIdx.x * kWarps + Warp(), token = item / p.heads, head = item % p.heads;
  TakeTurn();
  if (token >= p.batch.tokens) return;
  const Place place(p, token);
  if (place.position < 0) return;

  float query[kEach], key[kEach], x[kEach], sum[kEach] = {}, highest = -INFINITY, total = 0;
  LoadRow(queries, p.cache_type, int64_t{item} * p.size, p.size, query);
  const int last =
      p.selection ? p.MostChosen(place.position) - 1 : p.Last(place.context, place.position);
  for (int n = p.First(place.position); n <= last; ++n) {
    const int position = p.selection ? p.Chosen(token)[n] : n;
    if (p.selection && (position < 0 || position > place.position)) continue;
    const int64_t row = p.CacheRow(place.context, position, head / p.Group());
    if (row < 0) continue;
    LoadRow(p.keys, p.cache_type, row, p.size, key);
    LoadRow(p.values, p.cache_type, row, p.size, x);
    float score = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) score += query[i] * key[i];
    score = LaneSum(score) * p.scale;
    const float next = fmaxf(highest, score);
    const float fade = expf(highest - next), weight = expf(score - next);
#pragma unroll
    for (int i = 0; i < kEach; ++i) sum[i] = fade * sum[i] + weight * x[i];
    highest = next, total = fade * total + weight;
  }
  if (p.gate.rows.data) LoadRow(p.gate.rows.data, p.type, p.gate.At(token, head), p.size, x);
#pragma unroll
  for (int i = 0; i < kEach; ++i) sum[i] *= (p.gate.rows.data ? Sigmoid(x[i]) : 1) / Divisor(total);
  StoreRow(p.output, p.type, int64_t{item} * p.size, p.size, sum);
}

}  // namespace

void PrepareAttention(const AttentionParams& p, void* queries, const Queue& queue) {
  WithType(p.type, [&](auto type) {
    Launch(p.cache_type == p.type ? PrepareKernel<type(), type()>
                                  : PrepareKernel<type(), DType::kFloat16>,
           WarpEach(p.batch.tokens * (p.heads + 2 * p.kv_heads)), queue, p, queries);
  });
}

void RunGenericAttention(const AttentionParams& p, const void* queries, const Queue& queue) {
  Launch(GenericKernel, WarpEach(p.batch.tokens * p.heads), queue, p, queries);
}

}  // namespace ortgdn::cuda
