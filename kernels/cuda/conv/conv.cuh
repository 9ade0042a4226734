// The convolution as device functions, for its own kernels and for those that fuse it.
#pragma once

#include "cuda/common/gates.cuh"
#include "cuda/entry.h"

namespace ortgdn::cuda {

inline constexpr int kTaps = 4;  // the width that the tuned code handles
inline constexpr int kStep = 8;  // the most tokens in a ChannelStep
inline constexpr int kRun = 16;  // tokens in a ConvolveRun

inline bool HasTunedFilter(const ConvParams& p) { return p.width == kTaps && p.dilation == 1; }

inline bool FitsChannelStep(const ConvParams& p) {
  return HasTunedFilter(p) && p.state_length <= kTaps && !p.window;
}

// One channel of one request. kMixer promises the mixer's layouts, which saves index arithmetic.
template <DType T, bool kMixer = false>
class Signal {
 public:
  const ConvParams& p;

  ORTGDN_DEVICE Signal(const ConvParams& p, const Request& r, int channel)
      : p(p), r_(r), channel_(channel) {}

  ORTGDN_DEVICE Strided<T> Input() const { return Tokens(p.input); }
  ORTGDN_DEVICE Strided<T> Output() const { return Tokens({p.output, p.channels}); }
  // States are indexed back from their ends: -1 is the latest token.
  ORTGDN_DEVICE Strided<T> Past() const { return State(p.past, r_.slot); }
  ORTGDN_DEVICE Strided<T> Present(int window_slot = 0) const {
    return State(p.present, window_slot * p.batch.state_rows + r_.slot);
  }
  ORTGDN_DEVICE Strided<T> Weights(int width) const {
    return {p.weight, int64_t{channel_} * width, 1};
  }
  ORTGDN_DEVICE uint32_t Bias() const {
    return LoadBitsIf<T>(p.bias, static_cast<const Bits<T>*>(p.bias) + channel_);
  }

  // The input, or for a negative time the past state.
  ORTGDN_DEVICE uint32_t At(int t) const { return t >= 0 ? Input()[t] : p.past ? Past()[t] : 0; }

  ORTGDN_DEVICE float Convolve(int t) const {
    return Convolve(t, [&](int s) { return At(s); });
  }
  // With another source than At.
  template <typename Source>
  ORTGDN_DEVICE float Convolve(int t, Source at) const {
    float sum = Decode(Bias(), T);
    for (int tap = 0; tap < p.width; ++tap) {
      sum += Decode(Weights(p.width)[tap], T) * Decode(at(t - (p.width - 1 - tap) * p.dilation), T);
    }
    return p.silu ? Swish<T>(sum) : sum;
  }

  // Fills this channel of the update, given the request's first tokens.
  template <int N>
  ORTGDN_DEVICE void Capture(int request, int count, const uint32_t (&x)[N]) const {
    const Strided<T> update(p.update, int64_t{request} * p.capture.capacity * p.channels + channel_,
                            p.channels);
#pragma unroll
    for (int t = 0; t < kMaxCapture; ++t) {
      if (t < p.capture.capacity) update[t] = t < N && t < count ? x[t % N] : 0;
    }
  }

  // Writes the present state and the update. No one may still need this channel's past. In place it
  // is safe because positions move only toward the front, and a window's past is its last slot.
  ORTGDN_DEVICE void Finish(int request) const {
    if (p.update) {
      const int count = p.capture.Count(request, r_.length);
      uint32_t x[kMaxCapture];
#pragma unroll
      for (int t = 0; t < kMaxCapture; ++t) x[t] = t < count ? Input()[t] : 0;
      Capture(request, count, x);
    }
    if (!p.present || r_.slot < 0 || p.batch.Frozen(request)) return;
    const int slots = max(p.window, 1);
    for (int slot = 0; slot < slots; ++slot) {
      const int end = r_.length - (slots - 1 - slot);
      const bool filled = end > 0 || slot == slots - 1;
      for (int first = -p.state_length; first < 0; first += kTaps) {
        uint32_t x[kTaps];
#pragma unroll
        for (int i = 0; i < kTaps; ++i) x[i] = filled && first + i < 0 ? At(end + first + i) : 0;
#pragma unroll
        for (int i = 0; i < kTaps; ++i) {
          if (first + i < 0) Present(slot)[first + i] = x[i];
        }
      }
    }
  }

 private:
  ORTGDN_DEVICE Strided<T> Tokens(const Rows& rows) const {
    if (kMixer || !p.channels_first) return {rows, r_.start, channel_};
    return {rows.data, r_.start * p.channels + int64_t{channel_} * r_.rows, 1};
  }

