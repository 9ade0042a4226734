// Moves the scan's staged outputs to memory, through the gated norm in the mixer.
#pragma once

#include "cuda/delta/scan.cuh"

namespace ortgdn::cuda {

inline constexpr int kWriterTokens = 8;

// A warp takes one of kParts equal runs of the head's channels, for kParts times kWriterTokens
// tokens of every kParts-th chunk, from `token` on. Four lanes share a token, and neighbouring
// fours lie four tokens apart, on other banks. The gates are loaded a turn ahead, and asked of L2 a
// turn before that.
template <DType T, bool kMixer, int kParts = 1>
class Writer {
 public:
  ORTGDN_DEVICE Writer(const Job& job, const uint4* weights, int token, int part = 0)
      : p_(job.p),
        weights_(weights + Channel(part) / 8),
        first_piece_(Kept(TokenTile::Index(token % kChunk + Token(), Channel(part)))),
        remaining_(min(job.Remaining(0), job.span.count * kChunk) - token - Token()),
        gate_(p_.norm.gate, job.TokenRow(0) + token + Token(), job.InputColumn(2) + Channel(part)),
        output_({kMixer ? p_.norm.output : p_.delta.output, p_.delta.heads.ValueWidth()},
                job.TokenRow(0) + token + Token(), job.InputColumn(2) + Channel(part)) {
    if constexpr (kMixer) FetchGates(0);
  }

  // Call it for each of the warp's chunks in turn. It calls `release` once it has read `staged`.
  // With two parts, `twin` takes this one's sums of squares for two tokens, and adds the other's.
  template <typename Release, typename Twin>
  ORTGDN_DEVICE void Write(const TokenTile& staged, Release release, Twin&& twin) {
    uint4 pieces[kPieces];
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      pieces[i] =
          staged.pieces[(first_piece_ ^ i % 2 * 4) + TokenTile::Index(Down(i), Right(i & 2))];
    }
    if constexpr (kMixer) {
      Normalize(pieces, release, twin);
      gate_ = gate_.From(kTurn);
    } else {
#pragma unroll
      for (int i = 0; i < kPieces; ++i) Emit(i, pieces[i]);
      release();
    }
    remaining_ -= kTurn;
    output_ = output_.From(kTurn);
  }

 private:
  static constexpr int kPieces = 4;  // for each lane
  static constexpr int kTurn = kParts * kChunk;

  static ORTGDN_DEVICE int Token() { return Lane() / 8 + (Lane() & 4); }
  static ORTGDN_DEVICE int Channel(int part) { return kHeadSize / kParts * part + Lane() % 4 * 8; }
  // The tokens and the channels from a lane's first piece to its i-th.
  static ORTGDN_DEVICE constexpr int Down(int i) { return i / (kPieces / kParts) * kWriterTokens; }
  static ORTGDN_DEVICE constexpr int Right(int i) { return i % (kPieces / kParts) * 32; }

  // Predicated, because a branch would keep the pieces from overlapping.
  ORTGDN_DEVICE void Emit(int i, const uint4& x) const {
    asm volatile(
        "{ .reg .pred wanted; setp.gt.s32 wanted, %5, %6;"
        "@wanted st.global.cs.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"l"(&output_[Down(i)] + Right(i)),
        "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w), "r"(remaining_), "r"(Down(i)));
  }

  ORTGDN_DEVICE void FetchGates(int ahead) {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const int token = ahead + Down(i);
      LoadWordsIf(remaining_ > token, &gate_[token] + Right(i), gates_[i]);
    }
    // Each lane of a four asks for one piece's sectors, and so all for their two lines.
    const int i = Lane() % 4, token = ahead + kTurn + Down(i);
    if (remaining_ > token) PrefetchLine(&gate_[token] + Right(i));
  }

  // Multiplies by twice the Swish, with no branch, which would double the registers.
  ORTGDN_DEVICE void Gate(float (&x)[8 * kPieces]) const {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      float z[8];
      UnpackBlock<T>(gates_[i], z);
#pragma unroll
      for (int c = 0; c < 8; ++c) {
        float& y = x[8 * i + c];
        if (!p_.norm.sigmoid) y *= z[c];
        y += y * Tanh(0.5f * z[c]);
      }
    }
  }

  ORTGDN_DEVICE float Factor(float squares) const {
    const float scale = p_.delta.scale;
    return 0.5f * scale *
           rsqrtf(LaneSum<4>(squares) * (scale * scale / kHeadSize) + p_.norm.epsilon);
  }

  // Each half of the channels is summed apart, so that the bits do not depend on kParts.
  template <typename Release, typename Twin>
  ORTGDN_DEVICE void Normalize(const uint4 (&pieces)[kPieces], Release release, Twin&& twin) {
    float x[8 * kPieces], sums[2] = {}, odd[2] = {};
#pragma unroll
    for (int i = 0; i < kPieces; ++i) UnpackBlock<T>(pieces[i], x + 8 * i);
#pragma unroll
    for (int c = 0; c < 8 * kPieces; ++c) (c % 2 ? odd : sums)[c / 16] += x[c] * x[c];
    sums[0] += odd[0], sums[1] += odd[1];
    Pin(sums);
    if constexpr (kParts > 1) twin.Send(sums);
    release();
    if constexpr (kParts == 1) sums[0] = sums[1] = Factor(sums[0] + sums[1]);
    Gate(x);
    Pin(x);
    FetchGates(kTurn);
    if constexpr (kParts > 1) {
      twin.Add(sums);
      sums[0] = Factor(sums[0]), sums[1] = Factor(sums[1]);
    }
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
#pragma unroll
      for (int c = 0; c < 8; ++c) x[8 * i + c] *= sums[i / 2];
      const uint4 y = PackBlock<T>(x + 8 * i), weight = weights_[Right(i) / 8];
      Emit(i, {Multiply<T>(y.x, weight.x), Multiply<T>(y.y, weight.y), Multiply<T>(y.z, weight.z),
               Multiply<T>(y.w, weight.w)});
    }
  }

  const Recurrence& p_;
  const uint4* const weights_;
  const int first_piece_;
  int remaining_;  // tokens from this lane's first on
  Strided<T> gate_, output_;
  uint4 gates_[kPieces] = {};
};

}  // namespace ortgdn::cuda
