// Builds a window's Records on mma.sync, into scratch memory. A block takes one head of one chunk.
#include "cuda/common/launch.cuh"
#include "cuda/delta/record.cuh"
#include "cuda/delta/sm80/portable.cuh"

namespace ortgdn::cuda {
namespace {

constexpr int kThreads = 32 * kSubChunks;

// Unless it follows Activate or opens the call, it runs beside the previous window's scan, which
// uses the other buffer.
template <DType T>
__global__ void __launch_bounds__(kThreads, 3)
    PrepareKernel(const __grid_constant__ Recurrence p, const __grid_constant__ Pass pass) {
  __shared__ ScratchpadOf<> m;
  const unsigned heads = p.delta.heads.value_heads;
  const int cell = blockIdx.x / heads;
  if (pass.opening || p.mixer) AwaitPredecessor();
  ReleaseSuccessor();
  const Job job(p, pass, pass.window.RequestOf(p.delta.batch, cell), blockIdx.x % heads);
  const int n = cell - job.span.cell, warp = Warp();
  if (n >= 0 && n < job.span.count) {
    CopyTile<T, kThreads>(m.query, job, n, 0);
    CopyTile<T, kThreads>(m.key, job, n, 1);
    RecordBuilder<T, WarpProducts<T>, ScratchpadOf<>> builder(job, 0, warp);
    builder.FetchGates(n);
    AwaitCopies();
    builder.Build(n, m, job.RecordOf(n)[warp], [] {}, [] {});
  }
  OutlastPredecessor();
}

}  // namespace

void PrepareSm80(const Recurrence& p, const Pass& pass, const Queue& queue) {
  const Grid grid{pass.window.Cells(p.delta.batch) * p.delta.heads.value_heads, kThreads};
  WithHalfType(p.delta.type,
               [&](auto type) { Launch(PrepareKernel<type()>, grid, queue, p, pass); });
}

}  // namespace ortgdn::cuda
