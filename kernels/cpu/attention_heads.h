// Single heads, as GatedAttention and the indexers find, normalise, rotate and multiply them.
#pragma once

#include "cpu/primitives.h"
#include "cpu/products.h"
#include "cpu/scratch.h"
#include "params/attention.h"

namespace ortgdn::cpu {

struct alignas(kCacheLine) Head {
  float x[kLargestAttentionHead];

  Target View() { return cpu::View(x, 0); }
};

inline Head Normalised(Source head, int size, const InputNorm& norm) {
  Head result;
  const Products& simd = SimdProducts();
  simd.prepare(
      head, size, norm,
      {Form::kFloat, 0, 1, reinterpret_cast<char*>(result.x), simd.piece(Form::kFloat).bytes});
  return result;
}

// Query heads in the form that products take.
class Queries {
 public:
  Queries(int count, int size)
      : count_(count),
        size_(size),
        memory_(CeilDiv(size, piece_.columns), count * piece_.columns) {}

  void Set(int query, Source head) const {
    SimdProducts().prepare(head, size_, {}, Some(query, 1));
  }

  // Gives `products` a row for each of some queries. The keys follow one another.
  void Multiply(int first, int count, Source keys, int key_count, const Scratch& products) const {
    WeightMatrix matrix;
    matrix.rows = key_count, matrix.columns = size_, matrix.type = keys.type,
    matrix.data = keys.data;
    SimdProducts().multiply(matrix, Some(first, count), {products.Row(0), products.Stride()});
  }

 private:
  Operand Some(int first, int count) const {
    return {Form::kFloat, 0, count,
            reinterpret_cast<char*>(memory_.Row(0) + first * piece_.columns),
            int64_t{count_} * piece_.bytes};
  }

  const Piece piece_ = SimdProducts().piece(Form::kFloat);
  const int count_, size_;
  const Scratch memory_;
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
