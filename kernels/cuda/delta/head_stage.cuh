// How a block of LoggedDeltaMixer finds its request, and makes a token's q, k, v and gates.
#pragma once

#include "cuda/common/copies.cuh"
#include "cuda/common/gates.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/conv/conv.cuh"
#include "cuda/conv/ring.cuh"
#include "cuda/delta/head_log.cuh"

namespace ortgdn::cuda {

enum Section { kQuery, kKey, kValue, kGate, kSections };

// N tokens, ready for the recurrence: q and k are normalised, q has the output's scale, and the
// gate has the norm's weight. The padding puts neighbouring tokens into different banks.
template <int N>
struct alignas(16) Staged {
  float rows[kSections][N][kHeadSize + 16];
  float decay[N], beta[N];
};

ORTGDN_DEVICE float Dot(const float (&a)[4], const float (&b)[4]) {
  return a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3];
}

// Loads what may be the first to leave the caches.
ORTGDN_DEVICE void LoadOnce(const float* at, float (&x)[4]) {
  asm volatile("ld.global.cs.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(x[0]), "=f"(x[1]), "=f"(x[2]), "=f"(x[3])
               : "l"(at)
               : "memory");
}

// StoreQuad may be split into four stores, which for a state nearly doubles a kernel's time.
ORTGDN_DEVICE void StoreWhole(float* at, const float (&x)[4]) {
  asm volatile("st.global.v4.f32 [%4], {%0, %1, %2, %3};" ::"f"(x[0]), "f"(x[1]), "f"(x[2]),
               "f"(x[3]), "l"(at)
               : "memory");
}

struct LoggedStart {
  unsigned group;        // value heads for each key head
  unsigned prefetching;  // the first so many blocks do
  bool beside;
};

// A block that starts after the predecessor has ended only loses time by prefetching.
inline LoggedStart StartOf(const Recurrence& p, bool beside, const Queue& queue) {
  const unsigned group = p.delta.heads.Group();
  return {group, beside ? 0u : queue.multiprocessors, beside};
}

// Loads in flight take up L1 cache. A few blocks do without, and can then share multiprocessors
// with the projections around them.
inline Grid HeadGrid(int64_t heads, int warps, const Queue& queue) {
  Grid grid{heads, 32 * warps};
  grid.keeps_cache = heads > queue.multiprocessors;
  return grid;
}

struct HeadPlace {
  unsigned request, value, key;
  bool first, leads;

  ORTGDN_DEVICE HeadPlace(const Recurrence& p, unsigned group, unsigned blocks = 1) {
    const unsigned heads = p.delta.heads.value_heads, index = blockIdx.x / blocks;
    request = index / heads, value = index - request * heads;
    key = value / group, first = blockIdx.x % blocks == 0, leads = key * group == value;
  }

  // The first of a head's blocks writes what belongs to it, and the first head that of its group.
  ORTGDN_DEVICE bool Owns(int section) const { return first && (section == kValue || leads); }

  // The first of this lane's four channels in the conv.
  ORTGDN_DEVICE int Channel(const Recurrence& p, int section) const {
    const int head = section * p.delta.heads.key_heads + (section == kValue ? value : key);
    return head * kHeadSize + 4 * Lane();
  }
};

// As Batch::Uncut gives it, with the request's position.
struct RequestPlace {
  int start, rows, slot;
  unsigned past;

  // The request's four words, one to a lane. They come from L2, and leave nothing in L1.
  static ORTGDN_DEVICE int Fetch(const Recurrence& p, unsigned request) {
    const Batch& batch = p.delta.batch;
    const int32_t* array = Lane() == 0   ? batch.slots
                           : Lane() == 1 ? p.log.past_lengths
                                         : batch.offsets + Lane() % 2;
    int word;
    asm volatile("ld.global.cv.b32 %0, [%1];" : "=r"(word) : "l"(array + request) : "memory");
    return word;
  }

  ORTGDN_DEVICE void Read(const Batch& batch, int words) {
    const auto word = [&](int lane) { return __shfl_sync(kWholeWarp, words, lane); };
    const int end = word(3);
    slot = word(0), past = word(1), start = word(2), rows = end - start;
    if (start < 0 || end < start || end > batch.tokens || rows > batch.longest) rows = 0;
    if (slot >= batch.state_rows) slot = -1;
  }
};

