// The chunked prefill on Hopper. A cluster of blocks, a crew, takes one head of one request: some
// build the Records and the others scan them. So a Record never touches global memory. The fewer
// the heads, the larger the crews; the results are the same bits with any.
#include <cudaTypedefs.h>

#include "cuda/common/launch.cuh"
#include "cuda/delta/sm90/roster.cuh"
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "cuda/delta/sm90/feed.cuh"
#include "cuda/delta/sm90/prepare.cuh"
#include "cuda/delta/sm90/scan.cuh"
#endif

namespace ortgdn::cuda {
namespace {

constexpr int kThreads = 32 * kSlabs * kDesks;
constexpr size_t kSharedBytes = sizeof(CrewMemory) + kSwizzleAlignment;
static_assert(kSharedBytes <= 227 << 10);

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

static_assert(32 * (kStateWarps + kFeederWarps) == kThreads);

// A block starts with the same registers for every thread, and a scanning one shares them out.
constexpr int kEvenRegisters = 65536 / kThreads, kIdleRegisters = 24;

template <int kRegisters>
ORTGDN_DEVICE void SetRegisters() {
  if constexpr (kRegisters > kEvenRegisters) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
  } else if constexpr (kRegisters < kEvenRegisters) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
  }
}

// One of kParts scanning blocks.
template <DType T, bool kMixer, int kParts>
ORTGDN_DEVICE void ScanJobs(const Recurrence& p, Roster& roster, const Crew& crew, unsigned part,
                            const Maps& maps, CrewMemory& m) {
  constexpr int kFeederRegisters = kParts > 1 ? kEvenRegisters : kMixer ? 80 : 48;
  constexpr int kStateRegisters =
      2 * kEvenRegisters - (kParts > 1 ? kIdleRegisters : kFeederRegisters);
  const int warp = Warp();
  if (warp >= kStateWarps) {
    SetRegisters<kFeederRegisters>();
    Feeder<T, kMixer, kParts> feeder(crew, part, warp - kStateWarps, maps, m);
    if (kMixer) feeder.LoadWeights(p.norm);
    roster.ForEach([&](const Job& job) { feeder.Work(job); });
  } else if (kParts > 1 && warp / 4 != part) {
    SetRegisters<kIdleRegisters>();
  } else {
    SetRegisters<kStateRegisters>();
    Intake intake(crew, threadIdx.x == 128 * part, m);
    roster.ForEach([&](const Job& job) {
      StateRows<T> state(job, warp);
      if (T == DType::kFloat16 && !kMixer &&
          Uniform(WarpgroupProducts<T>::Any(1 + warp / 4, state.Huge()))) {
        ScanInFloat(job, state, intake);
      } else {
        Scan<T, kStateRegisters>(job, state, intake);
      }
      state.Store(job);
    });
  }
}

