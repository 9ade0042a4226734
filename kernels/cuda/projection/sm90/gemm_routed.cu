// Groups of tokens times their experts' dense matrices, on wgmma. Four warps copy weights and
// gather tokens into a ring in shared memory. Each of the others reads one weight tile, as the left
// operand. A block for each multiprocessor takes tiles in turn.
#include "cuda/common/copies.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/common/stage_ring.cuh"
#include "cuda/projection/scalar.cuh"
#include "cuda/projection/weight_tile.cuh"
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "cuda/common/wgmma.cuh"
#endif

namespace ortgdn::cuda {
namespace {

constexpr int kWarps = 16, kCopyWarps = 4;  // the first multiply
constexpr int kStages = 3, kColumns = LineColumns(0);
constexpr int kTileBytes = WeightTileBytes(0, false, kColumns);

// wgmma's right operand is cores of eight columns, each with 16 bytes for every token. This many
// bytes from core to core let a warp write to eight of them at once.
ORTGDN_ANYWHERE constexpr int CorePitch(int tokens) { return 16 * (tokens + 1); }
ORTGDN_ANYWHERE constexpr int StageBytes(int tokens) {
  return kWarps * kTileBytes + kColumns / 8 * CorePitch(tokens);
}

// A tile is kWarps weight tiles by one group. Tiles are numbered along the rows first.
ORTGDN_ANYWHERE int RowTiles(const MatrixTask& task) {
  return (task.WeightTiles(task.rows) + kWarps - 1) / kWarps;
}

// The stages follow these in shared memory.
struct alignas(128) Barriers : RingBarriers<kStages> {};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
template <DType T, int kTokens>
class RoutedBlock {
 public:
  ORTGDN_DEVICE RoutedBlock(const TensorCoreProduct& p, char* shared)
      : p_(p),
        task_(p.tasks.of[0]),
        barriers_(*reinterpret_cast<Barriers*>(shared)),
        ring_(shared + sizeof(Barriers)) {}

  ORTGDN_DEVICE void Copy(int warp) {
    constexpr int kEach = kWarps / kCopyWarps;
    const typename Tile::Source source(task_);
    const int outputs = task_.WeightTileOutputs();
    ForEachTile([&](const TokenGroup& group, int first_tile) {
      const int first = (first_tile + kEach * warp) * outputs;
      // Lane i finds the input's row for this warp's ith token.
      const int count = (group.count - warp + kCopyWarps - 1) / kCopyWarps;
      unsigned row = group.first + warp + kCopyWarps * Lane();
      if (Lane() < count) row = p_.routing.order[row] / p_.routing.fan_out;
#pragma unroll 1
      for (int step = 0; step < p_.columns / kColumns; ++step, turn_.Advance(kStages)) {
        barriers_.emptied[turn_.stage].Wait(turn_.round + 1);
#pragma unroll
        for (int i = 0; i < kEach; ++i) {
          source.Copy(Stage() + (kEach * warp + i) * kTileBytes,
                      group.expert * task_.rows + first + i * outputs,
                      task_.rows - first - i * outputs, step);
        }
        CopyTokens(Stage() + kWarps * kTileBytes + 16 * warp, row, count, step);
        Barrier& filled = barriers_.filled[turn_.stage];
        asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(SharedAddress(&filled))
                     : "memory");
        filled.Arrive();
      }
    });
    AwaitAllCopies();
  }

  ORTGDN_DEVICE void Multiply(int warp) {
    ForEachTile([&](const TokenGroup& group, int first_tile) {
      const int outputs = task_.WeightTileOutputs();
      const bool works = (first_tile + warp / 4 * 4) * outputs < task_.rows;
      float sums[kTokens / 2] = {};
#pragma unroll 1
      for (int step = 0; step < p_.columns / kColumns; ++step, turn_.Advance(kStages)) {
        barriers_.filled[turn_.stage].Wait(turn_.round);
        if (works) MultiplyStep(sums, Tile(Stage() + warp * kTileBytes, 0));
        if (Lane() == 0) barriers_.emptied[turn_.stage].Arrive();
      }
      Pin(sums);
      Store(sums, group, (first_tile + warp) * outputs + Lane() / 4);
    });
  }

 private:
  using Tile = WeightTile<T, 0, false, kColumns>;
  static constexpr int kCorePitch = CorePitch(kTokens);

  ORTGDN_DEVICE char* Stage() const { return ring_ + turn_.stage * StageBytes(kTokens); }

