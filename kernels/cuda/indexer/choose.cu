// A block of threads finds the lowest score that a token takes, digit by digit, and then writes the
// chosen rows in order. Scores are neither negative nor NaN, so their bits sort as they do.
#include "cuda/common/block_sums.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/indexer/routes.h"

namespace ortgdn::cuda {
namespace {

constexpr int kThreads = 512, kWarps = kThreads / 32, kBins = 2048, kOwnBins = kBins / kThreads;

// All scores above `bits` are taken, and the first `ties` that equal it.
struct Cut {
  uint32_t bits;
  int ties;
};

// The last digit overlaps the one before it, and the two agree there.
ORTGDN_DEVICE Cut FindCut(const uint32_t* scores, int count, int wanted) {
  __shared__ int bins[kBins];
  __shared__ Cut found;
  Cut cut{0, wanted};
  uint32_t known = 0;
#pragma unroll 1
  for (int digit = 0; digit < 3; ++digit) {
    const int shift = max(20 - 11 * digit, 0);
    for (int i = threadIdx.x; i < kBins; i += kThreads) bins[i] = 0;
    __syncthreads();
#pragma unroll 8
    for (int i = threadIdx.x; i < count; i += kThreads) {
      const uint32_t bits = scores[i];
      if ((bits & known) == cut.bits) atomicAdd(&bins[(bits >> shift) % kBins], 1);
    }
    __syncthreads();
    const int top = kBins - 1 - kOwnBins * threadIdx.x;
    int own[kOwnBins], total = 0;
#pragma unroll
    for (int i = 0; i < kOwnBins; ++i) total += own[i] = bins[top - i];
    int missing = cut.ties - SumBefore<kWarps>(total);
#pragma unroll
    for (int i = 0; i < kOwnBins; missing -= own[i++]) {
      if (0 < missing && missing <= own[i])
        found = {cut.bits | uint32_t(top - i) << shift, missing};
    }
    __syncthreads();
    cut = found, known |= uint32_t{kBins - 1} << shift;
  }
  return cut;
}

// Each warp takes a run of blocks: once to count, and once to write.
ORTGDN_DEVICE void WriteChosen(const IndexerParams& p, const uint32_t* scores, int count, Cut cut,
                               int32_t* to) {
  const int run = CeilDiv(count, kThreads) * 32, begin = Warp() * run,
            end = min(begin + run, count);
  int higher = 0, equal = 0;
#pragma unroll 4
  for (int i = begin + Lane(); i < end; i += 32) {
    higher += scores[i] > cut.bits, equal += scores[i] == cut.bits;
  }
  higher = Uniform(SumBefore<kWarps>(higher)), equal = Uniform(SumBefore<kWarps>(equal));
  const unsigned before = (1u << Lane()) - 1;
  for (int first = begin; first < end; first += 32) {
    const int block = first + Lane();
    const uint32_t bits = block < end ? scores[block] : 0;
    const bool is_higher = bits > cut.bits, is_equal = block < end && bits == cut.bits;
    const unsigned highers = __ballot_sync(kWholeWarp, is_higher);
    const unsigned equals = __ballot_sync(kWholeWarp, is_equal);
    const int tied = equal + __popc(equals & before);
    const int place = higher + __popc(highers & before) + min(tied, cut.ties);
    if ((is_higher || (is_equal && tied < cut.ties)) && place < p.most) {
      for (int i = 0; i < p.ratio; ++i) to[place * p.ratio + i] = block * p.ratio + i;
    }
    higher += __popc(highers), equal += __popc(equals);
  }
}

__global__ void __launch_bounds__(kThreads)
    ChooseKernel(const __grid_constant__ IndexerParams p, const __grid_constant__ Round round) {
  const int token = round.begin + blockIdx.x;
  int32_t* to = p.Selection(token);
  TakeTurn();
  const int position = round.tokens[token].position, count = p.Whole(position);
  const int ranked = count > p.most ? p.most * p.ratio : 0;
  for (int slot = ranked + threadIdx.x; slot < p.Capacity(); slot += kThreads) {
    to[slot] = p.Unranked(position, slot);
  }
  if (!ranked) return;
  const uint32_t* scores = reinterpret_cast<const uint32_t*>(round.Scores(token));
  WriteChosen(p, scores, count, FindCut(scores, count, p.most), to);
}

}  // namespace

void ChooseBlocks(const IndexerParams& p, const Round& round, const Queue& queue) {
  Launch(ChooseKernel, {round.end - round.begin, kThreads}, queue, p, round);
}

}  // namespace ortgdn::cuda
