// A building block of a crew. The warpgroups take chunks in rotation, which hides the latency of
// the inverse, and each warp sends its Slab straight into the scanning blocks' shared memory.
#pragma once

#include "cuda/delta/sm90/crew.cuh"

namespace ortgdn::cuda {

// One warp's work, over all the jobs of its crew.
template <DType T>
class Clerk {
 public:
  // Slabs differ in their work, so each scheduler's four warps take one of each.
  ORTGDN_DEVICE Clerk(const Crew& crew, unsigned builder, int warp, const Maps& maps, CrewMemory& m)
      : crew_(crew),
        maps_(maps),
        m_(m),
        index_(warp / kSlabs),
        j_((warp + index_) % kSlabs),
        n_(index_ * crew.builders + builder) {}

  ORTGDN_DEVICE void Work(const Job& job) {
    const unsigned chunks = Uniform(job.span.count), step = crew_.Desks();
    const int first_row = Uniform(job.InputRow(0)), column = Uniform(job.InputColumn(0));
    // Several builders have time to wait, and the mixer's conv would push the lines out again.
    const bool prefetches = crew_.builders == 1 && !job.p.mixer;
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
    RecordBuilder<T, WarpgroupProducts<T>, Desk> builder(job, index_, j_);
    builder.FetchGates(n_);
#pragma unroll 1
    for (; n_ < chunks; n_ += step, ++built_) {
      // A slab's zero squares lie over the end of the one before.
      Slab& slab = *reinterpret_cast<Slab*>(Own().spare + SentBytes(j_) - j_ * sizeof(Square));
      m_.loaded[index_].Wait(built_);
      builder.Build(n_, Own(), slab, [&] { AwaitDelivery(); }, [&] { fetch(n_ + step); });
      FenceBeforeCopies();
      __syncwarp();
      builder.FetchGates(n_ + step);
      const unsigned stage = (before_ + n_) % kStages;
      m_.admitted[index_].Wait(built_);
      if (Elected()) {
        const auto send = [&](unsigned rank) {
          CopyToBlock(rank, &m_.stages[stage].record[j_].m[j_], &slab.m[j_],
                      sizeof(Slab) - j_ * sizeof(Square), m_.filled[stage]);
        };
        send(0);
        if (crew_.scanners > 1) send(1);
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
  ORTGDN_DEVICE Desk& Own() const { return m_.desks[index_ + built_ / (1u << 31)]; }

  const Crew& crew_;
  const Maps& maps_;
  CrewMemory& m_;
  const unsigned index_, j_;
  unsigned n_;           // the desk's next chunk, within the job
  unsigned before_ = 0;  // chunks in the earlier jobs
  unsigned built_ = 0;   // by this desk
};

}  // namespace ortgdn::cuda
