// Projection: a norm, products that share its result, and a residual or SwiGLU.
#include "cpu/projection.h"

#include "cpu/parallel.h"
#include "cpu/scratch.h"

namespace ortgdn::cpu {
namespace {

// Enough tasks to load many threads evenly, unless they would read too few weights each.
constexpr int64_t kWantedTasks = 128, kLeastTaskBytes = 32 << 10;

struct Tiling {
  int rows, tokens;  // of a tile
  int64_t row_tiles, first_task;
};

int64_t RowBytes(const Product& p) { return p.weights.DataBytes() * (p.up.rows ? 2 : 1); }

// With the rows that lie between its own, which lets them stream by in order.
WeightMatrix Stored(WeightMatrix weights) {
  weights.rows *= weights.row_step;
  weights.row_step = 1;
  return weights;
}

void RunTile(const Product& p, int first_row, int rows, int first_token, int tokens) {
  const Products& simd = SimdProducts();
  alignas(kCacheLine) float sums[2 * kTileFloats];
  const bool alternating = p.up.rows && p.up.row_step == 2 && p.up.tile_rows == 1 &&
                           p.up.data == Stored(p.weights).Data(1);
  const int64_t stride = RoundUp(rows, kRowTile) * (alternating ? 2 : 1);
  const Operand x = p.input->For(p.weights, first_token, tokens);
  float* ups = p.up.rows && !alternating ? sums + kTileFloats : nullptr;
  const int each = alternating ? 2 : 1;
  MultiplyRows(alternating ? Stored(p.weights) : p.weights, each * first_row, each * rows, x,
               {sums, stride});
  if (ups) MultiplyRows(p.up, first_row, rows, x, {ups, stride});
  for (int64_t at = 0; p.up.rows && at < tokens * stride; at += stride) {
    simd.swiglu(sums + at, ups ? ups + at : nullptr, rows);
  }
  simd.scale_and_add(1, {sums, stride}, p.residual.At(first_token, first_row),
                     p.output.At(first_token, first_row), tokens, rows);
}

}  // namespace

void MultiplyRows(const WeightMatrix& weights, int first, int count, const Operand& x,
                  FloatRows<float> y) {
  WeightMatrix part = weights.Slice(first, count);
  std::vector<uint8_t> copies[3];
  // Rows too near the end of their array are read from a padded copy.
  const auto padded = [&](const void* rows, int64_t row_bytes, std::vector<uint8_t>& copy) {
    const auto* bytes = static_cast<const uint8_t*>(rows);
    if (!rows || (weights.rows - first - count) * row_bytes >= kOverrun) return bytes;
    const int64_t size = ((count - 1) * part.row_step + 1) * row_bytes;
    copy.resize(size + kOverrun);
    return static_cast<const uint8_t*>(std::memcpy(copy.data(), rows, size));
  };
  if (part.IsInteger()) {
    if (part.columns % kOverrun) part.data = padded(part.data, part.DataBytes(), copies[0]);
    part.scales = padded(part.scales, part.ScaleBytes(), copies[1]);
    part.zero_points = padded(part.zero_points, part.ZeroPointBytes(), copies[2]);
  }
  SimdProducts().multiply(part, x, y);
}

void Multiply(const std::vector<Product>& products, const Pool& pool) {
  int64_t bytes = 0, work = 0, tasks = 0;
  for (const Product& p : products) {
    bytes += p.weights.rows * RowBytes(p);
    work += p.weights.rows * RowBytes(p) * p.input->Tokens();
  }
  const int64_t task_bytes = std::max(bytes / kWantedTasks, kLeastTaskBytes);
  std::vector<Tiling> tilings;
  tilings.reserve(products.size());
  for (const Product& p : products) {
    const int64_t spans = CeilDiv(p.input->Tokens(), kTileFloats / kRowTile);
    const int tokens = CeilDiv(p.input->Tokens(), spans);
    const int64_t steps = std::min<int64_t>(CeilDiv(task_bytes, kRowTile * RowBytes(p)),
                                            kTileFloats / kRowTile / tokens);
    const int rows = steps * kRowTile;
    tilings.push_back({rows, tokens, CeilDiv(p.weights.rows, rows), tasks});
    tasks += tilings.back().row_tiles * spans;
  }
  const auto run = [&](int64_t task) {
    const auto after = std::partition_point(tilings.begin(), tilings.end(),
                                            [&](const Tiling& t) { return t.first_task <= task; });
    const Tiling& t = after[-1];
    const Product& p = products[&t - tilings.data()];
    const int row = (task - t.first_task) % t.row_tiles * t.rows;
    const int token = (task - t.first_task) / t.row_tiles * t.tokens;
    RunTile(p, row, std::min(t.rows, p.weights.rows - row), token,
            std::min(t.tokens, p.input->Tokens() - token));
  };
  // So little work is done before another thread would have woken.
  const int64_t each = work <= 2 * kLeastTaskBytes ? tasks : 1;
  ParallelFor(pool, tasks / each, [&](int64_t i) {
    for (int64_t task = i * each; task < (i + 1) * each; ++task) run(task);
  });
}

void Run(const ProjectionParams& p, const Pool& pool) {
  const Rounding rounding = Rounding::Of(p, p.type);
  for (int first = 0; first < p.tokens; first += kRoundTokens) {
    Activations input(Source{p.input, p.type, p.columns}.At(first, 0), nullptr,
                      std::min(kRoundTokens, p.tokens - first), p.columns, p.norm, rounding);
    std::vector<Product> products;
    for (int i = 0; i < (p.swiglu ? 1 : p.count); ++i) {
      const WeightMatrix& weights = p.matrices[i];
      input.Serve(weights);
      products.push_back({&input, weights, p.swiglu ? p.matrices[1] : WeightMatrix{},
                          Source{p.residual, p.type, weights.rows}.At(first, 0),
                          Target{p.outputs[i], p.type, weights.rows}.At(first, 0)});
    }
    Prepare(&input, 1, pool);
    Multiply(products, pool);
  }
}

}  // namespace ortgdn::cpu
