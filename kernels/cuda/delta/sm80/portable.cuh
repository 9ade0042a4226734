// Copies and wide matrix products on sm_80's instructions.
#pragma once

#include "cuda/delta/job.cuh"
#include "cuda/delta/tile.cuh"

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
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

// Products of a warp's 16 x 16 block and a tile, into a 16 x 64 sum, which they clear first unless
// `add`. WarpgroupProducts does the same asynchronously, and cannot skip what is not needed.
template <DType T>
struct WarpProducts {
  static ORTGDN_DEVICE void Begin() {}
  static ORTGDN_DEVICE void Commit() {}
  template <int kStillRunning>
  static ORTGDN_DEVICE void Await(float (&)[32]) {}
  // Makes this thread's stores to a tile visible to the products that follow a barrier.
  static ORTGDN_DEVICE void Publish() {}
  // A barrier for the team-th four warps, here the whole block.
  static ORTGDN_DEVICE void Sync(int) { __syncthreads(); }

  // Sums over the k-th 16 channels. Only the blocks of tokens [first, last) are needed.
  static ORTGDN_DEVICE void Across(float (&sum)[32], const uint4& a, const TokenTile& tile, int k,
                                   bool add, int first, int last) {
    if (!add) Clear(sum);
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      if (n < first || n >= last) continue;
      Mma<T>(sum + 8 * n, a, LoadBlock(&tile.pieces[TokenTile::ChannelsFirst(16 * n, 16 * k)]));
    }
  }

  // Sums over the k-th 16 tokens, for one half of the channels.
  static ORTGDN_DEVICE void Along(float (&sum)[32], const uint4& a, const TokenTile& tile, int k,
                                  int half, bool add, bool needed) {
    if (!add) Clear(sum);
    if (!needed) return;
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const int piece = TokenTile::TokensFirst(16 * k, 64 * half + 16 * n);
      Mma<T>(sum + 8 * n, a, LoadBlockTransposed(&tile.pieces[piece]));
    }
  }

  // To global memory.
  static ORTGDN_DEVICE void Store(Square& square, unsigned lane, const uint4& x) {
    uint32_t* words = reinterpret_cast<uint32_t*>(square.rows) + lane;
    words[0] = x.x, words[32] = x.y, words[64] = x.z, words[96] = x.w;
  }

 private:
  static ORTGDN_DEVICE void Clear(float (&sum)[32]) {
#pragma unroll
    for (int i = 0; i < 32; ++i) sum[i] = 0;
  }
};

}  // namespace ortgdn::cuda
