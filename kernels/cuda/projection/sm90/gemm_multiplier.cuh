// A warp that multiplies in Hopper's product. It dequantises sixteen rows in registers, as wgmma's
// left operand. Instructions limit it up to 128 tokens: about 22 for each wgmma.
#pragma once

#include "cuda/common/wgmma.cuh"
#include "cuda/projection/sm90/pair_outputs.cuh"
#include "cuda/projection/sm90/weight_reader.cuh"

namespace ortgdn::cuda {

template <DType T, int kTokens>
class GemmMultiplier : GemmBlock<T, kTokens> {
  using Block = GemmBlock<T, kTokens>;
  using Block::Folds, Block::Twins, Block::ForEachTile, Block::kParts;
  using Block::g_, Block::header_, Block::tokens_, Block::weights_;
  using Block::rank_, Block::first_step_, Block::last_step_;

 public:
  ORTGDN_DEVICE explicit GemmMultiplier(const Block& block)
      : Block(block), emptied_at_(AddressIn(Rank() ^ (Lane() & Twins()), header_.tokens.emptied)) {}

  ORTGDN_DEVICE void Run(int warp) {
    ForEachTile([&](const GemmTile& tile) {
      const MatrixTask& task = g_.tasks.of[tile.task];
      float sums[kTokens / 2] = {}, scale;
      SwitchReader<T>(task, [&](auto tag) { scale = decltype(tag)::Type::kSumScale; });
      AwaitPredecessor();
      if (g_.residual && rank_ == 0)
        PairOutputs<T>(g_, tile, warp).Load(g_.residual, __frcp_rn(scale), sums);
      // A warp beyond the tile's rows must still take part in its group's products.
      const int pair = min(warp * kWarpPairs, task.share - kWarpPairs) + Lane() / 4;
      SwitchReader<T>(task, [&](auto tag) {
        using Reader = typename decltype(tag)::Type;
        Multiply(sums, Reader(g_, task, pair, tile.first_pair + pair, first_step_));
      });
      // Uniform keeps this from being found earlier, and held in registers.
      const PairOutputs<T> outputs(g_, tile, Uniform(warp));
      if (g_.plan.split > 1) return Exchange(sums, scale, tile, outputs, warp);
      const float factor = Factor(scale);
      task.swiglu ? Store<true>(sums, factor, outputs, task.output)
                  : Store<false>(sums, factor, outputs, task.output);
    });
    if (Twins()) __syncwarp(), ClusterBarrier();  // until then the twin arrives on barriers here
  }

 private:
  static constexpr int kOctets = kTokens / 8, kRuns = kStepColumns / kRunColumns;

