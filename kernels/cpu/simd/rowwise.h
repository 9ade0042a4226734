// The stages that pass along one token's row at a time.
#pragma once

#include "cpu/simd/activations.h"
#include "cpu/simd/convert.h"

namespace ortgdn::cpu::ORTGDN_PATH {

// A positive kWidth is the filter's width.
template <int kWidth, bool kChannelsFirst>
void ConvolveRows(const Filter filter, Source x, Target y, int64_t rows, int64_t columns) {
  const int64_t width = kWidth ? kWidth : filter.width;
  for (int64_t row = 0; row < rows; ++row) {
    ForEachVector(columns, AllFloat(x, y), [=](int64_t column, auto lanes) {
      const auto weight = [=](int64_t tap) {
        return kChannelsFirst ? Splat(filter.taps[tap][row]) : Load(filter.taps[tap] + column);
      };
      Vec sum = weight(width);
      for (int64_t tap = 0; tap < width; ++tap) {
        const int64_t later = tap * filter.dilation;
        sum += weight(tap) * (kChannelsFirst ? lanes.Load(x, row, column + later)
                                             : lanes.Load(x, row + later, column));
      }
      lanes.Store(y, row, column, filter.silu ? TimesSigmoid(sum, sum) : sum);
      // Hardware prefetchers do not follow from one row to the next.
      __builtin_prefetch(x.At(row + (kChannelsFirst ? 1 : width + 1), column).data, 0, 2);
      __builtin_prefetch(y.At(row + (kChannelsFirst ? 1 : 2), column).data, 0, 2);
    });
  }
}

template <bool kChannelsFirst>
void Convolve(const Filter& filter, Source x, Target y, int64_t rows, int64_t columns) {
  if (filter.width == 4) return ConvolveRows<4, kChannelsFirst>(filter, x, y, rows, columns);
  ConvolveRows<0, kChannelsFirst>(filter, x, y, rows, columns);
}

ORTGDN_INLINE float SumOfSquares(Source x, int size) {
  Vec sum{};
  ForEachVector(size, AllFloat(x), [&](int64_t i, auto lanes) {
    const Vec v = lanes.Load(x, 0, i);
    sum += v * v;
  });
  return Sum(sum);
}

inline void NormalizeAndGate(const GatedNorm& norm, Source x, Source gate, Target y, int64_t rows,
                             int64_t heads) {
  const int size = norm.size;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t first = 0; first < heads * size; first += size) {
      const float factor =
          1 / __builtin_sqrtf(SumOfSquares(x.At(row, first), size) / size + norm.epsilon);
      ForEachVector(size, AllFloat(x, gate, y), [=](int64_t i, auto lanes) {
        const Vec z = lanes.Load(gate, row, first + i);
        const Vec normalized = lanes.Load(x, row, first + i) * factor * Load(norm.weight + i);
        lanes.Store(y, row, first + i, TimesSigmoid(norm.sigmoid ? normalized : normalized * z, z));
      });
    }
  }
}

inline void Normalize(const Probes& probes, float epsilon, float min_norm) {
  const int size = probes.size;
  for (int i = 0; i < 2 * probes.tokens; ++i) {
    float* row = probes.rows + i * probes.stride;
    const float norm = __builtin_sqrtf(SumOfSquares(View(row, 0), size) + epsilon);
    const float factor = 1 / Max(norm, min_norm);
    ForEachVector(size, true, [=](int64_t j, auto lanes) {
      lanes.Store(View(row, 0), 0, j, Load(row + j) * factor);
    });
  }
}

inline void Gate(const float* x, float factor, Source gate, Target y, int size) {
  ForEachVector(size, AllFloat(gate, y), [=](int64_t i, auto lanes) {
    const Vec scaled = Load(x + i) * factor;
    lanes.Store(y, 0, i, gate.data ? TimesSigmoid(scaled, lanes.Load(gate, 0, i)) : scaled);
  });
}

inline int FindBest(Source logits, int count) {
  Vec highest = Splat(-__builtin_inff());
  Ints places{}, invalid{};
  ForEachVector(count, AllFloat(logits), [&](int64_t i, auto lanes) {
    const Ints at = LaneNumbers() + static_cast<int>(i);
    const Vec x = at < count ? lanes.Load(logits, 0, i) : highest;
    invalid = x < __builtin_inff() ? invalid : Ints{} + 1;
    places = x > highest ? at : places;
    highest = Max(highest, x);
  });
  const float top = Highest(highest);
  int best = count;
  for (int lane = 0; lane < kLanes; ++lane) {
    if (invalid[lane]) return -1;
    if (highest[lane] == top) best = Min(best, places[lane]);
  }
  return top > -__builtin_inff() ? best : -1;
}

}  // namespace ortgdn::cpu::ORTGDN_PATH
