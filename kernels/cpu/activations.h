// The input of some products, normalised and held in each form that their weights want.
#pragma once

#include <memory>
#include <vector>

#include "cpu/cpu.h"
#include "cpu/products.h"

namespace ortgdn::cpu {

// What activations may be rounded to.
struct Rounding {
  bool int8;      // for quantised weights
  bool bfloat16;  // for dense bfloat16 weights

  // Those of an op whose activations have this type.
  static Rounding Of(const ProductOptions& options, DType type) {
    return {options.int8_activations, options.bfloat16_activations || type == DType::kBFloat16};
  }
};

class Activations {
 public:
  // `rows` has `tokens` rows or, with `indices`, token i is its row indices[i].
  Activations(Source rows, const int* indices, int tokens, int columns, const InputNorm& norm,
              Rounding rounding)
      : rows_(rows),
        indices_(indices),
        tokens_(tokens),
        columns_(columns),
        norm_(norm),
        rounding_(rounding) {}

  int Tokens() const { return tokens_; }
  // Makes room for the form that these weights want.
  void Serve(const WeightMatrix& weights);
  // Fills in some tokens of every form.
  void Prepare(int first_token, int tokens) const;
  // Some tokens, once they are prepared, for weights that are served.
  Operand For(const WeightMatrix& weights, int first_token, int tokens) const;

 private:
  struct Held {
    Operand operand;
    int token_bytes;
    std::unique_ptr<char[]> memory;

    Operand Part(int first_token, int tokens) const;
  };

  Form FormFor(const WeightMatrix& weights) const;
  const Held* Find(const WeightMatrix& weights) const;

  Source rows_;
  const int* indices_;
  int tokens_, columns_;
  InputNorm norm_;
  Rounding rounding_;
  std::vector<Held> held_;
};

// Prepares all tokens of each.
void Prepare(const Activations* inputs, size_t count, const Pool& pool);

}  // namespace ortgdn::cpu
