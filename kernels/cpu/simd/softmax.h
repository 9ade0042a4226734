// Attention's running softmax.
#pragma once

#include "cpu/simd/activations.h"
#include "cpu/simd/convert.h"

namespace ortgdn::cpu::ORTGDN_PATH {

// Turns scores into weights, and returns the factor by which the earlier weights shrink.
ORTGDN_INLINE float Weigh(float* scores, float scale, int positions, SoftmaxWeight& weight) {
  const auto scaled = [=](int i) {
    return LaneNumbers() < positions - i ? Load(scores + i) * scale : Splat(-__builtin_inff());
  };
  Vec highest = Splat(weight.highest), total{};
  for (int i = 0; i < positions; i += kLanes) highest = Max(highest, scaled(i));
  highest = Splat(Highest(highest));
  for (int i = 0; i < positions; i += kLanes) {
    const Vec w = Exp(scaled(i) - highest);
    Store(scores + i, w);
    total += w;
  }
  const float fade = Exp(weight.highest - highest)[0];
  weight.highest = highest[0];
  weight.total = fade * weight.total + Sum(total);
  return fade;
}

template <int kQueries, int kVectors, typename Lanes>
ORTGDN_INLINE void AddValues(Floats weights, const float* fades, Source values, int positions,
                             FloatRows<float> sums, Lanes lanes, int64_t fetch_from) {
  Vec totals[kQueries][kVectors];
  ORTGDN_EACH(q, kQueries) ORTGDN_EACH(v, kVectors) totals[q][v] = Vec{};
  const int64_t bytes = kVectors * kLanes * SizeOf(values.type);
  for (int i = 0; i < positions; ++i) {
    for (int at = 0; at < bytes; at += kCacheLine) {
      Prefetch<2>(values.data, fetch_from + i * bytes + at);
    }
    Vec row[kVectors];
    ORTGDN_EACH(v, kVectors) row[v] = lanes.Load(values, i, v * kLanes);
    ORTGDN_EACH(q, kQueries) ORTGDN_EACH(v, kVectors) totals[q][v] += weights[q][i] * row[v];
  }
  ORTGDN_EACH(q, kQueries) {
    ORTGDN_EACH(v, kVectors) {
      Store(sums[q] + v * kLanes, fades[q] * Load(sums[q] + v * kLanes) + totals[q][v]);
    }
  }
}

// Meanwhile it fetches as many values from behind these, which are most often the next ones needed.
template <DType kType, int kQueries = 4>
void AttendAs(FloatRows<float> scores, float scale, Source given, int positions, int size,
              Softmaxes s) {
  constexpr int kVectors = kRegisters == 32 ? 4 : 2;
  const Source values{given.data, kType, given.stride};
  for (; s.count >= kQueries; s.count -= kQueries) {
    float fades[kQueries];
    for (int q = 0; q < kQueries; ++q) fades[q] = Weigh(scores[q], scale, positions, s.weights[q]);
    for (int column = 0; column < size;) {
      const Floats weights{scores.data, scores.stride};
      const FloatRows<float> sums{s.sums.data + column, s.sums.stride};
      const int64_t fetch_from = (int64_t{positions} * (size + column) - column) * SizeOf(kType);
      if (column + kVectors * kLanes <= size) {
        AddValues<kQueries, kVectors>(weights, fades, values.At(0, column), positions, sums,
                                      AllLanes{}, fetch_from);
        column += kVectors * kLanes;
      } else {
        AddValues<kQueries, 1>(weights, fades, values.At(0, column), positions, sums,
                               SomeLanes{Min(kLanes, size - column)}, fetch_from);
        column += kLanes;
      }
    }
    scores.data = scores[kQueries], s.sums.data = s.sums[kQueries], s.weights += kQueries;
  }
  if constexpr (kQueries > 1) {
    if (s.count) AttendAs<kType, kQueries / 2>(scores, scale, given, positions, size, s);
  }
}

inline void Attend(FloatRows<float> scores, float scale, Source values, int positions, int size,
                   Softmaxes softmaxes) {
  const auto attend = values.type == DType::kFloat32   ? AttendAs<DType::kFloat32>
                      : values.type == DType::kFloat16 ? AttendAs<DType::kFloat16>
                                                       : AttendAs<DType::kBFloat16>;
  attend(scores, scale, values, positions, size, softmaxes);
}

}  // namespace ortgdn::cpu::ORTGDN_PATH
