// Moves the scan's staged outputs to memory, through the gated norm in the mixer.
#pragma once

#include "cuda/delta/scan.cuh"

namespace ortgdn::cuda {

inline constexpr int kWriterTokens = 8;

// A warp takes kWriterTokens tokens of each chunk, from `token` on. Four lanes share a token, and
// neighbouring fours lie four tokens apart, on other banks. The gates are loaded a chunk ahead, and
// asked of L2 a chunk before that.
template <DType T, bool kMixer>
class Writer {
 public:
  ORTGDN_DEVICE Writer(const Job& job, int token)
      : p_(job.p),
        first_piece_(Kept(TokenTile::Index(token + Token(), Channel()))),
        remaining_(min(job.Remaining(0), job.span.count * kChunk) - token - Token()),
        gate_(p_.norm.gate, job.TokenRow(0) + token + Token(), job.InputColumn(2) + Channel()),
        output_({kMixer ? p_.norm.output : p_.delta.output, p_.delta.heads.ValueWidth()},
                job.TokenRow(0) + token + Token(), job.InputColumn(2) + Channel()) {
    if constexpr (kMixer) {
      const void* weights = Advance(p_.norm.weight, T, Channel());
#pragma unroll
      for (int i = 0; i < kPieces; ++i) weights_[i] = static_cast<const uint4*>(weights)[4 * i];
      FetchGates();
    }
  }

  // Call it for each chunk in turn.
  ORTGDN_DEVICE void Write(const TokenTile& staged) {
    if (!kMixer) {
#pragma unroll
      for (int i = 0; i < kPieces; ++i) Emit(i, Piece(staged, i));
    } else if (p_.norm.sigmoid) {
      Normalize<false>(staged);
    } else {
      Normalize<true>(staged);
    }
    remaining_ -= kChunk;
    gate_ = gate_.From(kChunk);
    output_ = output_.From(kChunk);
    if constexpr (kMixer) FetchGates();
  }

 private:
  static constexpr int kPieces = 4;  // for each lane, 32 channels apart

  static ORTGDN_DEVICE int Token() { return Lane() / 8 + (Lane() & 4); }
  static ORTGDN_DEVICE int Channel() { return Lane() % 4 * 8; }

  ORTGDN_DEVICE uint4 Piece(const TokenTile& staged, int i) const {
    return staged.pieces[(first_piece_ ^ i % 2 * 4) + i / 2 * TokenTile::kHalf];
  }

  // Predicated, because a branch would keep the pieces from overlapping.
  ORTGDN_DEVICE void Emit(int i, const uint4& x) const {
    asm volatile(
        "{ .reg .pred wanted; setp.gt.s32 wanted, %5, 0;"
        "@wanted st.global.cs.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"l"(output_.data + 32 * i),
        "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w), "r"(remaining_));
  }

  ORTGDN_DEVICE void FetchGates() {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) LoadWordsIf(remaining_ > 0, gate_.data + 32 * i, gates_[i]);
    if (remaining_ > kChunk) PrefetchLine(&gate_[kChunk] + first_piece_ % 2 * 64);
  }

  template <bool kSilu>
  ORTGDN_DEVICE void Normalize(const TokenTile& staged) const {
    float squares[4] = {}, x[8];
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      UnpackBlock<T>(Piece(staged, i), x);
#pragma unroll
      for (int c = 0; c < 8; ++c) squares[c % 4] += x[c] * x[c];
    }
    const float sum = LaneSum<4>(squares[0] + squares[1] + (squares[2] + squares[3]));
    const float scale = p_.delta.scale, factor = scale * InverseRms(p_.norm, scale * scale * sum);
    __syncwarp();  // makes the pieces load again: there are no registers to keep them in
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      float z[8];
      UnpackBlock<T>(Piece(staged, i), x);
      UnpackBlock<T>(gates_[i], z);
#pragma unroll
      for (int c = 0; c < 8; ++c) x[c] = x[c] * factor * Swish<T>(z[c], kSilu);
      const uint4 y = PackBlock<T>(x), &weight = weights_[i];
      Emit(i, {Multiply<T>(y.x, weight.x), Multiply<T>(y.y, weight.y), Multiply<T>(y.z, weight.z),
               Multiply<T>(y.w, weight.w)});
    }
  }

  const Recurrence& p_;
  const int first_piece_;
  int remaining_;  // tokens from this lane's first on
  Strided<T> gate_, output_;
  uint4 weights_[kPieces], gates_[kPieces] = {};
};

}  // namespace ortgdn::cuda
