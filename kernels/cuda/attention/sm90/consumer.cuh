// A team that takes 64 rows of each item. For sm_90a only.
#pragma once

#include "cuda/attention/sm90/operand.cuh"
#include "cuda/attention/sm90/pipeline.cuh"
#include "cuda/attention/softmax.cuh"
#include "cuda/common/copies.cuh"

namespace ortgdn::cuda {

template <DType T, int kHalves, bool kMasked>
class Consumer {
 public:
  ORTGDN_DEVICE Consumer(const AttentionParams& p, const Plan& plan, Pipeline<kHalves>& shared)
      : p_(p), plan_(plan), m_(shared), team_(Warp() / 4), rows_(shared.rows[team_], 16) {}

  ORTGDN_DEVICE void Run(const void* queries) {
    if (team_ == 1) PassTurn();
    TakeTurn();
    for (typename Pipeline<kHalves>::Tasks::Cursor at;;) {
      const int slot = m_.tasks.Take(at);
      const Task& task = m_.tasks.slots[slot];
      const int rows = Uniform(task.work.rows);
      if (!rows) break;
      rows > team_* kTeamRows ? Attend(task, queries) : Skip(task);
      __syncwarp();  // the output has been read
      m_.tasks.Release(slot);
    }
    if (team_ == 0) AwaitTurn();
  }

 private:
  static constexpr int kSize = 128 * kHalves, kSteps = kSize / 16;
  static constexpr int kPieces = kSize / 8, kRowsAtOnce = 32 / kPieces;  // of a warp's access
  static constexpr int kHalfBytes = sizeof(TokenTile) / 2;
  using Sums = float[1][kSize / 2];
  // The queries' first channels stay in registers, which spares shared memory's bandwidth.
  static constexpr int kHeld = 4;
  using Held = uint4[kHeld];

  // The teams start their products by turns.
  ORTGDN_DEVICE void AwaitTurn() const {
    asm volatile("bar.sync %0, 256;" ::"r"(1 + kTeams + team_) : "memory");
  }
  ORTGDN_DEVICE void PassTurn() const {
    asm volatile("bar.arrive %0, 256;" ::"r"(2 + kTeams - team_) : "memory");
  }

  // A team without rows still releases each block.
  ORTGDN_DEVICE void Skip(const Task& task) {
    for (int n = 2 * Uniform(task.end - task.first); n > 0; --n) {
      m_.blocks.Release(m_.blocks.Take(at_));
    }
  }

  ORTGDN_DEVICE void Attend(const Task& task, const void* queries) {
    Held held;
    FetchQueries(task, queries, held);
    Sums sums = {};
    Softmax softmax;
    const int first = Uniform(task.first), end = Uniform(task.end);
    const int plain_first = Uniform(task.plain_first), plain_end = Uniform(task.plain_end);
    const bool shares = Uniform(task.work.rows) > kTeamRows;
    if constexpr (kMasked) {
      const int64_t token = task.work.Token(p_, OwnRow(0));
      words_ = plan_.mask.Of(token);
      second_words_ = (task.work.Token(p_, OwnRow(1)) - token) * plan_.mask.words;
    }
    float scores[32];
    uint4 weights[4];
    uint64_t chosen[2];
    const auto weigh = [&](int block, int keys) {
      Pin(scores);
      m_.blocks.Release(keys);
      if (kMasked || block < plain_first || block >= plain_end) Mask(scores, task, block, chosen);
      softmax.Weigh(scores, p_.scale);
      Pin(scores);
    };
    const auto pack = [&] {
#pragma unroll
      for (int k = 0; k < 4; ++k) weights[k] = PackBlock<T>(scores + 8 * k);
    };
    const auto finish = [&](int values) {
      AwaitProducts<0>();
      Pin(sums[0]);
      m_.blocks.Release(values);
    };

    if (first < end) {
      LoadChosen(first, chosen);
      int keys = m_.blocks.Take(at_);
      Score(scores, held, KeysIn(keys));
      AwaitProducts<0>();
      weigh(first, keys);
      pack();
      if (first + 1 < end) keys = m_.blocks.Take(at_);
#pragma unroll 1
      for (int block = first + 1; block < end; ++block) {
        LoadChosen(block, chosen);
        const int values = m_.blocks.Take(at_);
        const Operand key_tiles = KeysIn(keys), value_tiles = ValuesIn(values);
        if (shares) AwaitTurn();
        Score(scores, held, key_tiles);
        Add(sums, weights, value_tiles);
        if (shares) PassTurn();
        AwaitProducts<1>();
        weigh(block, keys);
        // Here, this also keeps ptxas from awaiting the values' product before the softmax.
        if (block + 1 < end) keys = m_.blocks.Take(at_);
        finish(values);
        softmax.Fade(sums);
        pack();
      }
      const int values = m_.blocks.Take(at_);
      Add(sums, weights, ValuesIn(values));
      PrefetchGates(task);
      finish(values);
    }

    if (Uniform(task.work.splits) > 1) {
      return softmax.StorePartial(p_, plan_, task.work, task.kv_head, OwnRow(0), sums);
    }
    if (Uniform(task.work.rows) <= Warp() * 16) return;
    softmax.template Stage<T>(sums, m_.rows[team_]);
    __syncwarp();
    StoreOutput(task);
  }

  ORTGDN_DEVICE int OwnRow(int which) const { return threadIdx.x / 32 * 16 + PairRow(which); }

  // Lane i has that of the warp's row i.
  ORTGDN_DEVICE RowPlace Places(const Task& task) const {
    const int row = threadIdx.x / 32 * 16 + Lane() % 16;
    return {p_, task.work, task.kv_head, min(row, task.work.rows - 1)};
  }

