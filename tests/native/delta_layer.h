#pragma once

#include "workload.h"

namespace ortgdn::cpu {

struct DeltaCase {
  DType type, state_type;
  bool key_major;
  Heads heads;
  int conv_width;
};

// Runs all five kernels on a batch of prefill, empty, decode and verify requests.
class DeltaLayer : Workload {
 public:
  explicit DeltaLayer(const DeltaCase& c) : c_(c) {
    batch_.requests = batch_.state_rows = kRequests;
    batch_.tokens = kTokens;
    batch_.offsets = kOffsets;
  }

  std::deque<Tensor> Run(const Pool& pool) {
    MixerParams mixer{Conv(), Delta(), Norm()};
    cpu::Run(mixer, pool);

    ConvParams conv = Conv();
    conv.output = Random("conv", c_.type, kTokens * channels_);
    cpu::Run(conv, pool);
    conv.batch = {1, kTokens, kTokens};
    conv.batch.state_rows = 1;
    conv.channels_first = true;
    conv.output = Random("channels-first conv", c_.type, kTokens * channels_);
    cpu::Run(conv, pool);

    DeltaParams delta = Delta();
    delta.query = TokenRows(c_.heads.KeyWidth());
    delta.key = TokenRows(c_.heads.KeyWidth());
    delta.value = TokenRows(values_);
    delta.output = Random("recurrence", c_.type, kTokens * values_);
    cpu::Run(delta, pool);

    NormParams norm = Norm();
    norm.input = TokenRows(values_).data;
    cpu::Run(norm, pool);

    const CommitLayer layer{
        mixer.conv.past,   Random("committed conv", c_.type, ConvStateSize()),
        delta.past,        Random("committed state", c_.state_type, StateSize()),
        mixer.conv.update, static_cast<float*>(Capsules())};
    cpu::Run(CommitParams{batch_, kAccepted, kCapacity, c_.heads, channels_, c_.conv_width - 1,
                          c_.type, c_.state_type, c_.key_major, &layer, 1},
             pool);
    return std::move(tensors_);
  }

 private:
  static constexpr int kRequests = 4, kTokens = 218, kCapacity = 7;
  static constexpr int32_t kOffsets[] = {0, 209, 209, 210, kTokens}, kAccepted[] = {7, 0, 1, 3};

  Rows TokenRows(int64_t width) { return {Random("input", c_.type, kTokens * width), width}; }
  void* Capsules() {
    return Random("capsules", DType::kFloat32,
                  kRequests * CapsuleLayout(c_.heads, kCapacity, false).size);
  }
  int64_t ConvStateSize() const { return kRequests * channels_ * (c_.conv_width - 1); }
  int64_t StateSize() const { return c_.heads.StateOffset(kRequests, 0); }

  ConvParams Conv() {
    ConvParams p{};
    p.type = c_.type;
    p.batch = batch_;
    p.channels = channels_;
    p.width = c_.conv_width;
    p.dilation = 1;
    p.silu = true;
    p.input = TokenRows(channels_);
    p.weight = Random("filter", c_.type, channels_ * p.width);
    p.bias = Random("bias", c_.type, channels_);
    p.state_length = p.width - 1;
    p.past = Random("past conv", c_.type, ConvStateSize());
    p.present = Random("present conv", c_.type, ConvStateSize());
    p.capture.capacity = kCapacity;
    p.update = Random("conv update", c_.type, kRequests * kCapacity * channels_);
    return p;
  }

  DeltaParams Delta() {
    DeltaParams p{};
    p.type = p.gate_type = c_.type;
    p.batch = batch_;
    p.heads = c_.heads;
    p.scale = 0.25;
    p.normalize = p.beta_sigmoid = true;
    p.qk_epsilon = 1e-6f;
    p.decay = TokenRows(c_.heads.value_heads);
    p.beta = TokenRows(c_.heads.value_heads);
    p.gate_activation = GateActivation::kSoftplus;
    p.a_log = static_cast<float*>(Random("a_log", DType::kFloat32, c_.heads.value_heads));
    p.dt_bias = static_cast<float*>(Random("dt_bias", DType::kFloat32, c_.heads.value_heads));
    p.state_type = c_.state_type;
    p.state_key_major = c_.key_major;
    p.past = Random("past state", c_.state_type, StateSize());
    p.present = Random("present state", c_.state_type, StateSize());
    p.capture.capacity = kCapacity;
    p.update = static_cast<float*>(Capsules());
    return p;
  }

  NormParams Norm() {
    NormParams p{};
    p.type = c_.type;
    p.tokens = kTokens;
    p.heads = c_.heads.value_heads;
    p.size = c_.heads.value_size;
    p.gate = TokenRows(values_);
    p.weight = Random("norm weight", c_.type, p.size);
    p.output = Random("normalised", c_.type, kTokens * values_);
    p.epsilon = 1e-2f;
    return p;
  }

  const DeltaCase c_;
  const int values_ = c_.heads.ValueWidth(), channels_ = 2 * c_.heads.KeyWidth() + values_;
  Batch batch_;
};

}  // namespace ortgdn::cpu
