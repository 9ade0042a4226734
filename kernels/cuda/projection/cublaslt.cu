// Hundreds of tokens times a matrix, by cuBLASLt. Quantised weights are expanded into scratch
// first.
#include <algorithm>

#include "cuda/common/launch.cuh"
#include "cuda/common/mma.cuh"
#include "cuda/projection/cublaslt_api.h"
#include "cuda/projection/scalar.cuh"

namespace ortgdn::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kExpandedBytes = 192 << 20;  // at a time

// A block takes up to 8 * kThreads outputs of one token, whose products are `rows` of the gate and
// then `rows` of the other matrix.
template <DType T>
__global__ void __launch_bounds__(kThreads)
    SwiGluKernel(const void* products, int rows, void* output, bool by_pieces) {
  const unsigned parts = CeilDiv(rows, 8 * kThreads), first = blockIdx.x % parts * 8 * kThreads;
  const int64_t token = blockIdx.x / parts;
  const void *gates = Advance(products, T, 2 * token * rows), *ups = Advance(gates, T, rows);
  output = Advance(output, T, token * rows);
  TakeTurn();
  if constexpr (T != DType::kFloat32) {
    if (by_pieces) {
      const int piece = first / 8 + threadIdx.x;
      if (8 * piece >= rows) return;
      float gate[8], up[8];
      UnpackBlock<T>(static_cast<const uint4*>(gates)[piece], gate);
      UnpackBlock<T>(static_cast<const uint4*>(ups)[piece], up);
      for (int i = 0; i < 8; ++i) gate[i] = SwiGlu(gate[i], up[i]);
      static_cast<uint4*>(output)[piece] = PackBlock<T>(gate);
      return;
    }
  }
  for (int i = first + threadIdx.x; i < min(first + 8 * kThreads, rows); i += kThreads) {
    Store(output, T, i, SwiGlu(Load(gates, T, i), Load(ups, T, i)));
  }
}

class Multiplier {
 public:
  Multiplier(const Product& p, const Queue& queue)
      : p_(p), queue_(queue), workspace_(queue.scratch.Allocate(kGemmWorkspaceBytes)) {
    const int64_t row_bytes = std::max(p.columns, 1) * SizeOf(p.type);
    for (int i = 0; i < p.count; ++i) {
      if (Usable(p.matrices[i])) continue;
      const int rows = p.matrices[i].rows << p.swiglu;
      const int64_t parts = CeilDiv(rows * row_bytes, kExpandedBytes);
      most_rows_ = std::max<int>(most_rows_, CeilDiv(CeilDiv(rows, parts), 256) * 256);
    }
    expanded_ = queue.scratch.Allocate(most_rows_ * row_bytes);
  }

  void Multiply(const WeightMatrix& w, DType type, void* output, int64_t stride) const {
    const int step = Usable(w) ? w.rows : most_rows_;
    for (int first = 0; first < w.rows; first += step) {
      const WeightMatrix part = w.Slice(first, std::min(step, w.rows - first));
      if (!Usable(w)) Expand(part, p_.type, expanded_, queue_);
      RunGemm({p_.type, type, p_.tokens, part.rows, p_.columns, p_.input,
               Usable(w) ? part.data : expanded_,
               p_.residual ? Advance(p_.residual, type, first) : nullptr,
               Advance(output, type, first), stride},
              workspace_, queue_);
    }
  }

 private:
  // Whether cuBLASLt can read it as it is.
  bool Usable(const WeightMatrix& w) const {
    return !w.bits && w.type == p_.type && w.row_step == 1;
  }

  const Product& p_;
  const Queue& queue_;
  void *const workspace_, *expanded_;
  int most_rows_ = 0;
};

bool Follows(const WeightMatrix& second, const WeightMatrix& first) {
  const WeightMatrix next = first.Slice(first.rows, second.rows);
  return next.data == second.data && next.scales == second.scales &&
         next.zero_points == second.zero_points;
}

}  // namespace

void RunCublasLt(const Product& p, const Queue& queue) {
  const Multiplier multiplier(p, queue);
  if (!p.swiglu) {
    for (int i = 0; i < p.count; ++i) {
      multiplier.Multiply(p.matrices[i], p.output_type, p.outputs[i], p.matrices[i].rows);
    }
    return;
  }
  const WeightMatrix &gate = p.matrices[0], &up = p.matrices[1];
  const int rows = gate.rows;
  void* const products = queue.scratch.Allocate(2 * SizeOf(p.type) * p.tokens * rows);
  if (Follows(up, gate)) {
    multiplier.Multiply(gate.Slice(0, 2 * rows), p.type, products, 2 * rows);
  } else {
    multiplier.Multiply(gate, p.type, products, 2 * rows);
    multiplier.Multiply(up, p.type, Advance(products, p.type, rows), 2 * rows);
  }
  WithType(p.type, [&](auto type) {
    Launch(SwiGluKernel<type()>, {p.tokens * CeilDiv(rows, 8 * kThreads), kThreads}, queue,
           static_cast<const void*>(products), rows, p.outputs[0],
           rows % 8 == 0 && Aligned(p.outputs[0], 16));
  });
}

}  // namespace ortgdn::cuda
