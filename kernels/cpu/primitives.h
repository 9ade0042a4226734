// The vector arithmetic under the kernels. simd/ implements it once for all instruction sets.
#pragma once

#include "cpu/matrix.h"

namespace ortgdn::cpu {

// The most tokens that the recurrence handles in one pass over the state.
inline constexpr int kChunk = 12;

struct Filter {
  const float* taps;  // [width + 1, stride]: the bias follows the last tap
  int64_t stride;
  int width, dilation;
  bool silu;
};

struct GatedNorm {
  const float* weight;
  int size;
  float epsilon;
  bool sigmoid;
};

// A chunk's keys and queries. Row 2t is token t's key, and row 2t + 1 its query. Rows are padded
// with zeros to whole cache lines, and there is room for an even number of tokens.
struct Probes {
  float* rows;
  int64_t stride;
  int tokens, size;
};

// For s <= t, entry [t][s] is k[t] . k[s], and entry [t][kChunk + s] is q[t] . k[s].
using Gram = float[kChunk][2 * kChunk];

// With S the state before the chunk, one value head's deltas and outputs are
//   u[t] = beta[t] * (v[t] - carried[t] * S k[t] - sum_{s < t} mix[t][s] * u[s])
//   o[t] = scale * (carried[t] * S q[t] + sum_{s <= t} mix[t][kChunk + s] * u[s])
struct ChunkWeights {
  Gram mix;  // the Gram matrices times the decay after token s through token t
  float beta[kChunk];
  float carried[kChunk];    // the decay from before the chunk through token t
  float remaining[kChunk];  // the decay after token t through the chunk's end
  float scale;
  bool retrieve;  // else u[t] = v[t]
};

// What a state panel reads and writes for each token of a chunk.
struct TokenRows {
  const float* values;
  float* outputs;
  int64_t stride;  // of those two
  float* deltas;   // a panel, for u
};

// Memory that is needed soon. Compute-bound loops fetch it a piece at a time.
struct Lookahead {
  static constexpr int kPieceBytes = 512;
  const char* const* next = nullptr;
  const char* const* end = nullptr;
};

// A panel is an aligned float matrix whose rows are `panel_width` long.
struct Primitives {
  const char* name;
  int panel_width;

  void (*copy)(Source from, Target to, int64_t rows, int64_t columns);
  // `from` is [rows, columns].
  void (*transpose)(Source from, Target to, int64_t rows, int64_t columns);

  // Output row t is the filter applied to the input rows from t on.
  void (*convolve)(const Filter& filter, Source x, Target y, int64_t rows, int channels);
  void (*gated_norm)(const GatedNorm& norm, Source x, Source gate, Target y, int64_t rows,
                     int64_t heads);

  // Divides each row by max(sqrt(sum(x^2) + epsilon), min_norm).
  void (*normalize)(const Probes& probes, float epsilon, float min_norm);
  void (*gram)(const Probes& probes, Gram& gram);
  // Takes a panel of a state, with a row for each key element, through a chunk.
  void (*advance)(float* state, const Probes& probes, const ChunkWeights& weights,
                  const TokenRows& rows, Lookahead& lookahead);
  // state[r] = decay * state[r] + sum_t factors[t][r] * terms[t], for panels `state` and `terms`.
  void (*rank_update)(float* state, int rows, float decay, const float* factors,
                      int64_t factor_stride, const float* terms, int count, Lookahead& lookahead);
};

// The widest that this machine runs, or those that ORTGDN_CPU_PATH names.
const Primitives& Simd();

}  // namespace ortgdn::cpu
