// StateCommit. One launch covers every layer: their addresses travel as kernel parameters.
#include <algorithm>

#include "cuda/common/launch.cuh"
#include "cuda/common/threads.cuh"
#include "params/delta.h"

namespace ortgdn::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kRows = 8;         // of a head's state, for each thread
constexpr int kMostLayers = 72;  // what fits in 4 KiB of parameters

struct Layers {
  CommitLayer at[kMostLayers];
};

// A head's state as stored, whichever axis is the keys', and how blocks divide one request's work.
struct Plan {
  int rows, columns;
  int head_blocks, state_blocks, blocks;
};

template <DType T, int kWidth>
ORTGDN_DEVICE void Replay(const CommitParams& p, const Plan& plan, const CommitLayer& layer,
                          int request, int64_t slot, int count, int block) {
  const int head = block / plan.head_blocks;
  const int thread = block % plan.head_blocks * kThreads + threadIdx.x;
  const int across = plan.columns / kWidth;
  const int row = thread / across * kRows, column = thread % across * kWidth;
  if (row >= plan.rows || (count == 0 && layer.recurrent == layer.past_recurrent)) return;
  const int64_t at = p.heads.StateOffset(slot, head) + row * plan.columns + column;
  float s[kRows][kWidth] = {};
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (row + i < plan.rows) LoadSome<T>(layer.past_recurrent, at + i * plan.columns, s[i]);
  }

  const CapsuleLayout layout(p.heads, p.capacity, false);
  const float* capsule = layer.capsule + request * layout.size;
  const float* key = capsule + layout.keys + head / p.heads.Group() * p.heads.key_size;
  const float* delta = capsule + layout.deltas + head * p.heads.value_size;
  for (int t = 0; t < count; ++t, key += p.heads.KeyWidth(), delta += p.heads.ValueWidth()) {
    const float decay = capsule[t * layout.decay_width + head];
    const float* down = (p.state_key_major ? key : delta) + row;
    const float* along = (p.state_key_major ? delta : key) + column;
    float factors[kWidth];
#pragma unroll
    for (int c = 0; c < kWidth; ++c) factors[c] = along[c];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const float factor = row + i < plan.rows ? down[i] : 0;
#pragma unroll
      for (int c = 0; c < kWidth; ++c) s[i][c] = decay * s[i][c] + factor * factors[c];
    }
  }
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (row + i < plan.rows) StoreSome<T>(layer.recurrent, at + i * plan.columns, s[i]);
  }
}

// In place it is safe because positions move only toward the front.
ORTGDN_DEVICE void Shift(const CommitParams& p, const CommitLayer& layer, int request, int64_t slot,
                         int count, int block) {
  constexpr int kBatch = 4;
  const int channel = block * kThreads + threadIdx.x;
  if (channel >= p.channels || (count == 0 && layer.conv == layer.past_conv)) return;
  const int64_t state = (slot * p.channels + channel) * p.conv_length;
  const int64_t update = int64_t{request} * p.capacity * p.channels + channel;
  for (int first = 0; first < p.conv_length; first += kBatch) {
    uint32_t x[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int64_t from = min(first + i, p.conv_length - 1) + count, t = from - p.conv_length;
      x[i] = t < 0 ? LoadBits(layer.past_conv, p.conv_type, state + from)
                   : LoadBits(layer.conv_update, p.conv_type, update + t * p.channels);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i < p.conv_length) StoreBits(layer.conv, p.conv_type, state + first + i, x[i]);
    }
  }
}

template <DType T, int kWidth>
__global__ void __launch_bounds__(kThreads)
    CommitKernel(const __grid_constant__ CommitParams p, const __grid_constant__ Layers layers,
                 const Plan plan) {
  const int block = blockIdx.x % plan.blocks, outer = blockIdx.x / plan.blocks;
  const int requests = static_cast<int>(p.batch.requests), request = outer % requests;
  const CommitLayer& layer = layers.at[outer / requests];
  TakeTurn();
  const int64_t slot = p.batch[request].slot;
  const int accepted = p.accepted[request];
  const int count = accepted < 0 || accepted > p.capacity ? 0 : accepted;
  if (slot < 0) return;
  if (block < plan.state_blocks) {
    Replay<T, kWidth>(p, plan, layer, request, slot, count, block);
  } else {
    Shift(p, layer, request, slot, count, block - plan.state_blocks);
  }
}

}  // namespace

void Run(const CommitParams& p, const Queue& queue) {
  Plan plan;
  plan.rows = p.state_key_major ? p.heads.key_size : p.heads.value_size;
  plan.columns = p.state_key_major ? p.heads.value_size : p.heads.key_size;
  const int64_t quad = 4 * SizeOf(p.state_type);
  const bool wide = plan.columns % 4 == 0 &&
                    std::all_of(p.layers, p.layers + p.layer_count, [&](const CommitLayer& layer) {
                      return Aligned(layer.past_recurrent, quad) && Aligned(layer.recurrent, quad);
                    });
  plan.head_blocks = CeilDiv(CeilDiv(plan.rows, kRows) * plan.columns / (wide ? 4 : 1), kThreads);
  plan.state_blocks = plan.head_blocks * p.heads.value_heads;
  plan.blocks = plan.state_blocks + CeilDiv(p.channels, kThreads);
  for (int first = 0; first < p.layer_count; first += kMostLayers) {
    const int count = std::min(p.layer_count - first, kMostLayers);
    Layers layers{};
    std::copy_n(p.layers + first, count, layers.at);
    WithType(p.state_type, [&](auto type) {
      Launch(wide ? CommitKernel<type(), 4> : CommitKernel<type(), 1>,
             {count * p.batch.requests * plan.blocks, kThreads}, queue, p, layers, plan);
    });
  }
}

}  // namespace ortgdn::cuda
