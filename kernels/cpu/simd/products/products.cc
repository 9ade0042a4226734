// The table of products for one instruction set, which ORTGDN_PATH names.
#include "cpu/simd/products/panel.h"

namespace ortgdn::cpu::ORTGDN_PATH {
namespace {

#ifdef __AVX512BF16__
constexpr bool kHasBFloat16 = true;
#else
constexpr bool kHasBFloat16 = false;
#endif

constexpr int kMostStreamed = 16;

void Multiply(const WeightMatrix& w, const Operand& x, FloatRows<float> y) {
  if (x.form == Form::kBFloat16) return MultiplyByPanels<WordPanel<kHasBFloat16>>(w, x, y);
  const bool integers = w.IsInteger();
  if (x.form == Form::kFloat && integers) return MultiplyByPanels<WordPanel<false>>(w, x, y);
  const int most = integers ? kMostStreamed : 2 * kMostStreamed;  // floats gain less from panels
  if (x.form == Form::kInt24 || x.tokens <= most || w.rows <= kLanes) {
    return MultiplyStreaming(w, x, y);
  }
  if (!integers) return MultiplyByPanels<WordPanel<false>>(w, x, y);
  w.bits == 4 ? MultiplyByPanels<CodePanel<4>>(w, x, y) : MultiplyByPanels<CodePanel<8>>(w, x, y);
}

template <int kOdd, int... kLane>
Vec EveryOther(const float* from, std::integer_sequence<int, kLane...>) {
  return Shuffle<2 * kLane + kOdd...>(Load(from), Load(from + kLanes));
}

void SwiGlu(float* gates, const float* ups, int64_t count) {
  constexpr std::make_integer_sequence<int, kLanes> lanes;
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec gate = ups ? Load(gates + i) : EveryOther<0>(gates + 2 * i, lanes);
    const Vec up = ups ? Load(ups + i) : EveryOther<1>(gates + 2 * i, lanes);
    Store(gates + i, TimesSigmoid(gate, gate) * up);
  }
}

void ScaleAndAdd(float factor, Floats x, Source addend, Target to, int64_t rows, int64_t columns) {
  constexpr int kRowsAhead = 8;
  for (int64_t row = 0; row < rows; ++row) {
    ForEachVector(columns, AllFloat(addend, to), [=](int64_t i, auto lanes) {
      if (row + kRowsAhead < rows) {
        __builtin_prefetch(to.At(row + kRowsAhead, i).data, 1);
        if (addend.data) __builtin_prefetch(addend.At(row + kRowsAhead, i).data);
      }
      const Vec v = factor * Load(x[row] + i);
      lanes.Store(to, row, i, addend.data ? v + lanes.Load(addend, row, i) : v);
    });
  }
}

}  // namespace

extern const Products kProducts = {kHasBFloat16, kMostStreamed, PieceOf,    Prepare,
                                   Multiply,     SwiGlu,        ScaleAndAdd};

}  // namespace ortgdn::cpu::ORTGDN_PATH
