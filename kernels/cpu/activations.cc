#include "cpu/activations.h"

#include "cpu/parallel.h"
#include "cpu/scratch.h"

namespace ortgdn::cpu {
namespace {

// Three planes triple the work for each token, but spare turning the weights into floats.
constexpr int kMostInt24Tokens = 16;

// Fewer tokens than this are not worth waking a thread for.
constexpr int kTaskTokens = 16;

}  // namespace

Operand Activations::Held::Part(int first_token, int tokens) const {
  Operand part = operand;
  part.data += int64_t{first_token} * token_bytes;
  part.tokens = tokens;
  return part;
}

Form Activations::FormFor(const WeightMatrix& weights) const {
  if (weights.IsFp8()) return Form::kFloat;
  if (weights.bits) {
    return rounding_.int8 ? Form::kInt8 : tokens_ <= kMostInt24Tokens ? Form::kInt24 : Form::kFloat;
  }
  const Products& simd = SimdProducts();
  const bool pays = simd.has_bfloat16 && tokens_ > simd.most_streamed;
  return pays && rounding_.bfloat16 && weights.type == DType::kBFloat16 ? Form::kBFloat16
                                                                        : Form::kFloat;
}

const Activations::Held* Activations::Find(const WeightMatrix& weights) const {
  const Form form = FormFor(weights);
  for (const Held& held : held_) {
    if (held.operand.form == form && (form == Form::kFloat || held.operand.bits == weights.bits)) {
      return &held;
    }
  }
  return nullptr;
}

void Activations::Serve(const WeightMatrix& weights) {
  if (Find(weights)) return;
  const Form form = FormFor(weights);
  const Piece piece = SimdProducts().piece(form);
  const int64_t stride = int64_t{tokens_} * piece.bytes;
  std::unique_ptr<char[]> memory(new char[CeilDiv(columns_, piece.columns) * stride + kCacheLine]);
  char* data = memory.get() + -reinterpret_cast<uintptr_t>(memory.get()) % kCacheLine;
  held_.push_back({{form, weights.bits, tokens_, data, stride}, piece.bytes, std::move(memory)});
}

void Activations::Prepare(int first_token, int tokens) const {
  for (int token = first_token; token < first_token + tokens; ++token) {
    const Source row = rows_.At(indices_ ? indices_[token] : token, 0);
    for (const Held& held : held_)
      SimdProducts().prepare(row, columns_, norm_, held.Part(token, 1));
  }
}

Operand Activations::For(const WeightMatrix& weights, int first_token, int tokens) const {
  return Find(weights)->Part(first_token, tokens);
}

void Prepare(const Activations* inputs, size_t count, const Pool& pool) {
  int64_t total = 0;
  for (size_t i = 0; i < count; ++i) total += inputs[i].Tokens();
  ParallelFor(pool, CeilDiv(total, kTaskTokens), [&](int64_t task) {
    int64_t first = task * kTaskTokens;  // counted from the start of inputs[i]
    for (size_t i = 0; i < count && first + kTaskTokens > 0; first -= inputs[i++].Tokens()) {
      const int64_t begin = std::max<int64_t>(first, 0);
      const int64_t end = std::min<int64_t>(first + kTaskTokens, inputs[i].Tokens());
      if (begin < end) inputs[i].Prepare(begin, end - begin);
    }
  });
}

}  // namespace ortgdn::cpu
