// A routed product with a multiple of 32 columns, such as Flash-Next's 640. A block keeps one
// group's tokens whole in shared memory, and its warps take weight tiles in turn.
#include "cuda/common/copies.cuh"
#include "cuda/projection/held_runs.cuh"

namespace ortgdn::cuda {
namespace {

constexpr int kWarps = 8, kOctets = 8;

// The more tokens a block fetches, the more rows it takes.
ORTGDN_ANYWHERE int BlockRows(const Routing& routing) {
  return kWarps * (routing.group_size > kWeightTileRows ? routing.group_size : kWeightTileRows);
}

template <DType T, typename Runs>
ORTGDN_DEVICE void MultiplyTile(const Product& p, const TokenGroup& group, int row,
                                const char* tokens) {
  const WeightMatrix& w = p.matrices[0];
  const int runs = p.columns / kRunColumns, pitch = TokenPitch(p.columns);
  const int64_t skipped = int64_t{group.expert} * w.rows;
  tokens += Lane() / 4 * pitch + Lane() % 4 * 16;
  float sums[kOctets][4] = {};
#pragma unroll 1
  for (int run = 0; run < runs; run += kHeldRuns) {
    const Runs held(w, skipped + row, skipped + w.rows, run, 1, runs - run);
#pragma unroll
    for (int i = 0; i < kHeldRuns; ++i) {
      if (run + i >= runs) break;
      const Operands weights = held[i];
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        if (8 * octet >= group.count) break;
        const char* const piece = tokens + 8 * octet * pitch + 2 * kRunColumns * (run + i);
        MultiplyRun<T>(sums[octet], weights, *reinterpret_cast<const uint4*>(piece));
      }
    }
  }
#pragma unroll
  for (int octet = 0; octet < kOctets; ++octet) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int token = 8 * octet + TokenOfSum(i), own = row + RowOfSum(i);
      if (token >= group.count || own >= w.rows) continue;
      const int64_t at = int64_t{p.routing.order[group.first + token]} * w.rows + own;
      Store(p.outputs[0], T, at, RunScale<T>(w) * sums[octet][i]);
    }
  }
}

template <DType T>
__global__ void __launch_bounds__(32 * kWarps, 2) RunsKernel(const __grid_constant__ Product p) {
  extern __shared__ __align__(128) char shared[];
  const int rows = p.matrices[0].rows, each = BlockRows(p.routing), warp = Warp();
  const int parts = CeilDiv(rows, each), begin = blockIdx.x % parts * each;
  TakeTurn();
  const TokenGroup group = p.routing.groups[blockIdx.x / parts];
  if (group.count == 0) return;
  // The last octet is filled with copies of the last token.
  for (int token = warp; token < (group.count + 7) / 8 * 8; token += kWarps) {
    const int64_t pair = p.routing.order[group.first + min(token, group.count - 1)];
    const void* const from = Advance(p.input, T, pair / p.routing.fan_out * p.columns);
    for (int column = 8 * Lane(); column < p.columns; column += 256) {
      CopyPiece(shared + token * TokenPitch(p.columns) + 2 * column, Advance(from, T, column));
    }
  }
  CommitCopies();
  AwaitCopyGroups<0>(0);
  __syncthreads();
  SwitchRuns<T>(p.matrices[0], [&](auto tag) {
#pragma unroll 1
    for (int row = begin + warp * kWeightTileRows; row < min(begin + each, rows);
         row += kWarps * kWeightTileRows) {
      MultiplyTile<T, typename decltype(tag)::Type>(p, group, row, shared);
    }
  });
}

}  // namespace

bool TryRuns(const Product& p, const Queue& queue) {
  const Routing& routing = p.routing;
  const size_t bytes = size_t{1} * routing.group_size * TokenPitch(p.columns);
  if (!routing.experts || p.count != 1 || p.residual || p.output_type != p.type ||
      !FitsRuns(p.matrices[0], p.type) || !Aligned(p.input, 16) ||
      routing.group_size > 8 * kOctets || bytes > static_cast<size_t>(SharedRoom(queue))) {
    return false;
  }
  const int64_t blocks = routing.group_count * CeilDiv(p.matrices[0].rows, BlockRows(routing));
  WithHalfType(p.type, [&](auto type) {
    Launch(RunsKernel<type()>, {blocks, 32 * kWarps, bytes}, queue, p);
  });
  return true;
}

}  // namespace ortgdn::cuda
