// The scan on Hopper. Two warpgroups hold 64 state rows each and take turns at the tensor cores;
// every accumulator becomes the next wgmma's register operand. The other warps feed them through
// three stages of TMA copies and write their outputs.
#include <cudaTypedefs.h>

#include "cuda/hopper.cuh"
#include "cuda/launch.cuh"
#include "cuda/writer.cuh"

namespace ortgdn::cuda {
namespace {

constexpr unsigned kStages = 3;
constexpr int kSwizzleAlignment = 1024;

// The mixer's norm needs a second warpgroup of feeders.
template <bool kMixer>
struct Crew {
  static constexpr int kFeederWarps = kMixer ? 8 : 4;
  static constexpr int kFeederTokens = kChunk / kFeederWarps;
  static constexpr int kThreads = 32 * (kStateWarps + kFeederWarps);
  static constexpr int kStateRegisters = kMixer ? 200 : 216, kFeederRegisters = kMixer ? 56 : 72;
  static_assert(32 * (kStateWarps * kStateRegisters + kFeederWarps * kFeederRegisters) <=
                65536 / kThreads / 8 * 8 * kThreads);
};

struct alignas(kSwizzleAlignment) Stage {
  TokenTile query, key, values;
  Record record;
};

struct Shared {
  Stage stages[kStages];
  Barrier filled[kStages];    // the copies have landed
  Barrier consumed[kStages];  // the products are done, and the output is staged in `values`
};

struct Maps {
  CUtensorMap of[3];  // q, k, v
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// sum = state times the transpose of a tile.
template <DType T>
ORTGDN_DEVICE void Project(float (&sum)[32], const uint4 (&state)[8], const TokenTile& tile) {
  const uint64_t base = Describe(&tile, 16, 8 * 8 * sizeof(uint4), true);
  BeginProducts();
#pragma unroll
  for (int k = 0; k < 8; ++k) {
    Wgmma<T, false>(sum, state[k], base + k / 4 * TokenTile::kHalf + k % 4 * 2, k > 0);
  }
  CommitProducts();
}

// sum += residual times one of a record's matrices.
template <DType T, int N, int kAcross>
ORTGDN_DEVICE void Spread(float (&sum)[N], const uint4 (&residual)[4],
                          const Core (&cores)[8][kAcross]) {
  const uint64_t base = Describe(cores, sizeof(cores[0]), sizeof(Core), false);
  Pin(sum);
  BeginProducts();
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    Wgmma<T, true>(sum, residual[k], base + 2 * k * sizeof(cores[0]) / 16, true);
  }
  CommitProducts();
}

// Each stretch of arithmetic runs under one of this warpgroup's own products.
template <DType T, bool kMixer>
ORTGDN_DEVICE void Scan(const Job& job, int warp, Shared& m) {
  if (job.Resumes()) AwaitPredecessor();
  StateRows<T> state(job, warp);
  uint4 operand[8];
  state.Operand(operand);
  Pin(operand);
  asm volatile("bar.arrive 1, %0;" ::"n"(Crew<kMixer>::kThreads) : "memory");

  const unsigned chunks = Uniform(job.span.count);
  const int tokens = Uniform(job.Remaining(0));
  for (unsigned n = 0; n < chunks; ++n) {
    Stage& stage = m.stages[n % kStages];
    const Scales& scales = stage.record.scales;
    uint4 residual[4];
    float recalled[32], output[32];
    m.filled[n % kStages].Wait(n / kStages);
    const float decay = scales.state;
    state.LoadValues(stage.values, residual);
    Project<T>(recalled, operand, stage.key);
    state.Decay(decay);
    Pin(state.s);
    Project<T>(output, operand, stage.query);

    AwaitProducts<1>();
    Pin(recalled);
    state.Residual(residual, recalled, state.Mine(scales.key), tokens - n * kChunk);
    Pin(residual);
    const ColumnScales query_scales = state.Mine(scales.query);
    Spread<T>(state.s, residual, stage.record.w);

    AwaitProducts<1>();
    Pin(output);
    query_scales.Apply(output);
    Spread<T>(output, residual, stage.record.m);

    AwaitProducts<1>();
    Pin(state.s);
    state.Operand(operand);
    Pin(operand);
    AwaitProducts<0>();
    Pin(output);
    state.StageOutput(output, stage.values);
    __syncwarp();
    if (Elected()) m.consumed[n % kStages].Arrive();
  }
  state.Store(job);
}

template <DType T, bool kMixer>
ORTGDN_DEVICE void Feed(const Job& job, int warp, const Maps& maps, Shared& m) {
  const int token = warp * Crew<kMixer>::kFeederTokens, first_row = Uniform(job.InputRow(0));
  const int key_column = Uniform(job.InputColumn(0)), value_column = Uniform(job.InputColumn(2));
  const unsigned chunks = Uniform(job.span.count);
  const int first_record = Uniform(job.RecordOf(0) - job.pass.records);
  const auto copy_operands = [&](unsigned n) {
    if (n >= chunks || warp > 3 || !Elected()) return;
    Stage& stage = m.stages[n % kStages];
    Barrier& filled = m.filled[n % kStages];
    if (warp < 2) {
      TileCopy(warp ? stage.key : stage.query, 0, maps.of[warp], first_row + n * kChunk, key_column,
               CachePolicy(false), filled);
    } else if (warp == 2) {
      const Record* record = job.pass.records + (first_record + n * job.p.delta.heads.value_heads);
      BulkCopy(&stage.record, record, sizeof(Record), filled);
    } else {
      filled.ArriveExpecting(3 * sizeof(TokenTile) + sizeof(Record));
    }
  };
  // The values come later, each warp's once it has written the outputs that took their place.
  const auto copy_values = [&](unsigned n) {
    if (n >= chunks || !Elected()) return;
    TileCopy(m.stages[n % kStages].values, token, maps.of[2], first_row + n * kChunk, value_column,
             CachePolicy(true), m.filled[n % kStages]);
  };

  Writer<T, kMixer, Crew<kMixer>::kFeederTokens> writer(job, token);
  TakeTurn();
#pragma unroll 1
  for (unsigned n = 0; n < kStages; ++n) {
    copy_operands(n);
    copy_values(n);
    // The state is needed before the second chunk, and shares the way from L2.
    if (n == 0) asm volatile("bar.sync 1, %0;" ::"n"(Crew<kMixer>::kThreads) : "memory");
  }
#pragma unroll 1
  for (unsigned n = 0; n < chunks; ++n) {
    m.consumed[n % kStages].Wait(n / kStages);
    copy_operands(n + kStages);
    writer.Write(m.stages[n % kStages].values);
    __syncwarp();
    copy_values(n + kStages);
  }
}

#endif

// It may read the op's inputs before its turn: Prepare has waited for whatever wrote them.
template <DType T, bool kMixer>
__global__ void __launch_bounds__(Crew<kMixer>::kThreads, 1)
    ScanKernel(const __grid_constant__ Recurrence p, const __grid_constant__ Pass pass,
               const __grid_constant__ Maps maps) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ char shared[];
  const int start = (SharedAddress(shared) + kSwizzleAlignment - 1) & ~(kSwizzleAlignment - 1);
  Shared& m = *static_cast<Shared*>(__cvta_shared_to_generic(Uniform(start)));
  const Job job(p, pass);
  if (job.span.count <= 0) return OutlastPredecessor();
  if (threadIdx.x < kStages) {
    m.filled[threadIdx.x].Init(1);
    m.consumed[threadIdx.x].Init(kStateWarps);
    FenceBeforeCopies();
  }
  __syncthreads();
  const int warp = Warp();
  if (warp < kStateWarps) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Crew<kMixer>::kStateRegisters));
    Scan<T, kMixer>(job, warp, m);
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Crew<kMixer>::kFeederRegisters));
    Feed<T, kMixer>(job, warp - kStateWarps, maps, m);
  }
