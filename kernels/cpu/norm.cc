#include "cpu/norm.h"

#include "cpu/parallel.h"

namespace ortgdn::cpu {

Norm::Norm(const NormParams& params) : p_(params), weight_(1, params.size) {
  Simd().copy({p_.weight, p_.type, 0}, weight_.At(0), 1, p_.size);
}

void Norm::Apply(Source x, int64_t first_token, int64_t tokens, int64_t first_head,
                 int64_t heads) const {
  Simd().gated_norm({weight_.Row(0), p_.size, p_.epsilon, p_.sigmoid}, x,
                    Gate(first_token, first_head), Output(first_token, first_head), tokens, heads);
}

Source Norm::Gate(int64_t token, int64_t head) const {
  return View(p_.gate, p_.type).At(token, head * p_.size);
}

Target Norm::Output(int64_t token, int64_t head) const {
  return Target{p_.output, p_.type, p_.heads * p_.size}.At(token, head * p_.size);
}

void Run(const NormParams& p, const Pool& pool) {
  constexpr int64_t kTaskElements = 1 << 15;
  const Norm norm(p);
  const Source input{p.input, p.type, p.heads * p.size};
  const int64_t step = CeilDiv(kTaskElements, input.stride);
  ParallelFor(pool, CeilDiv(p.tokens, step), [&](int64_t i) {
    const int64_t first = i * step;
    norm.Apply(input.At(first, 0), first, std::min(step, p.tokens - first), 0, p.heads);
  });
}

}  // namespace ortgdn::cpu
