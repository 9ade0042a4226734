// SparseAttentionIndexer, a request at a time. Like the stock kernels, every call pools all keys.
#include <algorithm>
#include <vector>

#include "cpu/indexer.h"
#include "cpu/parallel.h"
#include "cpu/primitives.h"
#include "cpu/ranking.h"
#include "cpu/scratch.h"

namespace ortgdn::cpu {
namespace {

constexpr int kTaskBlocks = 64;

class Row {
 public:
  Row(const MaskedIndexerParams& p, int64_t request)
      : p_(p),
        request_(request),
        cache_(Target{p.keys, p.type, p.size}.At(request * p.cache_rows, 0)),
        pooled_(1, int64_t{p.past + p.tokens} / p.ratio * p.size) {
    if (p.old_keys != p.keys) {
      Simd().copy(Source{p.old_keys, p.type, p.size}.At(request * p.old_rows, 0), cache_,
                  p.old_rows, p.size);
    }
    Simd().copy(View(p.key, p.type).At(request * p.tokens, 0), cache_.At(p.past, 0), p.tokens,
                p.size);
    for (int row = 0; row < p.past + p.tokens; ++row) {
      if (!p.mask || p.mask[request * (p.past + p.tokens) + row]) shown_.push_back(row);
    }
  }

  int Blocks() const { return shown_.size() / p_.ratio; }

  void PoolBlock(int64_t block) const {
    const int* rows = &shown_[block * p_.ratio];
    Head mean = MeanOf(p_.ratio, p_.size, [&](int i) { return cache_.At(rows[i], 0); });
    std::copy_n(Turned(mean.View(), p_.key_gain, rows[0]).x, p_.size,
                pooled_.Row(0) + block * p_.size);
  }

  void Choose(int t) const {
    const auto end = std::upper_bound(shown_.begin(), shown_.end(), p_.past + t);
    const int whole = (end - shown_.begin()) / p_.ratio;
    int32_t* const first = p_.selection + (request_ * p_.tokens + t) * p_.capacity;
    int32_t* to = first;
    for (const int block : Ranking(Scores(t, whole), p_.most)) {
      to = std::copy_n(&shown_[block * p_.ratio], p_.ratio, to);
    }
    std::fill(std::copy(shown_.begin() + whole * p_.ratio, end, to), first + p_.capacity, -1);
  }

 private:
  // The tables have a column for each of a pair's two channels.
  Head Turned(Source head, const void* gain, int row) const {
    const Head x = Normalised(head, p_.size, {gain, p_.type, p_.epsilon});
    Head result = x, cos, sin;
    const int64_t at = request_ * p_.request_positions + row;
    const int pairs = p_.rotated / 2;
    Simd().copy(Source{p_.cos, p_.type, p_.rotated}.At(at, 0), cos.View(), 1, p_.rotated);
    Simd().copy(Source{p_.sin, p_.type, p_.rotated}.At(at, 0), sin.View(), 1, p_.rotated);
    for (int c = 0; c < p_.rotated; ++c) {
      result.x[c] = x.x[c] * cos.x[c] + (c < pairs ? -x.x[c + pairs] : x.x[c - pairs]) * sin.x[c];
    }
    return result;
  }

  std::vector<float> Scores(int t, int blocks) const {
    std::vector<float> scores(blocks);
    if (!blocks) return scores;
    const Queries queries(p_.heads, p_.size);
    for (int h = 0; h < p_.heads; ++h) {
      const Source raw = View(p_.query, p_.type).At(request_ * p_.tokens + t, h * p_.size);
      queries.Set(h, Turned(raw, p_.query_gain, p_.past + t).View());
    }
    const Scratch products(p_.heads, RoundUp(blocks, kRowTile));
    queries.Multiply(0, p_.heads, View(pooled_.Row(0), p_.size), blocks, products);
    for (int h = 0; h < p_.heads; ++h) AddRelu(products.Row(h), scores.data(), blocks);
    return scores;
  }

  const MaskedIndexerParams& p_;
  const int64_t request_;
  const Target cache_;
  const Scratch pooled_;
  std::vector<int> shown_;
};

}  // namespace

void Run(const MaskedIndexerParams& p, const Pool& pool) {
  for (int64_t i = 0; i < p.requests; ++i) {
    const Row row(p, i);
    ParallelFor(pool, CeilDiv(row.Blocks(), kTaskBlocks), [&](int64_t task) {
      const int64_t end = std::min<int64_t>((task + 1) * kTaskBlocks, row.Blocks());
      for (int64_t block = task * kTaskBlocks; block < end; ++block) row.PoolBlock(block);
    });
    ParallelFor(pool, p.tokens, [&](int64_t t) { row.Choose(t); });
  }
}

}  // namespace ortgdn::cpu
