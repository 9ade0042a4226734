// Which providers beside the CPU's a session could use.
#pragma once

#include "ort/abi.h"

namespace ortgdn {

// Registering an op removes the stock kernels of every provider. Where a session could use one
// that this build cannot replace, its nodes would fall to the CPU.
bool WouldDisplaceAccelerator(const abi::OrtSessionOptions* options);

// For a session in which the library displaces nothing.
bool HasCpuAlone(const abi::OrtSessionOptions* options);

}  // namespace ortgdn
