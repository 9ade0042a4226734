// The CUDA kernels. Everything is queued on the caller's stream, with no synchronisation and no
// copy of pageable memory, so it can be captured in a CUDA graph. Failures throw.
#pragma once

#include "params.h"

namespace ortgdn::cuda {

// Device memory that lasts until the work queued by one Run is done.
class Scratch {
 public:
  virtual void* Allocate(size_t bytes) = 0;

 protected:
  ~Scratch() = default;
};

// ORTGDN_CUDA_PATH makes a device pose as a lesser one.
enum class Path {
  kAuto,
  kSm80,   // 99 KB of shared memory, as sm_86 and sm_89 have, and nothing that came with sm_90
  kSm120,  // the same memory, with clusters and dependent launch, but no wgmma
};

struct Switches {
  Path path;
  bool overlap;  // unless ORTGDN_CUDA_PDL=0: programmatic dependent launch
};
Switches SwitchesFromEnvironment();

class Staging;

// A stream, and what the kernels may use on its device. Routes ask this, and never the device.
struct Queue {
  void* stream;
  Scratch& scratch;
  int multiprocessors;
  int shared_bytes;  // the most that a block may have
  int window_bytes;  // the most that one L2 policy may cover
  bool overlap, clusters, wgmma;
  Staging* staging = nullptr;  // the node's
};
Queue Open(void* stream, Scratch& scratch, const Switches& switches);

// Why the kernels cannot run on the current device, or "".
const char* Problem();

void Zero(void* data, size_t bytes, void* stream);
void Copy(void* to, const void* from, size_t bytes, void* stream);

}  // namespace ortgdn::cuda
