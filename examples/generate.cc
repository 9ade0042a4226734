// Greedy decoding of a CPU export with ONNX Runtime's C++ API. docs/deploying.md has the commands.
//
//   generate MODEL_FOLDER COUNT TOKEN...
#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <iostream>
#include <string>
#include <vector>

namespace {

class Decoder {
 public:
  Decoder(const Ort::Env& env, const std::string& folder)
      : session_(env, (folder + "/model.onnx").c_str(), Options(folder)), binding_(session_) {
    const std::vector<std::string> names = session_.GetInputNames();
    for (size_t i = 0; i < names.size(); ++i) {
      if (names[i].rfind("past", 0) != 0) continue;
      // One row, and a KV cache of length 0.
      auto shape = session_.GetInputTypeInfo(i).GetTensorTypeAndShapeInfo().GetShape();
      std::replace(shape.begin(), shape.end(), int64_t{-1}, int64_t{0});
      shape[0] = 1;
      binding_.BindInput(names[i].c_str(), Filled<float>(shape, 0));
      pasts_.push_back(names[i]);
    }
  }

  // Runs `tokens` after all the earlier ones, and returns the likeliest to follow.
  int64_t Step(const std::vector<int64_t>& tokens) {
    const int64_t count = tokens.size();
    Ort::Value ids = Filled<int64_t>({1, count}, 0);
    std::copy(tokens.begin(), tokens.end(), ids.GetTensorMutableData<int64_t>());
    binding_.BindInput("input_ids", ids);
    binding_.BindInput("attention_mask", Filled<int64_t>({1, length_ += count}, 1));

    // past.0.conv comes back as present.0.conv, and past_key_values.3.key as present.3.key.
    binding_.ClearBoundOutputs();
    for (const std::string& past : pasts_) {
      binding_.BindOutput(("present" + past.substr(past.find('.'))).c_str(), allocator_.GetInfo());
    }
    binding_.BindOutput("logits", allocator_.GetInfo());
    session_.Run(Ort::RunOptions(), binding_);
    const std::vector<Ort::Value> outputs = binding_.GetOutputValues();
    for (size_t i = 0; i < pasts_.size(); ++i) binding_.BindInput(pasts_[i].c_str(), outputs[i]);

    const auto info = outputs.back().GetTensorTypeAndShapeInfo();
    const float* end = outputs.back().GetTensorData<float>() + info.GetElementCount();
    const float* logits = end - info.GetShape().back();
    return std::max_element(logits, end) - logits;
  }

 private:
  // All that differs from running any other model.
  static Ort::SessionOptions Options(const std::string& folder) {
    Ort::SessionOptions options;
    options.AddConfigEntry("ortgdn.cpu_only", "1");
    options.RegisterCustomOpsLibrary((folder + "/libortgdn.so").c_str());
    return options;
  }

  template <typename T>
  Ort::Value Filled(const std::vector<int64_t>& shape, T value) {
    Ort::Value tensor = Ort::Value::CreateTensor<T>(allocator_, shape.data(), shape.size());
    const size_t count = tensor.GetTensorTypeAndShapeInfo().GetElementCount();
    std::fill_n(tensor.GetTensorMutableData<T>(), count, value);
    return tensor;
  }

  Ort::AllocatorWithDefaultOptions allocator_;
  Ort::Session session_;
  Ort::IoBinding binding_;
  std::vector<std::string> pasts_;
  int64_t length_ = 0;
};

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 4) throw std::invalid_argument("usage: generate MODEL_FOLDER COUNT TOKEN...");
  std::vector<int64_t> tokens;
  for (int i = 3; i < argc; ++i) tokens.push_back(std::stoll(argv[i]));

  const Ort::Env env;
  Decoder decoder(env, argv[1]);
  for (int left = std::stoi(argv[2]); left > 0; --left) {
    tokens = {decoder.Step(tokens)};
    std::cout << tokens[0] << (left > 1 ? ' ' : '\n');
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
