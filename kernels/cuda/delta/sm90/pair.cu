// The chunked prefill on Hopper. A cluster of two blocks takes one head of one request: one builds
// the Records and the other scans them. So a Record never touches global memory, and 48 heads keep
// 96 multiprocessors busy.
#include <cudaTypedefs.h>

#include "cuda/common/launch.cuh"
#include "cuda/delta/sm90/pair.cuh"
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "cuda/delta/sm90/prepare.cuh"
#include "cuda/delta/sm90/scan.cuh"
#endif

namespace ortgdn::cuda {
namespace {

constexpr int kThreads = 32 * kSlabs * kDesks;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

static_assert(32 * (kStateWarps + kFeederWarps) == kThreads);

// The scanning block's feeders give registers to its other warps. The mixer's norm needs more.
template <bool kMixer>
constexpr int kFeederRegisters = kMixer ? 64 : 56;
template <bool kMixer>
constexpr int kStateRegisters = 2 * 65536 / kThreads - kFeederRegisters<kMixer>;

ORTGDN_DEVICE void SetUp(PairMemory& m, bool scans) {
  const unsigned i = threadIdx.x;
  if (i < kStages) m.filled[i].Init(1), m.consumed[i].Init(kStateWarps);
  if (i < kDesks) m.loaded[i].Init(2), m.admitted[i].Init(1), m.delivered[i].Init(1);
  const unsigned j = i / 32 / kSlabs, square = i / 32 % kSlabs;
  if (scans && square < j) {
    for (Stage& stage : m.stages) stage.record[j].m[square].rows[Lane()] = {};
  }
  FenceBeforeCopies();
  PublishBarriers();
  __syncthreads();
  ClusterBarrier();
}

#endif

template <DType T, bool kMixer>
__global__ void __launch_bounds__(kThreads, 1)
    PairKernel(const __grid_constant__ Recurrence p, const __grid_constant__ Pass pass,
               const __grid_constant__ Maps maps) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ char shared[];
  const int start = (SharedAddress(shared) + kSwizzleAlignment - 1) & ~(kSwizzleAlignment - 1);
  PairMemory& m = *static_cast<PairMemory*>(__cvta_shared_to_generic(Uniform(start)));
  const bool scans = blockIdx.x % 2;
  if (threadIdx.x < 3) PrefetchMap(maps.of[threadIdx.x]);
  SetUp(m, scans);
  TakeTurn();
  const Job job = Job::At(p, pass, blockIdx.x / 2);
  if (job.span.count <= 0) return;
  const int warp = Warp();
  if (!scans) {
    BuildRecords<T>(job, warp, maps, m);
  } else if (warp < kStateWarps) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kStateRegisters<kMixer>));
    Scan<T>(job, warp, m);
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kFeederRegisters<kMixer>));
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

}  // namespace

void PrepareAndScanSm90(const Recurrence& p, const Pass& pass, const Queue& queue) {
  const DeltaParams& d = p.delta;
  const int64_t rows = p.mixer ? pass.window.Cells(d.batch) * kChunk : d.batch.tokens;
  const Maps maps{{
      MapOf(ScanInput(p, pass, 0), rows, d.heads.KeyWidth(), kChunk),
      MapOf(ScanInput(p, pass, 1), rows, d.heads.KeyWidth(), kChunk),
      MapOf(ScanInput(p, pass, 2), rows, d.heads.ValueWidth(), kWriterTokens),
  }};
  const Grid grid{2 * Job::Count(p, pass), kThreads, sizeof(PairMemory) + kSwizzleAlignment, 2};
  static_assert(sizeof(PairMemory) + kSwizzleAlignment <= 227 << 10);
  WithHalfType(d.type, [&](auto type) {
    Launch(p.mixer ? PairKernel<type(), true> : PairKernel<type(), false>, grid, queue, p, pass,
           maps);
  });
}

}  // namespace ortgdn::cuda
