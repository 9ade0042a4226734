// A launch of the matrix-vector kernel (see gemv.cuh).
#pragma once

#include "cuda/entry.h"
#include "cuda/projection/matrix_task.h"

namespace ortgdn::cuda {

inline constexpr int kGemvTokens = 4;
inline constexpr int kGemvTeams = 4, kTeamWarps = 4, kGemvWarps = kGemvTeams * kTeamWarps;

// A strip is eight rows, and a step of it is two lines of each (see strip.cuh).
inline constexpr int kStripRows = 8, kStripPitch = 304, kStripBytes = kStripRows * kStripPitch;
inline constexpr int kStripSlots = 2;  // of a warp's ring
ORTGDN_ANYWHERE constexpr int StripColumns(int bits) { return 2 * LineColumns(bits); }

// The bytes of a token in shared memory: its activations, then two floats for each 32 of them.
ORTGDN_ANYWHERE constexpr int StagedBytes(int columns) { return 2 * columns + columns / 4 + 16; }

// Division by a small number that the host knows, of numbers whose product with it is below 2^31.
struct Divisor {
  int value;
  uint32_t inverse;

  static Divisor Of(int value) { return {value, (1u << 31) / value + 1}; }
  ORTGDN_ANYWHERE int Into(int x) const { return uint64_t{2u * x} * inverse >> 32; }
};

struct Gemv {
  DType type;
  int tokens, columns;
  const void* input;
  InputNorm norm;
  const void* residual;
  bool constant_weights;
  MatrixTasks tasks;  // a block's share is in rows of the output; the first blocks have one more

  // These are set by PlanGemv. Shared memory has the warps' rings, the tokens, the gain, the
  // tokens' squares and the warps' sums, in that order.
  struct Strips {
    int count, quarter;  // of a block, and a team's steps
    Divisor height, steps;
  } strips[kMaxMatrices];
  int blocks, slots;
  int tokens_at, gain_at, squares_at, sums_at, shared_bytes;
};

// Divides the rows evenly among the multiprocessors. False if the kernel cannot take the product.
bool PlanGemv(Gemv& g, const Queue& queue);
void RunGemv(const Gemv& g, const Queue& queue);

}  // namespace ortgdn::cuda
