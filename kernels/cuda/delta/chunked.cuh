// What the two halves of the chunked prefill pass between them.
//
// Take one head and a chunk of 64 tokens. Let c be the running sum of its log decays, G[t,s] =
// exp(c[t] - c[s]) for t >= s, B = diag(beta), and S the [value, key] state before it. Then
//
//   T = (I + B strict_lower(K K^T))^-1 B
//   M = G * (lower(Q K^T) T)                  how token s's residual shows in token t's output
//   W = diag(exp(c[63] - c)) T^T K            how it shows in the state
//
// do not depend on S, so many chunks' Records are built at once. The scan is what remains:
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

#include "cuda/common/tile.cuh"
#include "cuda/common/window.cuh"
#include "cuda/delta/routes.h"

namespace ortgdn::cuda {

static_assert(kChunk == TokenTile::kTokens && kHeadSize == TokenTile::kChannels);
inline constexpr int kSubChunks = kChunk / 16;

struct alignas(16) Scales {
  // exp(c) times the inverse norm: the scan reads keys and queries as they came.
  float key[16], query[16];
  float state;  // exp(c[63])

  // A token's place above. The four that one lane scales lie together.
  static ORTGDN_DEVICE unsigned Place(unsigned t) { return (t & 1) | (t & 6) << 1 | (t & 8) >> 2; }
};

// The part of a Record that belongs to 16 tokens.
struct alignas(128) SubChunk {
  // Their rows of M^T. Sub-chunk j's first j squares are zero, and never written.
  Square m[kSubChunks];
  Square w[kHeadSize / 16];
  Scales scales;
};

// One head's chunk.
using Record = SubChunk[kSubChunks];

// One window's work.
struct Pass {
  Window window;
  Share share;
  bool opening;     // its first kernel must wait for the one before
  Record* records;  // [cell][value head]; Hopper's kernel keeps them in shared memory
  // The mixer's convolved q, k and v, as [cell * 64 + token][channel].
  void* activations;
  // Float states that outlive a window, as [request in the window][value head] in the order of the
  // scan's registers. A ragged batch has only one.
  const float* carry_in;
  float* carry_out;
};

// `gently` takes longer, and holds up the scan beside it less.
void Activate(const Recurrence& p, const Pass& pass, bool gently, const Queue& queue);
void PrepareSm80(const Recurrence& p, const Pass& pass, const Queue& queue);
void ScanSm80(const Recurrence& p, const Pass& pass, const Queue& queue);
void PrepareAndScanSm90(const Recurrence& p, const Pass& pass, const Queue& queue);
// Whether it gives each of so many jobs two scanning blocks.
bool SplitsHeadsSm90(int64_t jobs);

}  // namespace ortgdn::cuda
