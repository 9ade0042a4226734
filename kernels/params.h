// What the parameters of all ops are made of. Each op's own are in params/, with the `cpu::Run` and
// `cuda::Run` that take them. kernels/ort has validated every shape; strides count elements. A
// state and its successor are either the same buffer or disjoint.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define ORTGDN_ANYWHERE __host__ __device__ __forceinline__
#else
#define ORTGDN_ANYWHERE inline __attribute__((always_inline))
#endif

namespace ortgdn {

enum class DType { kFloat32, kFloat16, kBFloat16 };

ORTGDN_ANYWHERE int64_t SizeOf(DType type) { return type == DType::kFloat32 ? 4 : 2; }

ORTGDN_ANYWHERE int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The most tokens of a request that a state update holds.
inline constexpr int kMaxCapture = 8;

// A matrix with one row for each token.
struct Rows {
  const void* data = nullptr;
  int64_t stride = 0;
};

struct Request {
  int64_t start;  // first token row
  int rows;       // token rows that it owns; the outputs of those past `length` are zero
  int length;     // real tokens
  int64_t slot;   // its row in the states, or -1 (then length is 0) to touch none

  ORTGDN_ANYWHERE void Cut(int wanted) { length = wanted < 0 || wanted > length ? 0 : wanted; }
};

// How the token rows divide into requests. The arrays are in the provider's memory.
struct Batch {
  int64_t requests = 0;
  int64_t tokens = 0;
  int64_t uniform_rows = 0;          // rows of each request, without `offsets`
  const int32_t* offsets = nullptr;  // [requests + 1]
  const int32_t* lengths = nullptr;  // [requests]
  const int32_t* slots = nullptr;    // [requests]; with it, states are updated in place
  const int32_t* frozen = nullptr;   // [requests]; where not 0, no state is written
  int64_t state_rows = 0;
  int64_t longest = INT32_MAX;  // a bound on each request's rows, with `offsets`

  // What can be told without reading the arrays.
  ORTGDN_ANYWHERE int64_t MostRows() const {
    return !offsets ? uniform_rows : longest < tokens ? longest : tokens;
  }

  ORTGDN_ANYWHERE bool Frozen(int64_t i) const { return frozen && frozen[i]; }

  // Safe for any array contents: a GPU cannot report bad ones, so they give an empty request.
  ORTGDN_ANYWHERE Request operator[](int64_t i) const {
    Request r = Uncut(i);
    if (lengths) r.Cut(lengths[i]);
    return r;
  }

  // As if there were no `lengths`.
  ORTGDN_ANYWHERE Request Uncut(int64_t i) const {
    // The loads come first, so that none waits for another.
    const int begin = offsets ? offsets[i] : 0, end = offsets ? offsets[i + 1] : 0;
    const int slot = slots ? slots[i] : 0;
    Request r{i * uniform_rows, static_cast<int>(uniform_rows), 0, i};
    if (offsets) {
      const bool valid = 0 <= begin && begin <= end && end <= tokens && end - begin <= longest;
      r.start = valid ? begin : 0;
      r.rows = valid ? end - begin : 0;
    }
    if (slots) r.slot = slot < 0 || slot >= state_rows ? -1 : slot;
    r.length = r.slot < 0 ? 0 : r.rows;
    return r;
  }
};

namespace cpu {
class Pool;
}
namespace cuda {
struct Queue;
}

}  // namespace ortgdn
