// The table of one instruction set, which ORTGDN_PATH names.
#include "cpu/simd/chunk.h"
#include "cpu/simd/copy.h"
#include "cpu/simd/rowwise.h"
#include "cpu/simd/softmax.h"

namespace ortgdn::cpu::ORTGDN_PATH {

extern const Primitives kPrimitives = {
    kStateTileWidth, Copy,      Transpose,   Convolve<false>, Convolve<true>,    NormalizeAndGate,
    ActivateGates,   Normalize, ComputeGram, AdvanceKeyMajor, AdvanceValueMajor, RankUpdate,
    Attend,          Gate,      FindBest};

}  // namespace ortgdn::cpu::ORTGDN_PATH
