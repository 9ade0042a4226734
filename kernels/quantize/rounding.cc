// The exporter's rounding of weights to codes. It is here because Python's threads can share no
// more than a few cores on arithmetic this fine. ortgdn/export/quantize/rounding.py calls it.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "platform.h"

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

int32_t BitsOf(float x) {
  int32_t bits;
  std::memcpy(&bits, &x, sizeof bits);
  return bits;
}
float FloatOf(int32_t bits) {
  float x;
  std::memcpy(&x, &bits, sizeof x);
  return x;
}

// The nearest whole number of steps from a grid's zero point, within its codes from 0 to `top`.
Floats Steps(Floats exact, Floats zero, float top) {
  const Floats whole = Splat(0x1.8p23f);  // a sum this large has no fraction
  return (Min(Max(exact, -zero), Splat(top) - zero) + whole) - whole;
}

// A block's range, which takes in zero.
struct Range {
  float low = 0, high = 0;

  float Extreme() const { return high > -low ? high : low; }
  // The lower of the two whole zero points that most nearly centre a grid on it.
  float LowerZero(float scale, float top) const {
    const float centred = (top - (high + low) * Inverse(scale)) / 2;
    return centred > 0 ? static_cast<int>(std::min(centred, top - 1)) : 0;
  }
};

constexpr float kLargestFp8 = 448;

// Of a number in range. Ties go to the even code. With no branch, a loop of these is vectorised.
uint8_t NearestFp8(float x) {
  const int32_t size = BitsOf(x) & INT32_MAX;
  // Below 2^-6 a code counts units of 2^-9, as does the mantissa of 2^14.
  const int32_t subnormal = BitsOf(FloatOf(size) + 0x1p14f) - BitsOf(0x1p14f);
  const int32_t normal = (size - (120 << 23) + 0x7ffff + (size >> 20 & 1)) >> 20;
  const int32_t small = -(size < BitsOf(0x1p-6f));
  return static_cast<uint8_t>((subnormal & small) | (normal & ~small) | (BitsOf(x) >> 24 & 0x80));
}

// The best of the grids that one block has been rounded on.
class Search {
 public:
  Search(const float* x, int size, float top) : x_(x), size_(size), top_(top) {}

