// Work that a stream does on the host.
#pragma once

#include <map>
#include <mutex>
#include <vector>

namespace ortgdn::cuda {

// A node's pinned memory, which has the same address on the host and on the device. CUDA graphs
// keep addresses, so none is freed before the node is.
class Staging {
 public:
  // While it lives, no other thread can queue work on the node's memory.
  struct Turn {
    std::unique_lock<std::mutex> lock;
    void* memory;
  };

  ~Staging();
  // Each stream has its own, which is free again for whatever is queued next.
  Turn Take(size_t bytes, void* stream);

 private:
  struct Buffer {
    void* memory = nullptr;
    size_t bytes = 0;
  };

  std::mutex mutex_;
  std::map<void*, Buffer> latest_;
  std::vector<void*> all_;
};

// The library's only host function. It frees nothing, so a CUDA graph may run it again.
void GatherOnHost(void* pinned);

}  // namespace ortgdn::cuda
