// The recurrence over one chunk, as small matrix products: read the state with every key and query,
// solve for the deltas, and add their outer products with the keys to the state.
#pragma once

#include "cpu/primitives.h"
#include "cpu/simd/vector.h"

namespace ortgdn::cpu::ORTGDN_PATH {

// A block of kBlockRows rows of kStrip vectors fills three quarters of the registers.
inline constexpr int kBlockRows = 6, kStrip = kRegisters / 8, kStateTileWidth = kStrip * kLanes;

// Calls body(height, first row) over blocks of rows, with the height a compile-time constant.
template <int kHeight, typename Body>
ORTGDN_INLINE void ForEachBlock(int rows, Body body, int64_t first = 0) {
  for (; first + kHeight <= rows; first += kHeight) {
    body(std::integral_constant<int, kHeight>(), first);
  }
  if constexpr (kHeight > 1) ForEachBlock<(kHeight > 2 ? kHeight - 2 : 1)>(rows, body, first);
}

// sums[r] += sum_i factors[r * row_step + i * term_step] * terms[i]
template <int kHeight, int kWidth>
ORTGDN_INLINE void Accumulate(Vec (&sums)[kHeight][kWidth], const float* factors, int64_t row_step,
                              int64_t term_step, Floats terms, int count) {
  for (int i = 0; i < count; ++i, factors += term_step, terms.data += terms.stride) {
    Vec term[kWidth];
    ORTGDN_EACH(j, kWidth) term[j] = Load(terms.data + j * kLanes);
    ORTGDN_EACH(r, kHeight) {
      ORTGDN_EACH(j, kWidth) sums[r][j] += factors[r * row_step] * term[j];
    }
  }
}

template <int kHeight, int kWidth>
ORTGDN_INLINE void LoadBlock(Vec (&block)[kHeight][kWidth], const float* from, int64_t stride,
                             float factor) {
  ORTGDN_EACH(r, kHeight) {
    ORTGDN_EACH(j, kWidth) block[r][j] = factor * Load(from + r * stride + j * kLanes);
  }
}

template <int kHeight, int kWidth>
ORTGDN_INLINE void StoreBlock(float* to, int64_t stride, const Vec (&block)[kHeight][kWidth]) {
  ORTGDN_EACH(r, kHeight) {
    ORTGDN_EACH(j, kWidth) Store(to + r * stride + j * kLanes, block[r][j]);
  }
}

// Adds up the blocks of four lanes in each vector, and writes the four totals to a row of `out`.
template <int kBlock = 4, int kCount>
ORTGDN_INLINE void StoreQuadSums(const Vec (&quads)[kCount], float* out, int64_t out_stride) {
  if constexpr (kBlock < kLanes && kCount > 1) {
    Vec folded[kCount / 2];
    ORTGDN_EACH(i, kCount / 2) folded[i] = Fold<kBlock>(quads[2 * i], quads[2 * i + 1]);
    StoreQuadSums<2 * kBlock>(folded, out, out_stride);
  } else {
    ORTGDN_EACH(i, kCount) {
      const Vec sums = SumBlocks<kBlock>(quads[i]);
      ORTGDN_EACH(j, kBlock / 4) {
        using Quad = float __attribute__((vector_size(16)));
        Store(out + (i * kBlock / 4 + j) * out_stride,
              Quad{sums[4 * j], sums[4 * j + 1], sums[4 * j + 2], sums[4 * j + 3]});
      }
    }
  }
}

// Writes out[i][j] = a[i] . b[j] for rows of `size` floats, zero-padded to whole vectors.
template <int kHeight>
ORTGDN_INLINE void DotWithFour(Floats a, Floats b, int size, float* out, int64_t out_stride) {
  Vec sums[kHeight][4] = {};
  for (int k = 0; k < size; k += kLanes) {
    Vec left[kHeight];
    ORTGDN_EACH(i, kHeight) left[i] = LoadOnce(a[i] + k);
    ORTGDN_EACH(j, 4) {
      const Vec right = LoadOnce(b[j] + k);
      ORTGDN_EACH(i, kHeight) sums[i][j] += left[i] * right;
    }
  }
  Vec quads[kHeight];
  ORTGDN_EACH(i, kHeight) {
    quads[i] = Fold<2>(Fold<1>(sums[i][0], sums[i][1]), Fold<1>(sums[i][2], sums[i][3]));
  }
  StoreQuadSums(quads, out, out_stride);
}

inline void ComputeGram(const Probes& probes, Gram& gram) {
  const int64_t stride = probes.stride;
  for (int t = 0; t < probes.tokens; ++t) {
    for (int s = 0; s <= t; s += 4) {
      DotWithFour<2>({probes.rows + 2 * t * stride, stride},
                     {probes.rows + 2 * s * stride, 2 * stride}, probes.size, &gram[t][s], kChunk);
    }
  }
}

template <int kHeight>
ORTGDN_INLINE void UpdateBlock(const State& state, int64_t at, const float& decay, Floats factors,
                               Floats terms, int count) {
  Vec block[kHeight][kStrip];
  LoadBlock(block, state.past + at, state.stride, decay);
  Accumulate(block, factors.data, 1, factors.stride, terms, count);
  StoreBlock(state.present + at, state.stride, block);
}

// `decay` stays in memory, since AVX2 has no register to spare for it.
inline void RankUpdate(const State state, int rows, const float& decay, Floats factors,
                       Floats terms, int count, Lookahead& lookahead) {
  ForEachBlock<kBlockRows>(rows, [=, &decay, &lookahead](auto height, int64_t first) {
    lookahead.Fetch();
    UpdateBlock<decltype(height)::value>(state, first * state.stride, decay,
                                         {factors.data + first, factors.stride}, terms, count);
  });
}

// Turns `reads`, which holds S k[t] and S q[t] in the order of the probes, into outputs and into
// `terms`, the deltas decayed to the chunk's end. Both have rows of kWidth vectors. Forward
// substitution stays accurate where an explicit inverse would not.
template <int kWidth>
ORTGDN_INLINE void Solve(const ChunkWeights& weights, const float* reads, int tokens,
                         const TokenRows rows, int64_t column, float* terms) {
  constexpr int kRow = kWidth * kLanes;
  alignas(Vec) float deltas[kChunk * kRow];
  for (int t = 0; t < tokens; ++t) {
    Vec sums[2][kWidth];
    LoadBlock(sums, reads + 2 * t * kRow, kRow, weights.carried[t]);
    Accumulate(sums, weights.mix[t], kChunk, 1, {deltas, kRow}, t);
    ORTGDN_EACH(j, kWidth) {
      const int64_t at = column + j * kLanes;
      const Vec v = Load(rows.values[t] + at);
      const Vec u = weights.retrieve ? weights.beta[t] * (v - sums[0][j]) : v;
      Store(deltas + t * kRow + j * kLanes, u);
      Store(terms + t * kRow + j * kLanes, weights.remaining[t] * u);
      Store(rows.outputs[t] + at, weights.scale * (sums[1][j] + weights.mix[t][kChunk + t] * u));
      if (rows.deltas.data) Store(rows.deltas[t] + at, u);
    }
  }
}

// With a row for each key element, every product multiplies a broadcast scalar by a row, and
// needs no sum across lanes.
inline void AdvanceKeyMajor(const State& state, const Probes& probes, const ChunkWeights& weights,
                            const TokenRows& rows, int64_t column, Lookahead& lookahead) {
  alignas(Vec) float reads[2 * kChunk * kStateTileWidth], terms[kChunk * kStateTileWidth];
  ForEachBlock<kBlockRows>(2 * probes.tokens, [&](auto height, int64_t first) {
    lookahead.Fetch();
    Vec block[decltype(height)::value][kStrip] = {};
    Accumulate(block, probes.rows + first * probes.stride, probes.stride, 1,
               {state.past, state.stride}, probes.size);
    StoreBlock(reads + first * kStateTileWidth, kStateTileWidth, block);
  });
  Solve<kStrip>(weights, reads, probes.tokens, rows, column, terms);
  if (!state.present) return;
  RankUpdate(state, probes.size, weights.carried[probes.tokens - 1],
             {probes.rows, 2 * probes.stride}, {terms, kStateTileWidth}, probes.tokens, lookahead);
}

// Asks for the floats that lie some way after these. The states of neighbouring jobs follow each
// other, so the stream runs on into the next.
ORTGDN_INLINE void FetchAhead(const float* data, int64_t count) {
  constexpr int kAhead = 2048;
  for (int64_t i = 0; i < count; i += kCacheLine / sizeof(float)) {
    Prefetch<2>(data + i, kAhead * sizeof(float));
  }
}

// One token, two rows at a time, which keeps memory as busy as scaling the state would.
template <int kSize>
ORTGDN_INLINE void StepRows(const State state, int value_size, const Probes probes,
                            const ChunkWeights& weights, const TokenRows rows, int64_t column) {
  constexpr int kWidth = kSize / kLanes;
  const float decay = weights.carried[0], beta = weights.beta[0], scale = weights.scale;
  const float mix = weights.mix[0][kChunk];
  const bool retrieve = weights.retrieve;
  Vec key[1][kWidth];
  LoadBlock(key, probes.rows, 0, 1);
  for (int64_t row = 0; row < value_size; row += 2, column += 2) {
    Vec s[2][kWidth], sums[4] = {};
    FetchAhead(state.past + row * kSize, 2 * kSize);
    LoadBlock(s, state.past + row * kSize, kSize, decay);
    ORTGDN_EACH(i, kWidth) {
      const Vec query = LoadOnce(probes.rows + probes.stride + i * kLanes);
      ORTGDN_EACH(r, 2) sums[r] += s[r][i] * key[0][i], sums[2 + r] += s[r][i] * query;
    }
    const Vec reads = SumBlocks<4>(Fold<2>(Fold<1>(sums[0], sums[1]), Fold<1>(sums[2], sums[3])));
    ORTGDN_EACH(r, 2) {
      const float v = rows.values[0][column + r], u = retrieve ? beta * (v - reads[r]) : v;
      rows.outputs[0][column + r] = scale * (reads[2 + r] + mix * u);
      if (rows.deltas.data) rows.deltas[0][column + r] = u;
      ORTGDN_EACH(i, kWidth) s[r][i] += u * key[0][i];
    }
    if (state.present) StoreBlock(state.present + row * kSize, kSize, s);
  }
}

// Finishes kLanes rows at a time, while they are in the first cache and the next are on their way.
inline void AdvanceValueMajor(const State state, int value_size, const Probes probes,
                              const ChunkWeights& weights, const TokenRows& rows, int64_t column) {
  constexpr int kUsualSize = 128;  // a row must have a fixed size to stay in registers
  if (probes.tokens == 1 && probes.size == kUsualSize) {
    return StepRows<kUsualSize>(state, value_size, probes, weights, rows, column);
  }
  alignas(Vec) float reads[2 * kChunk * kLanes], terms[kChunk * kLanes];
  for (int64_t first = 0; first < value_size; first += kLanes) {
    for (int row = 0; row < kLanes; row += 4) {
      const Floats four{state.past + (first + row) * state.stride, state.stride};
      FetchAhead(four.data, 4 * state.stride);
      ForEachBlock<kStrip>(2 * probes.tokens, [&](auto height, int64_t probe) {
        DotWithFour<decltype(height)::value>({probes.rows + probe * probes.stride, probes.stride},
                                             four, probes.size, reads + probe * kLanes + row,
                                             kLanes);
      });
    }
    Solve<1>(weights, reads, probes.tokens, rows, column + first, terms);
    for (int row = 0; state.present && row < kLanes; row += 4) {
      for (int key = 0; key < probes.size; key += kStateTileWidth) {
        UpdateBlock<4>(state, (first + row) * state.stride + key,
                       weights.carried[probes.tokens - 1], {terms + row, kLanes},
                       {probes.rows + key, 2 * probes.stride}, probes.tokens);
      }
    }
  }
}

}  // namespace ortgdn::cpu::ORTGDN_PATH
