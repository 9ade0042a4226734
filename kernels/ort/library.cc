// Registration with ONNX Runtime.
#include <deque>
#include <map>

#include "ort/accelerators.h"
#include "ort/ops.h"
#include "platform.h"

namespace ortgdn {
namespace {

// No exception may cross the C ABI.
template <typename Body>
abi::OrtStatus* Guard(const char* who, Body body) {
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    const bool refusal = dynamic_cast<const std::invalid_argument*>(&error);
    const std::string message = Text(who) + ": " + error.what();
    return ort.CreateStatus(refusal ? abi::kInvalidArgument : abi::kFail, message.c_str());
  }
}

// One op, on one provider, with one type signature.
struct Registration : abi::OrtCustomOp {
  Schema schema;
  std::vector<Element> signature;
  const ProviderKind* provider;
};

const Registration& Of(const abi::OrtCustomOp* op) { return *static_cast<const Registration*>(op); }

template <typename Op>
class Kernel {
 public:
  static abi::OrtStatus* Create(const abi::OrtCustomOp* op, const abi::OrtApi*,
                                const abi::OrtKernelInfo* info, void** kernel) {
    return Guard(Of(op).schema.name, [&] { *kernel = new Kernel(Of(op), info); });
  }
  static abi::OrtStatus* Run(void* kernel, abi::OrtKernelContext* context) {
    const Kernel& k = *static_cast<Kernel*>(kernel);
    return Guard(k.schema_.name,
                 [&] { Compute(k.op_, Call(k.schema_, k.named_outputs_, *k.provider_, context)); });
  }
  static void Destroy(void* kernel) { delete static_cast<Kernel*>(kernel); }

 private:
  Kernel(const Registration& registration, const abi::OrtKernelInfo* info)
      : schema_(registration.schema),
        op_(Node(info)),
        named_outputs_(Node(info).NamedOutputs()),
        provider_(registration.provider->create(info)) {}

  const Schema& schema_;
  const Op op_;
  const std::vector<bool> named_outputs_;
  const std::unique_ptr<Provider> provider_;
};

// There is no InferOutputShapeFn: ORT's context for it cannot hold an omitted optional input.
template <typename Op>
abi::OrtCustomOp Callbacks() {
  abi::OrtCustomOp c{};
  c.version = abi::kVersion;
  c.CreateKernelV2 = Kernel<Op>::Create;
  c.KernelComputeV2 = Kernel<Op>::Run;
  c.KernelDestroy = Kernel<Op>::Destroy;
  c.GetName = [](auto op) { return Of(op).schema.name; };
  c.GetExecutionProviderType = [](auto op) { return Of(op).provider->name; };
  c.GetInputTypeCount = [](auto op) { return Of(op).schema.inputs.size(); };
  c.GetOutputTypeCount = [](auto op) { return Of(op).schema.outputs.size(); };
  c.GetInputType = [](auto op, size_t i) { return Of(op).signature[i]; };
  c.GetOutputType = [](auto op, size_t i) {
    return Of(op).signature[Of(op).schema.inputs.size() + i];
  };
  c.GetInputCharacteristic = [](auto op, size_t i) { return Of(op).schema.inputs[i].arity; };
  c.GetOutputCharacteristic = [](auto op, size_t i) { return Of(op).schema.outputs[i].arity; };
  c.GetInputMemoryType = [](auto op, size_t i) {
    return Of(op).schema.inputs[i].on_host ? abi::kHostMemory : abi::kProviderMemory;
  };
  c.GetVariadicInputMinArity = c.GetVariadicOutputMinArity = [](auto) { return 1; };
  c.GetVariadicInputHomogeneity = c.GetVariadicOutputHomogeneity = [](auto) { return 0; };
  return c;
}

class Registry {
 public:
  template <typename... Ops>
  Registry(std::tuple<Ops...>*, bool cpu_alone) : cpu_alone_(cpu_alone) {
    (Add<Ops>(kCpuProvider), ...);
#ifdef ORTGDN_CUDA
    (Add<Ops>(kCudaProvider), ...);
#endif
  }

  void AddTo(abi::OrtSessionOptions* options) const {
    for (const auto& [name, domain] : domains_) Check(ort.AddCustomOpDomain(options, domain));
  }

 private:
  template <typename Op>
  void Add(const ProviderKind& provider) {
    if (Op::kCpuOnly && &provider != &kCpuProvider) return;
    const Schema schema = Op::Describe();
    // It would take the place of the stock kernels of other providers.
    if (Op::kCpuOnly && !cpu_alone_ && schema.domain == std::string("com.microsoft")) return;
    abi::OrtCustomOpDomain*& domain = domains_[schema.domain];
    if (!domain) Check(ort.CreateCustomOpDomain(schema.domain, &domain));
    for (const std::vector<Element>& signature : schema.signatures) {
      registrations_.push_back({Callbacks<Op>(), schema, signature, &provider});
      Check(ort.CustomOpDomain_Add(domain, &registrations_.back()));
    }
  }

  const bool cpu_alone_;
  std::deque<Registration> registrations_;  // ORT keeps their addresses
  std::map<std::string, abi::OrtCustomOpDomain*> domains_;
};

}  // namespace

ORTGDN_EXPORT abi::OrtStatus* RegisterCustomOps(abi::OrtSessionOptions* options,
                                                const abi::OrtApiBase* base) {
  const abi::OrtApi* api = base->GetApi(abi::kOldestApi);
  if (!api) {
    const auto create_status =
        *reinterpret_cast<const decltype(ort.CreateStatus)*>(base->GetApi(1));
    return create_status(abi::kFail, "ortgdn needs ONNX Runtime 1.22 or newer");
  }
  return Guard("ortgdn", [&] {
    // Never destroyed: sessions may outlive this library's static objects.
    static const Registry* const registries = [api] {
      platform::StayLoaded();
      ort.Bind(api);
      schema::All* const all = nullptr;
      return new Registry[2]{{all, false}, {all, true}};
    }();
    if (!WouldDisplaceAccelerator(options)) registries[HasCpuAlone(options)].AddTo(options);
  });
}

}  // namespace ortgdn
