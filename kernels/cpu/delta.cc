// GatedDeltaNet: the recurrence between tensors.
#include "cpu/recurrence.h"

namespace ortgdn::cpu {
namespace {

class DeltaJob final : public Recurrence {
 public:
  DeltaJob(const DeltaParams& params, int64_t index)
      : Recurrence(params, index),
        queries_(View(p_.query, p_.type).At(request_.start, key_head_ * key_size_)),
        keys_(View(p_.key, p_.type).At(request_.start, key_head_ * key_size_)),
        values_(View(p_.value, p_.type).At(request_.start, key_head_ * group_width_)),
        output_(Target{p_.output, p_.type, p_.heads.ValueWidth()}.At(request_.start,
                                                                     key_head_ * group_width_)) {}

 private:
  void Produce(int first_token, int tokens, Buffers& buffers) override {
    simd_.copy(queries_.At(first_token, 0), buffers.queries, tokens, key_size_);
    simd_.copy(keys_.At(first_token, 0), buffers.keys, tokens, key_size_);
    const Source values = values_.At(first_token, 0);
    if (direct_) {
      buffers.values = {const_cast<void*>(values.data), values.type, values.stride};
      buffers.outputs = output_.At(first_token, 0);
    } else {
      simd_.copy(values, buffers.values, tokens, group_width_);
    }
  }

  void Consume(int first_token, int tokens, Source outputs) override {
    if (!direct_) simd_.copy(outputs, output_.At(first_token, 0), tokens, group_width_);
  }

  void Announce(int first_token, int tokens) override {
    lookahead_.Add(queries_.At(first_token, 0), tokens, key_size_);
    lookahead_.Add(keys_.At(first_token, 0), tokens, key_size_);
    lookahead_.Add(values_.At(first_token, 0), tokens, group_width_);
    lookahead_.Add(output_.At(first_token, 0), tokens, group_width_);
  }

  const int key_size_ = p_.heads.key_size;
  const bool direct_ = p_.type == DType::kFloat32 && WholeTiles();
  const Source queries_, keys_, values_;
  const Target output_;
};

}  // namespace

void Run(const DeltaParams& p, const Pool& pool) {
  RunRecurrences(p, pool, [&](int64_t index) { return std::make_unique<DeltaJob>(p, index); });
}

}  // namespace ortgdn::cpu
