// The warps of a scanning block that fetch the others' inputs through TMA, and write their outputs.
#pragma once

#include "cuda/delta/sm90/cluster.cuh"

namespace ortgdn::cuda {

// Trades sums with the same lanes of the same warp in the other scanning block. Two places are
// enough: a twin cannot send for the turn after next until it has heard again.
class Exchange {
 public:
  ORTGDN_DEVICE Exchange(ClusterMemory& m, unsigned warp) : m_(m), warp_(warp) {}

  ORTGDN_DEVICE void Send(const float (&sums)[2]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) SendToTwin(Slot(i), sums[i], Sent());
    if (Elected()) Sent().ArriveExpecting(32 * sizeof(sums));
  }

  ORTGDN_DEVICE void Add(float (&sums)[2]) {
    Sent().Wait(turns_ / 2);
#pragma unroll
    for (int i = 0; i < 2; ++i) sums[i] += Slot(i);
    ++turns_;
  }

 private:
  ORTGDN_DEVICE Barrier& Sent() const { return m_.twin_sent[turns_ % 2][warp_]; }
  ORTGDN_DEVICE float& Slot(int i) const { return m_.twin_squares[turns_ % 2][warp_][i][Lane()]; }

  ClusterMemory& m_;
  const unsigned warp_;
  unsigned turns_ = 0;
};

// One warp's work, over all the jobs of its cluster, which has kParts scanners. With two, the warps
// form two groups that take the chunks in turn. So each still has as much to do at a time.
template <DType T, bool kMixer, int kParts>
class TmaProducer {
 public:
  ORTGDN_DEVICE TmaProducer(const ClusterShape& cluster, int part, int warp, const Maps& maps,
                            ClusterMemory& m)
      : cluster_(cluster),
        maps_(maps),
        m_(m),
        part_(kParts > 1 ? part : 0),
        warp_(warp),
        twin_(m, warp) {}

  ORTGDN_DEVICE void LoadWeights(const NormParams& norm) const {
    if (warp_ == 0 && Lane() < kHeadSize / 8)
      m_.norm_weights[Lane()] = static_cast<const uint4*>(norm.weight)[Lane()];
    Sync();
  }

  ORTGDN_DEVICE void Work(const Job& job) {
    const unsigned role = warp_ % kGroupWarps, group = warp_ / kGroupWarps;
    const int token = role * kParts * kWriterTokens, first_row = Uniform(job.InputRow(0));
    const int key_column = Uniform(job.InputColumn(0)), value_column = Uniform(job.InputColumn(2));
    const unsigned chunks = Uniform(job.span.count);
    const auto copy_operands = [&](unsigned n, unsigned at) {
      if (n >= chunks || role > 3 || !Elected()) return;
      Stage& stage = m_.stages[at];
      if (role < 2) {
        TileCopy(role ? stage.key : stage.query, 0, maps_.of[role], first_row + n * kChunk,
                 key_column, CachePolicy(false), m_.filled[at]);
      } else if (role == 2) {
        m_.filled[at].ArriveExpecting((4 + kHalves) * sizeof(TokenTile) / 2 +
                                      SentBytes(kSubChunks));
      } else {
        round_robin_.SignalIf(true, cluster_, m_.admitted);
      }
    };
    // The values come later, each warp's once it has read the outputs that took their place.
    const auto copy_values = [&](unsigned n, unsigned at) {
      __syncwarp();
      if (n >= chunks || !Elected()) return;
      TileCopy<kHalves>(m_.stages[at].values, token, maps_.of[2], first_row + n * kChunk,
                        value_column, CachePolicy(true), m_.filled[at], part_);
    };

    StageTurn ahead = ring_;
#pragma unroll 1
    for (unsigned n = 0; n < min(kStages, chunks);
         ++n, ahead.Advance(), round_robin_.Advance(cluster_)) {
      if (group > 0) continue;
      copy_operands(n, ahead.at);
      copy_values(n, ahead.at);
    }
    Writer<T, kMixer, kParts> writer(job, m_.norm_weights, group * kChunk + token, part_);
#pragma unroll 1
    for (unsigned n = 0; n < chunks; ++n, ring_.Advance()) {
      const unsigned at = ring_.at;
      if (n % kParts == group) {
        m_.consumed[at].Wait(ring_.phase);
        copy_operands(n + kStages, at);
        writer.Write(m_.stages[at].values, [&] { copy_values(n + kStages, at); }, twin_);
      }
      if (n + kStages < chunks) round_robin_.Advance(cluster_);
    }
    // The first group is about to fill stages that the second has read.
    if (kParts > 1) Sync();
  }

 private:
  static constexpr int kHalves = 2 / kParts, kGroupWarps = kProducerWarps / kParts;

  static ORTGDN_DEVICE void Sync() {
    asm volatile("bar.sync 1, %0;" ::"n"(32 * kProducerWarps) : "memory");
  }

  const ClusterShape& cluster_;
  const Maps& maps_;
  ClusterMemory& m_;
  const unsigned part_, warp_;
  Exchange twin_;
  StageTurn ring_;
  RoundRobin round_robin_;  // of the next chunk to be admitted
};

}  // namespace ortgdn::cuda
