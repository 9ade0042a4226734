// What the CPU and CUDA kernels are given. kernels/ort has validated every shape; strides count
// elements. A state and its successor are either the same buffer or disjoint.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define ORTGDN_ANYWHERE __host__ __device__ __forceinline__
#else
#define ORTGDN_ANYWHERE inline __attribute__((always_inline))
#endif

namespace ortgdn {

enum class DType { kFloat32, kFloat16, kBFloat16 };

ORTGDN_ANYWHERE int64_t SizeOf(DType type) { return type == DType::kFloat32 ? 4 : 2; }

inline constexpr int kMaxCapture = 8;

// A matrix with one row for each token.
struct Rows {
  const void* data = nullptr;
  int64_t stride = 0;
};

struct Request {
  int64_t start;  // first token row
  int rows;       // token rows that it owns; the outputs of those past `length` are zero
  int length;     // real tokens
  int64_t slot;   // its row in the states, or -1 (then length is 0) to touch none

  ORTGDN_ANYWHERE void Cut(int wanted) { length = wanted < 0 || wanted > length ? 0 : wanted; }
};

// How the token rows divide into requests. The arrays are in the provider's memory.
struct Batch {
  int64_t requests = 0;
  int64_t tokens = 0;
  int64_t uniform_rows = 0;          // rows of each request, without `offsets`
  const int32_t* offsets = nullptr;  // [requests + 1]
  const int32_t* lengths = nullptr;  // [requests]
  const int32_t* slots = nullptr;    // [requests]; with it, states are updated in place
  const int32_t* frozen = nullptr;   // [requests]; where not 0, no state is written
  int64_t state_rows = 0;
  int64_t longest = INT32_MAX;  // a bound on each request's rows, with `offsets`

  // What can be told without reading the arrays.
  ORTGDN_ANYWHERE int64_t MostRows() const {
    return !offsets ? uniform_rows : longest < tokens ? longest : tokens;
  }

  ORTGDN_ANYWHERE bool Frozen(int64_t i) const { return frozen && frozen[i]; }

  // Safe for any array contents: a GPU cannot report bad ones, so they give an empty request.
  ORTGDN_ANYWHERE Request operator[](int64_t i) const {
    Request r = Uncut(i);
    if (lengths) r.Cut(lengths[i]);
    return r;
  }

  // As if there were no `lengths`.
  ORTGDN_ANYWHERE Request Uncut(int64_t i) const {
    // The loads come first, so that none waits for another.
    const int begin = offsets ? offsets[i] : 0, end = offsets ? offsets[i + 1] : 0;
    const int slot = slots ? slots[i] : 0;
    Request r{i * uniform_rows, static_cast<int>(uniform_rows), 0, i};
    if (offsets) {
      const bool valid = 0 <= begin && begin <= end && end <= tokens && end - begin <= longest;
      r.start = valid ? begin : 0;
      r.rows = valid ? end - begin : 0;
    }
    if (slots) r.slot = slot < 0 || slot >= state_rows ? -1 : slot;
    r.length = r.slot < 0 ? 0 : r.rows;
    return r;
  }
};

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

}  // namespace ortgdn
