// Checks a build of the CPU kernels where ONNX Runtime cannot run, such as under an emulator.
//
//   cpu_test record FILE    on a machine whose kernels the op tests have checked
//   cpu_test compare FILE   on the other
//
// Both also check that results do not depend on the thread count, and that the caller's
// floating-point mode neither affects the kernels nor changes.
#include <atomic>
#include <cfenv>
#include <cmath>
#include <cstdio>
#include <deque>
#include <fstream>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "decoder_layer.h"
#include "delta_layer.h"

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

template <typename Layer, typename Case>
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
  const cpu::DeltaCase delta_cases[] = {
      {kFloat, kFloat, false, {1, 3, 128, 128}, 4}, {kFloat, kFloat, true, {2, 2, 64, 128}, 4},
      {kFloat, kFloat, false, {3, 3, 7, 13}, 3},    {kHalf, kFloat, false, {2, 4, 64, 64}, 4},
      {kHalf, kHalf, true, {2, 6, 16, 24}, 6},      {kBrain, kBrain, false, {2, 6, 18, 21}, 2}};
  // One token and seven stream by the weights; 35 take packed panels.
  const cpu::DecoderCase decoder_cases[] = {
      {kHalf, 4, 32, 512, false, 1},  {kFloat, 4, 32, 512, false, 35},
      {kBrain, 4, 32, 608, true, 7},  {kFloat, 4, 128, 384, true, 35},
      {kHalf, 8, 32, 512, false, 7},  {kFloat, 8, 64, 192, true, 1},
      {kBrain, 8, 64, 576, true, 35}, {kBrain, 0, 0, 256, false, 1},
      {kHalf, 0, 0, 171, false, 7},   {kFloat, 0, 0, 171, false, 35}};
  int passed = 0;
  try {
    for (const auto& c : delta_cases)
      cpu::Check<cpu::DeltaLayer>(c, mode == "record", file), ++passed;
    for (const auto& c : decoder_cases)
      cpu::Check<cpu::DecoderLayer>(c, mode == "record", file), ++passed;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s, case %d: %s\n", cpu::PathName(), passed, error.what());
    return 1;
  }
  std::printf("%s: %d cases passed\n", cpu::PathName(), passed);
}
