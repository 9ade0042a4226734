// The chunked prefill on Hopper. A cluster of blocks takes one head of one request: some
// build the Records and the others scan them. So a Record never touches global memory. The fewer
// the heads, the larger the clusters; the results are the same bits with any.
#include "cuda/common/encode_map.cuh"
#include "cuda/delta/sm90/job_scheduler.cuh"
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "cuda/delta/sm90/prepare.cuh"
#include "cuda/delta/sm90/scan.cuh"
#include "cuda/delta/sm90/tma_producer.cuh"
#endif

namespace ortgdn::cuda {
namespace {

constexpr int kThreads = 32 * kSubChunks * kScratchpads;
constexpr size_t kSharedBytes = sizeof(ClusterMemory) + kSwizzleAlignment;
static_assert(kSharedBytes <= 227 << 10);

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

static_assert(32 * (kStateWarps + kProducerWarps) == kThreads);

// A block starts with the same registers for every thread, and a scanning one shares them out.
constexpr int kEvenRegisters = 65536 / kThreads, kIdleRegisters = 24;

template <int kRegisters>
ORTGDN_DEVICE void SetRegisters() {
  if constexpr (kRegisters > kEvenRegisters) {
    TakeRegisters<kRegisters>();
  } else if constexpr (kRegisters < kEvenRegisters) {
    YieldRegisters<kRegisters>();
  }
}

// One of kParts scanning blocks.
template <DType T, bool kMixer, int kParts>
ORTGDN_DEVICE void ScanJobs(const Recurrence& p, JobScheduler& scheduler,
                            const ClusterShape& cluster, unsigned part, const Maps& maps,
                            ClusterMemory& m) {
  constexpr int kProducerRegisters = kParts > 1 ? kEvenRegisters : kMixer ? 80 : 48;
  constexpr int kStateRegisters =
      2 * kEvenRegisters - (kParts > 1 ? kIdleRegisters : kProducerRegisters);
  const int warp = Warp();
  if (warp >= kStateWarps) {
    SetRegisters<kProducerRegisters>();
    TmaProducer<T, kMixer, kParts> producer(cluster, part, warp - kStateWarps, maps, m);
    if (kMixer) producer.LoadWeights(p.norm);
    scheduler.ForEach([&](const Job& job) { producer.Work(job); });
  } else if (kParts > 1 && warp / 4 != part) {
    SetRegisters<kIdleRegisters>();
  } else {
    SetRegisters<kStateRegisters>();
    ScanConsumer consumer(cluster, threadIdx.x == 128 * part, m);
    scheduler.ForEach([&](const Job& job) {
      StateRows<T> state(job, warp);
      if (T == DType::kFloat16 && !kMixer &&
          Uniform(WarpgroupProducts<T>::Any(1 + warp / 4, state.Huge()))) {
        ScanInFloat(job, state, consumer);
      } else {
        Scan<T, kStateRegisters>(job, state, consumer);
      }
      state.Store(job);
    });
  }
}

ORTGDN_DEVICE void SetUp(ClusterMemory& m, const ClusterShape& cluster, bool scans) {
  const unsigned i = threadIdx.x;
  if (i < kStages) m.filled[i].Init(1), m.consumed[i].Init(kStateWarps / cluster.scanners);
  if (i < 2 * kProducerWarps) m.twin_sent[i / kProducerWarps][i % kProducerWarps].Init(1);
  if (i < kScratchpads) {
    m.loaded[i].Init(2), m.admitted[i].Init(cluster.scanners),
        m.delivered[i].Init(cluster.scanners);
  }
  const unsigned j = i / 32 / kSubChunks, square = i / 32 % kSubChunks;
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
    ChunkedKernel(const __grid_constant__ Recurrence p, const __grid_constant__ Pass pass,
                  const __grid_constant__ JobSchedule schedule, const __grid_constant__ Maps maps) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ char shared[];
  const int start = (SharedAddress(shared) + kSwizzleAlignment - 1) & ~(kSwizzleAlignment - 1);
  ClusterMemory& m = *static_cast<ClusterMemory*>(__cvta_shared_to_generic(Uniform(start)));
  const ClusterShape& cluster = schedule.cluster;
  const unsigned rank = Rank();
  // Where requests differ, the short kernel comes first, so their lengths are already there.
  JobScheduler scheduler(p, pass, schedule);
  if (scheduler.Done()) {
    if (scheduler.Awaits()) OutlastPredecessor();
    ReleaseSuccessor();
    return OutlastPredecessor();
  }
  if (threadIdx.x < 3) PrefetchMap(maps.of[threadIdx.x]);
  SetUp(m, cluster, rank < cluster.scanners);
  if (scheduler.Awaits()) AwaitPredecessor();
  ReleaseSuccessor();

  if (rank >= cluster.scanners) {
    BuilderWarp<T> builder(cluster, rank - cluster.scanners, Warp(), maps, m);
    scheduler.ForEach([&](const Job& job) { builder.Work(job); });
    builder.AwaitDelivery();
    OutlastPredecessor();
  } else if (cluster.scanners > 1) {
    ScanJobs<T, kMixer, 2>(p, scheduler, cluster, rank, maps, m);
  } else {
    ScanJobs<T, kMixer, 1>(p, scheduler, cluster, 0, maps, m);
  }
#endif
}

CUtensorMap MapOf(const Rows& matrix, int64_t rows, int64_t columns, cuuint32_t box_rows) {
  const cuuint64_t extents[] = {static_cast<cuuint64_t>(columns), static_cast<cuuint64_t>(rows)};
  const cuuint64_t row_bytes = 2 * matrix.stride;
  const cuuint32_t box[] = {64, box_rows};
  return EncodeMap(CU_TENSOR_MAP_DATA_TYPE_UINT16, matrix.data, extents, &row_bytes, box);
}

constexpr ClusterShape kPair{1, 1};
constexpr int kRowsForMoreClusters = 1024;
constexpr int kMostWithLead = 256;  // requests, which every warp looks through

Grid GridOf(const ClusterShape& cluster, int64_t clusters) {
  return {clusters * cluster.Size(), kThreads, kSharedBytes, static_cast<int>(cluster.Size())};
}

// How many clusters run at once. A cluster cannot span two of the GPU's groups of multiprocessors.
int Room(const ClusterShape& cluster) {
  return ClustersAtOnce(reinterpret_cast<const void*>(ChunkedKernel<DType::kBFloat16, false>),
                        GridOf(cluster, 1));
}

// The fastest cluster of which there is room for one to each job.
ClusterShape ChooseShape(int64_t jobs) {
  for (const ClusterShape cluster : {ClusterShape{2, 3}, ClusterShape{2, 2}, ClusterShape{1, 2}}) {
    if (jobs <= Room(cluster)) return cluster;
  }
  return kPair;
}

}  // namespace

bool SplitsHeadsSm90(int64_t jobs) { return ChooseShape(jobs).scanners > 1; }

void PrepareAndScanSm90(const Recurrence& p, const Pass& pass, const Queue& queue) {
  const DeltaParams& d = p.delta;
  const int64_t rows = p.mixer ? pass.window.Cells(d.batch) * kChunk : d.batch.tokens;
  const auto launch = [&](const JobSchedule& schedule) {
    const ClusterShape& cluster = schedule.cluster;
    const Maps maps{{
        MapOf(ScanInput(p, pass, 0), rows, d.heads.KeyWidth(), kChunk),
        MapOf(ScanInput(p, pass, 1), rows, d.heads.KeyWidth(), kChunk),
        MapOf(ScanInput(p, pass, 2), rows, d.heads.ValueWidth(), cluster.scanners * kWriterTokens),
    }};
    WithHalfType(d.type, [&](auto type) {
      Launch(p.mixer ? ChunkedKernel<type(), true> : ChunkedKernel<type(), false>,
             GridOf(cluster, schedule.clusters), queue, p, pass, schedule, maps);
    });
  };
  const int64_t jobs = Job::Count(p, pass);
  const unsigned heads = d.heads.value_heads;
  const ClusterShape cluster = pass.window.chunks > 1 ? ChooseShape(jobs) : kPair,
                     lead = ChooseShape(heads);
  const int room = Room(cluster);
  if (Alike(d.batch)) {
    // Each cluster stays for several jobs, and builds the next while it ends the last.
    return launch({cluster, Pick::kAll, static_cast<unsigned>(EvenPart(jobs, room))});
  }
  // Clusters without work cost time too, so there are more than fit only if there is much to do.
  const unsigned clusters =
      std::min(jobs, heads * (CeilDiv(room, heads) + rows / kRowsForMoreClusters));
  const float saving = lead.scanners > cluster.scanners ? 0.5f : 0.2f;
  const float cost = static_cast<float>(heads) / room;
  const bool may_lead = d.batch.offsets && lead.Size() > cluster.Size() &&
                        pass.window.requests <= kMostWithLead &&
                        std::min(rows, d.batch.MostRows()) * saving >= kStartChunks * kChunk;
  if (may_lead) launch({lead, Pick::kLead, heads, saving, cost});
  launch({cluster, may_lead ? Pick::kRest : Pick::kAll, clusters, saving, cost});
}

}  // namespace ortgdn::cuda
