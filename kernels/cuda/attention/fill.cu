// Carrying a padded batch's caches into buffers of their own, which may be longer.
#include "cuda/attention/routes.h"
#include "cuda/common/launch.cuh"
#include "cuda/common/threads.cuh"

namespace ortgdn::cuda {
namespace {

constexpr int kThreads = 256;

// Each head of the batch has `spans` blocks, and a thread moves one Piece of either cache.
template <typename Piece>
__global__ void __launch_bounds__(kThreads)
    FillKernel(const __grid_constant__ AttentionParams p, int64_t row_pieces, unsigned spans) {
  const unsigned head = blockIdx.x / spans;
  const int64_t piece = int64_t{blockIdx.x % spans} * kThreads + threadIdx.x;
  TakeTurn();
  if (piece >= p.block_size * row_pieces) return;
  const int64_t from = head * row_pieces * p.old_block_size + piece;
  const int64_t to = head * row_pieces * p.block_size + piece;
  Piece key{}, value{};
  if (piece < p[head / p.kv_heads].past * row_pieces) {
    key = static_cast<const Piece*>(p.old_keys)[from];
    value = static_cast<const Piece*>(p.old_values)[from];
  }
  static_cast<Piece*>(p.keys)[to] = key, static_cast<Piece*>(p.values)[to] = value;
}

}  // namespace

void FillCaches(const AttentionParams& p, const Queue& queue) {
  const int64_t row_bytes = p.size * SizeOf(p.cache_type);
  const bool wide = row_bytes % 16 == 0 && Aligned(p.old_keys, 16) && Aligned(p.old_values, 16) &&
                    Aligned(p.keys, 16) && Aligned(p.values, 16);
  const int64_t row_pieces = row_bytes / (wide ? sizeof(uint4) : sizeof(uint16_t));
  const int64_t spans = CeilDiv(p.block_size * row_pieces, kThreads);
  Launch(wide ? FillKernel<uint4> : FillKernel<uint16_t>,
         {p.batch.requests * p.kv_heads * spans, kThreads}, queue, p, row_pieces,
         static_cast<unsigned>(spans));
}

}  // namespace ortgdn::cuda
