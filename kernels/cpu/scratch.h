// Working memory.
#pragma once

#include <algorithm>
#include <cstring>
#include <memory>

#include "cpu/matrix.h"

namespace ortgdn::cpu {

inline int64_t RoundUp(int64_t value, int64_t step) { return CeilDiv(value, step) * step; }

inline void Zero(Target to, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row) {
    std::memset(to.At(row, 0).data, 0, columns * SizeOf(to.type));
  }
}

// A float matrix that starts as zeros. Its rows start on cache lines, so that vector code may run
// on into the padding behind each.
class Scratch {
 public:
  // Aligning by hand is several times faster than the allocator's aligned form.
  Scratch(int64_t rows, int64_t columns)
      : stride_(RoundUp(columns, kLineFloats)),
        memory_(rows ? std::make_unique<float[]>(rows * stride_ + kLineFloats - 1) : nullptr),
        data_(memory_.get() +
              -reinterpret_cast<uintptr_t>(memory_.get()) % kCacheLine / sizeof(float)) {}

  int64_t Stride() const { return stride_; }
  float* Row(int64_t row) const { return data_ + row * stride_; }
  Target At(int64_t row) const { return View(Row(row), stride_); }

 private:
  static constexpr int kLineFloats = kCacheLine / sizeof(float);

  int64_t stride_;
  std::unique_ptr<float[]> memory_;
  float* data_;
};

}  // namespace ortgdn::cpu
