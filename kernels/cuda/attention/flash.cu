// Attention on tensor cores, for prefill, verify and decode alike (see plan.cuh). A team of four
// warps holds 64 rows. Blocks of keys and of values come by turns through a ring in shared memory.
// On Hopper a second team runs one step behind the first, so that one's softmax overlaps the
// other's products.
#include <algorithm>
#include <cstddef>

#include "cuda/attention/plan.cuh"
#include "cuda/attention/routes.h"
#include "cuda/common/gates.cuh"
#include "cuda/common/launch.cuh"
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "cuda/common/wgmma.cuh"
#endif

namespace ortgdn::cuda {
namespace {

constexpr int kTeamRows = 64, kMergeThreads = 256;
constexpr float kLowest = -1e30f;  // an exponent that stays finite while a row has seen no key

// One team's block fits a multiprocessor twice, or beside the next kernel.
template <int kHalves, int kTeams>
struct Shared {
  // Steps in use or on their way. A team that lags holds one more, in the ring's last stage.
  static constexpr int kStages = 1 + kTeams;
  static constexpr size_t Bytes(bool staggered) {
    return sizeof(TokenTile) * kHalves * (kTeams + kStages + staggered);
  }

  TokenTile rows[kTeams][kHalves], ring[kStages + 1][kHalves];
};

template <DType T>
ORTGDN_DEVICE Quad<T> LoadGate(const AttentionParams& p, int64_t at) {
  return LoadQuadIf<T>(p.gate.rows.data, Advance(p.gate.rows.data, T, at));
}

template <DType T>
ORTGDN_DEVICE void StoreGated(const AttentionParams& p, int64_t at, const Quad<T>& gate,
                              float (&x)[4]) {
  float z[4];
  gate.To(z);
#pragma unroll
  for (int i = 0; i < 4; ++i) x[i] *= p.gate.rows.data ? Sigmoid(z[i]) : 1;
  StoreQuad<T>(p.output, at, x);
}

// A head has kHalves times 128 channels.
template <DType T, int kHalves, int kTeams, Keys kWhich, typename Products, bool kStaggered>
class Block {
 public:
  ORTGDN_DEVICE Block(const AttentionParams& p, const Work& work, int kv_head,
                      Shared<kHalves, kTeams>& shared)
      : p_(p), work_(work), m_(shared), kv_head_(kv_head), team_(Warp() / 4) {
    const int begin = p.First(Position(0)) / kKeys;
    const int last = kGathers ? p.MostChosen(Position(0)) - 1 : Last(work.rows - 1);
    const int64_t blocks = last / kKeys + 1 - begin;
    first_ = begin + blocks * work.split / work.splits;
    count_ = begin + blocks * (work.split + 1) / work.splits - first_;
  }

  ORTGDN_DEVICE void Run(const Plan& plan, const void* queries) {
    // The predecessor writes only the queries and the new tokens.
    if (kGathers || (first_ + kTeams) * kKeys > work_.context.past) AwaitPredecessor();
    if constexpr (kGathers) LookUp(0);
#pragma unroll 1
    for (int step = 0; step < kStages; ++step) Fetch(step);
    AwaitPredecessor();
    FetchQueries(queries);
    asm volatile("cp.async.wait_all;" ::: "memory");

    const int all_see_from = p_.First(Position(work_.rows - 1)), all_see_to = Last(0);
    const int lag = kStaggered ? team_ : 0;
    if (lag) Arrived(0);
    for (int n = 0; n < count_; ++n) {
      float scores[32];
      const uint64_t seen[2] = {Seen(plan, n, 0), Seen(plan, n, 1)};
      const TokenTile* keys = Arrived(2 * n);
      Products::Begin();
#pragma unroll
      for (int k = 0; k < 8 * kHalves; ++k) {
        Products::Across(scores, m_.rows[team_][k / 8], keys[k / 8], k % 8, k > 0);
      }
      Products::Commit();
      if (n + lag > 0) Fetch(2 * n + lag + kStages - 1);
      Products::template Await<0>(scores);

      const TokenTile* values = kStaggered ? Arrived(2 * n + 1) : nullptr;
      const int key = (first_ + n) * kKeys;
      if constexpr (kWhich != Keys::kAll) {
        Hide(scores, seen);
      } else if (key < all_see_from || key + kKeys - 1 > all_see_to) {
        Mask(scores, key);
      }
      Weigh(scores);
      uint4 weights[4];
#pragma unroll
      for (int k = 0; k < 4; ++k) weights[k] = PackBlock<T>(scores + 8 * k);

      if (!kStaggered) values = Arrived(2 * n + 1);
      Products::Begin();
#pragma unroll
      for (int i = 0; i < 4 * kParts; ++i) {
        const int k = i / kParts, part = i % kParts;
        Products::Along(sums_[part], weights[k], values[part / 2], k, part % 2, true, true);
      }
      Products::Commit();
      Fetch(2 * n + lag + kStages);
#pragma unroll
      for (auto& sum : sums_) Products::template Await<0>(sum);
    }
    if (kStaggered && !lag) __syncthreads();  // the other team's last step
#pragma unroll
    for (float& total : total_) total = LaneSum<4>(total);
    if (work_.splits > 1) return StorePartial(plan);
    StageOutput();
    p_.type == T ? StoreOutput<T>() : StoreOutput<DType::kFloat32>();
  }

