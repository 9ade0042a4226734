// One execution of a node: its tensors, and the checks that several ops share.
#pragma once

#include "ort/node.h"
#include "ort/provider.h"

namespace ortgdn {

struct Tensor {
  std::string name;
  Element element = abi::kUndefined;  // undefined for an absent one
  Shape shape;
  void* data = nullptr;  // may be null in an empty one

  explicit operator bool() const { return element != abi::kUndefined; }
  int Rank() const { return static_cast<int>(shape.size()); }
  int64_t Count() const;
  size_t Bytes() const;
  DType Type() const;
  template <typename T>
  T* As() const {
    return static_cast<T*>(data);
  }
  // As a matrix of rows `stride` wide, starting at `column`.
  Rows Columns(int64_t column, int64_t stride) const;

  // An absent tensor passes these. `layout` spells the expected axes for the message.
  void RequireShape(const Shape& expected, const char* layout) const;
  void RequireRank(int least, int most, const char* layout) const;
  // Requires the tensor exactly when `wanted`, which `condition` puts in words.
  void RequireIf(bool wanted, const char* condition) const;
};

int64_t Product(const Shape& shape, size_t first = 0, size_t last = SIZE_MAX);
Shape Extend(Shape shape, const Shape& more);
// An extent that kernels hold in an int, with room to round it up.
int Extent(int64_t value, const char* what);

// The inputs that divide tokens among requests. Any may be absent.
struct BatchInputs {
  Tensor offsets, lengths, slots, frozen, longest;
};

class Call {
 public:
  Call(const Schema& schema, const std::vector<bool>& named_outputs, const Provider& provider,
       abi::OrtKernelContext* context)
      : schema_(schema), named_outputs_(named_outputs), provider_(provider), context_(context) {}

  size_t InputCount() const;
  size_t OutputCount() const { return named_outputs_.size(); }
  Tensor Input(size_t index) const;
  // Absent only if it is optional.
  Tensor Output(size_t index, const Shape& shape) const;
  // An output that may be the very buffer of `past`, but no other part of it.
  Tensor StateOutput(size_t index, const Shape& shape, const Tensor& past) const;
  bool OnHost() const { return provider_.OnHost(); }

  void Zero(const Tensor& tensor) const;
  // Copies a pool to its output, unless they are one buffer, for a kernel to update in place.
  void Carry(const Tensor& past, const Tensor& present) const;
  void Run(const AnyParams& params) const { provider_.Run(params, context_); }

  // These divide tokens among requests. They check the arrays' contents only on the host.
  Batch UniformBatch(int64_t requests, int64_t rows) const;
  Batch RaggedBatch(const Tensor& offsets, int64_t tokens, const Tensor& longest = {}) const;
  void AddSlots(Batch& batch, const Tensor& slots, int64_t pool_rows) const;
  // Of the token axes [B, S] or [T], for an op whose `state` may be a pool.
  Batch PooledBatch(const Shape& tokens, const BatchInputs& inputs, const Tensor& state) const;
  // Of a commit, whose requests each accept up to `capacity` tokens.
  Batch CommitBatch(const Tensor& accepted, int capacity, const Tensor& slots,
                    int64_t pool_rows) const;

 private:
  void AddLengths(Batch& batch, const Tensor& lengths) const;

  const Schema& schema_;
  const std::vector<bool>& named_outputs_;
  const Provider& provider_;
  abi::OrtKernelContext* context_;
};

}  // namespace ortgdn
