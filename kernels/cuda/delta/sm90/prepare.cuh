// A building block of a cluster. The warpgroups take chunks in rotation, which hides the latency of
// the inverse, and each warp sends its SubChunk straight into the scanning blocks' shared memory.
#pragma once

#include "cuda/delta/sm90/cluster.cuh"

namespace ortgdn::cuda {

// One warp's work, over all the jobs of its cluster.
template <DType T>
class BuilderWarp {
 public:
  // Sub-chunks differ in their work, so each warp scheduler's four warps take one of each.
  ORTGDN_DEVICE BuilderWarp(const ClusterShape& cluster, unsigned builder, int warp,
                            const Maps& maps, ClusterMemory& m)
      : cluster_(cluster),
        maps_(maps),
        m_(m),
        index_(warp / kSubChunks),
        j_((warp + index_) % kSubChunks),
        n_(index_ * cluster.builders + builder) {}

  ORTGDN_DEVICE void Work(const Job& job) {
    const unsigned chunks = Uniform(job.span.count), step = cluster_.Scratchpads();
    const int first_row = Uniform(job.InputRow(0)), column = Uniform(job.InputColumn(0));
    // Several builders have time to wait, and the mixer's conv would push the lines out again.
    const bool prefetches = cluster_.builders == 1 && !job.p.mixer;
    const auto fetch = [&](unsigned n) {
      if (n >= chunks || j_ < 2 || !Elected())
        return;  // the last warps have the least of M to store
      const CUtensorMap& map = maps_.of[j_ % 2];
      m_.loaded[index_].ArriveExpecting(sizeof(TokenTile));
      TileCopy(j_ % 2 ? Own().key : Own().query, 0, map, first_row + n * kChunk, column,
               CachePolicy(false), m_.loaded[index_]);
      if (prefetches && n + step < chunks)
        PrefetchTile(map, first_row + (n + step) * kChunk, column);
    };

    fetch(n_);
    RecordBuilder<T, WarpgroupProducts<T>, Scratchpad> builder(job, index_, j_);
    builder.FetchGates(n_);
#pragma unroll 1
    for (; n_ < chunks; n_ += step, ++built_) {
      // A sub-chunk's zero squares lie over the end of the one before.
      SubChunk& sub_chunk =
          *reinterpret_cast<SubChunk*>(Own().spare + SentBytes(j_) - j_ * sizeof(Square));
      m_.loaded[index_].Wait(built_);
      builder.Build(n_, Own(), sub_chunk, [&] { AwaitDelivery(); }, [&] { fetch(n_ + step); });
      FenceBeforeCopies();
      __syncwarp();
      builder.FetchGates(n_ + step);
      const unsigned stage = (before_ + n_) % kStages;
      m_.admitted[index_].Wait(built_);
      if (Elected()) {
        const auto send = [&](unsigned rank) {
          CopyToBlock(rank, &m_.stages[stage].record[j_].m[j_], &sub_chunk.m[j_],
                      sizeof(SubChunk) - j_ * sizeof(Square), m_.filled[stage]);
        };
        send(0);
        if (cluster_.scanners > 1) send(1);
      }
    }
    n_ -= chunks;
    before_ += chunks;
  }

  // The outbox must outlive its copies.
  ORTGDN_DEVICE void AwaitDelivery() {
    if (built_ > 0) m_.delivered[index_].Wait(built_ - 1);
  }

 private:
  // The quotient is zero. It keeps the compiler from moving every descriptor out of the loop.
  ORTGDN_DEVICE Scratchpad& Own() const { return m_.scratchpads[index_ + built_ / (1u << 31)]; }

  const ClusterShape& cluster_;
  const Maps& maps_;
  ClusterMemory& m_;
  const unsigned index_, j_;
  unsigned n_;           // the scratchpad's next chunk, within the job
  unsigned before_ = 0;  // chunks in the earlier jobs
  unsigned built_ = 0;   // by this scratchpad
};

}  // namespace ortgdn::cuda