 private:
  static constexpr int kStages = Shared<kHalves, kTeams>::kStages, kThreads = 128 * kTeams;
  static constexpr int kRing = kStages + kStaggered;
  static constexpr int kSize = 128 * kHalves, kParts = 2 * kHalves;
  static constexpr int kPieces = kSize / 8, kRowsAtOnce = kThreads / kPieces;
  static constexpr bool kGathers = kWhich == Keys::kGathered;
  static_assert(!kGathers || kStages == 2, "rows_ serves one block of keys at a time");

  ORTGDN_DEVICE int OwnRow(int which) const { return threadIdx.x / 32 * 16 + PairRow(which); }
  // Rows past the last pose as it.
  ORTGDN_DEVICE int Position(int row) const {
    return work_.context.past + (work_.first_row + min(row, work_.rows - 1)) / p_.Group();
  }
  ORTGDN_DEVICE int64_t Token(int row) const {
    return work_.context.start + Position(row) - work_.context.past;
  }
  ORTGDN_DEVICE int Last(int row) const { return p_.Last(work_.context, Position(row)); }
  static ORTGDN_DEVICE uint4* Piece(TokenTile* tiles, int row, int channel) {
    return &tiles[channel / 128].pieces[TokenTile::Index(row, channel % 128)];
  }

  // Even steps are keys and odd ones values. What lies past the request's end may be anything, so
  // zeros take its place.
  ORTGDN_DEVICE void Fetch(int step) {
    if constexpr (kGathers) {
      if (step < 2 * count_) Gather(step);
    } else if (step < 2 * count_) {
      const int key = (first_ + step / 2) * kKeys, channel = threadIdx.x % kPieces * 8;
      const int64_t row = p_.CacheRow(work_.context, key, kv_head_);
      const int real = row < 0 ? 0 : work_.context.past + work_.context.length - key;
      const void* from =
          Advance(step % 2 ? p_.values : p_.keys, T, max(row, int64_t{0}) + 8 * threadIdx.x);
      TokenTile* tiles = m_.ring[step % kRing];
#pragma unroll
      for (int i = 0; i < kKeys; i += kRowsAtOnce) {
        const int t = i + threadIdx.x / kPieces;
        CopyPiece(Piece(tiles, t, channel), Advance(from, T, i * kSize), t < real);
      }
    }
    CommitCopies();
  }

  // Finds the cache rows of the n-th block of keys. Every warp has all, two in each lane.
  ORTGDN_DEVICE void LookUp(int n) {
    const int own = Position(0), slots = n < count_ ? p_.MostChosen(own) : 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int slot = (first_ + n) * kKeys + 32 * half + Lane();
      next_rows_[half] = slot < slots ? p_.Chosen(Token(0))[slot] : -1;
    }
#pragma unroll
    for (int& row : next_rows_) {
      const int64_t at = 0 <= row && row <= own ? p_.CacheRow(work_.context, row, kv_head_) : -1;
      row = at < 0 ? -1 : at / kSize;
    }
  }

  // The next rows are looked up while the keys are on their way.
  ORTGDN_DEVICE void Gather(int step) {
    if (step % 2 == 0) rows_[0] = next_rows_[0], rows_[1] = next_rows_[1];
    const int channel = threadIdx.x % kPieces * 8;
    const void* from = Advance(step % 2 ? p_.values : p_.keys, T, channel);
    TokenTile* tiles = m_.ring[step % kStages];
#pragma unroll
    for (int i = 0; i < kKeys; i += kRowsAtOnce) {
      const int t = i + threadIdx.x / kPieces;
      const int row = __shfl_sync(kWholeWarp, rows_[i / 32], t % 32);
      CopyPiece(Piece(tiles, t, channel), Advance(from, T, int64_t{max(row, 0)} * kSize), row >= 0);
    }
    if (step % 2 == 0) LookUp(step / 2 + 1);
  }

