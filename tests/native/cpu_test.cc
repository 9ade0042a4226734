// Checks a build of the CPU kernels where ONNX Runtime cannot run, such as under an emulator.
//
//   cpu_test record FILE    on a machine whose kernels the op tests have checked
//   cpu_test compare FILE   on the other
//
// Both also check that results do not depend on the thread count, and that the caller's
// floating-point mode neither affects the kernels nor changes.
#include "cpu/cpu.h"

#include <atomic>
#include <cfenv>
#include <cmath>
#include <cstdio>
#include <deque>
#include <fstream>
#include <random>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "cpu/primitives.h"

namespace ortgdn::cpu {
namespace {

void Expect(bool condition, const std::string& what) {
  if (!condition) throw std::runtime_error(what);
}

class Threads final : public Pool {
 public:
  explicit Threads(int count) : count_(count) {}

  void ParallelFor(size_t count, void (*task)(void*, size_t), void* data) const override {
    std::atomic<size_t> next = 0;
    const auto work = [&] {
      for (size_t i; (i = next++) < count;) task(data, i);
    };
    std::vector<std::thread> helpers;
    for (int i = 1; i < count_; ++i) helpers.emplace_back(work);
    work();
    for (std::thread& helper : helpers) helper.join();
  }

 private:
  int count_;
};

struct Tensor {
  std::string name;
  DType type;
  std::vector<char> bytes;

  std::vector<float> Floats() const {
    std::vector<float> floats(bytes.size() / SizeOf(type));
    Simd().copy({bytes.data(), type, 0}, View(floats.data(), 0), 1, floats.size());
    return floats;
  }
};

struct Case {
  DType type, state_type;
  bool key_major;
  Heads heads;
  int conv_width;
};

// Runs all five kernels on a batch of prefill, empty, decode and verify requests.
class Layer {
 public:
  explicit Layer(const Case& c) : c_(c) {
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
    conv.batch = {1, kTokens, kTokens, nullptr, nullptr, nullptr, 1};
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

  // Multiples of 1/64 below 2 are exact in every type, and the same on every machine.
  void* Random(const char* name, DType type, int64_t count) {
    std::vector<float> floats(count);
    for (float& x : floats) x = (static_cast<int>(engine_() % 256) - 128) / 64.f;
    tensors_.push_back({name, type, std::vector<char>(count * SizeOf(type))});
    void* data = tensors_.back().bytes.data();
    Simd().copy(View(floats.data(), 0), {data, type, 0}, 1, count);
    return data;
  }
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

  const Case c_;
  const int values_ = c_.heads.ValueWidth(), channels_ = 2 * c_.heads.KeyWidth() + values_;
  Batch batch_;
  std::mt19937 engine_;
  std::deque<Tensor> tensors_;
};

// Another instruction set may round an element of a 16-bit type to its neighbour.
void ExpectClose(const Tensor& actual, const Tensor& recorded) {
  const float step = actual.type == DType::kFloat32   ? 0
                     : actual.type == DType::kFloat16 ? 0x1p-10f
                                                      : 0x1p-7f;
  const std::vector<float> got = actual.Floats(), wanted = recorded.Floats();
  float largest = 0;
  for (const float x : wanted) largest = std::max(largest, std::abs(x));
  for (size_t i = 0; i < got.size(); ++i) {
    if (std::abs(got[i] - wanted[i]) <= 1e-5f * largest + step * std::abs(wanted[i])) continue;
    throw std::runtime_error(actual.name + "[" + std::to_string(i) + "] is " +
                             std::to_string(got[i]) + ", not " + std::to_string(wanted[i]));
  }
}

void Check(const Case& c, bool recording, std::fstream& file) {
  const std::deque<Tensor> alone = Layer(c).Run(Threads(1));
  std::fesetround(FE_UPWARD);
  const std::deque<Tensor> together = Layer(c).Run(Threads(5));
  const volatile float smallest_normal = 0x1p-126f;
  Expect(1 + smallest_normal > 1 && smallest_normal / 2 > 0, "the floating-point mode changed");
  std::fesetround(FE_TONEAREST);

  for (size_t i = 0; i < alone.size(); ++i) {
    Expect(alone[i].bytes == together[i].bytes, alone[i].name + " differs between runs");
    Tensor recorded = alone[i];
    if (recording) {
      file.write(recorded.bytes.data(), recorded.bytes.size());
    } else {
      file.read(recorded.bytes.data(), recorded.bytes.size());
    }
    Expect(file.good(), "the file cannot be used");
    ExpectClose(alone[i], recorded);
  }
}

}  // namespace
}  // namespace ortgdn::cpu

int main(int argc, char** argv) {
  using namespace ortgdn;
  const std::string mode = argc == 3 ? argv[1] : "";
  if (mode != "record" && mode != "compare") {
    std::fprintf(stderr, "usage: cpu_test record|compare FILE\n");
    return 2;
  }
  std::fstream file(argv[2], std::ios::binary | (mode == "record" ? std::ios::out : std::ios::in));
  constexpr DType kFloat = DType::kFloat32, kHalf = DType::kFloat16, kBrain = DType::kBFloat16;
  const cpu::Case cases[] = {
      {kFloat, kFloat, false, {1, 3, 128, 128}, 4}, {kFloat, kFloat, true, {2, 2, 64, 128}, 4},
      {kFloat, kFloat, false, {3, 3, 7, 13}, 3},    {kHalf, kFloat, false, {2, 4, 64, 64}, 4},
      {kHalf, kHalf, true, {2, 6, 16, 24}, 6},      {kBrain, kBrain, false, {2, 6, 18, 21}, 2}};
  for (const cpu::Case& c : cases) {
    try {
      cpu::Check(c, mode == "record", file);
    } catch (const std::exception& error) {
      std::fprintf(stderr, "%s, case %td: %s\n", cpu::PathName(), &c - cases, error.what());
      return 1;
    }
  }
  std::printf("%s: %zu cases passed\n", cpu::PathName(), std::size(cases));
}
