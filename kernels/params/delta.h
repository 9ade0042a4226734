// What the kernels of the delta layer are given: its three stages, their fusion, and the commit.
#pragma once

#include "params.h"

namespace ortgdn {

// Which leading tokens of each request go into a state update.
struct Capture {
  int capacity = 0;
  const int32_t* counts = nullptr;  // [requests]; null for as many as fit

  ORTGDN_ANYWHERE int Clamp(int wanted, int length) const {
    const int most = length < capacity ? length : capacity;
    return wanted < 0 ? 0 : wanted < most ? wanted : most;
  }
  ORTGDN_ANYWHERE int Count(int64_t request, int length) const {
    return Clamp(counts ? counts[request] : capacity, length);
  }
};

struct ConvParams {
  DType type;
  Batch batch;
  int channels, width, dilation;
  bool silu;
  // Input and output are [requests, channels, uniform_rows], with no offsets, lengths or slots.
  bool channels_first;
  Rows input;
  const void* weight;  // [channels, width]
  const void* bias;    // or null
  void* output;        // dense

  int state_length;  // at least (width - 1) * dilation
  // A state row is [state_length, channels], not [channels, state_length].
  bool state_channels_last;
  // When positive, `present` has this many leading slots. `past` already points at its last slot.
  int window;
  const void* past;  // or null for zeros
  void* present;     // or null

  Capture capture;
  void* update;  // [requests, capacity, channels], zero past the captured rows; or null
};

struct Heads {
  int key_heads, value_heads, key_size, value_size;

  ORTGDN_ANYWHERE int Group() const { return value_heads / key_heads; }
  ORTGDN_ANYWHERE int64_t KeyWidth() const { return int64_t{key_heads} * key_size; }
  ORTGDN_ANYWHERE int64_t ValueWidth() const { return int64_t{value_heads} * value_size; }
  ORTGDN_ANYWHERE int64_t StateOffset(int64_t slot, int head) const {
    return (slot * value_heads + head) * value_size * key_size;
  }
};

// Where the sections of one request's capsule start. Decays start at 0.
struct CapsuleLayout {
  int64_t decay_width, keys, deltas, size;

  ORTGDN_ANYWHERE CapsuleLayout(const Heads& heads, int capacity, bool per_key_decay)
      : decay_width(int64_t{heads.value_heads} * (per_key_decay ? heads.key_size : 1)),
        keys(capacity * decay_width),
        deltas(keys + capacity * heads.KeyWidth()),
        size(deltas + capacity * heads.ValueWidth()) {}
};

enum class GateActivation { kNone, kSoftplus, kSigmoid };

struct DeltaParams {
  DType type;
  Batch batch;
  Heads heads;
  Rows query, key, value;
  void* output;  // [tokens, value_heads, value_size]
  float scale;

  // q and k are divided by max(sqrt(sum(x^2) + qk_epsilon), qk_min_norm).
  bool normalize;
  float qk_epsilon, qk_min_norm;

  DType gate_type;  // float or `type`
  Rows decay;       // null data: no decay
  Rows beta;        // null data: no retrieval, u = v
  bool per_key_decay, per_key_bias, beta_sigmoid;
  GateActivation gate_activation;
  float gate_lower_bound;
  const float* a_log;
  const float* dt_bias;

  DType state_type;
  bool state_key_major;  // a head's state is [key_size, value_size]
  const void* past;      // or null for zeros
  void* present;         // or null

  Capture capture;
  float* update;  // [requests, CapsuleLayout::size], or null
};

struct NormParams {
  DType type;
  int64_t tokens, heads;
  int size;
  const void* input;  // [tokens, heads, size]
  Rows gate;
  const void* weight;
  void* output;  // as input
  float epsilon;
  bool sigmoid;  // else SiLU
};

// The three stages, with the tensors between them null: conv.output, delta.query, key, value and
// output, and norm.input. The conv is token-major with SiLU, dilation 1, no window and a
// [channels, state_length] state; the recurrence is the normalised gated delta rule with a scalar
// softplus decay, a sigmoid beta and gates of `type`.
struct MixerParams {
  ConvParams conv;
  DeltaParams delta;
  NormParams norm;
};

struct CommitLayer {
  const void* past_conv;  // [state_rows, channels, conv_length]
  void* conv;
  const void* past_recurrent;
  void* recurrent;
  const void* conv_update;
  const float* capsule;
};

struct CommitParams {
  Batch batch;  // only requests, slots and state_rows
  const int32_t* accepted;
  int capacity;
  Heads heads;
  int channels, conv_length;
  DType conv_type, state_type;
  bool state_key_major;
  const CommitLayer* layers;  // in host memory
  int layer_count;
};

namespace cpu {
void Run(const ConvParams& params, const Pool& pool);
void Run(const DeltaParams& params, const Pool& pool);
void Run(const NormParams& params, const Pool& pool);
void Run(const MixerParams& params, const Pool& pool);
void Run(const CommitParams& params, const Pool& pool);
}  // namespace cpu

namespace cuda {
void Run(const ConvParams& params, const Queue& queue);
void Run(const DeltaParams& params, const Queue& queue);
void Run(const NormParams& params, const Queue& queue);
void Run(const MixerParams& params, const Queue& queue);
void Run(const CommitParams& params, const Queue& queue);
}  // namespace cuda

}  // namespace ortgdn
