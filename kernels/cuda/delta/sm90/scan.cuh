// The scanning block of a pair. Two warpgroups hold 64 state rows each; every accumulator becomes
// the next wgmma's register operand. The other warps feed them through TMA and write their outputs.
#pragma once

#include "cuda/delta/sm90/pair.cuh"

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

// Each stretch of arithmetic runs under one of this warpgroup's own products.
template <DType T>
ORTGDN_DEVICE void Scan(const Job& job, int warp, PairMemory& m) {
  using Products = WarpgroupProducts<T>;
  StateRows<T> state(job, warp);
  uint4 operand[8];
  state.Operand(operand);
  Pin(operand);

  const unsigned chunks = Uniform(job.span.count);
  const int tokens = Uniform(job.Remaining(0));
  for (unsigned n = 0; n < chunks; ++n) {
    Stage& stage = m.stages[n % kStages];
    const Slab& slab = stage.record[0];
    uint4 residual[kSlabs];
    float recalled[32], output[32];
    m.filled[n % kStages].Wait(n / kStages);
    if (warp == 0 && Elected()) ArriveAtTwin(m.delivered[n % kDesks]);
    const float decay = slab.scales.state;
    state.LoadValues(stage.values, residual);
    Project<Products>(recalled, operand, stage.key);
    state.Decay(decay);
    Pin(state.s);
    Project<Products>(output, operand, stage.query);

    Products::template Await<1>(recalled);
    const ColumnScales key_scales = state.Mine(slab.scales.key, sizeof(Slab));
    state.Residual(residual, recalled, key_scales, tokens - n * kChunk);
    Pin(residual);
    const ColumnScales query_scales = state.Mine(slab.scales.query, sizeof(Slab));
    Spread<T>(state.s, residual, slab.w);

    Products::template Await<1>(output);
    query_scales.Apply(output);
    Spread<T>(output, residual, slab.m);

    Products::template Await<1>(state.s);
    state.Operand(operand);
    Pin(operand);
    Products::template Await<0>(output);
    state.StageOutput(output, stage.values);
    __syncwarp();
    if (Elected()) m.consumed[n % kStages].Arrive();
  }
  state.Store(job);
}

template <DType T, bool kMixer>
ORTGDN_DEVICE void Feed(const Job& job, int warp, const Maps& maps, PairMemory& m) {
  const int token = warp * kWriterTokens, first_row = Uniform(job.InputRow(0));
  const int key_column = Uniform(job.InputColumn(0)), value_column = Uniform(job.InputColumn(2));
  const unsigned chunks = Uniform(job.span.count);
  const auto copy_operands = [&](unsigned n) {
    if (n >= chunks || warp > 3 || !Elected()) return;
    Stage& stage = m.stages[n % kStages];
    Barrier& filled = m.filled[n % kStages];
    if (warp < 2) {
      TileCopy(warp ? stage.key : stage.query, 0, maps.of[warp], first_row + n * kChunk, key_column,
               CachePolicy(false), filled);
    } else if (warp == 2) {
      filled.ArriveExpecting(3 * sizeof(TokenTile) + SentBytes(kSlabs));
    } else if (n >= kStages) {
      ArriveAtTwin(m.admitted[n % kDesks]);
    }
  };
  // The values come later, each warp's once it has written the outputs that took their place.
  const auto copy_values = [&](unsigned n) {
    if (n >= chunks || !Elected()) return;
    TileCopy(m.stages[n % kStages].values, token, maps.of[2], first_row + n * kChunk, value_column,
             CachePolicy(true), m.filled[n % kStages]);
  };

  Writer<T, kMixer> writer(job, token);
#pragma unroll 1
  for (unsigned n = 0; n < kStages; ++n) {
    copy_operands(n);
    copy_values(n);
  }
#pragma unroll 1
  for (unsigned n = 0; n < chunks; ++n) {
    m.consumed[n % kStages].Wait(n / kStages);
    copy_operands(n + kStages);
    writer.Write(m.stages[n % kStages].values);
    __syncwarp();
    copy_values(n + kStages);
  }
}

}  // namespace ortgdn::cuda
