// The gated RMS norm, with its weight widened once for all tasks.
#pragma once

#include "cpu/primitives.h"
#include "cpu/scratch.h"

namespace ortgdn::cpu {

class Norm {
 public:
  explicit Norm(const NormParams& params);

  // Writes the op's output for a block of tokens and heads, whose input is `x`.
  void Apply(Source x, int64_t first_token, int64_t tokens, int64_t first_head,
             int64_t heads) const;
  Source Gate(int64_t token, int64_t head) const;
  Target Output(int64_t token, int64_t head) const;

 private:
  const NormParams& p_;
  Scratch weight_;
};

}  // namespace ortgdn::cpu