  // A bit for each key of the n-th block that one of this thread's two rows has chosen.
  ORTGDN_DEVICE uint64_t Seen(const Plan& plan, int n, int which) const {
    if constexpr (kWhich == Keys::kMasked) return plan.mask.Of(Token(OwnRow(which)))[first_ + n];
    if constexpr (kGathers) {
      return __ballot_sync(kWholeWarp, rows_[0] >= 0) |
             uint64_t{__ballot_sync(kWholeWarp, rows_[1] >= 0)} << 32;
    }
    return 0;
  }

  static ORTGDN_DEVICE void Hide(float (&scores)[32], const uint64_t (&seen)[2]) {
    const uint64_t own[2] = {seen[0] >> PairColumn(0), seen[1] >> PairColumn(0)};
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      if (!(own[i / 2 % 2] >> (PairColumn(i / 2, 0) + i % 2) & 1)) scores[i] = -INFINITY;
    }
  }

  ORTGDN_DEVICE void FetchQueries(const void* queries) const {
    const int channel = threadIdx.x % kPieces * 8;
#pragma unroll 4
    for (int row = threadIdx.x / kPieces; row < kTeams * kTeamRows; row += kRowsAtOnce) {
      const bool real = row < work_.rows;
      const int64_t at = real ? RowPlace(p_, work_, kv_head_, row).dense : 0;
      CopyPiece(Piece(m_.rows[row / kTeamRows], row % kTeamRows, channel),
                Advance(queries, T, at + channel), real);
    }
  }

  // After this, the block's leading team has its step, and each team is done with its last.
  ORTGDN_DEVICE const TokenTile* Arrived(int step) const {
    asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 2) : "memory");
    Products::Publish();
    __syncthreads();
    return m_.ring[step % kRing];
  }

  ORTGDN_DEVICE void Mask(float (&scores)[32], int first_key) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int from = p_.First(Position(OwnRow(r))) - first_key, to = Last(OwnRow(r)) - first_key;
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const int key = PairColumn(i / 2) + i % 2;
        if (i / 2 % 2 == r && (key < from || key > to)) scores[i] = -INFINITY;
      }
    }
  }

  // Turns scores into weights relative to each row's highest so far, and fades what came before.
  ORTGDN_DEVICE void Weigh(float (&scores)[32]) {
    const float scale = p_.scale * kLog2E;
    float top[2] = {-INFINITY, -INFINITY}, fade[2];
#pragma unroll
    for (int i = 0; i < 32; ++i) top[i / 2 % 2] = fmaxf(top[i / 2 % 2], scores[i]);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      top[r] = fmaxf(top[r], __shfl_xor_sync(kWholeWarp, top[r], 1));
      top[r] = fmaxf(top[r], __shfl_xor_sync(kWholeWarp, top[r], 2));
      top[r] = fmaxf(top[r] * scale, highest_[r]);
      fade[r] = Exp2(highest_[r] - top[r]);
      highest_[r] = top[r], total_[r] *= fade[r];
    }
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      scores[i] = Exp2(scores[i] * scale - top[i / 2 % 2]);
      total_[i / 2 % 2] += scores[i];
    }
    if (__any_sync(kWholeWarp, fade[0] != 1 || fade[1] != 1)) Scale(fade);
  }

  ORTGDN_DEVICE void Scale(const float (&factors)[2]) {
#pragma unroll
    for (int i = 0; i < 32 * kParts; ++i) sums_[i / 32][i % 32] *= factors[i / 2 % 2];
  }

  ORTGDN_DEVICE void StorePartial(const Plan& plan) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (OwnRow(r) >= work_.rows) continue;
      const int64_t row = plan.PartialRow(p_, work_.partial + work_.split, kv_head_, OwnRow(r));
      if (Lane() % 4 == 0) plan.scales[row] = {highest_[r], total_[r]};
