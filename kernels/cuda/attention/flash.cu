// Attention on tensor cores, for prefill, verify and decode alike (see plan.cuh). A team of four
// warps holds 64 rows. Blocks of keys and of values come by turns through a ring in shared memory.
// Where they fit, two teams share them. Hopper has a kernel of its own for larger steps, in sm90/.
#include <algorithm>
#include <cstddef>

#include "cuda/attention/plan.cuh"
#include "cuda/attention/routes.h"
#include "cuda/attention/softmax.cuh"
#include "cuda/common/copies.cuh"
#include "cuda/common/launch.cuh"
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "cuda/common/wgmma.cuh"
#endif

namespace ortgdn::cuda {
namespace {

// One team's block fits a multiprocessor twice, or beside the next kernel.
template <int kHalves, int kTeams>
struct Shared {
  static constexpr int kStages = 1 + kTeams;  // steps in use or on their way

  TokenTile rows[kTeams][kHalves], ring[kStages][kHalves];
};

// A head has kHalves times 128 channels.
template <DType T, int kHalves, int kTeams, Keys kWhich, typename Products>
class Block {
 public:
  ORTGDN_DEVICE Block(const AttentionParams& p, const Work& work, int kv_head,
                      Shared<kHalves, kTeams>& shared)
      : p_(p), work_(work), m_(shared), kv_head_(kv_head), team_(Warp() / 4) {
    const int2 blocks =
        work.Blocks(p, kGathers ? p.MostChosen(Position(0)) - 1 : Last(work.rows - 1));
    first_ = blocks.x, count_ = blocks.y;
  }

  ORTGDN_DEVICE void Run(const Plan& plan, const void* queries) {
    // The predecessor writes only the queries and the new tokens.
    if (kGathers || (first_ + kTeams) * kKeys > work_.context.past) AwaitPredecessor();
    if constexpr (kGathers) LookUp(0);
#pragma unroll 1
    for (int step = 0; step < kStages; ++step) Fetch(step);
    AwaitPredecessor();
    FetchQueries(queries);
    AwaitAllCopies();

    const int all_see_from = p_.First(Position(work_.rows - 1)), all_see_to = Last(0);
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
      if (n > 0) Fetch(2 * n + kStages - 1);
      Products::template Await<0>(scores);

      const int key = (first_ + n) * kKeys;
      if constexpr (kWhich != Keys::kAll) {
        Hide(scores, seen);
      } else if (key < all_see_from || key + kKeys - 1 > all_see_to) {
        Mask(scores, key);
      }
      softmax_.Weigh(scores, p_.scale);
      softmax_.Fade(sums_);
      uint4 weights[4];
#pragma unroll
      for (int k = 0; k < 4; ++k) weights[k] = PackBlock<T>(scores + 8 * k);

      const TokenTile* values = Arrived(2 * n + 1);
      Products::Begin();
#pragma unroll
      for (int i = 0; i < 4 * kParts; ++i) {
        const int k = i / kParts, part = i % kParts;
        Products::Along(sums_[part], weights[k], values[part / 2], k, part % 2, true, true);
      }
      Products::Commit();
      Fetch(2 * n + kStages);
#pragma unroll
      for (auto& sum : sums_) Products::template Await<0>(sum);
    }
    if (work_.splits > 1) return softmax_.StorePartial(p_, plan, work_, kv_head_, OwnRow(0), sums_);
    softmax_.Stage<T>(sums_, m_.rows[team_]);
    __syncthreads();
    p_.type == T ? StoreOutput<T>() : StoreOutput<DType::kFloat32>();
  }

 private:
  static constexpr int kStages = Shared<kHalves, kTeams>::kStages, kThreads = 128 * kTeams;
  static constexpr int kSize = 128 * kHalves, kParts = 2 * kHalves;
  static constexpr int kPieces = kSize / 8, kRowsAtOnce = kThreads / kPieces;
  static constexpr bool kGathers = kWhich == Keys::kGathered;
  static_assert(!kGathers || kStages == 2, "rows_ serves one block of keys at a time");

