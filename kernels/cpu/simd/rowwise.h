// The stages that work a token at a time: the convolution and the two norms.
#pragma once

#include "cpu/primitives.h"
#include "cpu/simd/convert.h"

namespace ortgdn::cpu::ORTGDN_PATH {

// A positive kWidth is the filter's width.
template <int kWidth>
void ConvolveRows(const Filter filter, Source x, Target y, int64_t rows, int channels) {
  const int width = kWidth ? kWidth : filter.width;
  for (int64_t row = 0; row < rows; ++row) {
    ForEachVector(channels, AllFloat(x, y), [=](int64_t channel, auto lanes) {
      const float* taps = filter.taps + channel;
      Vec sum = Load(taps + width * filter.stride);
      for (int64_t tap = 0; tap < width; ++tap) {
        sum +=
            Load(taps + tap * filter.stride) * lanes.Load(x, row + tap * filter.dilation, channel);
      }
      lanes.Store(y, row, channel, filter.silu ? sum / InverseSigmoid(sum) : sum);
    });
  }
}

inline void Convolve(const Filter& filter, Source x, Target y, int64_t rows, int channels) {
  (filter.width == 4 ? ConvolveRows<4> : ConvolveRows<0>)(filter, x, y, rows, channels);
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
        lanes.Store(y, row, first + i,
                    (norm.sigmoid ? normalized : normalized * z) / InverseSigmoid(z));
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

}  // namespace ortgdn::cpu::ORTGDN_PATH
