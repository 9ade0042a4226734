// The scan on mma.sync, within 99 KB of shared memory. Each half of a chunk's products hides the
// copies that the other half needs.
#include "cuda/common/copies.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/delta/sm80/portable.cuh"
#include "cuda/delta/writer.cuh"

namespace ortgdn::cuda {
namespace {

constexpr int kThreads = 32 * kStateWarps;

struct Shared {
  TokenTile query, key, values[2];
  Record record;  // its scales go unused, for the pair below
  Scales scales[2][kSubChunks];
};
static_assert(sizeof(Shared) <= kLeastSharedBytes);

ORTGDN_DEVICE void CopyBytes(void* to, const void* from, int bytes) {
  for (int i = threadIdx.x; i < bytes / 16; i += kThreads) {
    CopyPiece(static_cast<uint4*>(to) + i, static_cast<const uint4*>(from) + i);
  }
}

template <DType T>
ORTGDN_DEVICE void CopyInputs(const Job& job, int n, Shared& m) {
  CopyTile<T, kThreads>(m.query, job, n, 0);
  CopyTile<T, kThreads>(m.key, job, n, 1);
  CopyTile<T, kThreads>(m.values[n % 2], job, n, 2);
#pragma unroll
  for (int k = 0; k < kSubChunks; ++k) {
    CopyBytes(&m.scales[n % 2][k], &job.RecordOf(n)[k].scales, sizeof(Scales));
  }
}

// sum += residual times one sub-chunk's squares, from `first` on.
template <DType T, int N>
ORTGDN_DEVICE void Spread(float* sum, const uint4& residual, const Square (&squares)[N],
                          int first) {
#pragma unroll
  for (int n = first; n < N; ++n) {
    Mma<T>(sum + 8 * n, residual, LoadBlockTransposed(&squares[n].rows[Lane()]));
  }
}

template <DType T, bool kMixer>
__global__ void __launch_bounds__(kThreads, 1)
    ScanKernel(const __grid_constant__ Recurrence p, const __grid_constant__ Pass pass) {
  extern __shared__ __align__(128) uint4 shared[];
  Shared& m = *reinterpret_cast<Shared*>(shared);
  TakeTurn();
  const Job job = Job::At(p, pass, blockIdx.x);
  if (job.span.count <= 0 || job.Taken()) return;
  CopyInputs<T>(job, 0, m);
  StateRows<T> state(job, Warp());
  Writer<T, kMixer> writer(job, static_cast<const uint4*>(p.norm.weight),
                           threadIdx.x / 32 * kWriterTokens);

  for (int n = 0; n < job.span.count; ++n) {
    TokenTile& values = m.values[n % 2];
    const Scales& scales = m.scales[n % 2][0];
    AwaitCopies();
    CopyBytes(&m.record, job.RecordOf(n), sizeof(Record));
    uint4 operand[8], residual[4];
    float recalled[32], output[32];
    state.Operand(operand);
    Project<WarpProducts<T>>(recalled, operand, m.key);
    Project<WarpProducts<T>>(output, operand, m.query);
    state.LoadValues(values, residual);
    state.Residual(residual, recalled, state.Mine(scales.key, sizeof(Scales)), job.Remaining(n));
    state.Mine(scales.query, sizeof(Scales)).Apply(output);
    state.Decay(scales.state);

    AwaitCopies();
    if (n + 1 < job.span.count) CopyInputs<T>(job, n + 1, m);
#pragma unroll
    for (int k = 0; k < kSubChunks; ++k) Spread<T>(output, residual[k], m.record[k].m, k);
    state.StageOutput(output, values);
#pragma unroll
    for (int k = 0; k < kSubChunks; ++k) Spread<T>(state.s, residual[k], m.record[k].w, 0);
    __syncthreads();
    writer.Write(values, [] {}, nullptr);
  }
  state.Store(job);
}

}  // namespace

void ScanSm80(const Recurrence& p, const Pass& pass, const Queue& queue) {
  WithHalfType(p.delta.type, [&](auto type) {
    Launch(p.mixer ? ScanKernel<type(), true> : ScanKernel<type(), false>,
           {Job::Count(p, pass), kThreads, sizeof(Shared)}, queue, p, pass);
  });
}

}  // namespace ortgdn::cuda
