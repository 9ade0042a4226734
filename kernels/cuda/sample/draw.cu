// Top-k, top-p, min-p and the draw, without sorting (see slice.cuh). Weights are integers, so no
// sum depends on the order of its terms.
#include <cfloat>

#include "cuda/common/launch.cuh"
#include "cuda/sample/slice.cuh"

namespace ortgdn::cuda {
namespace {

constexpr float kUnitWeight = 0x1p40f;
constexpr int kLowBits = 20;  // a slice's sums of the low and the high bits each fit 32
static_assert(kBins == kSlice);

ORTGDN_DEVICE int ShiftOf(int level) { return level == 0 ? 21 : level == 1 ? 10 : 0; }

class Row {
 public:
  ORTGDN_DEVICE Row(const SampleParams& p, const Workspace& w)
      : p_(p),
        w_(w),
        row_(w.Row()),
        settings_(p.settings[row_]),
        top_k_(p.options[row_].top_k),
        last_level_(kLevels - 1 - IsNarrow()),
        search_(w.searches[row_]) {}

  ORTGDN_DEVICE void Count(int pass) {
    __shared__ uint32_t low[kBins], high[kBins];
    if (!Runs(pass) || !Begin(pass)) return;
    if (w_.Slice() == 0 && threadIdx.x == 0) search_.cuts[pass] = cut_;
#pragma unroll
    for (int i = 0; i < kBins; i += kSliceThreads) low[i + threadIdx.x] = high[i + threadIdx.x] = 0;
    __syncthreads();
    const int level = pass % kLevels, known = ShiftOf(level - 1);
#pragma unroll
    for (const float x : x_) {
      const uint32_t key = Ordered(x);
      if (!Keeps(x, pass) || (level > 0 && key >> known != cut_.prefix >> known)) continue;
      const uint64_t weight = pass < kLevels ? 1 : __float2ull_rn(expf(Scaled(x)) * kUnitWeight);
      const int bin = (key ^ cut_.prefix) >> ShiftOf(level);
      if (const uint32_t part = weight % (1 << kLowBits)) atomicAdd(&low[bin], part);
      if (const uint32_t part = weight >> kLowBits) atomicAdd(&high[bin], part);
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kBins; i += kSliceThreads) {
      const int bin = i + threadIdx.x;
      const uint64_t weight = (uint64_t{high[bin]} << kLowBits) + low[bin];
      if (weight) atomicAdd(&search_.histograms[pass][bin], weight);
    }
  }

  ORTGDN_DEVICE void Draw() {
    Ranked best = kNothing;
    if (Begin(kPasses)) {
      const Noise noise(p_.options[row_], p_.positions[row_]);
      const float* proposal = p_.Proposal(row_);
      unsigned kept = 0;
#pragma unroll
      for (int i = 0; i < kSliceEach; ++i) kept |= Keeps(x_[i], kPasses) << i;
      for (; kept; kept &= kept - 1) {
        const int i = __ffs(kept) - 1;
        const float score = p_.Score(row_, noise, proposal, w_.Token(i), Scaled(w_.Adjusted(i)),
                                     cut_.total / kUnitWeight);
        if (score > -INFINITY) best = max(best, RankedOf(score, w_.Token(i)));
      }
      best = BlockBest(best);
    }
    if (threadIdx.x == 0) w_.drawn[blockIdx.x] = best;
  }

 private:
  // Whether the logits are still 16-bit numbers, which never differ in the last level's bits.
  ORTGDN_DEVICE bool IsNarrow() const {
    const bool penalises =
        settings_.presence != 0 || settings_.frequency != 0 || settings_.repetition != 1;
    return p_.type != DType::kFloat32 && !(penalises && p_.latest && p_.latest[row_] >= 0) &&
           (p_.options[row_].adjustments <= 0 || !p_.adjustment_count) && p_.Draft(row_ - 1) < 0;
  }
  ORTGDN_DEVICE bool Runs(int pass) const {
    if (pass % kLevels > last_level_) return false;
    if (pass < kLevels) return 0 < top_k_ && top_k_ < p_.vocabulary;
    return pass < 2 * kLevels ? settings_.top_p < 1 : p_.Proposal(row_) != nullptr;
  }
  ORTGDN_DEVICE float Scaled(float x) const { return (x - highest_) * coldness_; }
  ORTGDN_DEVICE bool Keeps(float x, int pass) const {
    return x > -INFINITY && Ordered(x) >= cut_.floor && (pass < 2 * kLevels || Scaled(x) >= least_);
  }

