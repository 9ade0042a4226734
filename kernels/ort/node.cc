#include "ort/node.h"

#include <cmath>

namespace ortgdn {
namespace {

bool Succeeded(abi::OrtStatus* status) {
  if (status) ort.ReleaseStatus(status);
  return !status;
}

}  // namespace

abi::Functions ort;

void Check(abi::OrtStatus* status) {
  if (!status) return;
  const std::string message = ort.GetErrorMessage(status);
  ort.ReleaseStatus(status);
  throw std::runtime_error(message);
}

std::string Text(const Shape& shape) {
  std::string text;
  for (const int64_t extent : shape) text += (text.empty() ? "" : ", ") + Text(extent);
  return "[" + text + "]";
}

std::optional<int64_t> Node::FindInt(const char* name) const {
  int64_t value;
  if (!Succeeded(ort.KernelInfoGetAttribute_int64(info_, name, &value))) return {};
  return value;
}

std::optional<float> Node::FindFloat(const char* name) const {
  float value;
  if (!Succeeded(ort.KernelInfoGetAttribute_float(info_, name, &value))) return {};
  return value;
}

std::optional<std::string> Node::FindString(const char* name) const {
  size_t size = 0;  // counts the terminator
  if (!Succeeded(ort.KernelInfoGetAttribute_string(info_, name, nullptr, &size))) return {};
  std::string value(size, '\0');
  Check(ort.KernelInfoGetAttribute_string(info_, name, value.data(), &size));
  value.pop_back();
  return value;
}

// ORT does not check a custom op's attributes, and reports one of another type as missing.
void Node::RequireAbsent(const char* name, const char* expected_type) const {
  Require(!FindInt(name) && !FindFloat(name) && !FindString(name), name, " must be ",
          expected_type);
}

int64_t Node::Int(const char* name, std::optional<int64_t> fallback, int64_t least,
                  int64_t most) const {
  std::optional<int64_t> value = FindInt(name);
  if (!value) {
    RequireAbsent(name, "an integer");
    Require(fallback.has_value(), "the attribute ", name, " is required");
    value = fallback;
  }
  Require(least <= *value && *value <= most, name, " must be from ", least, " to ", most, ", not ",
          *value);
  return *value;
}

float Node::Float(const char* name, float fallback) const {
  const std::optional<float> found = FindFloat(name);
  if (!found) RequireAbsent(name, "a float");
  const float value = found.value_or(fallback);
  Require(std::isfinite(value), name, " must be finite, not ", value);
  return value;
}

std::string Node::Choice(const char* name, const char* fallback,
                         std::initializer_list<const char*> choices) const {
  const std::optional<std::string> found = FindString(name);
  if (!found) RequireAbsent(name, "a string");
  const std::string value = found.value_or(fallback);
  std::string listed;
  bool known = false;
  for (const char* choice : choices) {
    known |= value == choice;
    listed += (listed.empty() ? "" : ", ") + Text(choice);
  }
  Require(known, name, " must be one of ", listed, ", not '", value, "'");
  return value;
}

std::vector<bool> Node::NamedOutputs() const {
  size_t count;
  Check(ort.KernelInfo_GetOutputCount(info_, &count));
  std::vector<bool> named(count);
  for (size_t i = 0; i < count; ++i) {
    size_t size = 0;  // counts the terminator
    Check(ort.KernelInfo_GetOutputName(info_, i, nullptr, &size));
    named[i] = size > 1;
  }
  return named;
}

std::vector<bool> Node::ConstantInputs(size_t count) const {
  std::vector<bool> constant(count);
  for (size_t i = 0; i < count; ++i) {
    int is_constant;
    const abi::OrtValue* value;
    Check(ort.KernelInfoGetConstantInput_tensor(info_, i, &is_constant, &value));
    constant[i] = is_constant;
  }
  return constant;
}

}  // namespace ortgdn