#pragma unroll
      for (int pair = r; pair < 16 * kParts; pair += 2) {
        const float* x = &sums_[pair / 16][pair % 16 * 2];
        *reinterpret_cast<float2*>(plan.sums + row * kSize + PairColumn(pair)) = {x[0], x[1]};
      }
    }
  }

  // Each warp's output takes the place of its queries.
  ORTGDN_DEVICE void StageOutput() {
    Scale({1 / Divisor(total_[0]), 1 / Divisor(total_[1])});
#pragma unroll
    for (int k = 0; k < 8 * kHalves; ++k) {
      const int piece = TokenTile::TokensFirst(Warp() % 4 * 16, k % 8 * 16);
      StoreBlock(&m_.rows[team_][k / 8].pieces[piece], PackBlock<T>(sums_[k / 4] + k % 4 * 8));
    }
    __syncthreads();
  }

  template <DType kOutput>
  ORTGDN_DEVICE void StoreOutput() const {
    constexpr int kQuads = kSize / 4, kStride = kThreads / kQuads, kBatch = 8;
    const int channel = threadIdx.x % kQuads * 4;
    for (int first = threadIdx.x / kQuads; first < work_.rows; first += kBatch * kStride) {
      Quad<kOutput> gates[kBatch];
      int64_t places[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const RowPlace place(p_, work_, kv_head_, min(first + i * kStride, work_.rows - 1));
        gates[i] = LoadGate<kOutput>(p_, place.gate + channel);
        places[i] = place.dense + channel;
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int row = first + i * kStride;
        if (row >= work_.rows) break;
        float x[4];
        LoadQuad<T>(Piece(m_.rows[row / kTeamRows], row % kTeamRows, channel), channel % 8).To(x);
        StoreGated(p_, places[i], gates[i], x);
      }
    }
  }

  const AttentionParams& p_;
  const Work& work_;
  Shared<kHalves, kTeams>& m_;
  const int kv_head_, team_;
  int first_, count_;           // blocks of keys
  int rows_[2], next_rows_[2];  // if it gathers; -1 for none
  float sums_[kParts][32] = {}, highest_[2] = {kLowest, kLowest}, total_[2] = {};
};

template <DType T, int kHalves, int kTeams, Keys kWhich>
__global__ void __launch_bounds__(128 * kTeams)
    FlashKernel(const __grid_constant__ AttentionParams p, const __grid_constant__ Plan plan,
                const void* queries, bool wgmma) {
  extern __shared__ __align__(1024) uint4 tiles[];
  auto& shared = *reinterpret_cast<Shared<kHalves, kTeams>*>(tiles);
  ReleaseSuccessor();
  const int kv_head = blockIdx.x % p.kv_heads;
  const Work work = FindWork(p, plan, blockIdx.x / p.kv_heads, false);
  if (!Uniform(work.rows)) return OutlastPredecessor();
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  if (wgmma) {
    return Block<T, kHalves, kTeams, kWhich, WarpgroupProducts<T>, (kTeams > 1)>(p, work, kv_head,
                                                                                 shared)
        .Run(plan, queries);
  }
#endif
  Block<T, kHalves, kTeams, kWhich, WarpProducts<T>, false>(p, work, kv_head, shared)
      .Run(plan, queries);
}

// The blocks of a tile's splits each merge a share of its quads. A few lanes take each quad.
template <DType kOutput>
__global__ void __launch_bounds__(kMergeThreads)
    MergeKernel(const __grid_constant__ AttentionParams p, const __grid_constant__ Plan plan) {
  constexpr int kBatch = kMostSplits / 32;
  ReleaseSuccessor();
  const int kv_head = blockIdx.x % p.kv_heads;
  const Work work = FindWork(p, plan, blockIdx.x / p.kv_heads, true);
  if (!work.rows) return OutlastPredecessor();
  const int across = p.size / 4, quads = work.rows * across;
  const int end = quads * (work.split + 1) / work.splits;
  int lanes = 1;
  while (lanes * kBatch < work.splits) lanes *= 2;
  AwaitPredecessor();

  for (int first = quads * work.split / work.splits; first < end; first += kMergeThreads / lanes) {
    const int own = first + threadIdx.x / lanes, quad = min(own, end - 1);
    const int row = quad / across, channel = quad % across * 4;
    const RowPlace place(p, work, kv_head, row);
    const Quad<kOutput> gate = LoadGate<kOutput>(p, place.gate + channel);
    float2 scales[kBatch];
    Quad<DType::kFloat32> sums[kBatch];
    float highest = kLowest, total = 0, x[4] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int split = min(static_cast<int>(threadIdx.x) % lanes + i * lanes, work.splits - 1);
      const int64_t at = plan.PartialRow(p, work.partial + split, kv_head, row);
      scales[i] = plan.scales[at];
      sums[i] = LoadQuad<DType::kFloat32>(plan.sums, at * p.size + channel);
      highest = fmaxf(highest, scales[i].x);
    }
    for (int step = 1; step < lanes; step *= 2) {
      highest = fmaxf(highest, __shfl_xor_sync(kWholeWarp, highest, step));
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const bool real = threadIdx.x % lanes + i * lanes < work.splits;
      const float weight = real ? Exp2(scales[i].x - highest) : 0;
      total += weight * scales[i].y;
      x[0] += weight * sums[i].a, x[1] += weight * sums[i].b;
      x[2] += weight * sums[i].c, x[3] += weight * sums[i].d;
    }
    for (int step = 1; step < lanes; step *= 2) {
      total += __shfl_xor_sync(kWholeWarp, total, step);
#pragma unroll
      for (float& sum : x) sum += __shfl_xor_sync(kWholeWarp, sum, step);
    }
#pragma unroll
    for (float& sum : x) sum /= Divisor(total);
    if (own < end && threadIdx.x % lanes == 0) StoreGated(p, place.dense + channel, gate, x);
  }
}

