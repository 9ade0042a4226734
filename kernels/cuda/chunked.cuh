// What the two kernels of the chunked prefill pass between them.
//
// Take one head and a chunk of 64 tokens. Let c be the running sum of its log decays, G[t,s] =
// exp(c[t] - c[s]) for t >= s, B = diag(beta), and S the [value, key] state before it. Then
//
//   T = (I + B strict_lower(K K^T))^-1 B
//   M = G * (lower(Q K^T) T)                  how token s's residual shows in token t's output
//   W = diag(exp(c[63] - c)) T^T K            how it shows in the state
//
// do not depend on S, so Prepare finds them for all chunks at once. The scan is what remains:
//
//   R   = V^T - S K^T diag(exp(c))
//   O^T = S Q^T diag(exp(c)) + R M^T
//   S   = exp(c[63]) S + R W
//
// The plain op's scale is folded into M and exp(c); the mixer's norm applies it in float.
//
// The usual form rounds U = R T^T to 16 bits. With similar keys its columns nearly cancel, and the
// rounding grows eightfold. Here that cancellation happens inside M and W, at twice the precision.
#pragma once

#include "cuda/routes.h"
#include "cuda/window.cuh"

namespace ortgdn::cuda {

// An 8 x 8 block of 16-bit elements, row by row: lane i of a warp holds word i in an accumulator.
struct alignas(16) Core {
  uint32_t words[32];
};

struct alignas(16) Scales {
  // exp(c), times the inverse norm where the scan reads keys and queries as they came.
  float key[kChunk], query[kChunk];
  float state;  // exp(c[63])

  // A token's place above. The four of every 16 that one lane scales lie together.
  static ORTGDN_DEVICE unsigned Place(unsigned t) {
    return (t & ~14u) | (t & 6) << 1 | (t & 8) >> 2;
  }
};

// One head's chunk, as it lies in scratch and in shared memory.
struct alignas(128) Record {
  Core w[kChunk / 8][kHeadSize / 8];  // [s][key]
  Core m[kChunk / 8][kChunk / 8];     // [s][t]
  Scales scales;
};

// One window's work.
struct Pass {
  Window window;
  Share share;
  bool opening;     // the first of a call
  Record* records;  // [cell][value head]
  // The mixer's convolved and normalised q, k and v, as [cell * 64 + token][channel].
  void* activations;
  // Float states that outlive a window, as [request in the window][value head] in the order of the
  // scan's registers. A ragged batch has only one.
  const float* carry_in;
  float* carry_out;
};

void Prepare(const Recurrence& p, const Pass& pass, const Queue& queue);
void ScanSm80(const Recurrence& p, const Pass& pass, const Queue& queue);
void ScanSm90(const Recurrence& p, const Pass& pass, const Queue& queue);

}  // namespace ortgdn::cuda
