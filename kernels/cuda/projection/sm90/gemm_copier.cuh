// The warpgroup that fills the rings of Hopper's product. Its first warp copies weights, and starts
// while the kernel before still runs. The second copies tokens, and the others apply the norm.
#pragma once

#include "cuda/common/copies.cuh"
#include "cuda/common/wgmma.cuh"
#include "cuda/projection/sm90/folded_norm.cuh"
#include "cuda/projection/sm90/gemm_block.cuh"
#include "cuda/projection/sm90/weight_reader.cuh"

namespace ortgdn::cuda {

// A lane's scales or zero points of one step, in each half. Their rows may be too short or too ill
// aligned for a tensor map, so it copies the aligned 16 bytes around them.
struct BlockPieces {
  const char* rows[2];
  int stride;

  // Missing pairs are left as they were, which can spoil only their own sums.
  ORTGDN_DEVICE void Copy(char* to, int half_bytes, int pairs) const {
    const char* from[2];
    for (int half = 0; half < 2; ++half)
      from[half] = rows[half] - reinterpret_cast<uintptr_t>(rows[half]) % 16;
#pragma unroll 1
    for (int pair = 0; pair < pairs; pair += 32, to += 32 * 16) {
      for (int half = 0; half < 2; ++half) {
        CopyPieceIf(pair + Lane() < pairs, to + half * half_bytes,
                    from[half] + int64_t{pair} * stride);
      }
    }
  }
};

template <DType T, int kTokens>
class GemmCopier : GemmBlock<T, kTokens> {
  using Block = GemmBlock<T, kTokens>;
  using Block::Folds, Block::Twins, Block::ForEachTile, Block::kParts;
  using Block::g_, Block::header_, Block::tokens_, Block::weights_;
  using Block::rank_, Block::first_step_, Block::last_step_;

 public:
  ORTGDN_DEVICE explicit GemmCopier(const Block& block) : Block(block) {}

  ORTGDN_DEVICE void Run(int warp) {
    if (warp == 0) CopyWeights();
    if (warp == 1) CopyTokens();
    const bool folds = warp >= 2 && Folds();
    const float squares = folds ? ApplyGain(warp - 2) : 0;
    if (g_.plan.split == 1 && !Twins()) return;
    __syncwarp();
    ClusterBarrier();
    if (folds) SendSquares(warp - 2, squares);
  }

 private:
  static constexpr int kLines = StepLines(0), kPartLines = kLines / kParts;

  ORTGDN_DEVICE void CopyWeights() {
    if (!g_.constant_weights) AwaitPredecessor();
    const uint64_t policy = CachePolicy(g_.token_tiles == 1);
    StageRing<1> oldest = weights_;
    int flying = 0;
    ForEachTile([&](const GemmTile& tile) {
      const MatrixTask& task = g_.tasks.of[tile.task];
      const int lines = StepLines(task.bits), half_bytes = task.share * kLineBytes;
      const bool has_scales = HasPieces(task), has_zero_points = task.halves[0].zero_points;
      const int pairs = min(task.share, Pairs(task) - tile.first_pair),
                scale_step = ScaleStep(task);
      const int64_t pair = tile.first_pair + Lane();
      const int64_t at = pair * task.scale_stride + first_step_ * scale_step;
      BlockPieces scales{{task.halves[0].scales + at, task.halves[1].scales + at},
                         task.scale_stride};
#pragma unroll 1
      for (int step = first_step_; step < last_step_; ++step, weights_.Advance()) {
        // Where the products set the pace, the first stage has the memory to itself.
        if (kTokens >= 64 && flying == 1) oldest.AwaitFilled();
        flying < kFlyingStages ? void(++flying) : (oldest.AwaitFilled(), oldest.Advance());
        weights_.AwaitEmptied();
        Barrier& filled = weights_.Filled();
        if (Elected()) {
          filled.ArriveExpecting(2 * lines * half_bytes);
#pragma unroll 1
          for (int line = 0; line < lines; ++line) {
            for (int half = 0; half < 2; ++half) {
              CopyBox(weights_.Stage() + (2 * line + half) * half_bytes,
                      g_.weights[tile.task][half], tile.first_pair,
                      (step * lines + line) * kLineBytes, policy, filled);
            }
          }
        }
        char* const pieces = weights_.Stage() + 2 * lines * half_bytes + 16 * Lane();
        if (has_scales) scales.Copy(pieces, half_bytes / 8, pairs);
        scales.rows[0] += scale_step, scales.rows[1] += scale_step;
        if (has_zero_points)
          ZeroPoints(task, tile, step).Copy(pieces + half_bytes / 4, half_bytes / 8, pairs);
        filled.ArriveAfterCopies();
      }
    });
    AwaitAllCopies();
  }

