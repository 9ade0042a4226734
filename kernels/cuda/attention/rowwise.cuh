// For kernels in which a warp takes one head of one token.
#pragma once

#include "cuda/common/launch.cuh"
#include "cuda/common/threads.cuh"
#include "params/attention.h"

namespace ortgdn::cuda {

inline constexpr int kWarps = 4, kEach = kLargestAttentionHead / 32;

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

// Lane i holds those of the pairs i, i + 32, ...
struct Angles {
  float cos[kEach / 2], sin[kEach / 2];
};

// A token's, each at the position of its own axis. They are fetched in stages, so that other work
// hides the loads. Most models have no more than 32 pairs, and a long prompt's kernel is bound by
// its instructions.
class TableAngles {
 public:
  ORTGDN_DEVICE TableAngles(const Rotary& r, int64_t token) : r_(r) {
    if (r.ids) ForEachPair([&](int i, int c) { positions_[i] = r.Id(token, r.Axis(c)); });
  }

  ORTGDN_DEVICE void Load(int cache_row) {
    ForEachPair([&](int i, int c) {
      const int position = max(min(r_.ids ? positions_[i] : cache_row, r_.positions - 1), 0);
      const int64_t at = int64_t{position} * r_.pairs + c;
      cos_[i] = LoadBits(r_.cos, r_.type, at), sin_[i] = LoadBits(r_.sin, r_.type, at);
    });
  }

  ORTGDN_DEVICE operator Angles() const {
    Angles angles{};
    ForEachPair([&](int i, int) {
      angles.cos[i] = Decode(cos_[i], r_.type), angles.sin[i] = Decode(sin_[i], r_.type);
    });
    return angles;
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

// Normalises a row if `normalises`, and rotates it. `room` is the warp's own, in shared memory.
template <typename AnyAngles>
ORTGDN_DEVICE void Turn(const AttentionParams& p, bool normalises, const float (&gain)[kEach],
                        const AnyAngles& given, float* room, float (&x)[kEach]) {
  const int pairs = p.rotary.pairs;
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kEach; ++i) squares += x[i] * x[i];
  const float inverse = rsqrtf(LaneSum(squares) / p.size + p.epsilon);
#pragma unroll
  for (int i = 0; i < kEach; ++i)
    room[Lane() + 32 * i] = normalises ? x[i] * inverse * gain[i] : x[i];
  const Angles angles = given;
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kEach / 2; ++i) {
    const int c = Lane() + 32 * i;
    if (c >= pairs) break;
    const float a = room[c], b = room[c + pairs];
    room[c] = a * angles.cos[i] - b * angles.sin[i],
    room[c + pairs] = b * angles.cos[i] + a * angles.sin[i];
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kEach; ++i) x[i] = room[Lane() + 32 * i];
}

inline Grid WarpEach(int64_t items) { return {CeilDiv(items, kWarps), 32 * kWarps}; }

}  // namespace ortgdn::cuda