  ORTGDN_DEVICE int OwnRow(int which) const { return threadIdx.x / 32 * 16 + PairRow(which); }
  ORTGDN_DEVICE int Position(int row) const { return work_.Position(p_, row); }
  ORTGDN_DEVICE int64_t Token(int row) const { return work_.Token(p_, row); }
  ORTGDN_DEVICE int Last(int row) const { return work_.Last(p_, row); }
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
      TokenTile* tiles = m_.ring[step % kStages];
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

  // After this, the block has its step, and each team is done with its last.
  ORTGDN_DEVICE const TokenTile* Arrived(int step) const {
    AwaitCopyGroups(kStages - 2);
    Products::Publish();
    __syncthreads();
    return m_.ring[step % kStages];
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
  float sums_[kParts][32] = {};
  Softmax softmax_;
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
    return Block<T, kHalves, kTeams, kWhich, WarpgroupProducts<T>>(p, work, kv_head, shared)
        .Run(plan, queries);
  }
#endif
  Block<T, kHalves, kTeams, kWhich, WarpProducts<T>>(p, work, kv_head, shared).Run(plan, queries);
}

template <int kHalves, int kTeams, Keys kWhich>
void RunTeams(const AttentionParams& p, const void* queries, const KeyMask& mask,
              const Queue& queue) {
  Plan plan{kWhich == Keys::kGathered ? p.Group() : kTeams * kTeamRows};
  plan.keys = kWhich, plan.mask = mask;
  plan.budget = std::clamp(2 / kTeams * queue.multiprocessors / p.kv_heads, 1, kMostSplits);
  AllocatePartials(p, plan, plan.budget, queue);
  const size_t bytes = sizeof(Shared<kHalves, kTeams>);
  WithHalfType(p.cache_type, [&](auto type) {
    Launch(FlashKernel<type(), kHalves, kTeams, kWhich>,
           {(MostTiles(p, plan) + plan.budget - 1) * p.kv_heads, 128 * kTeams, bytes}, queue, p,
           plan, queries, queue.wgmma);
  });
  MergeSplits(p, plan, queue);
}

template <int kHalves, Keys kWhich>
void RunKeys(const AttentionParams& p, const void* queries, const KeyMask& mask,
             const Queue& queue) {
  if constexpr (kWhich != Keys::kGathered) {
    if (p.batch.MostRows() * p.Group() > kTeamRows &&
        sizeof(Shared<kHalves, 2>) <= static_cast<size_t>(SharedRoom(queue))) {
      return RunTeams<kHalves, 2, kWhich>(p, queries, mask, queue);
    }
  }
  RunTeams<kHalves, 1, kWhich>(p, queries, mask, queue);
}

template <int kHalves>
void RunHalves(const AttentionParams& p, const void* queries, Keys keys, const KeyMask& mask,
               const Queue& queue) {
  (keys == Keys::kAll      ? RunKeys<kHalves, Keys::kAll>
   : keys == Keys::kMasked ? RunKeys<kHalves, Keys::kMasked>
                           : RunKeys<kHalves, Keys::kGathered>)(p, queries, mask, queue);
}

}  // namespace

bool FitsFlash(const AttentionParams& p) {
  return p.cache_type != DType::kFloat32 && (p.type == p.cache_type || p.type == DType::kFloat32) &&
         (p.size == 128 || p.size == 256) && (p.last_rows || p.block_size == kKeys) &&
         p.blocks > 0 && Aligned(p.keys, 16) && Aligned(p.values, 16) && Aligned(p.output, 16) &&
         Aligned(p.gate.rows, p.type, 4) && p.gate.head_stride % 4 == 0 &&
         (!p.selection || p.Group() <= kTeamRows);
}

void RunFlash(const AttentionParams& p, const void* queries, Keys keys, const KeyMask& mask,
              const Queue& queue) {
  (p.size == 128 ? RunHalves<1> : RunHalves<2>)(p, queries, keys, mask, queue);
}

}  // namespace ortgdn::cuda
