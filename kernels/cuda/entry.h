// The CUDA kernels. Everything is queued on the caller's stream, with no synchronisation and no
// copy to or from the host, so it can be captured in a CUDA graph. Failures throw.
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

struct Switches {
  bool portable;  // ORTGDN_CUDA_PATH=sm80: use nothing that sm_80 lacks
  bool overlap;   // unless ORTGDN_CUDA_PDL=0: programmatic dependent launch
};
Switches SwitchesFromEnvironment();

// A stream, and what the kernels may use on its device.
struct Queue {
  void* stream;
  Scratch& scratch;
  int multiprocessors;
  int shared_bytes;  // the most that a block may have
  int window_bytes;  // the most that one L2 policy may cover
  bool overlap, clusters, wgmma;
};
Queue Open(void* stream, Scratch& scratch, const Switches& switches);

// Why the kernels cannot run on the current device, or "".
const char* Problem();

void Zero(void* data, size_t bytes, void* stream);
void Copy(void* to, const void* from, size_t bytes, void* stream);

void Run(const ConvParams& params, const Queue& queue);
void Run(const DeltaParams& params, const Queue& queue);
void Run(const NormParams& params, const Queue& queue);
void Run(const MixerParams& params, const Queue& queue);
void Run(const CommitParams& params, const Queue& queue);

}  // namespace ortgdn::cuda