  static ORTGDN_DEVICE BlockPieces ZeroPoints(const MatrixTask& task, const GemmTile& tile,
                                              int step) {
    const int64_t at = int64_t{tile.first_pair + Lane()} * task.zero_stride + step * ZeroStep(task);
    return {{task.halves[0].zero_points + at, task.halves[1].zero_points + at}, task.zero_stride};
  }

  // Missing tokens too are left as they were.
  ORTGDN_DEVICE void CopyTokens() {
    const uint64_t policy = CachePolicy(false);
    const int gain_bytes = Folds() ? kStepColumns * SizeOf(g_.norm.gain_type) : 0;  // of a step
    const char* const gain = static_cast<const char*>(g_.norm.gain);
    for (int at = first_step_ * gain_bytes + Lane() * kLineBytes; at < last_step_ * gain_bytes;
         at += 32 * kLineBytes) {
      PrefetchLine(gain + at);
    }
    const int box = kTokens >> Twins(), skipped = Twins() ? blockIdx.x % 2 * box : 0;
    ForEachTile([&](const GemmTile& tile) {
      const int count = min(kTokens, g_.tokens - tile.first_token);
      const CUtensorMap& map = count < skipped + box ? g_.last_input : g_.input;
      if (count > skipped) PrefetchMap(map);
      if (g_.residual && g_.token_tiles > 1 && rank_ == 0) PrefetchResidual(tile, count);
      AwaitPredecessor();
#pragma unroll 1
      for (int step = first_step_; step < last_step_; ++step, tokens_.Advance()) {
#pragma unroll
        for (int part = 0; part < kParts; ++part) {
          tokens_.AwaitEmptied(part);
          if (!Elected()) continue;
          Barrier& barrier = Folds() ? header_.copied[tokens_.turn.stage] : tokens_.Filled(part);
          barrier.ArriveExpecting(kPartLines * count * kLineBytes + gain_bytes);
          if (count <= skipped) continue;
#pragma unroll
          for (int line = part * kPartLines; line < (part + 1) * kPartLines; ++line) {
            char* const to = tokens_.Stage() + (line * kTokens + skipped) * kLineBytes;
            const int row = tile.first_token + skipped,
                      column = (step * kLines + line) * kLineBytes;
            Twins() ? CopyBoxToTwins(to, map, row, column, barrier)
                    : CopyBox(to, map, row, column, policy, barrier);
          }
          if (Folds()) {
            CopyBulk(tokens_.Stage() + kLines * kTokens * kLineBytes, gain + step * gain_bytes,
                     gain_bytes, policy, barrier);
          }
        }
      }
    });
  }

  ORTGDN_DEVICE void PrefetchResidual(const GemmTile& tile, int count) const {
    const MatrixTask& task = g_.tasks.of[0];
    const int last_row = min(task.rows, 2 * (tile.first_pair + task.share));
#pragma unroll 1
    for (int token = tile.first_token + Lane(); token < tile.first_token + count; token += 32) {
#pragma unroll 1
      for (int row = 2 * tile.first_pair; row < last_row; row += kLineBytes / 2)
        PrefetchLine(Advance(g_.residual, T, int64_t{token} * task.rows + row));
    }
  }

  // Returns this warp's part of the squares of token Lane(). All tiles have the same tokens.
  ORTGDN_DEVICE float ApplyGain(int warp) {
    float squares = 0;
    if constexpr (Block::kCanFold) {
      bool first = true;
      ForEachTile([&](const GemmTile&) {
        GainWarp<kTokens> gain(warp, g_.tokens, g_.norm.gain_type);
#pragma unroll 1
        for (int step = first_step_; step < last_step_; ++step, tokens_.Advance()) {
          header_.copied[tokens_.turn.stage].Wait(tokens_.turn.round);
          gain.Apply(tokens_.Stage());
          if (first && step == last_step_ - 1)
            header_.squares[rank_][warp][Lane()] = squares = gain.Squares();
          FenceBeforeCopies();
          tokens_.Filled().Arrive();
        }
        first = false;
      });
    }
    return squares;
  }

  ORTGDN_DEVICE void SendSquares(int warp, float squares) const {
    Barrier& sent = header_.sent[this->Multipliers()];
    if (warp == 0 && Lane() == 0)
      sent.ArriveExpecting((g_.plan.split - 1) * sizeof header_.squares[0]);
    for (int rank = 0; rank < g_.plan.split; ++rank) {
      if (rank != rank_) SendToBlock(rank, header_.squares[rank_][warp][Lane()], squares, sent);
    }
  }
};

}  // namespace ortgdn::cuda
