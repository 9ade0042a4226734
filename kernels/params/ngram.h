// What the kernels of the n-gram block are given.
#pragma once

#include <cmath>

#include "params.h"

namespace ortgdn {

inline constexpr int kMaxNGram = 8;

// A state that is each request's last rows, oldest first.
struct History {
  DType type;
  int length, channels;
  const void* past;  // [state_rows, length, channels]
  void* present;
  int capacity;
  void* update;  // [requests, capacity, channels], or null

  ORTGDN_ANYWHERE int64_t At(int64_t slot, int64_t row) const {
    return (slot * length + row) * channels;
  }
  ORTGDN_ANYWHERE int64_t UpdateAt(int64_t request, int64_t row) const {
    return (request * capacity + row) * channels;
  }
};

// The request that owns a token row, and the token's place in it: -1 for padding.
struct Place {
  Request request;
  int index;

  ORTGDN_ANYWHERE Place(const Batch& batch, int64_t token) {
    int64_t low = batch.offsets ? 0 : token / batch.uniform_rows;
    for (int64_t high = batch.offsets ? batch.requests : 0; high - low > 1;) {
      const int64_t middle = (low + high) / 2;
      (batch.offsets[middle] <= token ? low : high) = middle;
    }
    request = batch[low];
    const int64_t at = token - request.start;
    index = 0 <= at && at < request.length ? static_cast<int>(at) : -1;
  }
};

// In host memory on every provider.
struct HostTable {
  int64_t rows;
  const char *data, *scales;  // the second may be null
  int row_bytes, scale_bytes;
};

struct NGramEmbeddingParams {
  Batch batch;
  int order, heads;
  int64_t eos;
  const int64_t *ids, *multipliers, *vocab_sizes, *head_offsets;
  History history;  // of each id less `eos`, as float

  HostTable table;
  int row_size;
  DType table_type;       // without a codebook
  const float* codebook;  // [256, per_code], or null
  int per_code;
  DType scale_type;
  int block;      // the values that share a scale
  float* output;  // [tokens, heads, row_size]

  // The row of a real token's head, or -1 if that is not in the table.
  ORTGDN_ANYWHERE int64_t Row(const Place& place, int head) const {
    const int tokens = 2 + head / (heads / (order - 1));
    uint64_t hash = 0;
    bool ended = false;
    for (int back = 0; back < tokens; ++back) {
      const int at = place.index - back;
      int64_t id = eos;
      if (!ended && at >= 0) {
        id = ids[place.request.start + at];
      } else if (!ended) {
        const auto* past = static_cast<const float*>(history.past);
        const float offset = past[history.At(place.request.slot, history.length + at)];
        if (-0x1p24f <= offset && offset <= 0x1p24f) id += static_cast<int64_t>(offset);
      }
      ended = back > 0 && id == eos;
      hash ^= static_cast<uint64_t>(id) * static_cast<uint64_t>(multipliers[back]);
    }
    const int64_t size = vocab_sizes[head], offset = head_offsets[head];
    if (size < 1 || offset < 0) return -1;
    int64_t rest = static_cast<int64_t>(hash) % size;
    if (rest < 0) rest += size;
    return rest < table.rows - offset ? rest + offset : -1;
  }

  ORTGDN_ANYWHERE float Remembered(int64_t token) const {
    return static_cast<float>(static_cast<int64_t>(static_cast<uint64_t>(ids[token]) - eos));
  }
};

struct NGramMixerParams {
  DType type;
  Batch batch;
  int streams, hidden, taps, dilation;
  float epsilon;
  const void *input, *key, *value;
  const void *key_gain, *query_gain, *conv_gain, *conv_weight;
  void* output;
  History history;  // of the conv's inputs
};

// One stream of one token is gated by `gate`, and its conv input is `normed * value * conv_gain`.
struct StreamFactors {
  float gate, normed;

  // `dot` has both gains in it, and the others are sums of squares.
  static ORTGDN_ANYWHERE StreamFactors Of(const NGramMixerParams& p, float dot, float key,
                                          float query, float value) {
    const float size = static_cast<float>(p.hidden);
    const float score =
        dot / sqrtf(key / size + p.epsilon) / sqrtf(query / size + p.epsilon) / sqrtf(size);
    const float root = sqrtf(fmaxf(fabsf(score), 1e-6f));
    const float gate = 1 / (1 + expf(score > 0 ? -root : score < 0 ? root : score));
    return {gate, gate / sqrtf(gate * gate * value / size + p.epsilon)};
  }
};

struct HistoryCommitParams {
  Batch batch;  // only requests, slots and state_rows
  const int32_t* accepted;
  History history;
};

namespace cpu {
void Run(const NGramEmbeddingParams& params, const Pool& pool);
void Run(const NGramMixerParams& params, const Pool& pool);
void Run(const HistoryCommitParams& params, const Pool& pool);
}  // namespace cpu

namespace cuda {
void Run(const NGramEmbeddingParams& params, const Queue& queue);
void Run(const NGramMixerParams& params, const Queue& queue);
void Run(const HistoryCommitParams& params, const Queue& queue);
}  // namespace cuda

}  // namespace ortgdn
