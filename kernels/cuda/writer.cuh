// Moves the scan's staged outputs to memory, through the gated norm in the mixer.
#pragma once

#include "cuda/scan.cuh"

namespace ortgdn::cuda {

// A warp takes kStrips strips of eight tokens in each chunk, from `token` on. Sixteen lanes share a
// token. Each strip's gates are loaded a chunk ahead.
template <DType T, bool kMixer, int kStrips>
class Writer {
 public:
  ORTGDN_DEVICE Writer(const Job& job, int token)
      : p_(job.p),
        token_(token + Lane() / 16),
        remaining_(min(job.Remaining(0), job.span.count * kChunk) - token_),
        gate_(p_.norm.gate, job.TokenRow(0) + token_, job.InputColumn(2) + Channel()),
        output_({kMixer ? p_.norm.output : p_.delta.output, p_.delta.heads.ValueWidth()},
                job.TokenRow(0) + token_, job.InputColumn(2) + Channel()) {
    if constexpr (kMixer) {
      UnpackBlock<T>(*static_cast<const uint4*>(Advance(p_.norm.weight, T, Channel())), weight_);
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) FetchGates(strip, 0);
    }
  }

  // Call it for each chunk in turn. `restore` holds each state warp's StateRows::Restore.
  ORTGDN_DEVICE void Write(TokenTile& staged, const float* restore) {
    const float gain = p_.delta.scale * (T == DType::kFloat16 ? restore[Channel() / 16] : 1);
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      uint4 pieces[kPieces];
#pragma unroll
      for (int i = 0; i < kPieces; ++i) pieces[i] = *staged.At(token_ + Row(strip, i), Channel());
      if constexpr (kMixer) {
        if (p_.norm.sigmoid) {
          Normalize<false>(pieces, gates_[strip], gain);
        } else {
          Normalize<true>(pieces, gates_[strip], gain);
        }
        FetchGates(strip, kChunk);
      }
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        StreamOutIf(Row(strip, i) < remaining_, &output_[Row(strip, i)], pieces[i]);
      }
    }
    remaining_ -= kChunk;
    gate_ = gate_.From(kChunk);
    output_ = output_.From(kChunk);
  }

 private:
  static constexpr int kPieces = 4;  // of a strip, for each lane

  static ORTGDN_DEVICE unsigned Channel() { return Lane() % 16 * 8; }
  static ORTGDN_DEVICE int Row(int strip, int piece) { return 8 * strip + 2 * piece; }

  static ORTGDN_DEVICE void StreamOutIf(bool wanted, void* to, const uint4& x) {
    asm volatile(
        "{ .reg .pred wanted; setp.ne.b32 wanted, %5, 0;"
        "@wanted st.global.cs.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"l"(to),
        "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w), "r"(int{wanted}));
  }

  ORTGDN_DEVICE void FetchGates(int strip, int ahead) {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const int row = ahead + Row(strip, i);
      StreamInIf(row < remaining_, &gate_[row], gates_[strip][i]);
    }
  }

  static ORTGDN_DEVICE void StreamInIf(bool wanted, const void* from, uint4& x) {
    asm volatile(
        "{ .reg .pred wanted; setp.ne.b32 wanted, %5, 0;"
        "@wanted ld.global.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4]; }"
        : "+r"(x.x), "+r"(x.y), "+r"(x.z), "+r"(x.w)
        : "l"(from), "r"(int{wanted}));
  }

  template <bool kSilu>
  ORTGDN_DEVICE void Normalize(uint4 (&pieces)[kPieces], const uint4 (&gates)[kPieces],
                               float gain) const {
    float squares[kPieces] = {}, x[8], z[8];
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      UnpackBlock<T>(pieces[i], x);
#pragma unroll
      for (int c = 0; c < 8; ++c) squares[i] += x[c] * x[c];
      squares[i] *= gain * gain;
    }
    const float inverse = InverseRms(p_.norm, TransposedSum<16>(squares));
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const float factor = gain * __shfl_sync(kWholeWarp, inverse, i, 16);
      UnpackBlock<T>(pieces[i], x);
      UnpackBlock<T>(gates[i], z);
#pragma unroll
      for (int c = 0; c < 8; ++c) x[c] = x[c] * weight_[c] * Swish<T>(z[c], kSilu) * factor;
      pieces[i] = PackBlock<T>(x);
    }
  }

  const Recurrence& p_;
  const int token_;
  int remaining_;  // tokens from this lane's first on
  Strided<T> gate_, output_;
  float weight_[8];
  uint4 gates_[kStrips][kPieces] = {};
};

}  // namespace ortgdn::cuda
