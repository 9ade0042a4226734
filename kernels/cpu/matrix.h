// Views of row-major matrices whose element type is known only at run time.
#pragma once

#include "params.h"

namespace ortgdn::cpu {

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

ORTGDN_ANYWHERE Source View(const Rows& rows, DType type) { return {rows.data, type, rows.stride}; }

ORTGDN_ANYWHERE Target View(float* data, int64_t stride) { return {data, DType::kFloat32, stride}; }

}  // namespace ortgdn::cpu
