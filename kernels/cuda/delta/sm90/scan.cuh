// The warps of a scanning block that hold the state. A warpgroup has 64 of its rows, and every
// accumulator becomes the next wgmma's register operand.
#pragma once

#include "cuda/delta/sm90/cluster.cuh"

namespace ortgdn::cuda {

// sum += residual times one of a record's matrices, whose rows in the first sub-chunk are
// `squares`.
template <DType T, int N>
ORTGDN_DEVICE void Spread(float (&sum)[N], const uint4 (&residual)[kSubChunks],
                          const Square (&squares)[N / 8]) {
  const uint64_t base = Describe(squares, sizeof(Square) / 4, sizeof(Square) / 2, false);
  Pin(sum);
  BeginProducts();
#pragma unroll
  for (int k = 0; k < kSubChunks; ++k) {
    Wgmma<T, 2 * N, true>(sum, residual[k], base + k * sizeof(SubChunk) / 16, true);
  }
  CommitProducts();
}

// A warp's place in the stream of chunks, which runs on from one job to the next.
class ScanConsumer {
 public:
  // The `notifier` is the one thread that tells the builders of each delivery.
  ORTGDN_DEVICE ScanConsumer(const ClusterShape& cluster, bool notifier, ClusterMemory& m)
      : cluster_(cluster), notifier_(notifier), m_(m) {}

  ORTGDN_DEVICE Stage& Take() {
    m_.filled[ring_.at].Wait(ring_.phase);
    round_robin_.SignalIf(notifier_, cluster_, m_.delivered);
    return m_.stages[ring_.at];
  }

  // Returns the barrier for Leave.
  ORTGDN_DEVICE Barrier& Advance() {
    Barrier& consumed = m_.consumed[ring_.at];
    ring_.Advance();
    round_robin_.Advance(cluster_);
    return consumed;
  }

  static ORTGDN_DEVICE void Leave(Barrier& consumed) {
    __syncwarp();
    if (Elected()) consumed.Arrive();
  }

 private:
  const ClusterShape& cluster_;
  const bool notifier_;
  ClusterMemory& m_;
  StageTurn ring_;
  RoundRobin round_robin_;
};

// For rows that float16 products could not hold. It ignores the Records.
template <DType T>
ORTGDN_DEVICE void ScanInFloat(const Job& job, StateRows<T>& state, ScanConsumer& consumer) {
#pragma unroll 1
  for (int n = 0; n < Uniform(job.span.count); ++n) {
    Stage& stage = consumer.Take();
#pragma unroll 1
    for (int t = 0; t < Uniform(min(job.Remaining(n), kChunk)); ++t) {
      Gates gates;
      gates.Load(job.p.delta, job.TokenRow(n) + t, job.head);
      state.Step(job.p.delta, gates, t, stage.query, stage.key, stage.values);
    }
    ScanConsumer::Leave(consumer.Advance());
  }
}

// The more registers a warp has, the more of its work it does under its own products. Shared memory
// answers late behind a queue of them, so loads go before it where they can.
template <DType T, int kRegisters>
ORTGDN_DEVICE void Scan(const Job& job, StateRows<T>& state, ScanConsumer& consumer) {
  using Products = WarpgroupProducts<T>;
  constexpr bool kEager = kRegisters >= 208, kEarlyScales = kRegisters >= 232;
  uint4 operand[8];
  state.Operand(operand);
  Pin(operand);

  const unsigned chunks = Uniform(job.span.count);
  const int tokens = Uniform(job.Remaining(0));
  for (unsigned n = 0; n < chunks; ++n) {
    Stage& stage = consumer.Take();
    const SubChunk& sub_chunk = stage.record[0];
    uint4 residual[kSubChunks];
    float recalled[32], output[32];
    const float decay = sub_chunk.scales.state;
    state.LoadValues(stage.values, residual);
    Project<Products>(recalled, operand, stage.key);
    const ColumnScales key_scales = state.Mine(sub_chunk.scales.key, sizeof(SubChunk));
    ColumnScales query_scales =
        kEarlyScales ? state.Mine(sub_chunk.scales.query, sizeof(SubChunk)) : key_scales;
    state.Decay(decay);
    Pin(state.s);
    if (kEager) Project<Products>(output, operand, stage.query);

    Products::template Await<kEager>(recalled);
    state.Residual(residual, recalled, key_scales, tokens - n * kChunk);
    Pin(residual);
    if (!kEarlyScales) query_scales = state.Mine(sub_chunk.scales.query, sizeof(SubChunk));
    if (!kEager) Project<Products>(output, operand, stage.query);
    Spread<T>(state.s, residual, sub_chunk.w);

    Products::template Await<1>(output);
    query_scales.Apply(output);
    Spread<T>(output, residual, sub_chunk.m);
    Barrier& consumed = consumer.Advance();

    Products::template Await<1>(state.s);
    state.Operand(operand);
    Pin(operand);
    Products::template Await<0>(output);
    state.StageOutput(output, stage.values);
    ScanConsumer::Leave(consumed);
  }
}

}  // namespace ortgdn::cuda
