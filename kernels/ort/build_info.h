#pragma once

#include "platform.h"

// Why the CUDA kernels cannot run here, or "".
ORTGDN_EXPORT const char* OrtgdnCudaProblem();