  ORTGDN_DEVICE Strided<T> State(const void* data, int64_t row) const {
    if (kMixer || !p.state_channels_last) {
      return {data, (row * p.channels + channel_ + 1) * p.state_length, 1};
    }
    return {data, (row + 1) * p.state_length * p.channels + channel_, p.channels};
  }

  const Request& r_;
  const int channel_;
};

// Up to N tokens of one channel, in one thread's registers. Needs FitsChannelStep.
template <DType T, int N>
struct ChannelStep {
  uint32_t weights[kTaps], bias, history[kTaps], x[N];

  ORTGDN_DEVICE void LoadTokens(const Strided<T>& tokens, int count) {
#pragma unroll
    for (int t = 0; t < N; ++t) x[t] = LoadBitsIf<T>(t < count, &tokens[t]);
  }

  // `first` is 0 or at least kTaps.
  template <bool kMixer>
  ORTGDN_DEVICE void Load(const Signal<T, kMixer>& signal, int first, int count) {
    const Strided<T> input = signal.Input().From(first), before = first ? input : signal.Past();
    const int known = first ? kTaps : signal.p.past ? signal.p.state_length : 0;
    LoadTokens(input, count);
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      weights[i] = signal.Weights(kTaps)[i];
      history[i] = LoadBitsIf<T>(kTaps - i <= known, &before[i - kTaps]);
    }
    bias = signal.Bias();
  }

  // A request's first tokens, where `before[t]` is its past for negative t.
  template <bool kMixer, typename Before>
  ORTGDN_DEVICE void LoadAfter(const Signal<T, kMixer>& signal, const Before& before, int count) {
    LoadTokens(signal.Input(), count);
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      weights[i] = signal.Weights(kTaps)[i];
      history[i] = i ? LoadBitsIf<T>(true, &before[i - kTaps]) : 0;
    }
    bias = signal.Bias();
  }

  // Token t's sum before the activation.
  ORTGDN_DEVICE float Sum(int t) const {
    float sum = Decode(bias, T);
#pragma unroll
    for (int i = 0; i < kTaps; ++i) sum += Decode(weights[i], T) * Decode(At(t + 1 - kTaps + i), T);
    return sum;
  }

  template <bool kMixer>
  ORTGDN_DEVICE void StoreState(const Signal<T, kMixer>& signal, int count) const {
    const Strided<T> present = signal.Present().From(-count);
#pragma unroll
    for (int t = -kTaps; t < N; ++t) {
      if (t < count && t >= count - signal.p.state_length) present[t] = At(t);
    }
  }

 private:
  ORTGDN_DEVICE uint32_t At(int t) const { return t < 0 ? history[kTaps + t] : x[t]; }
};

// Convolves four channels of token-major input over kRun tokens from `first`, a multiple of kRun,
// and calls emit(t, sums before the activation) for each t below kRun. Input past the request's end
// reads as zero. Needs HasTunedFilter, and input and weights aligned to a Quad. past(c, t)
// gives the bits of channel c's input at a negative time.
template <DType T, typename Past, typename Emit>
ORTGDN_DEVICE void ConvolveRun(const ConvParams& p, const Request& r, int channel, int first,
                               Past past, Emit emit) {
  constexpr int kHalo = kTaps - 1;
  const Strided<T> input(p.input, r.start + first, channel);
  Quad<T> rows[kHalo + kRun];
#pragma unroll
  for (int t = -kHalo; t < kRun; ++t) {
    const bool inside = first + t < r.length && (t >= 0 || first > 0);
    rows[kHalo + t] = LoadQuadIf<T>(inside, &input[t]);
  }
  float weights[4][kTaps], bias[4], x[kHalo + kRun][4];
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    LoadQuad<T>(p.weight, int64_t{channel + c} * kTaps).To(weights[c]);
    bias[c] = p.bias ? Load(p.bias, T, channel + c) : 0;
  }
#pragma unroll
  for (int t = 0; t < kHalo; ++t) rows[t].To(x[t]);
  if (first == 0) {
#pragma unroll
    for (int c = 0; c < 4; ++c) {
#pragma unroll
      for (int t = 0; t < kHalo; ++t) x[t][c] = Decode(past(channel + c, t - kHalo), T);
    }
  }
#pragma unroll
  for (int t = 0; t < kRun; ++t) {
    rows[kHalo + t].To(x[kHalo + t]);
    float y[4];
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      y[c] = bias[c];
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) y[c] += weights[c][tap] * x[t + tap][c];
    }
    emit(t, y);
  }
}

// A launch that writes only the present state and the update. `beside` lets it overlap the previous
// kernel, which must not read the past state.
void FinishConv(const ConvParams& p, bool beside, const Queue& queue);

}  // namespace ortgdn::cuda
