// One block makes the schedule: a thread cuts each request, another describes each item, and a
// counting sort orders them.
#include "cuda/attention/sm90/schedule.cuh"
#include "cuda/common/block_sums.cuh"
#include "cuda/common/launch.cuh"

namespace ortgdn::cuda {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / 32, kBins = kThreads;
constexpr int kMostWaves = 2;  // that a request's splits take
// Times, in blocks of keys: to start and end an item, and to merge. Storing a split and reading it
// again takes another block for so many rows.
constexpr int kItemTime = 2, kMergeTime = 2, kRowsStoredPerBlock = 24;

// A request's first `tiles`, which are its shortest, each have `splits`.
struct Cut {
  int tiles, splits;
};

// A request has a share of the multiprocessors, by its part of the `total` blocks of keys. The
// tiles that would leave some idle in its last wave are cut to fill that, or two shorter ones.
ORTGDN_DEVICE Cut CutLastWave(const Demand& demand, int past_blocks, int budget, uint64_t total) {
  Cut cut{0, 1};
  if (!demand.tiles) return cut;
  const int share = uint64_t(demand.tiles) * demand.blocks * budget / total;
  const int tiles = share ? demand.tiles % share : 0;
  const int blocks = tiles == demand.tiles ? demand.blocks : past_blocks;
  if (!tiles || !blocks) return cut;
  int least = blocks + kItemTime;
#pragma unroll 1
  for (int waves = 1; waves <= kMostWaves; ++waves) {
    const int splits = min(min(waves * share / tiles, blocks), kMostSplits);
    const int each = (blocks + splits - 1) / splits + kItemTime + demand.rows / kRowsStoredPerBlock;
    const int time = waves * each + kMergeTime;
    if (time < least) cut = {tiles, splits}, least = time;
  }
  return cut;
}

// A request's items: its splits, and then its whole tiles.
struct Entry {
  Context context;
  Cut cut;
  int partial;  // of its first split
};

ORTGDN_DEVICE Item ItemOf(const AttentionParams& p, const Plan& plan, const Entry& entry,
                          int index) {
  const int whole = index - entry.cut.tiles * entry.cut.splits;  // negative for a split
  Work work{entry.context};
  work.splits = whole < 0 ? entry.cut.splits : 1, work.split = index % work.splits;
  work.first_row = (whole < 0 ? index / work.splits : entry.cut.tiles + whole) * plan.tile_rows;
  work.rows = min(work.context.length * p.Group() - work.first_row, plan.tile_rows);
  work.partial = entry.partial + index - work.split;
  const int2 blocks = work.Blocks(p, work.Last(p, work.rows - 1));
  return {work, blocks.x, blocks.x + blocks.y,
          static_cast<int>(CeilDiv(p.First(work.Position(p, work.rows - 1)), kKeys)),
          (work.Last(p, 0) + 1) / kKeys};
}

// Gives each thread's place in `ends` the sum up to and with its value.
ORTGDN_DEVICE void SumThroughThread(int value, int (&ends)[kThreads]) {
  ends[threadIdx.x] = SumBefore<kWarps>(value) + value;
  __syncthreads();
}

// Prompts and decoding requests are bound by different things. So those that need one team and
// those that need two are each cut as if they were alone.
__global__ void __launch_bounds__(kThreads)
    ScheduleKernel(const __grid_constant__ AttentionParams p, const __grid_constant__ Plan plan,
                   Schedule schedule, Item* unsorted) {
  __shared__ unsigned long long totals[2], tiles;
  __shared__ int longest, ends[kThreads], bins[kBins];
  __shared__ Entry entries[kThreads];
  __shared__ Schedule::Counts counts;
  ReleaseSuccessor();
  const int requests = p.batch.requests, own = threadIdx.x;
  if (own == 0) totals[0] = totals[1] = tiles = longest = 0, counts = {};
  bins[own] = 0;
  __syncthreads();

  const auto context_of = [&](int request) {
    if (request >= requests) return Context{};
    return p.selection ? p[request] : p.Wanted(p[request]);  // the mask covers whole requests
  };
#pragma unroll 1
  for (int first = Warp() * 32; first < requests; first += kThreads) {
    const Demand demand = DemandOf(p, plan, context_of(first + Lane()));
#pragma unroll
    for (int wide = 0; wide < 2; ++wide) {
      const uint64_t blocks = uint64_t(demand.tiles) * demand.blocks;
      const uint64_t sum = SumThroughLane((demand.rows > kTeamRows) == wide ? blocks : 0);
      if (Lane() == 31 && sum) atomicAdd(&totals[wide], sum);
    }
    const uint64_t sum = SumThroughLane(uint64_t(demand.tiles));
    if (Lane() == 31) atomicAdd(&tiles, sum);
    atomicMax(&longest, demand.blocks);
  }
  __syncthreads();

  const float per_block = __fdividef(kBins - 1, longest + 1);
  const auto bin_of = [&](const Item& item) {
    return max(kBins - 1 - static_cast<int>((item.end - item.first) * per_block), 0);
  };
  const int budget = schedule.most_splits ? plan.budget : 0;
  // Requests that overlap, which is an error, may have more tiles than there is room for.
  const bool fits = tiles <= static_cast<uint64_t>(schedule.most_items - schedule.most_splits);
  int items = 0;
#pragma unroll 1
  for (int first = 0; fits && first < requests; first += kThreads) {
    const Context context = context_of(first + own);
    const Demand demand = DemandOf(p, plan, context);
    const int past_blocks = context.past / kKeys - p.First(context.past) / kKeys;
    const Cut cut = CutLastWave(demand, past_blocks, budget, totals[demand.rows > kTeamRows]);
    const int splits = cut.tiles * cut.splits;
    if (splits) atomicMax(&counts.most_split_rows, demand.rows);
    entries[own] = {context, cut, splits ? atomicAdd(&counts.splits, splits) : 0};
    SumThroughThread(demand.tiles - cut.tiles + splits, ends);
    const int count = ends[kThreads - 1];
#pragma unroll 1
    for (int i = own; i < count; i += kThreads) {
      int owner = 0;
#pragma unroll
      for (int step = kThreads / 2; step; step /= 2)
        owner += ends[owner + step - 1] <= i ? step : 0;
      const Item item = ItemOf(p, plan, entries[owner], i - (owner ? ends[owner - 1] : 0));
      unsorted[items + i] = item;
      atomicAdd(&bins[bin_of(item)], 1);
      if (item.work.splits > 1) schedule.splits[item.work.partial + item.work.split] = item.work;
    }
    items += count;
    __syncthreads();
  }

  SumThroughThread(bins[own], ends);
#pragma unroll 1
  for (int i = own; i < items; i += kThreads) {
    const Item item = unsorted[i];
    schedule.items[atomicSub(&ends[bin_of(item)], 1) - 1] = item;
  }
  if (own == 0) *schedule.counts = {items, counts.splits, counts.most_split_rows, 0};
  AwaitPredecessor();
}

int MostSplits(const AttentionParams& p, const Plan& plan) {
  const int each_kind = kMostWaves * plan.budget;
  if (p.batch.requests > 1) return (1 + (p.batch.MostRows() * p.Group() > kTeamRows)) * each_kind;
  if (p.wanted_count >= 0) return each_kind;
  // Splits cannot shorten a last wave that is nearly full.
  const int last_wave = (MostTiles(p, plan) - 1) % plan.budget + 1;
  return each_kind / last_wave > kMostWaves ? each_kind : 0;
}

}  // namespace

Schedule MakeSchedule(const AttentionParams& p, const Plan& plan, const Queue& queue) {
  const int most_splits = MostSplits(p, plan);
  Schedule schedule{MostTiles(p, plan) + most_splits, most_splits};
  schedule.counts = Allocate<Schedule::Counts>(1, queue);
  schedule.items = Allocate<Item>(2 * schedule.most_items, queue);
  schedule.splits = Allocate<Work>(most_splits, queue);
  Launch(ScheduleKernel, {1, kThreads}, queue, p, plan, schedule,
         schedule.items + schedule.most_items);
  return schedule;
}

}  // namespace ortgdn::cuda
