// Tensors for the native test, each in an allocation of exactly its size.
#pragma once

#include <deque>
#include <random>
#include <string>
#include <vector>

#include "cpu/cpu.h"
#include "cpu/primitives.h"

namespace ortgdn::cpu {

struct Tensor {
  std::string name;
  DType type;
  std::vector<char> bytes;

  std::vector<float> Floats() const {
    std::vector<float> floats(bytes.size() / SizeOf(type));
    Simd().copy({bytes.data(), type, 0}, View(floats.data(), 0), 1, floats.size());
    return floats;
  }
};

class Workload {
 protected:
  // Multiples of 1/64 below 2 are exact in every type, and the same on every machine.
  void* Random(const char* name, DType type, int64_t count, float factor = 1) {
    std::vector<float> floats(count);
    for (float& x : floats) x = (static_cast<int>(engine_() % 256) - 128) * factor / 64;
    tensors_.push_back({name, type, std::vector<char>(count * SizeOf(type))});
    void* data = tensors_.back().bytes.data();
    Simd().copy(View(floats.data(), 0), {data, type, 0}, 1, count);
    return data;
  }

  std::mt19937 engine_;
  std::deque<Tensor> tensors_;
};

}  // namespace ortgdn::cpu
