// Working memory.
#pragma once

#include <algorithm>
#include <cstring>
#include <memory>
#include <new>

#include "cpu/matrix.h"

namespace ortgdn::cpu {

inline constexpr int kCacheLine = 64;

inline int64_t DivideUp(int64_t value, int64_t step) { return (value + step - 1) / step; }

inline int64_t RoundUp(int64_t value, int64_t step) { return DivideUp(value, step) * step; }

inline void Zero(Target to, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row) {
    std::memset(to.At(row, 0).data, 0, columns * SizeOf(to.type));
  }
}

// A float matrix that starts as zeros. Its rows start on cache lines, so that vector code may run
// on into the padding behind each.
class Scratch {
 public:
  Scratch(int64_t rows, int64_t columns)
      : stride_(RoundUp(columns, kCacheLine / sizeof(float))),
        data_(new (kAlignment) float[rows * stride_]()) {}

  int64_t Stride() const { return stride_; }
  float* Row(int64_t row) const { return data_.get() + row * stride_; }
  Target At(int64_t row, int64_t column = 0) const { return View(Row(row) + column, stride_); }

 private:
  static constexpr std::align_val_t kAlignment{kCacheLine};
  struct Free {
    void operator()(float* data) const { ::operator delete[](data, kAlignment); }
  };

  int64_t stride_;
  std::unique_ptr<float[], Free> data_;
};

}  // namespace ortgdn::cpu
