// A few tokens times a matrix, at the speed of memory. A block keeps the tokens whole in shared
// memory and takes a range of rows. Its warps take the steps of those rows' slabs in turn, each
// through a ring of its own, so they meet only to add up their sums, in a fixed order.
#pragma once

#include "cuda/projection/gemv.h"
#include "cuda/projection/scalar.cuh"
#include "cuda/projection/slab.cuh"

namespace ortgdn::cuda {

inline constexpr int kGemvThreads = 512;

// One warp's way through the rows [begin, end): step `first`, and then each `stride`th, counting on
// from slab to slab.
template <DType T, typename Kind>
class SlabStream {
 public:
  ORTGDN_DEVICE SlabStream(const Panel& panel, int begin, int end, int columns, int first,
                           int stride, char* ring, int ring_bytes)
      : panel_(panel),
        begin_(begin),
        end_(end),
        slabs_(panel.Slabs(end - begin)),
        steps_(columns / Kind::kColumns),
        stride_(stride),
        depth_(min(ring_bytes / Kind::kBytes, 8)),
        ring_(ring) {
    Advance(copied_, first);
    read_ = copied_;
    for (int slot = 0; slot < depth_; ++slot) CopyNext(slot);
  }

  ORTGDN_DEVICE bool AllCopied() const { return copied_.slab >= slabs_; }

  // `tokens` is this lane's first piece of activations. Calls finish(slab, sums) with the warp's
  // part of each slab that it has a step of.
  template <typename Finish>
  ORTGDN_DEVICE void Multiply(const char* tokens, bool releases, Finish finish) {
    float sums[2][4] = {};
    for (int slot = 0; read_.slab < slabs_; slot = slot + 1 < depth_ ? slot + 1 : 0) {
      if (releases && AllCopied()) ReleaseSuccessor(), releases = false;
      AwaitCopyGroups(depth_ - 1);
      __syncwarp();
      const Kind slab(ring_ + slot * Kind::kBytes, panel_.shift);
      const uint4* pieces =
          reinterpret_cast<const uint4*>(tokens + read_.step * Kind::kColumns * 2);
#pragma unroll
      for (int run = 0; run < Kind::kRuns; ++run) {
        const Run16x32 w = slab.Read(run);
        const uint4 x = pieces[4 * run];
        MmaHalf<T>(sums[0], w.first, x.x, x.y);
        MmaHalf<T>(sums[1], w.second, x.z, x.w);
      }
      __syncwarp();
      CopyNext(slot);
      const int finished = read_.slab;
      Advance(read_, stride_);
      if (read_.slab == finished) continue;
      float total[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        total[i] = (sums[0][i] + sums[1][i]) * Kind::kSumScale;
        sums[0][i] = sums[1][i] = 0;
      }
      finish(finished, total);
    }
  }

 private:
  struct Place {
    int slab = 0, step = 0;
  };

  ORTGDN_DEVICE void Advance(Place& place, int steps) const {
#pragma unroll 1
    for (place.step += steps; place.step >= steps_; place.step -= steps_) ++place.slab;
  }

  ORTGDN_DEVICE void CopyNext(int slot) {
    if (!AllCopied()) {
      Kind::Copy(ring_ + slot * Kind::kBytes, panel_, begin_ + copied_.slab * panel_.SlabOutputs(),
                 end_, copied_.step);
      Advance(copied_, stride_);
    }
    CommitCopies();
  }

