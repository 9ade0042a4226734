#include "cpu/attention_heads.h"

#include <algorithm>

namespace ortgdn::cpu {

Rotation::Rotation(const AttentionParams& p, const Context& context, int t) : p_(p) {
  const Rotary& r = p.rotary;
  const int64_t token = context.start + t;
  const int time = r.ids ? r.Id(token, 0) : context.past + t;
  LookUp(time, cos_, sin_);
  for (int axis = 1; r.ids && axis < r.kAxes; ++axis) {
    if (r.Id(token, axis) == time) continue;
    Head cos, sin;
    LookUp(r.Id(token, axis), cos, sin);
    for (int c = 0; c < r.pairs; ++c) {
      if (r.Axis(c) == axis) cos_.x[c] = cos.x[c], sin_.x[c] = sin.x[c];
    }
  }
}

Rotation::Rotation(const AttentionParams& p, Source angles) : p_(p) {
  Simd().copy(angles, cos_.View(), 1, p.rotary.pairs);
  Simd().copy(angles.At(0, p.rotary.pairs), sin_.View(), 1, p.rotary.pairs);
}

void Rotation::Store(Target angles) {
  Simd().copy(cos_.View(), angles, 1, p_.rotary.pairs);
  Simd().copy(sin_.View(), angles.At(0, p_.rotary.pairs), 1, p_.rotary.pairs);
}

Head Rotation::Apply(Source head, const float* gain) const {
  Head result = Normalised(head, p_.size, {gain, DType::kFloat32, p_.epsilon});
  float* x = result.x;
  for (int c = 0, pairs = p_.rotary.pairs; c < pairs; ++c) {
    const float a = x[c], b = x[c + pairs];
    x[c] = a * cos_.x[c] - b * sin_.x[c], x[c + pairs] = b * cos_.x[c] + a * sin_.x[c];
  }
  return result;
}

void Rotation::LookUp(int position, Head& cos, Head& sin) const {
  const Rotary& r = p_.rotary;
  Simd().copy(Source{r.cos, r.type, r.pairs}.At(position, 0), cos.View(), 1, r.pairs);
  Simd().copy(Source{r.sin, r.type, r.pairs}.At(position, 0), sin.View(), 1, r.pairs);
}

void FillHead(const AttentionParams& p, const void* old, void* fresh, int64_t n) {
  const int64_t row = p.size * SizeOf(p.cache_type);
  const char* from = static_cast<const char*>(old) + n * p.old_block_size * row;
  char* to = static_cast<char*>(fresh) + n * p.block_size * row;
  std::fill(std::copy_n(from, p[n / p.kv_heads].past * row, to), to + p.block_size * row, 0);
}

}  // namespace ortgdn::cpu