// Finds the place, calls `aim` for addresses, and in the block's turn `fetch`, which starts loads.
// Before its turn, a block cannot trust the words that it reads. But they are nearly always right,
// so it fetches by them while it reads them again.
template <typename Prefetch, typename Aim, typename Fetch>
ORTGDN_DEVICE void TakeTurnAndFetch(const Recurrence& p, const LoggedStart& start, unsigned request,
                                    RequestPlace& place, Prefetch prefetch, Aim aim, Fetch fetch) {
  int words = RequestPlace::Fetch(p, request);
  place.Read(p.delta.batch, words);
  if (blockIdx.x < start.prefetching) prefetch();
  aim();
  if (!start.beside) AwaitPredecessor();
  ReleaseSuccessor();
#pragma unroll 1
  for (;;) {
    const int again = RequestPlace::Fetch(p, request);
    fetch();
    if (__all_sync(kWholeWarp, again == words)) return;
    AwaitCopyGroups<0>(0);  // or they might land after the right ones
    place.Read(p.delta.batch, words = again);
    aim();
  }
}

template <DType T>
ORTGDN_DEVICE Ring<T> RingOf(const Recurrence& p, const RequestPlace& place, int channel) {
  return {p.log, p.conv.channels, kTaps, place.slot, place.past, channel};
}

ORTGDN_DEVICE float* StateOf(const Recurrence& p, const HeadPlace& head,
                             const RequestPlace& place) {
  const int64_t index = int64_t{place.slot} * p.delta.heads.value_heads + head.value;
  return static_cast<float*>(p.delta.present) + index * (kHeadSize * kHeadSize);
}

template <DType T>
ORTGDN_DEVICE Bits<T>* OutputOf(const Recurrence& p, const HeadPlace& head, int token) {
  return static_cast<Bits<T>*>(p.norm.output) +
         (int64_t{token} * p.delta.heads.value_heads + head.value) * kHeadSize;
}

// Asks L2 for all that does not come from the predecessor.
template <DType T>
ORTGDN_DEVICE void PrefetchHead(const Recurrence& p, const HeadPlace& head,
                                const RequestPlace& place, int threads) {
  const DeltaParams& d = p.delta;
  if (const int section = threadIdx.x / 32; section < kGate) {
    const int channel = head.Channel(p, section);
    PrefetchLine(Advance(p.conv.weight, T, int64_t{channel} * kTaps));
    PrefetchLine(&RingOf<T>(p, place, channel)[-1 - int(Lane() % (kTaps - 1))]);
  } else if (section == kGate) {
    PrefetchLine(Lane() < 16 ? Advance(p.norm.weight, T, 8 * Lane())
                             : (Lane() % 2 ? d.a_log : d.dt_bias) + head.value);
  }
  HeadLog::Prefetch(p, place.slot, head.value);
  const float* state = StateOf(p, head, place);
#pragma unroll 1
  for (int at = 32 * threadIdx.x; at < kHeadSize * kHeadSize; at += 32 * threads) {
    PrefetchLine(state + at);
  }
}

// A warp makes one section of kTokens tokens from `first` on, four channels to a lane. Those past
// the request's end are made from zeros.
template <DType T, int kTokens>
class TokenStage {
 public:
  ORTGDN_DEVICE TokenStage(const Recurrence& p, const HeadPlace& head, const RequestPlace& place,
                           int section, int first)
      : p_(p), head_(head), place_(place), section_(section), first_(first) {}

  // Finds the addresses, which need not wait for the block's turn. Null stands for zeros.
  ORTGDN_DEVICE void Aim() {
    const DeltaParams& d = p_.delta;
    const bool gate = section_ == kGate;
    const int channel = gate ? head_.value * kHeadSize + 4 * Lane() : head_.Channel(p_, section_);
    const Strided<T> input(gate ? p_.norm.gate : p_.conv.input, place_.start, channel);
    const Ring<T> ring = RingOf<T>(p_, place_, channel);
#pragma unroll
    for (int i = 0; i < kHalo + kTokens; ++i) {
      const int t = first_ + i - kHalo;
      const bool wanted = t < place_.rows && (i >= kHalo || !gate);
      x_at_[i] = !wanted ? nullptr : t < 0 ? &ring[t] : &input[t];
    }
    weights_at_ = Advance(p_.conv.weight, T, int64_t{channel} * kTaps);
    bias_at_ = gate           ? Advance(p_.norm.weight, T, 4 * Lane())
               : p_.conv.bias ? Advance(p_.conv.bias, T, channel)
                              : nullptr;
    // The first half of the lanes take a and a_log, and the second b and dt_bias.
    const int token = place_.start + min(first_ + int(Lane() % kTokens), place_.rows - 1);
    gate_at_ = Strided<T>(Lane() < 16 ? d.decay : d.beta, token, head_.value).data;
    rate_at_ = reinterpret_cast<const uint32_t*>(Lane() < 16 ? d.a_log : d.dt_bias) + head_.value;
  }