  // Calls body(group, first weight tile).
  template <typename Body>
  ORTGDN_DEVICE void ForEachTile(Body body) const {
    const int row_tiles = RowTiles(task_), tiles = row_tiles * *p_.routing.used_groups;
#pragma unroll 1
    for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x)
      body(TokenGroup{p_.routing.groups[tile / row_tiles]}, tile % row_tiles * kWarps);
  }

  // A lane holds eight consecutive weights (see weight_tile.cuh), which wgmma takes as one pair of
  // each of four cores. So the words of each 32 activations are transposed.
  ORTGDN_DEVICE void CopyTokens(char* to, unsigned row, int count, int step) const {
    to += (Lane() / 16 * 4 + Lane() % 4) * kCorePitch + Lane() % 16 / 4 * 4;
    const uint32_t* const first =
        static_cast<const uint32_t*>(p_.input) + step * (kColumns / 2) + Lane();
#pragma unroll 2
    for (int i = 0; i < count; ++i) {
      const uint64_t token = __shfl_sync(kWholeWarp, row, i);
      CopyWord(to + 16 * kCopyWarps * i, first + token * static_cast<unsigned>(p_.columns / 2));
    }
  }

  ORTGDN_DEVICE void MultiplyStep(float (&sums)[kTokens / 2], const Tile& tile) const {
    const uint64_t tokens = Describe(Stage() + kWarps * kTileBytes, kCorePitch, 128, false);
    const Operands w[2] = {tile.Read(0), tile.Read(1)};
    FenceBeforeCopies();
    BeginProducts();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Wgmma<T, kTokens>(sums, i % 2 ? w[i / 2].second : w[i / 2].first,
                        tokens + i * 2 * kCorePitch / 16, true);
    }
    CommitProducts();
    AwaitProducts<0>();
  }

  // A thread has two rows, eight apart or of the gate and the up matrix, by two of each eight
  // tokens.
  ORTGDN_DEVICE void Store(const float (&sums)[kTokens / 2], const TokenGroup& group,
                           int row) const {
    int places[kTokens / 4];
#pragma unroll
    for (int i = 0; i < kTokens / 4; ++i) {
      const int token = i / 2 * 8 + Lane() % 4 * 2 + i % 2;
      places[i] =
          row < task_.rows && token < group.count ? p_.routing.order[group.first + token] : -1;
    }
#pragma unroll
    for (int i = 0; i < kTokens / 4; ++i) {
      if (places[i] < 0) return;
      const int64_t at = int64_t{places[i]} * task_.rows + row;
      const float upper = sums[i / 2 * 4 + i % 2], lower = sums[i / 2 * 4 + i % 2 + 2];
      StoreOutput<T>(task_, at, task_.swiglu ? SwiGlu(upper, lower) : upper);
      if (!task_.swiglu && row + 8 < task_.rows) StoreOutput<T>(task_, at + 8, lower);
    }
  }

  const TensorCoreProduct& p_;
  const MatrixTask& task_;
  Barriers& barriers_;
  char* const ring_;
  RingTurn turn_;
};
#endif

// It leaves registers for the small kernels before and after it, which can then wait beside it.
template <DType T, int kTokens>
__global__ void __maxnreg__(kTokens > 32 ? 96 : 80)
    RoutedKernel(const __grid_constant__ TensorCoreProduct p) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(128) char shared[];
  if (threadIdx.x < kStages) {
    Barriers& barriers = *reinterpret_cast<Barriers*>(shared);
    barriers.filled[threadIdx.x].Init(32 * kCopyWarps);
    barriers.emptied[threadIdx.x].Init(kWarps);
  }
  __syncthreads();
  TakeTurn();
  const int warp = Warp();
  RoutedBlock<T, kTokens> block(p, shared);
  warp < kWarps ? block.Multiply(warp) : block.Copy(warp - kWarps);
#endif
}

}  // namespace

void RunRoutedSm90(const Product& p, const MatrixTasks& tasks, const Queue& queue) {
  const TensorCoreProduct routed{p.tokens, p.columns, p.input, nullptr, false, p.routing, tasks};
  const int tokens = std::max(p.routing.group_size, 16);
  const int64_t tiles = int64_t{RowTiles(tasks.of[0])} * p.routing.group_count;
  const Grid grid{std::min<int64_t>(tiles, queue.multiprocessors), 32 * (kWarps + kCopyWarps),
                  sizeof(Barriers) + kStages * StageBytes(tokens)};
  WithHalfType(p.type, [&](auto type) {
    Launch(tokens == 16   ? RoutedKernel<type(), 16>
           : tokens == 32 ? RoutedKernel<type(), 32>
                          : RoutedKernel<type(), 64>,
           grid, queue, routed);
  });
}

}  // namespace ortgdn::cuda