#endif
}

CUtensorMap MapOf(const Rows& matrix, int64_t rows, int64_t columns, cuuint32_t box_rows) {
  static const auto encode = [] {
    void* function;
    Check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                           cudaEnableDefault));
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  const cuuint64_t extents[] = {static_cast<cuuint64_t>(columns), static_cast<cuuint64_t>(rows)};
  const cuuint64_t row_bytes = 2 * matrix.stride;
  const cuuint32_t box[] = {64, box_rows}, steps[] = {1, 1};
  CUtensorMap map;
  if (encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, const_cast<void*>(matrix.data), extents,
             &row_bytes, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)) {
    throw std::runtime_error("the driver refused a tensor map");
  }
  return map;
}

template <DType T, bool kMixer>
void LaunchScan(const Recurrence& p, const Pass& pass, const Queue& queue) {
  const DeltaParams& d = p.delta;
  const int64_t rows = kMixer ? pass.window.Cells(d.batch) * kChunk : d.batch.tokens;
  const Maps maps{{
      MapOf(ScanInput(p, pass, 0), rows, d.heads.KeyWidth(), kChunk),
      MapOf(ScanInput(p, pass, 1), rows, d.heads.KeyWidth(), kChunk),
      MapOf(ScanInput(p, pass, 2), rows, d.heads.ValueWidth(), Crew<kMixer>::kFeederTokens),
  }};
  const Grid grid{ScanBlocks(p, pass), Crew<kMixer>::kThreads, sizeof(Shared) + kSwizzleAlignment};
  Launch(ScanKernel<T, kMixer>, grid, queue, p, pass, maps);
}

}  // namespace

void ScanSm90(const Recurrence& p, const Pass& pass, const Queue& queue) {
  WithHalfType(p.delta.type, [&](auto type) {
    (p.mixer ? LaunchScan<type(), true> : LaunchScan<type(), false>)(p, pass, queue);
  });
}

}  // namespace ortgdn::cuda