  ORTGDN_DEVICE void Fetch() {
    const bool gate = section_ == kGate;
#pragma unroll
    for (int i = 0; i < kHalo + kTokens; ++i) x_[i] = LoadQuadIf<T>(x_at_[i], x_at_[i]);
#pragma unroll
    for (int c = 0; c < 4; ++c)
      weights_[c] = LoadQuadIf<T>(!gate, Advance(weights_at_, T, c * kTaps));
    bias_ = LoadQuadIf<T>(bias_at_, bias_at_);
    gate_ = LoadBitsIf<T>(gate, gate_at_);
    rate_ = LoadBitsIf<kFloat>(gate, rate_at_);
  }

  // Also puts the tokens into the ring.
  template <int N>
  ORTGDN_DEVICE void Finish(Staged<N>& staged) const {
    float y[kTokens][4];
    if (section_ == kGate) {
      Gate(y);
      const float a = Decode(gate_, T), a_log = Decode(rate_, kFloat);
      const float b = __shfl_xor_sync(kWholeWarp, a, 16),
                  bias = __shfl_xor_sync(kWholeWarp, a_log, 16);
      if (Lane() < kTokens) {
        staged.decay[first_ + Lane()] = expf(-Exp2(kLog2E * a_log) * Softplus(a + bias));
        staged.beta[first_ + Lane()] = Sigmoid(b);
      }
    } else {
      Convolve(y);
      if (section_ != kValue) Normalize(y);
      const Ring<T> ring = RingOf<T>(p_, place_, head_.Channel(p_, section_));
#pragma unroll
      for (int t = 0; t < kTokens; ++t) {
        if (first_ + t < place_.rows && head_.Owns(section_)) {
          reinterpret_cast<Quad<T>&>(ring[first_ + t]) = x_[kHalo + t];
        }
      }
    }
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      StoreQuad<kFloat>(staged.rows[section_][first_ + t], 4 * Lane(), y[t]);
    }
  }

 private:
  static constexpr DType kFloat = DType::kFloat32;
  static constexpr int kHalo = kTaps - 1;

  ORTGDN_DEVICE void Gate(float (&y)[kTokens][4]) const {
    float gain[4];
    bias_.To(gain);
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      x_[kHalo + t].To(y[t]);
#pragma unroll
      for (int c = 0; c < 4; ++c) y[t][c] = gain[c] * Swish<T>(y[t][c], !p_.norm.sigmoid);
    }
  }

  ORTGDN_DEVICE void Convolve(float (&y)[kTokens][4]) const {
    float x[kHalo + kTokens][4], bias[4];
    bias_.To(bias);
#pragma unroll
    for (int i = 0; i < kHalo + kTokens; ++i) x_[i].To(x[i]);
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      float weights[kTaps];
      weights_[c].To(weights);
#pragma unroll
      for (int t = 0; t < kTokens; ++t) {
        float sum = bias[c];
#pragma unroll
        for (int tap = 0; tap < kTaps; ++tap) sum += weights[tap] * x[t + tap][c];
        y[t][c] = Swish<T>(sum);
      }
    }
  }

  ORTGDN_DEVICE void Normalize(float (&y)[kTokens][4]) const {
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      const float factor = InverseNorm(p_.delta, LaneSum(Dot(y[t], y[t]))) *
                           (section_ == kQuery ? p_.delta.scale : 1);
#pragma unroll
      for (int c = 0; c < 4; ++c) y[t][c] *= factor;
    }
  }

  const Recurrence& p_;
  const HeadPlace& head_;
  const RequestPlace& place_;
  const int section_, first_;
  Quad<T> x_[kHalo + kTokens], weights_[4], bias_;  // for z, `bias_` holds the norm's weight
  uint32_t gate_, rate_;
  const void *x_at_[kHalo + kTokens], *weights_at_, *bias_at_;
  const Bits<T>* gate_at_;
  const uint32_t* rate_at_;
};

}  // namespace ortgdn::cuda
