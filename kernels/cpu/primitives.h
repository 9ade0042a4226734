// The vector arithmetic under the kernels. simd/ implements it once for all instruction sets.
#pragma once

#include "cpu/lookahead.h"
#include "cpu/matrix.h"
#include "params/delta.h"

namespace ortgdn::cpu {

// The most tokens that the recurrence handles in one pass over the state.
inline constexpr int kChunk = 12;

struct Filter {
  Floats taps;  // [width + 1, channels]: the bias follows the last tap
  int width, dilation;
  bool silu;
};

struct GatedNorm {
  const float* weight;
  int size;
  float epsilon;
  bool sigmoid;
};

struct GateForm {
  GateActivation activation;
  float lower_bound;
  const float *a_log, *dt_bias;  // an element for each decay
};

// A chunk's keys and queries. Row 2t is token t's key, and row 2t + 1 its query. Rows are padded
// with zeros to whole cache lines, and there is room for a multiple of four tokens.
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

// What the recurrence reads and writes: a row for each token, a column for each value element.
struct TokenRows {
  Floats values;
  FloatRows<float> outputs;
  FloatRows<float> deltas;  // null data when they are not wanted
};

// Part of one head's state, before and after a chunk. The two may be the same memory.
struct State {
  const float* past;
  float* present;  // or null to skip the update
  int64_t stride;
};

// The most positions that attention scores before it adds their values.
inline constexpr int kAttentionChunk = 64;

// A query's softmax so far: `total` is the sum of exp(score - highest).
struct SoftmaxWeight {
  float highest = -__FLT_MAX__, total = 0;
};

// Those of some queries, each with its values summed under the same weights.
struct Softmaxes {
  SoftmaxWeight* weights;
  FloatRows<float> sums;  // padded to whole cache lines
  int count;
};

struct Primitives {
  int state_tile_width;  // the columns of a state that are processed together

  void (*copy)(Source from, Target to, int64_t rows, int64_t columns);
  // `from` is [rows, columns].
  void (*transpose)(Source from, Target to, int64_t rows, int64_t columns);

  // Output token t is the filter applied to the input tokens from t on.
  void (*convolve)(const Filter& filter, Source x, Target y, int64_t tokens, int64_t channels);
  void (*convolve_channels_first)(const Filter& filter, Source x, Target y, int64_t channels,
                                  int64_t tokens);
  void (*gated_norm)(const GatedNorm& norm, Source x, Source gate, Target y, int64_t rows,
                     int64_t heads);
  // In place, turns raw decays into exp(g) and betas into their sigmoids.
  void (*activate_gates)(const GateForm& form, float* decays, int64_t decay_count, float* betas,
                         int64_t beta_count);

  // Divides each row by max(sqrt(sum(x^2) + epsilon), min_norm).
  void (*normalize)(const Probes& probes, float epsilon, float min_norm);
  void (*gram)(const Probes& probes, Gram& gram);
  // Takes a [key size, state_tile_width] state through a chunk. It owns the columns of `rows` from
  // `column` on.
  void (*advance_key_major)(const State& state, const Probes& probes, const ChunkWeights& weights,
                            const TokenRows& rows, int64_t column, Lookahead& lookahead);
  // The same for a dense [value_size, key size] state, both sizes multiples of state_tile_width. It
  // fetches the state ahead by itself.
  void (*advance_value_major)(State state, int value_size, Probes probes,
                              const ChunkWeights& weights, const TokenRows& rows, int64_t column);
  // present[r] = decay * past[r] + sum_t factors[t][r] * terms[t], over state_tile_width columns.
  void (*rank_update)(State state, int rows, const float& decay, Floats factors, Floats terms,
                      int count, Lookahead& lookahead);

  // Adds a chunk's [positions, size] values, given each query's scores, which it overwrites.
  void (*attend)(FloatRows<float> scores, float scale, Source values, int positions, int size,
                 Softmaxes softmaxes);
  // y = x * factor * sigmoid(gate)
  void (*gate)(const float* x, float factor, Source gate, Target y, int size);
  // The first highest, or -1 if there is a NaN or +inf, or nothing but -inf.
  int (*find_best)(Source logits, int count);
};

// The widest that this machine runs, or those that ORTGDN_CPU_PATH names.
const Primitives& Simd();

}  // namespace ortgdn::cpu