  // Rounds on a grid, and fits a scale to the result by least squares.
  void Try(float start, float zero) {
    const Floats inverse = Splat(Inverse(start));
    Floats overlap{}, squares{};
    for (int i = 0; i < size_; i += kLanes) {
      const Floats x = Load(x_ + i);
      const Floats steps = Steps(x * inverse, Splat(zero), top_);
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

constexpr int kGrids = 16, kLargestBlock = 128;

// The int4 grids that a compensated block is rounded on, side by side.
struct Grids {
  // A scale keeps `fraction_bits` bits after its first, as its stored type does.
  Grids(const float* x, int size, bool offset, int fraction_bits) {
    Range r;
    for (int i = 0; i < size; ++i) r = {std::min(r.low, x[i]), std::max(r.high, x[i])};
    const uint32_t last_bit = 1u << (23 - fraction_bits);
    for (int g = 0; g < kGrids; ++g) {
      if (offset) {
        scale[g] = (r.high - r.low) / (14.4f + 0.3f * static_cast<float>(g / 2));
        zero[g] = r.LowerZero(scale[g], 15) + g % 2;
      } else {
        scale[g] = r.Extreme() / -(7 + static_cast<float>(g) / 6);
        zero[g] = 8;
      }
      scale[g] = FloatOf((BitsOf(scale[g]) + last_bit / 2) & ~(last_bit - 1));
      inverse[g] = Inverse(scale[g]);
    }
  }

  float scale[kGrids], inverse[kGrids], zero[kGrids];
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
    const Range r{std::min({lows[0], lows[1], lows[2], lows[3]}),
                  std::max({highs[0], highs[1], highs[2], highs[3]})};

    Search best(x, size, top);
    if (!searched) {
      best.scale = r.Extreme() / -middle, best.zero_point = middle;
    } else if (!offset) {
      for (const float more : kSymmetricStretches) best.Try(r.Extreme() / -(middle + more), middle);
    } else {
      for (const float more : kOffsetStretches) {
        const float start = (r.high - r.low) / (top + more);
        const float below = r.LowerZero(start, top);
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

// Rounds `count` blocks of `size` weights, at most 128, to int4. Weight `j` is first moved by
// `feedback[j * size + i]` times the error of each weight `i` before it, and what it then loses to
// rounding costs `costs[j]` times its square. Each block gets the grid that costs it least.
ORTGDN_EXPORT void OrtgdnRoundCompensated(const float* weights, int64_t count, int size, int offset,
                                          int fraction_bits, const float* feedback,
                                          const float* costs, float* scales, uint8_t* zero_points,
                                          uint8_t* codes) {
  constexpr int kVectors = kGrids / kLanes;
  for (int64_t block = 0; block < count; ++block, weights += size, codes += size) {
    const Grids grids(weights, size, offset, fraction_bits);
    Floats errors[kLargestBlock][kVectors], steps[kLargestBlock][kVectors], total[kVectors] = {};
    for (int j = 0; j < size; ++j) {
      const Floats weight = Splat(weights[j]);
      Floats moved[kVectors] = {weight, weight, weight, weight};
      for (int i = 0; i < j; ++i) {
        const Floats factor = Splat(feedback[j * size + i]);
        for (int v = 0; v < kVectors; ++v) moved[v] += factor * errors[i][v];
      }
      for (int v = 0; v < kVectors; ++v) {
        const Floats zero = Load(grids.zero + v * kLanes);
        const Floats exact = moved[v] * Load(grids.inverse + v * kLanes);
        steps[j][v] = Steps(exact, zero, 15);
        const Floats rounded = steps[j][v] * Load(grids.scale + v * kLanes);
        errors[j][v] = weight - rounded;
        total[v] += Splat(costs[j]) * (moved[v] - rounded) * (moved[v] - rounded);
      }
    }
    float totals[kGrids];
    std::memcpy(totals, total, sizeof totals);
    const int best = static_cast<int>(std::min_element(totals, totals + kGrids) - totals);
    scales[block] = grids.scale[best];
    zero_points[block] = static_cast<uint8_t>(grids.zero[best]);
    for (int j = 0; j < size; ++j) {
      codes[j] = static_cast<uint8_t>(steps[j][best / kLanes][best % kLanes] + grids.zero[best]);
    }
  }
}

// Rounds weights [count, height, blocks, width] to FP8 (e4m3), with scales [count, blocks]. A scale
// is the least bfloat16 that keeps its weights in range, so that no kernel has to round it.
ORTGDN_EXPORT void OrtgdnRoundToFp8(const float* weights, int64_t count, int height, int blocks,
                                    int width, float* scales, uint8_t* __restrict codes) {
  const int64_t stride = int64_t{blocks} * width;
  for (int64_t tile = 0; tile < count * blocks; ++tile) {
    const int64_t first = tile / blocks * height * stride + tile % blocks * width;
    int32_t largest = BitsOf(0x1p-80f);  // compared as integers, a NaN wins
    for (int64_t row = 0, at = first; row < height; ++row, at += stride) {
      for (int i = 0; i < width; ++i)
        largest = std::max(largest, BitsOf(weights[at + i]) & INT32_MAX);
    }
    const float least = FloatOf(largest) / kLargestFp8;
    const float scale = std::isfinite(least) ? FloatOf((BitsOf(least) + 0xffff) & ~0xffff) : NAN;
    scales[tile] = scale;
    for (int64_t row = 0, at = first; row < height; ++row, at += stride) {
      for (int i = 0; i < width; ++i) codes[at + i] = NearestFp8(weights[at + i] / scale);
    }
  }
}
