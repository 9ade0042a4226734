// The building block of a pair. Its warpgroups take chunks in rotation, which hides the latency of
// the inverse, and each warp sends its Slab straight into the scanning block's shared memory.
#pragma once

#include "cuda/delta/sm90/pair.cuh"

namespace ortgdn::cuda {

template <DType T>
ORTGDN_DEVICE void BuildRecords(const Job& job, int warp, const Maps& maps, PairMemory& m) {
  // Slabs differ in their work, so each scheduler's four warps take one of each.
  const unsigned index = warp / kSlabs, j = (warp + index) % kSlabs;
  const unsigned chunks = Uniform(job.span.count);
  if (index >= chunks) return;
  const int first_row = Uniform(job.InputRow(0)), column = Uniform(job.InputColumn(0));
  Desk& desk = m.desks[index];
  RecordBuilder<T, WarpgroupProducts<T>> builder(job, index, j, desk.query, desk.key, desk.work,
                                                 desk.decays);
  const auto fetch = [&](unsigned n) {
    if (n >= chunks || j < 2 || !Elected()) return;  // the last warps have the least of M to store
    const CUtensorMap& map = maps.of[j % 2];
    m.loaded[index].ArriveExpecting(sizeof(TokenTile));
    TileCopy(j % 2 ? desk.key : desk.query, 0, map, first_row + n * kChunk, column,
             CachePolicy(false), m.loaded[index]);
    if (n + kDesks < chunks) PrefetchTile(map, first_row + (n + kDesks) * kChunk, column);
  };
  // A slab's zero squares lie over the end of the one before.
  Slab& slab = *reinterpret_cast<Slab*>(desk.outbox + SentBytes(j) - j * sizeof(Square));

  fetch(index);
  builder.FetchGates(index);
  unsigned n = index;
#pragma unroll 1
  for (; n < chunks; n += kDesks) {
    m.loaded[index].Wait(n / kDesks);
    builder.Build(
        n, slab,
        [&] {
          if (n >= kDesks) m.delivered[index].Wait(n / kDesks - 1);
        },
        [&] { fetch(n + kDesks); });
    FenceBeforeCopies();
    __syncwarp();
    builder.FetchGates(min(n + kDesks, chunks - 1));
    if (n >= kStages) m.admitted[index].Wait((n - kStages) / kDesks);
    if (Elected()) {
      CopyToTwin(&m.stages[n % kStages].record[j].m[j], &slab.m[j],
                 sizeof(Slab) - j * sizeof(Square), m.filled[n % kStages]);
    }
  }
  m.delivered[index].Wait(n / kDesks - 1);  // the outbox must outlive its copies
}

}  // namespace ortgdn::cuda
