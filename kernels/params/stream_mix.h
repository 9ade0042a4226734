// What the stream mix's kernels are given.
#pragma once

#include "params/projection.h"

namespace ortgdn {

inline constexpr int kMaxStreams = 8;

// See schemas/stream_mix.toml. No output overlaps an input.
struct StreamMixParams : ProductOptions {
  DType type;       // of all but the matrices
  int tokens;       // at least 1
  int count, size;  // of the streams, and of each

  const void* streams;       // [tokens, count, size]
  const void* gain;          // [count, size]
  const void* block_output;  // [tokens, size], or null
  const void* block_gate;    // [tokens, count], with block_output
  WeightMatrix down, up;
  WeightMatrix inject;  // has no rows without post_gate

  void* output;       // [tokens, size]
  void* streams_out;  // [tokens, count, size]
  void* post_gate;    // [tokens, count], or null

  float epsilon, silu_alpha, reduction_scale, gate_div, gate_mul;

  ORTGDN_ANYWHERE int Width() const { return count * size; }

  // `to` = `from` times one of the matrices, for some rows of the type `as`.
  ProjectionParams Projection(const WeightMatrix& matrix, DType as, int rows, const void* from,
                              void* to) const {
    ProjectionParams p{};
    static_cast<ProductOptions&>(p) = *this;
    p.type = as, p.tokens = rows, p.columns = matrix.columns, p.input = from;
    p.count = 1, p.matrices[0] = matrix, p.outputs[0] = to;
    return p;
  }
};

namespace cpu {
void Run(const StreamMixParams& params, const Pool& pool);
}

namespace cuda {
void Run(const StreamMixParams& params, const Queue& queue);
}

}  // namespace ortgdn