  // Each run is dequantised while the one before it is multiplied. None is left running from step
  // to step: ptxas would keep registers for it everywhere, for each reader.
  template <typename Reader>
  ORTGDN_DEVICE void Multiply(float (&sums)[kTokens / 2], Reader reader) {
    constexpr int kPartRuns = kRuns / kParts;
    Pin(sums);
    int step = first_step_;
#pragma unroll 1
    do {
      weights_.AwaitFilled();
      reader.Open(SharedAddress(weights_.Stage()));
      uint64_t tokens = Describe(tokens_.Stage(), 16, 8 * kLineBytes, true);
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const Operands operands = reader.Read(run);
        uint4 weights[2] = {operands.first, operands.second};
        Pin(weights);
        if (run % kPartRuns == 0) tokens_.AwaitFilled(run / kPartRuns);
        BeginProducts();
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          Wgmma<T, kTokens>(sums, weights[i], tokens, true);
          // To the next 16 columns, in units of 16 bytes.
          tokens = Held(tokens + (run % 2 && i ? kTokens * 8 - 6 : 2));
        }
        CommitProducts();
        if (run == kRuns - 1) weights_.Release();
        AwaitProducts<1>();
        if (run && run % kPartRuns == 0) ReleaseTokens(run / kPartRuns - 1);
      }
      AwaitProducts<0>();
      ReleaseTokens(kParts - 1);
      Pin(sums);
      weights_.Advance(), tokens_.Advance();
    } while (++step < last_step_);
  }

  // The second lane tells the twin.
  ORTGDN_DEVICE void ReleaseTokens(int part) const {
    if (kTokens < kLeastTwinTokens) return tokens_.Release(part);
    ArriveAtIf(Lane() <= Twins(), emptied_at_ + 8 * tokens_.Index(part));
  }

  // What multiplies the sums: those of token Lane(), where the kernel can apply a norm.
  ORTGDN_DEVICE float Factor(float scale) const {
    if (!Folds()) return scale;
    float squares = 0;
    for (int rank = 0; rank < g_.plan.split; ++rank) {
      for (const auto& part : header_.squares[rank]) squares += part[Lane()];
    }
    return scale * rsqrtf(squares / (g_.steps * kStepColumns) + g_.norm.epsilon);
  }

  static ORTGDN_DEVICE float4 Scaled(const float4& sums, int octet, float factor) {
    const auto of = [&](int i) {
      const int token = 8 * octet + Lane() % 4 * 2 + i;
      return Block::kCanFold ? __shfl_sync(kWholeWarp, factor, token) : factor;
    };
    const float first = of(0), second = of(1);
    return {sums.x * first, sums.y * second, sums.z * first, sums.w * second};
  }

  static ORTGDN_DEVICE float4 Octet(const float (&sums)[kTokens / 2], int i) {
    return {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]};
  }

  template <bool kSwiGlu>
  static ORTGDN_DEVICE void Store(const float (&sums)[kTokens / 2], float factor,
                                  const PairOutputs<T>& outputs, void* output) {
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet)
      outputs.template Store<kSwiGlu>(output, octet, Scaled(Octet(sums, octet), octet, factor));
  }

  // The blocks of a split own a warp's eights of tokens in turn. Each is sent the parts of its own
  // into its rings, as [eight][sender][thread], and adds them up in the order of the ranks.
  ORTGDN_DEVICE void Exchange(const float (&sums)[kTokens / 2], float scale, const GemmTile& tile,
                              const PairOutputs<T>& outputs, int warp) const {
    const unsigned split = g_.plan.split, threads = g_.plan.groups * kGroupThreads;
    const unsigned first_owner = warp % split;
    const int octets = min(kOctets, (g_.tokens - tile.first_token + 7) / 8);
    float4* parts = reinterpret_cast<float4*>(tokens_.data) + threadIdx.x;
    Barrier& sent = header_.sent[warp];
    ClusterBarrier();
    unsigned owner = first_owner, slot = rank_, owned = 0;
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      if (octet >= octets) break;
      const float4 x = Octet(sums, octet);
      if (owner == rank_) {
        parts[slot * threads] = x, ++owned;
      } else {
        asm volatile(
            "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, "
            "[%1];" ::"r"(AddressIn(owner, parts + slot * threads)),
            "r"(AddressIn(owner, &sent)), "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w)
            : "memory");
      }
      if (++owner == split) owner = 0;
      if (owner == first_owner) slot += split;
    }
    if (Lane() == 0) sent.ArriveExpecting(owned * (split - 1) * 32 * sizeof(float4));
    const bool swiglu = g_.tasks.of[tile.task].swiglu;
    void* const output = g_.tasks.of[tile.task].output;
    int octet = rank_ - first_owner + (rank_ < first_owner ? split : 0);
    if (Folds()) header_.sent[this->Multipliers()].Wait(0);
    const float factor = Factor(scale);
    sent.Wait(0);
#pragma unroll 1
    for (; octet < octets; octet += split) {
      float4 total = parts[0];
      const auto add = [&](const float4& x) {
        total.x += x.x, total.y += x.y, total.z += x.z, total.w += x.w;
      };
      add(parts[threads]);
#pragma unroll 2
      for (int sender = 2; sender < split; ++sender) add(parts[sender * threads]);
      parts += split * threads;
      total = Scaled(total, octet, factor);
      swiglu ? outputs.template Store<true>(output, octet, total)
             : outputs.template Store<false>(output, octet, total);
    }
  }

  const uint32_t emptied_at_;
};

}  // namespace ortgdn::cuda
