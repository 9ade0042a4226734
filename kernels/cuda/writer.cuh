// Moves the scan's staged outputs to memory, through the gated norm in the mixer.
#pragma once

#include "cuda/scan.cuh"

namespace ortgdn::cuda {

// A warp takes kTokens tokens of each chunk, from `token` on, a multiple of 8. Sixteen lanes share
// a token. The gates are loaded a chunk ahead, and asked of L2 a chunk before that.
template <DType T, bool kMixer, int kTokens>
class Writer {
 public:
  ORTGDN_DEVICE Writer(const Job& job, int token)
      : p_(job.p),
        first_piece_(Kept(TokenTile::Index(token + Lane() / 16, Channel()))),
        remaining_(min(job.Remaining(0), job.span.count * kChunk) - token - Lane() / 16),
        gate_(p_.norm.gate, job.TokenRow(0) + token + Lane() / 16, job.InputColumn(2) + Channel()),
        output_({kMixer ? p_.norm.output : p_.delta.output, p_.delta.heads.ValueWidth()},
                job.TokenRow(0) + token + Lane() / 16, job.InputColumn(2) + Channel()) {
    if constexpr (kMixer) {
      weight_ = *static_cast<const uint4*>(Advance(p_.norm.weight, T, Channel()));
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
  static constexpr int kPieces = kTokens / 2;  // for each lane, two tokens apart

  static ORTGDN_DEVICE unsigned Channel() { return Lane() % 16 * 8; }

  ORTGDN_DEVICE uint4 Piece(const TokenTile& staged, int i) const {
    return staged.pieces[(first_piece_ ^ 2 * i % 8) + 2 * i * 8];
  }

  // Predicated, because a branch would keep the pieces from overlapping.
  ORTGDN_DEVICE void Emit(int i, const uint4& x) const {
    asm volatile(
        "{ .reg .pred wanted; setp.lt.s32 wanted, %5, %6;"
        "@wanted st.global.cs.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"l"(&output_[2 * i]),
        "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w), "r"(2 * i), "r"(remaining_));
  }

  ORTGDN_DEVICE void FetchGates() {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) LoadWordsIf(2 * i < remaining_, &gate_[2 * i], gates_[i]);
    const int later = kChunk + first_piece_ % kPieces * 2;
    if (later < remaining_) PrefetchLine(&gate_[later]);
  }

  template <bool kSilu>
  ORTGDN_DEVICE void Normalize(const TokenTile& staged) const {
    float squares[kPieces] = {}, x[8];
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      UnpackBlock<T>(Piece(staged, i), x);
#pragma unroll
      for (int c = 0; c < 8; ++c) squares[i] += x[c] * x[c];
    }
    const float scale = p_.delta.scale;
    const float inverse = scale * InverseRms(p_.norm, scale * scale * TransposedSum<16>(squares));
    __syncwarp();  // makes the pieces load again: there are no registers to keep them in
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const float factor = __shfl_sync(kWholeWarp, inverse, i, 16);
      float z[8];
      UnpackBlock<T>(Piece(staged, i), x);
      UnpackBlock<T>(gates_[i], z);
#pragma unroll
      for (int c = 0; c < 8; ++c) x[c] = x[c] * factor * Swish<T>(z[c], kSilu);
      const uint4 y = PackBlock<T>(x);
      Emit(i, {Multiply<T>(y.x, weight_.x), Multiply<T>(y.y, weight_.y),
               Multiply<T>(y.z, weight_.z), Multiply<T>(y.w, weight_.w)});
    }
  }

  const Recurrence& p_;
  const int first_piece_;
  int remaining_;  // tokens from this lane's first on
  Strided<T> gate_, output_;
  uint4 weight_, gates_[kPieces] = {};
};

}  // namespace ortgdn::cuda
