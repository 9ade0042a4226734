// The recurrence over one chunk, as small matrix products.
//
// A state panel holds one row for each key element and one column for each value element. Every
// product then multiplies a broadcast scalar by a panel row, and needs no sum across lanes.
#pragma once

#include "cpu/primitives.h"
#include "cpu/simd/vector.h"

namespace ortgdn::cpu::ORTGDN_PATH {

// A block of kBlockRows panel rows fills three quarters of the registers.
inline constexpr int kBlockRows = 6, kStrip = kRegisters / 8, kPanel = kStrip * kLanes;

#define ORTGDN_EACH(index, count) ORTGDN_UNROLL for (int index = 0; index < (count); ++index)

ORTGDN_INLINE void FetchPiece(Lookahead& lookahead) {
  if (lookahead.next == lookahead.end) return;
  const char* piece = *lookahead.next++;
  ORTGDN_EACH(line, Lookahead::kPieceBytes / 64) __builtin_prefetch(piece + 64 * line, 0, 2);
}

// Calls body(height, first row) over blocks of rows, with the height a compile-time constant.
template <int kHeight = kBlockRows, typename Body>
ORTGDN_INLINE void ForEachBlock(int rows, Body body, int64_t first = 0) {
  for (; first + kHeight <= rows; first += kHeight) {
    body(std::integral_constant<int, kHeight>(), first);
  }
  if constexpr (kHeight > 1) ForEachBlock<(kHeight > 2 ? kHeight - 2 : 1)>(rows, body, first);
}

// sums[r] += sum_i factors[r * row_step + i * term_step] * terms[i]
template <int kHeight>
ORTGDN_INLINE void Accumulate(Vec (&sums)[kHeight][kStrip], const float* factors, int64_t row_step,
                              int64_t term_step, const float* terms, int count) {
  for (int i = 0; i < count; ++i, factors += term_step, terms += kPanel) {
    Vec term[kStrip];
    ORTGDN_EACH(j, kStrip) term[j] = Load(terms + j * kLanes);
    ORTGDN_EACH(r, kHeight) {
      ORTGDN_EACH(j, kStrip) sums[r][j] += factors[r * row_step] * term[j];
    }
  }
}

template <int kHeight>
ORTGDN_INLINE void LoadBlock(Vec (&block)[kHeight][kStrip], const float* panel, float factor) {
  ORTGDN_EACH(r, kHeight) {
    ORTGDN_EACH(j, kStrip) block[r][j] = factor * Load(panel + r * kPanel + j * kLanes);
  }
}

template <int kHeight>
ORTGDN_INLINE void StoreBlock(float* panel, const Vec (&block)[kHeight][kStrip]) {
  ORTGDN_EACH(r, kHeight) {
    ORTGDN_EACH(j, kStrip) Store(panel + r * kPanel + j * kLanes, block[r][j]);
  }
}

inline void ComputeGram(const Probes& probes, Gram& gram) {
  const int64_t stride = probes.stride;
  for (int t = 0; t < probes.tokens; ++t) {
    const float *key = probes.rows + 2 * t * stride, *query = key + stride;
    for (int s = 0; s <= t; s += 2) {
      const float *first = probes.rows + 2 * s * stride, *second = first + 2 * stride;
      Vec sums[4] = {};
      for (int i = 0; i < probes.size; i += kLanes) {
        sums[0] += Load(key + i) * Load(first + i);
        sums[1] += Load(key + i) * Load(second + i);
        sums[2] += Load(query + i) * Load(first + i);
        sums[3] += Load(query + i) * Load(second + i);
      }
      const Vec dots = Sums(sums[0], sums[1], sums[2], sums[3]);
      ORTGDN_EACH(i, 4) gram[t][i / 2 * kChunk + s + i % 2] = dots[i];
    }
  }
}

inline void RankUpdate(float* state, int rows, float decay, const float* factors,
                       int64_t factor_stride, const float* terms, int count, Lookahead& lookahead) {
  ForEachBlock(rows, [=, &lookahead](auto height, int64_t first) {
    FetchPiece(lookahead);
    Vec block[decltype(height)::value][kStrip];
    LoadBlock(block, state + first * kPanel, decay);
    Accumulate(block, factors + first, 1, factor_stride, terms, count);
    StoreBlock(state + first * kPanel, block);
  });
}

// Writes S k[t] and S q[t] to the panel `reads`, in the order of the probes.
inline void ReadState(const float* state, const Probes probes, float* reads, Lookahead& lookahead) {
  ForEachBlock(2 * probes.tokens, [=, &lookahead](auto height, int64_t first) {
    FetchPiece(lookahead);
    Vec block[decltype(height)::value][kStrip] = {};
    Accumulate(block, probes.rows + first * probes.stride, probes.stride, 1, state, probes.size);
    StoreBlock(reads + first * kPanel, block);
  });
}

inline void Advance(float* state, const Probes& probes, const ChunkWeights& weights,
                    const TokenRows& rows, Lookahead& lookahead) {
  const auto [values, outputs, stride, deltas] = rows;
  alignas(Vec) float reads[2 * kChunk * kPanel], terms[kChunk * kPanel];
  ReadState(state, probes, reads, lookahead);

  // Forward substitution: it stays accurate where an explicit inverse would not.
  for (int t = 0; t < probes.tokens; ++t) {
    Vec sums[2][kStrip];
    LoadBlock(sums, reads + 2 * t * kPanel, weights.carried[t]);
    Accumulate(sums, weights.mix[t], kChunk, 1, deltas, t);
    ORTGDN_EACH(j, kStrip) {
      const Vec v = Load(values + t * stride + j * kLanes);
      const Vec u = weights.retrieve ? weights.beta[t] * (v - sums[0][j]) : v;
      Store(deltas + t * kPanel + j * kLanes, u);
      Store(terms + t * kPanel + j * kLanes, weights.remaining[t] * u);
      Store(outputs + t * stride + j * kLanes,
            weights.scale * (sums[1][j] + weights.mix[t][kChunk + t] * u));
    }
  }
  RankUpdate(state, probes.size, weights.carried[probes.tokens - 1], probes.rows, 2 * probes.stride,
             terms, probes.tokens, lookahead);
}

}  // namespace ortgdn::cpu::ORTGDN_PATH