ORTGDN_DEVICE void SetUp(CrewMemory& m, const Crew& crew, bool scans) {
  const unsigned i = threadIdx.x;
  if (i < kStages) m.filled[i].Init(1), m.consumed[i].Init(kStateWarps / crew.scanners);
  if (i < 2 * kFeederWarps) m.twin_sent[i / kFeederWarps][i % kFeederWarps].Init(1);
  if (i < kDesks) {
    m.loaded[i].Init(2), m.admitted[i].Init(crew.scanners), m.delivered[i].Init(crew.scanners);
  }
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
    CrewKernel(const __grid_constant__ Recurrence p, const __grid_constant__ Pass pass,
               const __grid_constant__ Shift shift, const __grid_constant__ Maps maps) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ char shared[];
  const int start = (SharedAddress(shared) + kSwizzleAlignment - 1) & ~(kSwizzleAlignment - 1);
  CrewMemory& m = *static_cast<CrewMemory*>(__cvta_shared_to_generic(Uniform(start)));
  const Crew& crew = shift.crew;
  const unsigned rank = Rank();
  // Where requests differ, the short kernel comes first, so their lengths are already there.
  Roster roster(p, pass, shift);
  if (roster.Done()) {
    if (roster.Awaits()) OutlastPredecessor();
    ReleaseSuccessor();
    return OutlastPredecessor();
  }
  if (threadIdx.x < 3) PrefetchMap(maps.of[threadIdx.x]);
  SetUp(m, crew, rank < crew.scanners);
  if (roster.Awaits()) AwaitPredecessor();
  ReleaseSuccessor();

  if (rank >= crew.scanners) {
    Clerk<T> clerk(crew, rank - crew.scanners, Warp(), maps, m);
    roster.ForEach([&](const Job& job) { clerk.Work(job); });
    clerk.AwaitDelivery();
    OutlastPredecessor();
  } else if (crew.scanners > 1) {
    ScanJobs<T, kMixer, 2>(p, roster, crew, rank, maps, m);
  } else {
    ScanJobs<T, kMixer, 1>(p, roster, crew, 0, maps, m);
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

constexpr Crew kPair{1, 1};
constexpr int kRowsForMoreCrews = 1024;
constexpr int kMostWithLead = 256;  // requests, which every warp looks through

Grid GridOf(const Crew& crew, int64_t crews) {
  return {crews * crew.Size(), kThreads, kSharedBytes, static_cast<int>(crew.Size())};
}

// How many crews run at once. A cluster cannot span two of the GPU's groups of multiprocessors.
int Room(const Crew& crew) {
  return ClustersAtOnce(reinterpret_cast<const void*>(CrewKernel<DType::kBFloat16, false>),
                        GridOf(crew, 1));
}

// The fastest crew of which there is room for one to each job.
Crew Hire(int64_t jobs) {
  for (const Crew crew : {Crew{2, 3}, Crew{2, 2}, Crew{1, 2}}) {
    if (jobs <= Room(crew)) return crew;
  }
  return kPair;
}

}  // namespace

bool SplitsHeadsSm90(int64_t jobs) { return Hire(jobs).scanners > 1; }

void PrepareAndScanSm90(const Recurrence& p, const Pass& pass, const Queue& queue) {
  const DeltaParams& d = p.delta;
  const int64_t rows = p.mixer ? pass.window.Cells(d.batch) * kChunk : d.batch.tokens;
  const auto launch = [&](const Shift& shift) {
    const Crew& crew = shift.crew;
    const Maps maps{{
        MapOf(ScanInput(p, pass, 0), rows, d.heads.KeyWidth(), kChunk),
        MapOf(ScanInput(p, pass, 1), rows, d.heads.KeyWidth(), kChunk),
        MapOf(ScanInput(p, pass, 2), rows, d.heads.ValueWidth(), crew.scanners * kWriterTokens),
    }};
    WithHalfType(d.type, [&](auto type) {
      Launch(p.mixer ? CrewKernel<type(), true> : CrewKernel<type(), false>,
             GridOf(crew, shift.crews), queue, p, pass, shift, maps);
    });
  };
  const int64_t jobs = Job::Count(p, pass);
  const unsigned heads = d.heads.value_heads;
  const Crew crew = pass.window.chunks > 1 ? Hire(jobs) : kPair, lead = Hire(heads);
  const int room = Room(crew);
  if (Alike(d.batch)) {
    // Each crew stays for several jobs, and builds the next while it ends the last.
    return launch({crew, Pick::kAll, static_cast<unsigned>(EvenPart(jobs, room))});
  }
  // Crews without work cost time too, so there are more than fit only if there is much to do.
  const unsigned crews = std::min(jobs, heads * (CeilDiv(room, heads) + rows / kRowsForMoreCrews));
  const float saving = lead.scanners > crew.scanners ? 0.5f : 0.2f;
  const float cost = static_cast<float>(heads) / room;
  const bool may_lead = d.batch.offsets && lead.Size() > crew.Size() &&
                        pass.window.requests <= kMostWithLead &&
                        std::min(rows, d.batch.MostRows()) * saving >= kStartChunks * kChunk;
  if (may_lead) launch({lead, Pick::kLead, heads, saving, cost});
  launch({crew, may_lead ? Pick::kRest : Pick::kAll, crews, saving, cost});
}

}  // namespace ortgdn::cuda
