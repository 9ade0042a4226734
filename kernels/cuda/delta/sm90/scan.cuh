// The warps of a scanning block that hold the state. A warpgroup has 64 of its rows, and every
// accumulator becomes the next wgmma's register operand.
#pragma once

#include "cuda/delta/sm90/crew.cuh"

namespace ortgdn::cuda {

// sum += residual times one of a record's matrices, whose rows in the first slab are `squares`.
template <DType T, int N>
ORTGDN_DEVICE void Spread(float (&sum)[N], const uint4 (&residual)[kSlabs],
                          const Square (&squares)[N / 8]) {
  const uint64_t base = Describe(squares, sizeof(Square) / 4, sizeof(Square) / 2, false);
  Pin(sum);
  BeginProducts();
#pragma unroll
  for (int k = 0; k < kSlabs; ++k) {
    Wgmma<T, true>(sum, residual[k], base + k * sizeof(Slab) / 16, true);
  }
  CommitProducts();
}

// A warp's place in the stream of chunks, which runs on from one job to the next.
class Intake {
 public:
  // The `herald` is the one thread that tells the builders of each delivery.
  ORTGDN_DEVICE Intake(const Crew& crew, bool herald, CrewMemory& m)
      : crew_(crew), herald_(herald), m_(m) {}

  ORTGDN_DEVICE Stage& Take() {
    m_.filled[ring_.at].Wait(ring_.phase);
    rota_.SignalIf(herald_, crew_, m_.delivered);
    return m_.stages[ring_.at];
  }

  // Returns the barrier for Leave.
  ORTGDN_DEVICE Barrier& Advance() {
    Barrier& consumed = m_.consumed[ring_.at];
    ring_.Advance();
    rota_.Advance(crew_);
    return consumed;
  }

  static ORTGDN_DEVICE void Leave(Barrier& consumed) {
    __syncwarp();
    if (Elected()) consumed.Arrive();
  }

 private:
  const Crew& crew_;
  const bool herald_;
  CrewMemory& m_;
  Ring ring_;
  Rota rota_;
};

// For rows that float16 products could not hold. It ignores the Records.
template <DType T>
ORTGDN_DEVICE void ScanInFloat(const Job& job, StateRows<T>& state, Intake& intake) {
#pragma unroll 1
  for (int n = 0; n < Uniform(job.span.count); ++n) {
    Stage& stage = intake.Take();
#pragma unroll 1
    for (int t = 0; t < Uniform(min(job.Remaining(n), kChunk)); ++t) {
      Gates gates;
      gates.Load(job.p.delta, job.TokenRow(n) + t, job.head);
      state.Step(job.p.delta, gates, t, stage.query, stage.key, stage.values);
    }
    Intake::Leave(intake.Advance());
  }
}

// The more registers a warp has, the more of its work it does under its own products. Shared memory
// answers late behind a queue of them, so loads go before it where they can.
template <DType T, int kRegisters>
ORTGDN_DEVICE void Scan(const Job& job, StateRows<T>& state, Intake& intake) {
  using Products = WarpgroupProducts<T>;
  constexpr bool kEager = kRegisters >= 208, kEarlyScales = kRegisters >= 232;
  uint4 operand[8];
  state.Operand(operand);
  Pin(operand);

  const unsigned chunks = Uniform(job.span.count);
  const int tokens = Uniform(job.Remaining(0));
  for (unsigned n = 0; n < chunks; ++n) {
    Stage& stage = intake.Take();
    const Slab& slab = stage.record[0];
    uint4 residual[kSlabs];
    float recalled[32], output[32];
    const float decay = slab.scales.state;
    state.LoadValues(stage.values, residual);
    Project<Products>(recalled, operand, stage.key);
    const ColumnScales key_scales = state.Mine(slab.scales.key, sizeof(Slab));
    ColumnScales query_scales =
        kEarlyScales ? state.Mine(slab.scales.query, sizeof(Slab)) : key_scales;
    state.Decay(decay);
    Pin(state.s);
    if (kEager) Project<Products>(output, operand, stage.query);

    Products::template Await<kEager>(recalled);
    state.Residual(residual, recalled, key_scales, tokens - n * kChunk);
    Pin(residual);
    if (!kEarlyScales) query_scales = state.Mine(slab.scales.query, sizeof(Slab));
    if (!kEager) Project<Products>(output, operand, stage.query);
    Spread<T>(state.s, residual, slab.w);

    Products::template Await<1>(output);
    query_scales.Apply(output);
    Spread<T>(output, residual, slab.m);
    Barrier& consumed = intake.Advance();

    Products::template Await<1>(state.s);
    state.Operand(operand);
    Pin(operand);
    Products::template Await<0>(output);
    state.StageOutput(output, stage.values);
    Intake::Leave(consumed);
  }
}

}  // namespace ortgdn::cuda
