// LoggedDeltaMixer's requests of up to eight tokens, at head size 128. A block holds one head's
// state in registers:
//
//   stage    q, k, v, and z with the gates
//   project  the state takes in the log, and is multiplied by every key and query
//   solve    a thread for each row finds the tokens' u
//   finish   a warp for each token finds its o, and writes its entry
//
// Both products run on tensor cores. Each is three of TF32, which together are as exact as float.
// Where a small batch would leave most multiprocessors idle, twin blocks take half the rows each.
#include "cuda/common/barrier.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/delta/head_log.cuh"
#include "cuda/delta/head_stage.cuh"

namespace ortgdn::cuda {
namespace {

constexpr DType kFloat = DType::kFloat32;
constexpr int kTokens = kMaxCapture;
constexpr int kWarps = 2 * kTokens, kThreads = 32 * kWarps;
static_assert(kTokens == 8 && kLogCapacity == 8, "they are the products' short axes");

// Of a block with kRows of the state. kParts warps share 16 rows, and each takes a run of the keys.
template <int kRows>
struct alignas(16) Shared {
  static constexpr int kParts = kWarps / (kRows / 16);

  Staged<kTokens> staged;
  LogEntries entries;
  float recall[kParts][2][kTokens][kRows + 4];  // the state times each q and k
  float within[2][kTokens][kTokens];            // weight of u[s] in token t's
  float carried[kTokens];                       // and of `recall`
  float twin_squares[kTokens];
  Barrier twin_sent;
};

template <int kRows>
ORTGDN_DEVICE int FirstRow() {
  return blockIdx.x % (kHeadSize / kRows) * kRows;
}

// An operand as the sum of two in TF32.
template <int N>
struct SplitTf32 {
  uint32_t high[N], low[N];

