// An op's schema, and what a graph says about one node of it.
#pragma once

#include <initializer_list>
#include <optional>
#include <stdexcept>
#include <string>
#include <tuple>
#include <type_traits>
#include <vector>

#include "ort/abi.h"

namespace ortgdn {

using Element = abi::ONNXTensorElementDataType;
using Shape = std::vector<int64_t>;

// Bound once, when the library is first registered.
extern abi::Functions ort;

// Throws if an ORT call failed.
void Check(abi::OrtStatus* status);

inline std::string Text(const std::string& text) { return text; }
std::string Text(const Shape& shape);
template <typename Number, typename = std::enable_if_t<std::is_arithmetic_v<Number>>>
std::string Text(Number number) {
  return std::to_string(number);
}

// Refuses the model or its input with a message made of `parts`.
template <typename... Parts>
void Require(bool condition, const Parts&... parts) {
  if (!condition) throw std::invalid_argument((Text(parts) + ...));
}

struct Port {
  const char* name;
  abi::OrtCustomOpInputOutputCharacteristic arity;
  bool on_host;
};

struct Schema {
  const char* domain;
  const char* name;
  std::vector<Port> inputs, outputs;
  std::vector<std::vector<Element>> signatures;  // the inputs' types, then the outputs'
};

class Node {
 public:
  explicit Node(const abi::OrtKernelInfo* info) : info_(info) {}

  int64_t Int(const char* name, std::optional<int64_t> fallback, int64_t least, int64_t most) const;
  float Float(const char* name, float fallback) const;
  std::string Choice(const char* name, const char* fallback,
                     std::initializer_list<const char*> choices) const;
  // Whether each output has a name; one named "" is absent.
  std::vector<bool> NamedOutputs() const;
  // Whether each of the first `count` inputs is an initializer that no caller can override.
  std::vector<bool> ConstantInputs(size_t count) const;

 private:
  std::optional<int64_t> FindInt(const char* name) const;
  std::optional<float> FindFloat(const char* name) const;
  std::optional<std::string> FindString(const char* name) const;
  void RequireAbsent(const char* name, const char* expected_type) const;

  const abi::OrtKernelInfo* info_;
};

}  // namespace ortgdn
