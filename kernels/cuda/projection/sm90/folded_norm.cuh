// The RMS norm inside the product, for few tokens in bfloat16, whose range lets the division come
// last. Two warps multiply each stage of tokens by the gain, in place, and add up their squares.
#pragma once

#include "cuda/common/mma.cuh"
#include "cuda/projection/sm90/gemm.h"

namespace ortgdn::cuda {

// Of each line, lane i of a warp takes one piece of token i / 4 of each eight.
template <int kTokens>
class GainWarp {
 public:
  ORTGDN_DEVICE GainWarp(int warp, int tokens, DType gain_type)
      : piece_(Lane() % 4 * 2 + warp), tokens_(tokens), floats_(gain_type == DType::kFloat32) {}

  // The stage's gains follow its tokens.
  ORTGDN_DEVICE void Apply(char* stage) {
    const char* const gains = stage + kLines * kTokens * 128;
    uint4* const pieces = reinterpret_cast<uint4*>(stage) + Lane() / 4 * 8 + (piece_ ^ Lane() / 4);
    uint4 high[kLines], low[kLines] = {};
#pragma unroll
    for (int line = 0; line < kLines; ++line) {
      if (floats_) {
        const Split split =
            SplitGains(reinterpret_cast<const float4*>(gains) + 2 * (8 * line + piece_));
        high[line] = split.high, low[line] = split.low;
      } else {
        high[line] = reinterpret_cast<const uint4*>(gains)[8 * line + piece_];
      }
    }
#pragma unroll
    for (int octet = 0; octet < kTokens / 8; ++octet) {
      if (8 * octet >= tokens_) break;
      uint4 x[kLines];
#pragma unroll
      for (int line = 0; line < kLines; ++line) x[line] = pieces[(line * kTokens + 8 * octet) * 8];
#pragma unroll
      for (int line = 0; line < kLines; ++line) {
        const uint4 &v = x[line], &h = high[line], &l = low[line];
        pieces[(line * kTokens + 8 * octet) * 8] = {Scaled(v.x, h.x, l.x), Scaled(v.y, h.y, l.y),
                                                    Scaled(v.z, h.z, l.z), Scaled(v.w, h.w, l.w)};
      }
#pragma unroll
      for (const uint4& v : x) {
        for (const uint32_t word : {v.x, v.y, v.z, v.w}) {
          const float2 pair = Unpack<T>(word);
          squares_[octet][0] += pair.x * pair.x, squares_[octet][1] += pair.y * pair.y;
        }
      }
    }
  }

  // This warp's part of the squares of token Lane().
  ORTGDN_DEVICE float Squares() const {
    float own = 0;
#pragma unroll
    for (int octet = 0; octet < kTokens / 8; ++octet) {
      const float sum = LaneSum<4>(squares_[octet][0] + squares_[octet][1]);
      const float moved = __shfl_sync(kWholeWarp, sum, Lane() % 8 * 4);
      if (Lane() / 8 == octet) own = moved;
    }
    return own;
  }

 private:
  static constexpr DType T = DType::kBFloat16;
  static constexpr int kLines = StepLines(0);

  // A float gain is the sum of two.
  static ORTGDN_DEVICE Split SplitGains(const float4* gains) {
    const float4 a = gains[0], b = gains[1];
    const float x[8] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
    return Split::Of<T>(x);
  }

  static ORTGDN_DEVICE uint32_t Scaled(uint32_t x, uint32_t high, uint32_t low) {
    return MultiplyAdd<T>(x, high, Multiply<T>(x, low));
  }

  const int piece_, tokens_;
  const bool floats_;
  float squares_[kTokens / 8][2] = {};
};

}  // namespace ortgdn::cuda