template <int kHalves, int kTeams, Keys kWhich>
void RunTeams(const AttentionParams& p, const void* queries, const KeyMask& mask,
              const Queue& queue) {
  const Batch& batch = p.batch;
  Plan plan{kWhich == Keys::kGathered ? p.Group() : kTeams * kTeamRows};
  plan.keys = kWhich, plan.mask = mask;
  plan.budget = std::clamp(2 / kTeams * queue.multiprocessors / p.kv_heads, 1, kMostSplits);
  const int64_t rows = int64_t{plan.budget} * p.kv_heads * plan.tile_rows;
  plan.sums = static_cast<float*>(queue.scratch.Allocate(rows * (p.size + 2) * sizeof(float)));
  plan.scales = reinterpret_cast<float2*>(plan.sums + rows * p.size);
  const int64_t tiles =
      std::min(batch.requests * CeilDiv(batch.MostRows() * p.Group(), plan.tile_rows),
               batch.requests + batch.tokens * p.Group() / plan.tile_rows);
  const size_t bytes = Shared<kHalves, kTeams>::Bytes(queue.wgmma && kTeams > 1);
  WithHalfType(p.cache_type, [&](auto type) {
    Launch(FlashKernel<type(), kHalves, kTeams, kWhich>,
           {(tiles + plan.budget - 1) * p.kv_heads, 128 * kTeams, bytes}, queue, p, plan, queries,
           queue.wgmma);
  });
  WithType(p.type, [&](auto type) {
    Launch(MergeKernel<type()>, {plan.budget * p.kv_heads, kMergeThreads}, queue, p, plan);
  });
}

template <int kHalves>
void RunHalves(const AttentionParams& p, const void* queries, const KeyMask& mask,
               const Queue& queue) {
  const bool wide =
      p.batch.MostRows() * p.Group() > kTeamRows &&
      Shared<kHalves, 2>::Bytes(queue.wgmma) <= static_cast<size_t>(SharedRoom(queue));
  if (!p.selection) {
    constexpr Keys kAll = Keys::kAll;
    return (wide ? RunTeams<kHalves, 2, kAll> : RunTeams<kHalves, 1, kAll>)(p, queries, mask,
                                                                            queue);
  }
  if (mask.words) {
    constexpr Keys kMasked = Keys::kMasked;
    (wide ? RunTeams<kHalves, 2, kMasked> : RunTeams<kHalves, 1, kMasked>)(p, queries, mask, queue);
  }
  RunTeams<kHalves, 1, Keys::kGathered>(p, queries, mask, queue);
}

}  // namespace

bool FitsFlash(const AttentionParams& p) {
  return p.cache_type != DType::kFloat32 && (p.type == p.cache_type || p.type == DType::kFloat32) &&
         (p.size == 128 || p.size == 256) && (p.last_rows || p.block_size == kKeys) &&
         p.blocks > 0 && Aligned(p.keys, 16) && Aligned(p.values, 16) && Aligned(p.output, 16) &&
         Aligned(p.gate.rows, p.type, 4) && p.gate.head_stride % 4 == 0 &&
         (!p.selection || p.Group() <= kTeamRows);
}

void RunFlash(const AttentionParams& p, const void* queries, const KeyMask& mask,
              const Queue& queue) {
  (p.size == 128 ? RunHalves<1> : RunHalves<2>)(p, queries, mask, queue);
}

}  // namespace ortgdn::cuda
