// The exporter's rounding of weights to codes. It is here because Python's threads can share no
// more than a few cores on arithmetic this fine. ortgdn/export/quantize/rounding.py calls it.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "ort/export.h"

namespace {

using Floats = float __attribute__((vector_size(16)));
constexpr int kLanes = 4;

// By how many steps the search lets a block's extremes overshoot the range of the codes.
constexpr float kSymmetricStretches[] = {-0.8f, -0.4f, 0.0f, 0.4f, 0.8f};
constexpr float kOffsetStretches[] = {-0.3f, 0.3f, 0.9f};

Floats Load(const float* x) {
  Floats v;
  std::memcpy(&v, x, sizeof v);
  return v;
}
Floats Splat(float x) { return Floats{x, x, x, x}; }
Floats Min(Floats a, Floats b) { return a < b ? a : b; }
Floats Max(Floats a, Floats b) { return a > b ? a : b; }
float Sum(Floats v) { return (v[0] + v[1]) + (v[2] + v[3]); }
float Inverse(float scale) { return std::abs(scale) > 1e-30f ? 1 / scale : 0; }

// The best of the grids that one block has been rounded on.
class Search {
 public:
  Search(const float* x, int size, float top) : x_(x), size_(size), top_(top) {}

  // Rounds on a grid, and fits a scale to the result by least squares.
  void Try(float start, float zero) {
    const Floats inverse = Splat(Inverse(start)), low = Splat(-zero), high = Splat(top_ - zero);
    const Floats whole = Splat(0x1.8p23f);  // a sum this large has no fraction
    Floats overlap{}, squares{};
    for (int i = 0; i < size_; i += kLanes) {
      const Floats x = Load(x_ + i);
      const Floats steps = (Min(Max(x * inverse, low), high) + whole) - whole;
      overlap += steps * x;
      squares += steps * steps;
    }
    const float fitted = Sum(overlap) / std::max(Sum(squares), 1.0f);
    const float explained = fitted * Sum(overlap);
    if (explained > most_explained_) most_explained_ = explained, scale = fitted, zero_point = zero;
  }

  float scale = 0, zero_point = 0;

 private:
  const float* x_;
  int size_;
  float top_, most_explained_ = -1;
};

}  // namespace

// A scale and a zero point for each of `count` blocks of `size` weights, a multiple of 4. Unless
// `searched`, the scale is that of ONNX Runtime's quantiser. Unless `offset`, the zero point is the
// middle code. A block that is not finite gets a scale that is not.
ORTGDN_EXPORT void OrtgdnChooseGrids(const float* weights, int64_t count, int size, int bits,
                                     int searched, int offset, float* scales,
                                     uint8_t* zero_points) {
  const float middle = static_cast<float>(1 << (bits - 1)), top = 2 * middle - 1;
  for (int64_t block = 0; block < count; ++block) {
    const float* x = weights + block * size;
    Floats lows{}, highs{}, taint{};
    for (int i = 0; i < size; i += kLanes) {
      const Floats v = Load(x + i);
      lows = Min(lows, v), highs = Max(highs, v), taint += v * Splat(0);
    }
    const float low = std::min({lows[0], lows[1], lows[2], lows[3]});
    const float high = std::max({highs[0], highs[1], highs[2], highs[3]});
    const float extreme = high > -low ? high : low;

    Search best(x, size, top);
    if (!searched) {
      best.scale = extreme / -middle, best.zero_point = middle;
    } else if (!offset) {
      for (const float more : kSymmetricStretches) best.Try(extreme / -(middle + more), middle);
    } else {
      for (const float more : kOffsetStretches) {
        // The two whole zero points that most nearly centre the grid on the block.
        const float start = (high - low) / (top + more);
        const float centred = (top - (high + low) * Inverse(start)) / 2;
        const float below = centred > 0 ? static_cast<int>(std::min(centred, top - 1)) : 0;
        best.Try(start, below);
        best.Try(start, below + 1);
      }
    }
    scales[block] = std::isnan(Sum(taint)) ? NAN : best.scale;
    zero_points[block] = static_cast<uint8_t>(best.zero_point);
  }
}

// The nearest code of each weight on its block's grid, one to a byte.
ORTGDN_EXPORT void OrtgdnRoundToGrids(const float* weights, int64_t count, int size, int bits,
                                      const float* scales, const uint8_t* zero_points,
                                      uint8_t* __restrict codes) {
  const float top = static_cast<float>((1 << bits) - 1);
  for (int64_t block = 0; block < count; ++block, weights += size, codes += size) {
    const float inverse = Inverse(scales[block]), zero = zero_points[block];
    for (int i = 0; i < size; ++i) {
      const float code = weights[i] * inverse + zero + 0.5f;
      const float positive = code > 0 ? code : 0;  // and not NaN
      codes[i] = static_cast<uint8_t>(static_cast<int>(positive < top ? positive : top));
    }
  }
}
