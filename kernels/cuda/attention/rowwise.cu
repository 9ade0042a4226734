// The kernels in which a warp takes one head of one token.
#include "cuda/attention/routes.h"
#include "cuda/common/gates.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/common/threads.cuh"

namespace ortgdn::cuda {
namespace {

constexpr int kWarps = 4, kEach = kLargestAttentionHead / 32;

// A warp's token. `position` is -1 if it has no cache.
struct Place {
  Context context;
  int position;

  ORTGDN_DEVICE Place(const AttentionParams& p, int token) {
    int request = p.last_rows ? token / static_cast<int>(p.batch.uniform_rows) : 0;
    for (int first = 1; !p.last_rows && first < p.batch.requests; first += 32) {
      const int i = first + Lane();
      request +=
          __popc(__ballot_sync(kWholeWarp, i < p.batch.requests && p.batch.offsets[i] <= token));
    }
    context = p[request];
    const int64_t t = token - context.start;
    position = 0 <= t && t < context.length ? context.past + t : -1;
  }
};

// Lane i holds the channels i, i + 32, ... of a row of `size`, and zeros past it.
ORTGDN_DEVICE void LoadRow(const void* data, DType type, int64_t at, int size, float (&x)[kEach]) {
  uint32_t bits[kEach];
  SwitchType(type, [&](auto tag) {
    constexpr DType T = decltype(tag)::kType;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int c = Lane() + 32 * i;
      bits[i] = LoadBitsIf<T>(c < size, static_cast<const Bits<T>*>(data) + at + c);
    }
  });
#pragma unroll
  for (int i = 0; i < kEach; ++i) x[i] = Decode(bits[i], type);
}

// Lane i holds the angles of the pairs i, i + 32, ..., each at the position of its own axis. Most
// models have no more than 32 pairs, and a long prompt's kernel is bound by its instructions.
class Angles {
 public:
  ORTGDN_DEVICE Angles(const Rotary& r, int token) : r_(r) {
    if (r.ids) ForEachPair([&](int i, int c) { positions_[i] = r.Id(token, r.Axis(c)); });
  }

  ORTGDN_DEVICE void Load(int cache_row) {
    ForEachPair([&](int i, int c) {
      const int position = r_.ids ? max(min(positions_[i], r_.positions - 1), 0) : cache_row;
      const int64_t at = int64_t{position} * r_.pairs + c;
      cos_[i] = LoadBits(r_.cos, r_.type, at), sin_[i] = LoadBits(r_.sin, r_.type, at);
    });
  }

  ORTGDN_DEVICE void Rotate(float* row) const {
    ForEachPair([&](int i, int c) {
      const float cos = Decode(cos_[i], r_.type), sin = Decode(sin_[i], r_.type);
      const float a = row[c], b = row[c + r_.pairs];
      row[c] = a * cos - b * sin, row[c + r_.pairs] = b * cos + a * sin;
    });
  }

 private:
  template <typename Visit>
  ORTGDN_DEVICE void ForEachPair(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kEach / 2; ++i) {
      const int c = Lane() + 32 * i;
      if (c >= r_.pairs) break;
      visit(i, c);
    }
  }

  const Rotary& r_;
  int positions_[kEach / 2] = {};
  uint32_t cos_[kEach / 2] = {}, sin_[kEach / 2] = {};
};

ORTGDN_DEVICE void StoreRow(void* data, DType type, int64_t at, int size, const float (&x)[kEach]) {
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (Lane() + 32 * i < size) Store(data, type, at + Lane() + 32 * i, x[i]);
  }
}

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

  float x[kEach], gain[kEach] = {1, 1, 1, 1, 1, 1, 1, 1};
  const HeadRows& from = is_query ? p.query : is_value ? p.value : p.key;
  LoadRow(from.rows.data, T, from.At(token, head), p.size, x);
  const float* gains = is_query ? p.query_gain : p.key_gain;
  if (gains) LoadRow(gains, DType::kFloat32, 0, p.size, gain);
  Angles angles(p.rotary, token);
  const Place place(p, token);
  int64_t to = (int64_t{token} * p.heads + head) * p.size;
  if (place.position < 0) {
    if (is_query) StoreRow(p.output, T, to, p.size, {});
    return;
  }
  if (!is_query) to = p.CacheRow(place.context, place.position, head);
  if (!is_value) {
    angles.Load(place.position);
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) squares += x[i] * x[i];
    const float inverse = gains ? rsqrtf(LaneSum(squares) / p.size + p.epsilon) : 1;
    float* row = rows[Warp()];
#pragma unroll
    for (int i = 0; i < kEach; ++i) row[Lane() + 32 * i] = x[i] * inverse * gain[i];
    __syncwarp();
    angles.Rotate(row);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kEach; ++i) x[i] = row[Lane() + 32 * i];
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
  const int last = p.Last(place.context, place.position);
  for (int position = p.First(place.position); position <= last; ++position) {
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
  for (int i = 0; i < kEach; ++i) sum[i] *= (p.gate.rows.data ? Sigmoid(x[i]) : 1) / total;
  StoreRow(p.output, p.type, int64_t{item} * p.size, p.size, sum);
}

Grid WarpEach(int64_t items) { return {CeilDiv(items, kWarps), 32 * kWarps}; }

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
