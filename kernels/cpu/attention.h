// What GatedAttention shares with its indexer.
#pragma once

#include "cpu/products.h"
#include "params/attention.h"

namespace ortgdn::cpu {

struct alignas(kCacheLine) Head {
  float x[kLargestAttentionHead];

  Target View() { return cpu::View(x, 0); }
};

// Normalises and rotates the query and key heads of one token.
class Rotation {
 public:
  // Token t of the new ones, or with cache rows as positions any token before them too.
  Rotation(const AttentionParams& p, const Context& context, int t);
  // From what Store wrote.
  Rotation(const AttentionParams& p, Source angles);

  Head Apply(Source head, const float* gain) const;
  void Store(Target angles);

 private:
  void LookUp(int position, Head& cos, Head& sin) const;

  const AttentionParams& p_;
  Head cos_, sin_;
};

inline Source HeadOf(const AttentionParams& p, const HeadRows& rows, int64_t token, int head) {
  return Source{rows.rows.data, p.type, 0}.At(0, rows.At(token, head));
}

inline Target Cached(const AttentionParams& p, void* cache, const Context& context, int position,
                     int kv_head) {
  return Target{cache, p.cache_type, p.size}.At(0, p.CacheRow(context, position, kv_head));
}

// Fills a fresh cache's n-th head: its request's past, and then zeros.
void FillHead(const AttentionParams& p, const void* old, void* fresh, int64_t n);

}  // namespace ortgdn::cpu