  ORTGDN_DEVICE explicit SplitTf32(const float (&x)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      high[i] = (__float_as_uint(x[i]) + 0x1000) & 0xffffe000;
      low[i] = __float_as_uint(x[i] - __uint_as_float(high[i]));
    }
  }
};

// With g = Lane() / 4 and t = Lane() % 4, a lane has a[g][t], a[g + 8][t], a[g][t + 4] and
// a[g + 8][t + 4]; b[t][g] and b[t + 4][g]; and sum[g][2t], [g][2t + 1] and the same in row g + 8.
ORTGDN_DEVICE void MmaTf32(float (&sum)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// `large` and `small` together get a b. They may be one.
ORTGDN_DEVICE void MmaFloat(float (&large)[4], float (&small)[4], const SplitTf32<4>& a,
                            const SplitTf32<2>& b) {
  MmaTf32(small, a.low, b.high);
  MmaTf32(small, a.high, b.low);
  MmaTf32(large, a.high, b.high);
}

// A warp's 16 rows by 16 * kQuads keys. A lane has rows g and g + 8, and of each 16 keys the four
// from 4 * t on. A product takes the first or the last two of all lanes' fours.
template <int kRows>
class WarpTile {
 public:
  ORTGDN_DEVICE explicit WarpTile(int warp)
      : part_(warp / (kRows / 16)), row_(warp % (kRows / 16) * 16 + Lane() / 4) {}

  ORTGDN_DEVICE void Fetch(const float* state) {
#pragma unroll
    for (int i = 0; i < 2 * kQuads; ++i) LoadOnce(state + Offset(i), s_[i % 2][i / 2]);
  }

  ORTGDN_DEVICE void Store(float* state) const {
#pragma unroll
    for (int i = 0; i < 2 * kQuads; ++i) StoreWhole(state + Offset(i), s_[i % 2][i / 2]);
  }

  // Tensor cores round their sums toward zero, so the state itself never is one.
  ORTGDN_DEVICE void Apply(const HeadLog& log, const LogEntries& entries) {
    const int g = Lane() / 4, t = Lane() % 4;
    const auto early = [&](int i) { return t < log.turn.count ? entries[t][i] : 0; };
    const auto late = [&](int i) { return t + 4 < log.turn.count ? entries[t + 4][i] : 0; };
    const float decay = log.Onward(0), first = log.Onward(t + 1), second = log.Onward(t + 5);
    const int delta = kHeadSize + FirstRow<kRows>() + row_;
    const SplitTf32<4> deltas({first * early(delta), first * early(delta + 8), second * late(delta),
                               second * late(delta + 8)});
#pragma unroll
    for (int i = 0; i < 2 * kQuads; ++i) {
      const int key = FirstKey(i / 2) + g / 2 * 4 + i % 2 * 2 + g % 2;
      float sum[4] = {};
      MmaFloat(sum, sum, deltas, SplitTf32<2>({early(key), late(key)}));
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        float& s = s_[j / 2][i / 2][i % 2 * 2 + j % 2];
        s = fmaf(decay, s, sum[j]);
      }
    }
  }

  ORTGDN_DEVICE void Project(Shared<kRows>& m) const {
    const int g = Lane() / 4, t = Lane() % 4;
    float large[2][4] = {}, small[2][4] = {};
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      float probes[2][4];
#pragma unroll
      for (int section = 0; section < 2; ++section) {
        LoadQuad<kFloat>(m.staged.rows[section][g], FirstKey(quad) + 4 * t).To(probes[section]);
      }
#pragma unroll
      for (int c = 0; c < 4; c += 2) {
        const SplitTf32<4> state(
            {s_[0][quad][c], s_[1][quad][c], s_[0][quad][c + 1], s_[1][quad][c + 1]});
#pragma unroll
        for (int section = 0; section < 2; ++section) {
          MmaFloat(large[section], small[section], state,
                   SplitTf32<2>({probes[section][c], probes[section][c + 1]}));
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      m.recall[part_][i / 4][2 * t + i % 2][row_ + i % 4 / 2 * 8] =
          large[i / 4][i % 4] + small[i / 4][i % 4];
    }
  }

 private:
  static constexpr int kQuads = kHeadSize / 16 / Shared<kRows>::kParts;

  ORTGDN_DEVICE int FirstKey(int quad) const { return 16 * (part_ * kQuads + quad); }
  ORTGDN_DEVICE int Offset(int i) const {
    return (FirstRow<kRows>() + row_ + i % 2 * 8) * kHeadSize + FirstKey(i / 2) +
           4 * int(Lane() % 4);
  }

  const int part_, row_;
  float s_[2][kQuads][4];
};

// A warp multiplies token t's query or key by all keys.
template <int kRows>
ORTGDN_DEVICE void Weigh(Shared<kRows>& m, int section, int t) {
  float probe[4], key[4], sums[kTokens];
  LoadQuad<kFloat>(m.staged.rows[section][t], 4 * Lane()).To(probe);
  const int from = Lane() < kTokens ? int(Lane()) : -1;
  float decay = 1;  // after token `from`, through t
#pragma unroll
  for (int s = 0; s < kTokens; ++s) {
    LoadQuad<kFloat>(m.staged.rows[kKey][s], 4 * Lane()).To(key);
    sums[s] = Dot(probe, key);
    const float own = m.staged.decay[s];
    decay *= from < s && s <= t ? own : 1;
  }
  const float sum = TransposedSum<32>(sums);
  if (Lane() < kTokens) m.within[section][t][Lane()] = sum * decay;
  if (Lane() == kTokens && section == kKey) m.carried[t] = decay;
}

// Turns a row's values into deltas. Tokens past the request's end are solved too, but nothing of
// them reaches an earlier token.
template <int kRows>
ORTGDN_DEVICE void Solve(Shared<kRows>& m, int row) {
  float u[kTokens];
#pragma unroll
  for (int t = 0; t < kTokens; ++t) {
    float recalled = m.recall[0][kKey][t][row];
#pragma unroll
    for (int part = 1; part < m.kParts; ++part) recalled += m.recall[part][kKey][t][row];
    float missing = m.staged.rows[kValue][t][FirstRow<kRows>() + row] - m.carried[t] * recalled;
#pragma unroll
    for (int s = 0; s < t; ++s) missing -= m.within[kKey][t][s] * u[s];
    u[t] = m.staged.beta[t] * missing;
  }
#pragma unroll
  for (int t = 0; t < kTokens; ++t) m.staged.rows[kValue][t][FirstRow<kRows>() + row] = u[t];
}

// These two take a warp for a token.
template <DType T, int kRows>
ORTGDN_DEVICE void Output(const NormParams& norm, Shared<kRows>& m, int t, Bits<T>* output) {
  constexpr int kLanes = kRows / 4;
  const int own = 4 * (Lane() % kLanes), row = FirstRow<kRows>() + own;
  float o[4] = {}, x[4];
  const auto add = [&](float weight, const float* at) {
    LoadQuad<kFloat>(at, 0).To(x);
#pragma unroll
    for (int c = 0; c < 4; ++c) o[c] += weight * x[c];
  };
#pragma unroll
  for (int part = 0; part < m.kParts; ++part) add(m.carried[t], m.recall[part][kQuery][t] + own);
#pragma unroll
  for (int s = 0; s < kTokens; ++s) {
    if (s <= t) add(m.within[kQuery][t][s], m.staged.rows[kValue][s] + row);
  }
  LoadQuad<kFloat>(m.staged.rows[kGate][t], row).To(x);
  float squares = LaneSum<kLanes>(Dot(o, o));
  if (kRows < kHeadSize) {
    if (Lane() == 0) SendToTwin(m.twin_squares[t], squares, m.twin_sent);
    m.twin_sent.Wait(0);
    squares += m.twin_squares[t];
  }
#pragma unroll
  for (int c = 0; c < 4; ++c) o[c] *= InverseRms(norm, squares) * x[c];
  if (Lane() < kLanes) StoreQuad<T>(output, row, o);
}

template <int kRows>
ORTGDN_DEVICE void WriteEntry(const HeadLog& log, Shared<kRows>& m, int t) {
  const int at = 4 * Lane();
  float x[4];
  LoadQuad<kFloat>(m.staged.rows[kValue][t], at).To(x);
  if (at / kRows * kRows == FirstRow<kRows>()) StoreWhole(log.Key(t) + kHeadSize + at, x);
  if (FirstRow<kRows>() > 0) return;
  if (kRows < kHeadSize) m.twin_sent.Wait(0);  // it has then read the old keys
  LoadQuad<kFloat>(m.staged.rows[kKey][t], at).To(x);
  StoreWhole(log.Key(t) + at, x);
  if (Lane() == 0) log.Decay(t) = m.staged.decay[t];
  if (Lane() == 0 && t == 0) log.WriteStart();
}

// For a request that is too long for the log. No block may still need its ring.
template <DType T>
ORTGDN_DEVICE void FinishRing(const Recurrence& p, const HeadPlace& head, RequestPlace place,
                              int section) {
  if (section >= kGate || !head.Owns(section)) return;
  const int channel = head.Channel(p, section);
  const Strided<T> input(p.conv.input, place.start + place.rows, channel);
  place.past += place.rows;
  Quad<T> x[kTaps - 1];
#pragma unroll
  for (int i = 0; i < kTaps - 1; ++i) x[i] = LoadQuad<T>(&input[-1 - i], 0);
#pragma unroll
  for (int i = 0; i < kTaps - 1; ++i)
    reinterpret_cast<Quad<T>&>(RingOf<T>(p, place, channel)[-1 - i]) = x[i];
}

template <DType T, int kRows>
ORTGDN_DEVICE void VerifyHead(const Recurrence& p, const LoggedStart& start, int shortest,
                              Shared<kRows>& m) {
  constexpr int kEach = kSections * kTokens / kWarps;
  const int warp = Warp();
  const HeadPlace head(p, start.group, kHeadSize / kRows);
  RequestPlace place;
  HeadLog log;
  TokenStage<T, kEach> stage(p, head, place, warp % kSections, warp / kSections * kEach);
  WarpTile<kRows> tile(warp);
  const auto logs = [&] {
    return place.rows >= shortest && place.rows <= kTokens && place.slot >= 0;
  };
  const auto prefetch = [&] {
    if (logs()) PrefetchHead<T>(p, head, place, kThreads);
  };
  // Twins start early, and so have time to spare before their turn.
  const auto aim = [&] {
    if (kRows < kHeadSize) stage.Aim();
  };
  const auto fetch = [&] {
    if (!logs()) return;
    log.Fetch(p, place.slot, head.value);
    log.FetchEntries(m.entries, kLogCapacity, kThreads);
    if (kRows == kHeadSize) stage.Aim();
    stage.Fetch();
    if (kRows == kHeadSize) PrefetchLine(StateOf(p, head, place) + 32 * threadIdx.x);
  };
  TakeTurnAndFetch(p, start, head.request, place, prefetch, aim, fetch);
  if (place.rows < shortest) return;
  if (place.slot < 0) {
#pragma unroll 1
    for (int t = threadIdx.x / kHeadSize; t < place.rows; t += kThreads / kHeadSize) {
      OutputOf<T>(p, head, place.start + t)[threadIdx.x % kHeadSize] = 0;
    }
    return;
  }
  if (place.rows > kTokens) return FinishRing<T>(p, head, place, warp);

  if (kRows < kHeadSize && threadIdx.x == 0)
    m.twin_sent.ArriveExpecting(place.rows * sizeof(float));
  if (kRows < kHeadSize) tile.Fetch(StateOf(p, head, place));
  log.Open(place.past, place.rows);
  stage.Finish(m.staged);
  // Only now are there registers for a whole state.
  if (kRows == kHeadSize) tile.Fetch(StateOf(p, head, place));
  log.Await();
  __syncthreads();
  Weigh(m, warp % 2, warp / 2);
  if (log.turn.count) tile.Apply(log, m.entries);
  if (log.turn.folds) tile.Store(StateOf(p, head, place));
  tile.Project(m);
  __syncthreads();
  if (threadIdx.x < kRows) Solve(m, threadIdx.x);
  __syncthreads();
  const int t = warp % kTokens;
  if (t >= place.rows) return;
  if (warp >= kTokens) return WriteEntry(log, m, t);
  Output<T>(p.norm, m, t, OutputOf<T>(p, head, place.start + t));
}

template <DType T, int kRows>
__global__ void __launch_bounds__(kThreads, 2)
    VerifyKernel(const __grid_constant__ Recurrence p, const LoggedStart start,
                 const int shortest) {
  __shared__ Shared<kRows> shared;
  if constexpr (kRows < kHeadSize) {
    if (threadIdx.x == 0) shared.twin_sent.Init(1), PublishBarriers();
    __syncthreads();
    ClusterBarrier();
  }
  VerifyHead<T>(p, start, shortest, shared);
  if (start.beside) OutlastPredecessor();
}

}  // namespace

void RunLoggedVerify(const Recurrence& p, bool decoded, bool beside, const Queue& queue) {
  const int64_t heads = p.delta.batch.requests * p.delta.heads.value_heads;
  const bool twins = queue.clusters && !beside && 2 * heads <= queue.multiprocessors;
  Grid grid = HeadGrid(twins ? 2 * heads : heads, kWarps, queue);
  grid.cluster = twins ? 2 : 1;
  WithType(p.delta.type, [&](auto type) {
    Launch(twins ? VerifyKernel<type(), kHeadSize / 2> : VerifyKernel<type(), kHeadSize>, grid,
           queue, p, StartOf(p, beside, queue), decoded ? 2 : 1);
  });
}

}  // namespace ortgdn::cuda