  const Panel& panel_;
  const int begin_, end_, slabs_, steps_, stride_, depth_;
  char* const ring_;
  Place copied_, read_;
};

// A block starts to copy `bytes` bytes.
ORTGDN_DEVICE void CopyRow(char* to, const void* from, int bytes) {
#pragma unroll 1
  for (int at = 16 * threadIdx.x; at < bytes; at += 16 * blockDim.x) {
    CopyPiece(to + at, static_cast<const char*>(from) + at);
  }
}

// Normalises the tokens in shared memory. Each thread takes the pieces that it copied.
template <DType T>
ORTGDN_DEVICE void NormalizeTokens(const Gemv& g, char* shared) {
  float* const squares = reinterpret_cast<float*>(shared + g.squares_at);
  const auto piece = [&](int token, int column) {
    return reinterpret_cast<uint4*>(shared + g.tokens_at + token * TokenPitch(g.columns) +
                                    2 * column);
  };
#pragma unroll 1
  for (int token = 0; token < g.tokens; ++token) {
    float sum = 0, x[8];
#pragma unroll 1
    for (int column = 8 * threadIdx.x; column < g.columns; column += 8 * blockDim.x) {
      UnpackBlock<T>(*piece(token, column), x);
      for (const float value : x) sum += value * value;
    }
    sum = LaneSum(sum);
    if (Lane() == 0) squares[token * g.warps + threadIdx.x / 32] = sum;
  }
  __syncthreads();
#pragma unroll 1
  for (int token = 0; token < g.tokens; ++token) {
    float sum = 0, x[8], gain[8];
    for (int i = 0; i < g.warps; i += 4) {
      const float4 part = *reinterpret_cast<const float4*>(squares + token * g.warps + i);
      sum += (part.x + part.y) + (part.z + part.w);
    }
    const float inverse = rsqrtf(__fdividef(sum, g.columns) + g.norm.epsilon);
#pragma unroll 1
    for (int column = 8 * threadIdx.x; column < g.columns; column += 8 * blockDim.x) {
      UnpackBlock<T>(*piece(token, column), x);
      if (g.norm.gain_type == T) {
        UnpackBlock<T>(*reinterpret_cast<const uint4*>(shared + g.gain_at + 2 * column), gain);
      } else {
        for (int i = 0; i < 8; ++i)
          gain[i] = reinterpret_cast<float*>(shared + g.gain_at)[column + i];
      }
      for (int i = 0; i < 8; ++i) x[i] *= inverse * gain[i];
      *piece(token, column) = PackBlock<T>(x);
    }
  }
}

// The rows of a panel that one block takes.
struct GemvShare {
  int begin, end;     // of the output
  int skipped;        // rows of the matrix before the output's first
  int64_t input_row;  // of the first token
  int64_t output_row;
};

// Needs AwaitPredecessor first unless g.constant_weights.
template <DType T>
ORTGDN_DEVICE void MultiplyShare(const Gemv& g, const Panel& panel, const GemvShare& share,
                                 char* shared) {
  const int warp = Warp(), outputs = share.end - share.begin;
  // [slab][warp][token][row]
  float* const sums = reinterpret_cast<float*>(shared + g.sums_at);
  const int part = g.tokens * kSlabRows, pitch = TokenPitch(g.columns);
  const auto place = [&](int token, int row) {
    return (share.output_row + token) * panel.rows + share.begin + row;
  };
  uint32_t first_residual = 0;

  SwitchSlab<T, kGemvDenseColumns>(panel, [&](auto tag) {
    if (g.norm.gain) CopyRow(shared + g.gain_at, g.norm.gain, g.columns * SizeOf(g.norm.gain_type));
    SlabStream<T, typename decltype(tag)::Type> stream(
        panel, share.skipped + share.begin, share.skipped + share.end, g.columns, warp, g.warps,
        shared + warp * g.ring_bytes, g.ring_bytes);
#if __CUDA_ARCH__ >= 900
    if (g.ahead && !stream.AllCopied() && threadIdx.x < 2 << panel.swiglu) {  // TUNE
      const Panel::Half& half = panel.halves[threadIdx.x / 2];
      const int stride = threadIdx.x % 2 ? panel.scale_stride : panel.data_stride;
      const int rows = min(outputs, (g.ahead >> panel.swiglu) / panel.data_stride);
      const char* from = (threadIdx.x % 2 ? half.scales : half.data) +
                         int64_t{share.skipped + share.begin} * stride;
      if (stride % 16 == 0 && stride * rows)
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(rows * stride));
    }
#endif
    if (g.release == 0 || (g.release == 2 && stream.AllCopied())) ReleaseSuccessor();
#pragma unroll 1
    for (int i = 4 * threadIdx.x; i < panel.Slabs(outputs) * g.warps * part; i += 4 * blockDim.x) {
      *reinterpret_cast<float4*>(sums + i) = {};
    }
    AwaitPredecessor();
#pragma unroll 1
    for (int token = 0; token < g.tokens; ++token) {
      CopyRow(shared + g.tokens_at + token * pitch,
              Advance(g.input, T, (share.input_row + token) * g.columns), 2 * g.columns);
    }
    CommitCopies();
    if (g.release == 1) ReleaseSuccessor();
    first_residual = LoadBitsIf<T>(g.residual && threadIdx.x < g.tokens * outputs,
                                   static_cast<const Bits<T>*>(g.residual) +
                                       place(threadIdx.x / outputs, threadIdx.x % outputs));
    AwaitCopyGroups<0>(0);
    if (g.norm.gain) NormalizeTokens<T>(g, shared);
    __syncthreads();

    const int token = min(Lane() / 4, g.tokens - 1);
    stream.Multiply(shared + g.tokens_at + token * pitch + Lane() % 4 * 16,
                    g.release >= 2 && g.release < 4, [&](int slab, const float (&total)[4]) {
                      float* const to = sums + (slab * g.warps + warp) * part;
#pragma unroll
                      for (int i = 0; i < 4; ++i) {
                        const int column = PairColumn(0) + i % 2;
                        if (column < g.tokens) to[column * kSlabRows + PairRow(i / 2)] = total[i];
                      }
                    });
  });
  ReleaseSuccessor();
  __syncthreads();

#pragma unroll 1
  for (int i = threadIdx.x; i < g.tokens * outputs; i += blockDim.x) {
    const int token = i / outputs, row = i % outputs, slab = row >> (4 - panel.swiglu);
    const float* from =
        sums + slab * g.warps * part + token * kSlabRows + (row & (panel.SlabOutputs() - 1));
    float y = 0, up = 0;
#pragma unroll 1
    for (int w = 0; w < g.warps; w += 4, from += 4 * part) {
      y += (from[0] + from[part]) + (from[2 * part] + from[3 * part]);
      if (panel.swiglu)
        up += (from[8] + from[part + 8]) + (from[2 * part + 8] + from[3 * part + 8]);
    }
    if (panel.swiglu) y = SwiGlu(y, up);
    const int64_t at = place(token, row);
    if (g.residual) y += i == threadIdx.x ? Decode(first_residual, T) : Load(g.residual, T, at);
    if (panel.output_type == T) {
      Store(panel.output, T, at, y);
    } else {
      static_cast<float*>(panel.output)[at] = y;
    }
  }
}

}  // namespace ortgdn::cuda