  // False if the row has nothing to draw.
  ORTGDN_DEVICE bool Begin(int pass) {
    if (!(settings_.temperature > 0)) return false;
#pragma unroll
    for (int i = 0; i < kSliceEach; ++i) x_[i] = w_.Adjusted(i);
    const Ranked best = w_.RowBest(w_.best, row_);
    if (TokenOf(best) < 0) return false;
    coldness_ = fminf(1 / settings_.temperature, FLT_MAX);
    highest_ = ScoreOf(best), least_ = logf(fmaxf(settings_.min_p, 0));
    int last = pass - 1;
    while (last >= 0 && !Runs(last)) --last;
    if (last >= 0) Conclude(last);
    return true;
  }

  // Sets the cut from that pass's histogram. Each thread takes a run of bins, from the top down.
  ORTGDN_DEVICE void Conclude(int pass) {
    __shared__ uint64_t warps[kSliceThreads / 32];
    __shared__ uint64_t weight_above;
    __shared__ uint32_t found;
    Cut cut = search_.cuts[pass];
    const int top = kBins - 1 - kSliceEach * threadIdx.x, level = pass % kLevels;
    uint64_t weights[kSliceEach], own = 0;
#pragma unroll
    for (int i = 0; i < kSliceEach; ++i) own += weights[i] = search_.histograms[pass][top - i];
    uint64_t above = SumThroughLane(own);
    if (Lane() == 31) warps[threadIdx.x / 32] = above;
    __syncthreads();
    above -= own, cut.total = 0;
    for (int warp = 0; warp < kSliceThreads / 32; ++warp) {
      cut.total += warps[warp];
      if (warp < threadIdx.x / 32) above += warps[warp];
    }
    if (level == 0) {
      const uint64_t goal =
          pass == 0 ? top_k_ : __double2ull_ru(double{settings_.top_p} * cut.total);
      cut.goal = min(max(goal, uint64_t{1}), cut.total);
    }
#pragma unroll
    for (int i = 0; i < kSliceEach; ++i) {
      if (above < cut.goal && cut.goal <= above + weights[i]) {
        found = top - i, weight_above = above;
      }
      above += weights[i];
    }
    __syncthreads();
    cut.prefix |= found << ShiftOf(level), cut.goal -= weight_above;
    if (level == last_level_) cut.floor = cut.prefix, cut.prefix = 0;
    cut_ = cut;
  }

  const SampleParams& p_;
  const Workspace& w_;
  const int row_;
  const SampleSettings settings_;
  const int top_k_, last_level_;
  Search& search_;
  float x_[kSliceEach], highest_, coldness_, least_;
  Cut cut_{};
};

__global__ void __launch_bounds__(kSliceThreads)
    PassKernel(const __grid_constant__ SampleParams p, const __grid_constant__ Workspace w,
               int pass) {
  TakeTurn();
  Row row(p, w);
  pass < kPasses ? row.Count(pass) : row.Draw();
}

}  // namespace

void Draw(const SampleParams& p, const Workspace& w, const Queue& queue) {
  const bool narrow = p.type != DType::kFloat32 && !p.adjustment_count && !p.drafts && !p.latest;
  for (int pass = 0; pass <= kPasses; ++pass) {
    if (pass == 2 * kLevels && !p.proposal_count) continue;
    if (pass % kLevels == kLevels - 1 && narrow) continue;
    Launch(PassKernel, {int64_t{p.rows} * w.slices, kSliceThreads}, queue, p, w, pass);
  }
}

}  // namespace ortgdn::cuda
