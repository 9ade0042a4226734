// The scan on mma.sync, within 99 KB of shared memory. Each half of a chunk's products hides the
// copies that the other half needs.
#include "cuda/launch.cuh"
#include "cuda/writer.cuh"

namespace ortgdn::cuda {
namespace {

constexpr int kThreads = 32 * kStateWarps;

struct Shared {
  TokenTile query, key, values[2];
  Record record;  // its scales go unused, for the pair below
  Scales scales[2];
};
static_assert(sizeof(Shared) <= 99 << 10);

// Writes zeros unless `real`.
ORTGDN_DEVICE void CopyPiece(void* to, const void* from, bool real = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(SharedAddress(to)), "l"(from),
               "r"(real ? 16 : 0)
               : "memory");
}

ORTGDN_DEVICE void CopyBytes(void* to, const void* from, int bytes) {
  for (int i = threadIdx.x; i < bytes / 16; i += kThreads) {
    CopyPiece(static_cast<uint4*>(to) + i, static_cast<const uint4*>(from) + i);
  }
}

ORTGDN_DEVICE void AwaitCopies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

template <DType T>
ORTGDN_DEVICE void CopyInputs(const Job& job, int n, Shared& m) {
#pragma unroll
  for (int section = 0; section < 3; ++section) {
    const Rows rows = ScanInput(job.p, job.pass, section);
    TokenTile& tile = section == 0 ? m.query : section == 1 ? m.key : m.values[n % 2];
    const int channel = threadIdx.x % 16 * 8;
    for (int t = threadIdx.x / 16; t < kChunk; t += kThreads / 16) {
      const bool real = t < job.Remaining(n);
      const int64_t row = job.InputRow(n) + (real ? t : 0);
      CopyPiece(&tile.pieces[TokenTile::Index(t, channel)],
                Advance(rows.data, T, row * rows.stride + job.InputColumn(section) + channel),
                real);
    }
  }
  CopyBytes(&m.scales[n % 2], &job.RecordOf(n)->scales, sizeof(Scales));
}

// sum += state times the transpose of a tile.
template <DType T>
ORTGDN_DEVICE void Project(float (&sum)[32], const uint4 (&state)[8], TokenTile& tile) {
#pragma unroll
  for (int k = 0; k < 8; ++k) {
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      Mma<T>(sum + 8 * n, state[k],
             LoadBlock(&tile.pieces[TokenTile::ChannelsFirst(16 * n, 16 * k)]));
    }
  }
}

// sum += residual times one of a record's matrices.
template <DType T, bool kUpperTriangular, int kAcross>
ORTGDN_DEVICE void Spread(float* sum, const uint4 (&residual)[4], const Core (&cores)[8][kAcross]) {
#pragma unroll
  for (int k = 0; k < 4; ++k) {
#pragma unroll
    for (int n = kUpperTriangular ? k : 0; n < kAcross / 2; ++n) {
      const Core& core = cores[2 * k + Lane() / 8 % 2][2 * n + Lane() / 16];
      Mma<T>(sum + 8 * n, residual[k], LoadBlockTransposed(core.words + Lane() % 8 * 4));
    }
  }
}

template <DType T, bool kMixer>
__global__ void __launch_bounds__(kThreads, 1)
    ScanKernel(const __grid_constant__ Recurrence p, const __grid_constant__ Pass pass) {
  extern __shared__ __align__(128) uint4 shared[];
  Shared& m = *reinterpret_cast<Shared*>(shared);
  TakeTurn();
  const Job job(p, pass);
  if (job.span.count <= 0) return;
  CopyInputs<T>(job, 0, m);
  StateRows<T> state(job, Warp());
  Writer<T, kMixer, 8> writer(job, threadIdx.x / 32 * 8);

  for (int n = 0; n < job.span.count; ++n) {
    TokenTile& values = m.values[n % 2];
    const Scales& scales = m.scales[n % 2];
    AwaitCopies();
    CopyBytes(&m.record, job.RecordOf(n), offsetof(Record, scales));
    uint4 operand[8], residual[4];
    float recalled[32] = {}, output[32] = {};
    state.Operand(operand);
    Project<T>(recalled, operand, m.key);
    Project<T>(output, operand, m.query);
    state.LoadValues(values, residual);
    state.Residual(residual, recalled, state.Mine(scales.key), job.Remaining(n));
    state.Mine(scales.query).Apply(output);
    state.Decay(scales.state);

    AwaitCopies();
    if (n + 1 < job.span.count) CopyInputs<T>(job, n + 1, m);
    Spread<T, true>(output, residual, m.record.m);
    state.StageOutput(output, values);
    Spread<T, false>(state.s, residual, m.record.w);
    __syncthreads();
    writer.Write(values);
  }
  state.Store(job);
}

}  // namespace

void ScanSm80(const Recurrence& p, const Pass& pass, const Queue& queue) {
  WithHalfType(p.delta.type, [&](auto type) {
    Launch(p.mixer ? ScanKernel<type(), true> : ScanKernel<type(), false>,
           {ScanBlocks(p, pass), kThreads, sizeof(Shared)}, queue, p, pass);
  });
}

}  // namespace ortgdn::cuda