  ORTGDN_DEVICE void FetchQueries(const Task& task, const void* queries, Held& held) const {
    const int64_t places = Places(task).dense;
    const int first = Warp() % 4 * 16, rows = task.work.rows - Warp() * 16;
    const int channel = Lane() % kPieces * 8;
#pragma unroll 2
    for (int i = 0; i < 16; i += kRowsAtOnce) {
      const int row = i + Lane() / kPieces;
      const int64_t at = __shfl_sync(kWholeWarp, places, row) + channel;
      CopyPiece(Piece(m_.rows[team_], first + row, channel), Advance(queries, T, at), row < rows);
    }
    AwaitAllCopies();
    FenceBeforeCopies();
    WarpgroupProducts<T>::Sync(team_);
#pragma unroll
    for (int k = 0; k < kHeld; ++k) {
      held[k] = LoadBlock(&m_.rows[team_][k / 8].pieces[TokenTile::TokensFirst(first, k % 8 * 16)]);
    }
  }

  ORTGDN_DEVICE Operand KeysIn(int slot) const { return {m_.blocks.slots[slot], 16}; }
  ORTGDN_DEVICE Operand ValuesIn(int slot) const { return {m_.blocks.slots[slot], kHalfBytes}; }

  ORTGDN_DEVICE void Score(float (&scores)[32], const Held& held, const Operand& keys) const {
#pragma unroll
    for (float& score : scores) asm volatile("" : "=f"(score));  // nothing keeps the old ones
    BeginProducts();
#pragma unroll
    for (int k = 0; k < kSteps; ++k) {
      const int offset = k / 4 * TokenTile::kHalf + k % 4 * 2;
      if (k < kHeld) {
        Wgmma<T, 64>(scores, held[k], keys + offset, k > 0);
      } else {
        Wgmma<T>(scores, rows_ + offset, keys + offset, k > 0);
      }
    }
    CommitProducts();
  }

  ORTGDN_DEVICE void Add(Sums& sums, const uint4 (&weights)[4], const Operand& values) const {
    BeginProducts();
#pragma unroll
    for (int k = 0; k < 4; ++k)
      Wgmma<T, kSize, true>(sums[0], weights[k], values + k * 16 * 8, true);
    CommitProducts();
  }

  ORTGDN_DEVICE void LoadChosen(int block, uint64_t (&chosen)[2]) const {
    if constexpr (kMasked) chosen[0] = words_[block], chosen[1] = words_[second_words_ + block];
  }

  // A bit for each key of the block that lies within a row's reach.
  ORTGDN_DEVICE uint64_t InReach(const Work& work, int row, int block) const {
    const int position = work.Position(p_, row), key = block * kKeys;
    const int from = max(p_.First(position) - key, 0);
    const int to = min(p_.Last(work.context, position) - key, kKeys - 1);
    return from > to ? 0 : ~uint64_t{0} << from & ~uint64_t{0} >> (kKeys - 1 - to);
  }

  ORTGDN_DEVICE void Mask(float (&scores)[32], const Task& task, int block,
                          const uint64_t (&chosen)[2]) const {
    uint64_t seen[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      seen[r] = (kMasked ? chosen[r] : InReach(task.work, OwnRow(r), block)) << task.Shift(block);
    }
    Hide(scores, seen);
  }

  ORTGDN_DEVICE void PrefetchGates(const Task& task) const {
    if (!p_.gate.rows.data) return;
    const int64_t at = Places(task).gate + Lane() / 16 * 64;
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      PrefetchLine(Advance(p_.gate.rows.data, T, at + 128 * half));
    }
  }

  // A loop, since code that runs once for each task is slow to fetch. Gates are a batch ahead.
  ORTGDN_DEVICE void StoreOutput(const Task& task) const {
    constexpr int kBatch = 4;
    const RowPlace places = Places(task);
    const int first = Warp() % 4 * 16, rows = min(Uniform(task.work.rows) - Warp() * 16, 16);
    const int channel = Lane() % kPieces * 8;
    const bool gated = p_.gate.rows.data;
    uint4 gates[kBatch] = {};
    const auto load_gate = [&](int row, uint4& gate) {
      const int64_t at = __shfl_sync(kWholeWarp, places.gate, row) + channel;
      LoadWordsIf(gated && row < rows, Advance(p_.gate.rows.data, T, at), gate);
    };
#pragma unroll
    for (int i = 0; i < kBatch; ++i) load_gate(i * kRowsAtOnce + Lane() / kPieces, gates[i]);
#pragma unroll 1
    for (int done = 0; done < rows; done += kBatch * kRowsAtOnce) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int row = done + i * kRowsAtOnce + Lane() / kPieces;
        float x[8], z[8];
        UnpackBlock<T>(*Piece(m_.rows[team_], first + row, channel), x);
        UnpackBlock<T>(gates[i], z);
        load_gate(row + kBatch * kRowsAtOnce, gates[i]);
#pragma unroll
        for (int c = 0; c < 8; ++c) x[c] *= gated ? Sigmoid(z[c]) : 1;
        const int64_t at = __shfl_sync(kWholeWarp, places.dense, row) + channel;
        if (row < rows) *static_cast<uint4*>(Advance(p_.output, T, at)) = PackBlock<T>(x);
      }
    }
  }

  const AttentionParams& p_;
  const Plan& plan_;
  Pipeline<kHalves>& m_;
  const int team_;
  const Operand rows_;
  typename Pipeline<kHalves>::Blocks::Cursor at_;
  const uint64_t* words_;  // the mask of the lane's first row
  int second_words_;       // from there to its second row's
};

}  // namespace ortgdn::cuda
