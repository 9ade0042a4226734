// What callers of the CPU kernels need. These throw std::exception subclasses, and only from the
// calling thread.
#pragma once

#include <cstddef>

namespace ortgdn::cpu {

// The caller's thread pool.
class Pool {
 public:
  // Runs task(data, i) for each i below count, and returns when all have finished.
  virtual void ParallelFor(size_t count, void (*task)(void* data, size_t i), void* data) const = 0;

 protected:
  ~Pool() = default;
};

// The instruction set that the kernels use on this machine.
const char* PathName();

}  // namespace ortgdn::cpu
