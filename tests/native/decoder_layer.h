#pragma once

#include "params/attention.h"
#include "params/experts.h"
#include "params/sample.h"
#include "workload.h"

namespace ortgdn::cpu {

struct DecoderCase {
  DType weight_type;
  int bits, block_size, columns;
  bool zero_points;
  int tokens;
};

// Runs the projection, experts, attention and sampling kernels on float activations.
class DecoderLayer : Workload {
 public:
  explicit DecoderLayer(const DecoderCase& c) : c_(c) {}

  std::deque<Tensor> Run(const Pool& pool) {
    cpu::Run(Projection(false), pool);
    cpu::Run(Projection(true), pool);
    cpu::Run(Experts(), pool);
    cpu::Run(Attention(), pool);

    SampleParams sample{};
    std::vector<int32_t> tokens(c_.tokens);
    sample.type = c_.weight_type;
    sample.rows = c_.tokens, sample.vocabulary = 1003;
    sample.logits = Random("logits", sample.type, sample.rows * sample.vocabulary);
    sample.tokens = tokens.data();
    cpu::Run(sample, pool);
    std::copy(tokens.begin(), tokens.end(), Floats("tokens", c_.tokens));
    return std::move(tensors_);
  }

 private:
  static constexpr DType kFloat = DType::kFloat32;

  float* Floats(const char* name, int64_t count) {
    return static_cast<float*>(Random(name, kFloat, count));
  }

  const uint8_t* Bytes(int64_t count) {
    for (uint8_t& byte : bytes_.emplace_back(count)) byte = engine_();
    return bytes_.back().data();
  }

  WeightMatrix Weights(int rows, int columns) {
    WeightMatrix w{rows, columns, 1, c_.bits, c_.block_size, c_.weight_type};
    if (!w.bits) {
      w.data = Random("weights", w.type, rows * columns, 0x1p-4f);
      return w;
    }
    w.data = Bytes(rows * w.DataBytes());
    w.scales = Random("scales", w.type, rows * w.Blocks(), 0x1p-2f / (1 << w.bits));
    if (c_.zero_points) w.zero_points = Bytes(rows * w.ZeroPointBytes());
    return w;
  }

  // Paths may round to 8 bits differently, so that case has an input that loses nothing.
  ProjectionParams Projection(bool int8) {
    ProjectionParams p{};
    p.type = kFloat;
    p.tokens = c_.tokens, p.columns = c_.columns;
    float* input = Floats("input", p.tokens * p.columns);
    for (int i = 0; i < p.tokens * p.columns; ++i) {
      if (i % 32 == 5 || input[i] == -2) input[i] = -127 / 64.f;
    }
    p.input = input;
    if (!int8) p.norm = {Floats("gain", p.columns), kFloat, 1e-6f};
    p.int8_activations = int8;
    p.swiglu = !int8;
    p.count = 2;
    for (int i = 0; i < p.count; ++i) {
      p.matrices[i] = Weights(int8 && i ? 3 : 77, p.columns);
      p.outputs[i] = Floats("projection", p.tokens * p.matrices[i].rows);
    }
    return p;
  }

  ExpertsParams Experts() {
    constexpr int kWidth = 128;
    ExpertsParams p{};
    p.type = kFloat;
    p.tokens = c_.tokens, p.hidden = c_.columns;
    p.input = p.residual = Floats("input", p.tokens * p.hidden);
    p.output = Floats("experts", p.tokens * p.hidden);
    p.experts = 3, p.active = 2;
    p.router = Weights(p.experts, p.hidden);
    const int rows = p.experts * kWidth;
    const WeightMatrix both = Weights(2 * rows, p.hidden);
    p.routed = {both.Slice(0, rows, 2), both.Slice(1, rows, 2),
                Weights(p.experts * p.hidden, kWidth)};
    p.shared = {Weights(kWidth, p.hidden), Weights(kWidth, p.hidden), Weights(p.hidden, kWidth)};
    p.shared_gate = Weights(1, p.hidden);
    return p;
  }

  AttentionParams Attention() {
    static constexpr int32_t kPast[] = {150}, kStarts[] = {0}, kTable[] = {2, 0, 3, 1};
    AttentionParams p{};
    p.type = p.cache_type = kFloat;
    p.batch = {1, c_.tokens, c_.tokens};
    p.heads = 6, p.kv_heads = 2, p.size = 74;
    for (HeadRows* part : {&p.query, &p.key, &p.value, &p.gate}) {
      *part = {{Floats("heads", c_.tokens * p.heads * p.size), p.heads * p.size}, p.size};
    }
    p.query_gain = Floats("gain", p.size), p.key_gain = Floats("gain", p.size);
    p.epsilon = 1e-6f, p.scale = 0.1f;
    p.behind = p.most_rows = 256;
    Rotary& r = p.rotary;
    r.type = c_.weight_type, r.positions = p.most_rows, r.pairs = 9;
    r.cos = Random("cos", r.type, r.positions * r.pairs);
    r.sin = Random("sin", r.type, r.positions * r.pairs);
    p.blocks = p.table_size = 4, p.block_size = 64;
    p.keys = Floats("keys", p.most_rows * p.kv_heads * p.size);
    p.values = Floats("values", p.most_rows * p.kv_heads * p.size);
    p.past_lengths = kPast, p.table_starts = kStarts, p.table = kTable;
    p.output = Floats("attention", c_.tokens * p.heads * p.size);
    return p;
  }

  const DecoderCase c_;
  std::deque<std::vector<uint8_t>> bytes_;
};

}  // namespace ortgdn::cpu
