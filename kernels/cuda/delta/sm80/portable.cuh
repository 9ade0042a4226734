// Copies of a chunk on sm_80's instructions.
#pragma once

#include "cuda/common/copies.cuh"
#include "cuda/common/tile.cuh"
#include "cuda/delta/job.cuh"

namespace ortgdn::cuda {

// A block of kThreads starts to copy chunk n of q (section 0), k or v.
template <DType T, int kThreads>
ORTGDN_DEVICE void CopyTile(TokenTile& tile, const Job& job, int n, int section) {
  const Rows rows = ScanInput(job.p, job.pass, section);
  const int channel = threadIdx.x % 16 * 8;
  for (int t = threadIdx.x / 16; t < kChunk; t += kThreads / 16) {
    const bool real = t < job.Remaining(n);
    const int64_t row = job.InputRow(n) + (real ? t : 0);
    CopyPiece(&tile.pieces[TokenTile::Index(t, channel)],
              Advance(rows.data, T, row * rows.stride + job.InputColumn(section) + channel), real);
  }
}

ORTGDN_DEVICE void AwaitCopies() {
  AwaitAllCopies();
  __syncthreads();
}

}  // namespace ortgdn::cuda
