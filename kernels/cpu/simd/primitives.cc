// The table of one instruction set, which ORTGDN_PATH names.
#include "cpu/simd/chunk.h"
#include "cpu/simd/copy.h"
#include "cpu/simd/rowwise.h"

#define ORTGDN_DEFINE_TABLE(path)                                                 \
  extern const Primitives path##_primitives = {                                   \
      #path,          path::kPanel,           path::Copy,      path::Transpose,   \
      path::Convolve, path::NormalizeAndGate, path::Normalize, path::ComputeGram, \
      path::Advance,  path::RankUpdate}
#define ORTGDN_EXPAND_TABLE(path) ORTGDN_DEFINE_TABLE(path)

namespace ortgdn::cpu {

ORTGDN_EXPAND_TABLE(ORTGDN_PATH);

}  // namespace ortgdn::cpu
