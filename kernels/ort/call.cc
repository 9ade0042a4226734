#include "ort/call.h"

#include <algorithm>
#include <memory>

namespace ortgdn {
namespace {

constexpr int64_t kLargestExtent = INT32_MAX - (1 << 16);

std::string PortName(const std::vector<Port>& ports, size_t index) {
  const size_t last = ports.size() - 1;
  if (index < last || ports[last].arity != abi::kVariadic) return ports[index].name;
  return Text(ports[last].name) + "[" + Text(index - last) + "]";
}

Tensor Describe(std::string name, const abi::OrtValue* value) {
  Tensor tensor;
  tensor.name = std::move(name);
  if (!value) return tensor;
  abi::OrtTensorTypeAndShapeInfo* info;
  Check(ort.GetTensorTypeAndShape(value, &info));
  const std::unique_ptr<abi::OrtTensorTypeAndShapeInfo, void (*)(abi::OrtTensorTypeAndShapeInfo*)>
      owner(info, ort.ReleaseTensorTypeAndShapeInfo);
  size_t rank;
  Check(ort.GetDimensionsCount(info, &rank));
  tensor.shape.resize(rank);
  Check(ort.GetDimensions(info, tensor.shape.data(), rank));
  Check(ort.GetTensorElementType(info, &tensor.element));
  Check(ort.GetTensorMutableData(const_cast<abi::OrtValue*>(value), &tensor.data));
  return tensor;
}

}  // namespace

int64_t Product(const Shape& shape, size_t first, size_t last) {
  int64_t product = 1;
  for (size_t i = first; i < std::min(last, shape.size()); ++i) {
    Require(!__builtin_mul_overflow(product, shape[i], &product), "the shape ", shape,
            " is too large");
  }
  return product;
}

Shape Extend(Shape shape, const Shape& more) {
  shape.insert(shape.end(), more.begin(), more.end());
  return shape;
}

int Extent(int64_t value, const char* what) {
  Require(value <= kLargestExtent, what, " must be at most ", kLargestExtent, ", not ", value);
  return static_cast<int>(value);
}

int64_t Tensor::Count() const { return *this ? Product(shape) : 0; }

size_t Tensor::Bytes() const { return *this ? Count() * SizeOf(Type()) : 0; }

DType Tensor::Type() const {
  if (element == abi::kFloat16) return DType::kFloat16;
  if (element == abi::kBFloat16) return DType::kBFloat16;
  Require(element == abi::kFloat, name, " must be float, float16 or bfloat16");
  return DType::kFloat32;
}

Rows Tensor::Columns(int64_t column, int64_t stride) const {
  return {data ? As<char>() + column * SizeOf(Type()) : nullptr, Extent(stride, "a token's width")};
}

void Tensor::RequireShape(const Shape& expected, const char* layout) const {
  Require(!*this || shape == expected, name, " must be ", layout, " = ", expected, ", not ", shape);
}

void Tensor::RequireRank(int least, int most, const char* layout) const {
  Require(!*this || (least <= Rank() && Rank() <= most), name, " must be ", layout, ", not ",
          shape);
}

void Tensor::RequireIf(bool wanted, const char* condition) const {
  Require(static_cast<bool>(*this) == wanted, name, " must be given exactly when ", condition);
}

size_t Call::InputCount() const {
  size_t count;
  Check(ort.KernelContext_GetInputCount(context_, &count));
  return count;
}

Tensor Call::Input(size_t index) const {
  const abi::OrtValue* value = nullptr;
  if (index < InputCount()) Check(ort.KernelContext_GetInput(context_, index, &value));
  return Describe(PortName(schema_.inputs, index), value);
}

Tensor Call::Output(size_t index, const Shape& shape) const {
  abi::OrtValue* value = nullptr;
  if (index < OutputCount() && named_outputs_[index]) {
    Check(ort.KernelContext_GetOutput(context_, index, shape.data(), shape.size(), &value));
  }
  const std::vector<Port>& ports = schema_.outputs;
  Tensor output = Describe(PortName(ports, index), value);
  Require(output || ports[std::min(index, ports.size() - 1)].arity == abi::kOptional, output.name,
          " must have a name");
  return output;
}

Tensor Call::StateOutput(size_t index, const Shape& shape, const Tensor& past) const {
  Tensor present = Output(index, shape);
  if (!past || !present) return present;
  Require(present.element == past.element, present.name, " must have the type of ", past.name);
  const auto from = reinterpret_cast<uintptr_t>(past.data);
  const auto to = reinterpret_cast<uintptr_t>(present.data);
  Require(from == to || from + past.Bytes() <= to || to + present.Bytes() <= from, past.name,
          " and ", present.name, " partly overlap; they must be one buffer or disjoint");
  return present;
}

void Call::Zero(const Tensor& tensor) const {
  if (tensor.Count()) provider_.Zero(tensor.data, tensor.Bytes(), context_);
}

void Call::Carry(const Tensor& past, const Tensor& present) const {
  if (present.Count() && present.data != past.data) {
    provider_.Copy(present.data, past.data, present.Bytes(), context_);
  }
}

Batch Call::UniformBatch(int64_t requests, int64_t rows) const {
  Batch batch;
  batch.requests = batch.state_rows = Extent(requests, "the batch size");
  batch.uniform_rows = Extent(rows, "the sequence length");
  batch.tokens = Extent(requests * rows, "the token count");
  return batch;
}

Batch Call::RaggedBatch(const Tensor& offsets, int64_t tokens, const Tensor& longest) const {
  Require(offsets.Rank() == 1 && offsets.shape[0] >= 1, offsets.name, " must be [B + 1], not ",
          offsets.shape);
  Batch batch = UniformBatch(offsets.shape[0] - 1, 0);
  batch.tokens = Extent(tokens, "the token count");
  batch.offsets = offsets.As<int32_t>();
  longest.RequireShape({1}, "[1]");
  if (longest) batch.longest = *longest.As<int32_t>();
  Require(batch.longest >= 0, longest.name, " must not be negative");
  if (OnHost()) {
    const int32_t* last = batch.offsets + batch.requests;
    Require(*batch.offsets == 0 && *last == tokens && std::is_sorted(batch.offsets, last + 1),
            offsets.name, " must rise from 0 to the token count, ", tokens);
    for (const int32_t* at = batch.offsets; at < last; ++at) {
      Require(at[1] - at[0] <= batch.longest, "a request has ", at[1] - at[0],
              " tokens, more than ", longest.name);
    }
  }
  return batch;
}

void Call::AddLengths(Batch& batch, const Tensor& lengths) const {
  if (!lengths) return;
  lengths.RequireShape({batch.requests}, "[B]");
  batch.lengths = lengths.As<int32_t>();
  for (int64_t i = 0; OnHost() && i < batch.requests; ++i) {
    Require(0 <= batch.lengths[i] && batch.lengths[i] <= batch.uniform_rows, lengths.name,
            " must be from 0 to S = ", batch.uniform_rows, ", not ", batch.lengths[i]);
  }
}

void Call::AddSlots(Batch& batch, const Tensor& slots, int64_t pool_rows) const {
  if (!slots) return;
  slots.RequireShape({batch.requests}, "[B]");
  batch.slots = slots.As<int32_t>();
  batch.state_rows = pool_rows;
  if (!OnHost()) return;
  std::vector<int32_t> used;
  std::copy_if(batch.slots, batch.slots + batch.requests, std::back_inserter(used),
               [&](int32_t slot) { return 0 <= slot && slot < pool_rows; });
  std::sort(used.begin(), used.end());
  Require(std::adjacent_find(used.begin(), used.end()) == used.end(), slots.name,
          " must not give two requests the same slot");
}

Batch Call::PooledBatch(const Shape& tokens, const BatchInputs& inputs, const Tensor& state) const {
  const auto& [offsets, lengths, slots, frozen, longest] = inputs;
  offsets.RequireIf(tokens.size() == 1, "there is one token axis");
  Require(!offsets || !lengths, "lengths must not be given with cu_seqlens");
  Require(!frozen || slots, "frozen needs state_slots");
  Require(!longest || offsets, "max_length needs cu_seqlens");
  Batch batch =
      offsets ? RaggedBatch(offsets, tokens[0], longest) : UniformBatch(tokens[0], tokens[1]);
  AddLengths(batch, lengths);
  if (slots) AddSlots(batch, slots, state.shape[0]);
  frozen.RequireShape({batch.requests}, "[B]");
  batch.frozen = frozen.As<int32_t>();
  return batch;
}

Batch Call::CommitBatch(const Tensor& accepted, int capacity, const Tensor& slots,
                        int64_t pool_rows) const {
  accepted.RequireRank(1, 1, "[B]");
  Batch batch = UniformBatch(accepted.shape[0], 0);
  AddSlots(batch, slots, pool_rows);
  for (int64_t i = 0; OnHost() && i < batch.requests; ++i) {
    const int count = accepted.As<int32_t>()[i];
    Require(0 <= count && count <= capacity, "accepted must be from 0 to the capacity, ", capacity,
            ", not ", count);
  }
  return batch;
}

}  // namespace ortgdn
