// Views of row-major matrices: of floats, and of an element type known only at run time.
#pragma once

#include "params.h"

namespace ortgdn::cpu {

inline constexpr int kCacheLine = 64;

struct Source {
  const void* data;  // may be null, and then so are its parts
  DType type;
  int64_t stride;

  // The part that starts at this element.
  ORTGDN_ANYWHERE Source At(int64_t row, int64_t column) const {
    const int64_t offset = (row * stride + column) * SizeOf(type);
    return {data ? static_cast<const char*>(data) + offset : nullptr, type, stride};
  }
};

struct Target {
  void* data;
  DType type;
  int64_t stride;

  ORTGDN_ANYWHERE operator Source() const { return {data, type, stride}; }
  ORTGDN_ANYWHERE Target At(int64_t row, int64_t column) const {
    return {const_cast<void*>(Source(*this).At(row, column).data), type, stride};
  }
};

template <typename Float>
struct FloatRows {
  Float* data;
  int64_t stride;

  ORTGDN_ANYWHERE Float* operator[](int64_t row) const { return data + row * stride; }
};

using Floats = FloatRows<const float>;

ORTGDN_ANYWHERE Source View(const Rows& rows, DType type) { return {rows.data, type, rows.stride}; }

ORTGDN_ANYWHERE Target View(float* data, int64_t stride) { return {data, DType::kFloat32, stride}; }

}  // namespace ortgdn::cpu
