// The first half of the chunked prefill (see chunked.cuh). A block takes one chunk of one key head,
// finds its Gram matrices once, and writes a Record for each value head that shares them. In the
// mixer it convolves the queries and keys first, and further blocks convolve the values.
//
// Matrices are 4 x 4 grids of 16 x 16 blocks. The diagonal blocks of T come from substitution in
// float. Block row j of X = T^T then follows from left to right,
//
//   X[j][i] = -(sum over m of X[j][m] (K K^T)[i][m]^T) X[i][i]        j <= m < i
//
// and gives block row j of M^T and of W. X is always the left operand, so one warp does a whole
// block row in its registers, apart from the others.
#include "cuda/chunked.cuh"
#include "cuda/conv.cuh"
#include "cuda/launch.cuh"
#include "cuda/mma.cuh"

namespace ortgdn::cuda {
namespace {

constexpr int kBlocks = kChunk / 16;
constexpr int kWarps = 2 * kBlocks;
constexpr int kTeam = 4;  // the most value heads that one block serves
constexpr int kLowerBlocks = kBlocks * (kBlocks + 1) / 2;
// A lower log2 decay is already zero to a float, and would swamp the running sum.
constexpr float kLeastLogDecay = -100;
static_assert(kRun == 16);

// A block as the sum of two 16-bit blocks.
struct Split {
  uint4 high, low;

  template <DType T>
  static ORTGDN_DEVICE Split Of(const float* x) {
    const uint4 high = PackBlock<T>(x);
    float rest[8];
    UnpackBlock<T>(high, rest);
#pragma unroll
    for (int i = 0; i < 8; ++i) rest[i] = x[i] - rest[i];
    return {high, PackBlock<T>(rest)};
  }
};

template <DType T>
ORTGDN_DEVICE void Mma(float* sum, const Split& a, const Split& b) {
  cuda::Mma<T>(sum, a.low, b.high);
  cuda::Mma<T>(sum, a.high, b.low);
  cuda::Mma<T>(sum, a.high, b.high);
}

struct SharedSplit {
  uint4 high[32], low[32];

  ORTGDN_DEVICE void Set(int i, const Split& x) { high[i] = x.high, low[i] = x.low; }
  ORTGDN_DEVICE Split Get() const { return {high[Lane()], low[Lane()]}; }
  // Keeps an accumulator so that Get gives its transpose as a right operand.
  template <DType T>
  ORTGDN_DEVICE void SetTransposed(const float (&x)[8]) {
    const float turned[8] = {x[0], x[1], x[4], x[5], x[2], x[3], x[6], x[7]};
    Set(Lane(), Split::Of<T>(turned));
  }
};

struct Shared {
  TokenTile key;
  union {
    TokenTile query;
    SharedSplit diagonal[kTeam][kBlocks];  // X[i][i] of each head: left halves of rows, then right
  };
  SharedSplit qk[kLowerBlocks];
  SharedSplit minus_kk[kLowerBlocks - kBlocks];  // below the diagonal
  float minus_kk_diagonal[kBlocks][17][16];      // the spare row spreads blocks over the banks
  float decay_sum[kTeam][kChunk], beta[kTeam][kChunk];  // for each head; the sums are base 2
  float inverse_norm[2][kChunk];
};

ORTGDN_DEVICE constexpr int Lower(int i, int m) { return i * (i + 1) / 2 + m; }
ORTGDN_DEVICE constexpr int StrictlyLower(int i, int m) { return Lower(i - 1, m); }

// How the blocks of one cell divide its work.
struct Division {
  unsigned group, teams;  // for each key head
  unsigned matrix_blocks, blocks;
};

template <DType T, bool kMixer>
class Block {
 public:
  ORTGDN_DEVICE Block(const Recurrence& p, const Pass& pass, int cell, Shared& shared)
      : p_(p), d_(p.delta), pass_(pass), m_(shared), warp_(Warp()), cell_(cell) {
    const int request = pass_.window.RequestOf(d_.batch, cell_);
    r_ = d_.batch[request];
    const int chunk = pass_.window.ChunkOf(d_.batch, cell_, request, r_);
    const bool real =
        r_.length > pass_.share.longest_short && chunk >= 0 && chunk <= (r_.length - 1) / kChunk;
    first_ = real ? chunk * kChunk : -1;
  }

  ORTGDN_DEVICE bool Empty() const { return first_ < 0; }

  // Each half of the warps takes one head.
  ORTGDN_DEVICE void ConvolveValues(int first_head) const {
    const int head = first_head + warp_ / kBlocks;
    if (head >= d_.heads.value_heads) return;
    const int channel = (2 * d_.heads.key_heads + head) * kHeadSize + 4 * Lane();
    float x[kRun][4];
    Convolve(channel, x);
    Keep(channel, x);
  }

  ORTGDN_DEVICE void WriteRecords(const Division& division, unsigned block) {
    const int key_head = block / division.teams, team = block % division.teams;
    first_head_ = key_head * division.group + team * kTeam;
    heads_ = min(kTeam, division.group - team * kTeam);
    const int gate_head = kWarps - 1 - warp_;  // the last warps have fewer Gram blocks
    Gates gates[2];
    if (gate_head < heads_) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int t = min(first_ + 2 * Lane() + i, r_.length - 1);
        gates[i].Load(d_, r_.start + t, first_head_ + gate_head);
      }
    }
    Stage(warp_ / kBlocks, key_head, team == 0);
    if (first_ == 0) PrefetchStates();
    __syncthreads();
    if (gate_head < heads_) SumGates(gate_head, gates);
    for (int item = warp_; item < 2 * kLowerBlocks; item += kWarps) Gram(item / 2, item % 2);
    __syncthreads();
    if (threadIdx.x / kChunk < heads_)
      InvertDiagonal(threadIdx.x / kChunk, threadIdx.x / 16 % kBlocks);
    __syncthreads();
    // Block rows get shorter as j grows, so a warp that takes two pairs a long one with a short
    // one.
#pragma unroll 1
    for (const int item : {warp_, 2 * kWarps - 1 - warp_}) {
      const int j = (item >= heads_) + (item >= 2 * heads_) + (item >= 3 * heads_);
      const int head = item - j * heads_;
      if (j == 0) WriteRows<0>(head);
      if (j == 1) WriteRows<1>(head);
      if (j == 2) WriteRows<2>(head);
      if (j == 3 && head < heads_) WriteRows<3>(head);
    }
  }

 private:
  ORTGDN_DEVICE Record& RecordOf(int head) const {
    return pass_.records[int64_t{cell_} * d_.heads.value_heads + first_head_ + head];
  }

  // The first of the 16 tokens that this warp stages.
  ORTGDN_DEVICE int Token() const { return warp_ % kBlocks * kRun; }

  ORTGDN_DEVICE void Convolve(int channel, float (&x)[kRun][4]) const {
    ConvolveRun<T>(p_.conv, r_, channel, first_ + Token(), [&](int t, const float (&sums)[4]) {
#pragma unroll
      for (int c = 0; c < 4; ++c) x[t][c] = Swish<T>(sums[c]);
    });
  }

  ORTGDN_DEVICE void Keep(int channel, const float (&x)[kRun][4]) const {
    const Strided<T> to({pass_.activations, p_.conv.channels}, cell_ * kChunk + Token(), channel);
#pragma unroll
    for (int t = 0; t < kRun; ++t) StoreQuad<T>(&to[t], 0, x[t]);
  }

  // `part` is 0 for the queries and 1 for the keys.
  ORTGDN_DEVICE void Stage(int part, int key_head, bool keep) {
    const int column = key_head * kHeadSize + 4 * Lane();
    const int channel = part * d_.heads.key_heads * kHeadSize + column;
    float x[kRun][4];
    if constexpr (kMixer) {
      Convolve(channel, x);
    } else {
      const Strided<T> rows(part ? d_.key : d_.query, r_.start + first_ + Token(), column);
      const int real = r_.length - first_ - Token();
      Quad<T> raw[kRun];
#pragma unroll
      for (int t = 0; t < kRun; ++t) raw[t] = LoadQuadIf<T>(t < real, &rows[t]);
#pragma unroll
      for (int t = 0; t < kRun; ++t) raw[t].To(x[t]);
    }
    Normalize(part, Token(), x);
    if (kMixer && keep) Keep(channel, x);
  }

  // The scan begins by waiting for these.
  ORTGDN_DEVICE void PrefetchStates() const {
    if (!d_.past) return;
    const void* states =
        Advance(d_.past, d_.state_type, d_.heads.StateOffset(r_.slot, first_head_));
    const int bytes = heads_ * kHeadSize * kHeadSize * SizeOf(d_.state_type);
    for (int at = 128 * threadIdx.x; at < bytes; at += 128 * 32 * kWarps) {
      PrefetchLine(static_cast<const char*>(states) + at);
    }
  }

  ORTGDN_DEVICE void Normalize(int part, int token, float (&x)[kRun][4]) {
    float squares[kRun];
#pragma unroll
    for (int t = 0; t < kRun; ++t) {
      squares[t] = x[t][0] * x[t][0] + x[t][1] * x[t][1] + x[t][2] * x[t][2] + x[t][3] * x[t][3];
    }
    const float sum = TransposedSum<32>(squares);
    const float mine =
        first_ + token + static_cast<int>(Lane() % kRun) < r_.length ? InverseNorm(d_, sum) : 0;
    if (Lane() < kRun) m_.inverse_norm[part][token + Lane()] = mine;
    TokenTile& tile = part ? m_.key : m_.query;
#pragma unroll
    for (int t = 0; t < kRun; ++t) {
      const float inverse = __shfl_sync(kWholeWarp, mine, t);
#pragma unroll
      for (int c = 0; c < 4; ++c) x[t][c] *= inverse;
      StoreQuad<T>(&tile.pieces[TokenTile::Index(token + t, Lane() / 2 * 8)], Lane() % 2 * 4, x[t]);
    }
  }

  // A warp takes one head, and a lane two tokens. Those past the end neither decay nor write.
  ORTGDN_DEVICE void SumGates(int head, const Gates (&gates)[2]) {
    const int token = 2 * Lane();
    float logs[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const bool real = first_ + token + i < r_.length;
      const float log = real ? kLog2E * gates[i].LogDecay(d_) : 0;
      logs[i] = log < kLeastLogDecay ? kLeastLogDecay : log;
      m_.beta[head][token + i] = real ? gates[i].Beta(d_) : 0;
    }
    float sum = logs[0] + logs[1];
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      const float before = __shfl_up_sync(kWholeWarp, sum, step);
      if (Lane() >= step) sum += before;
    }
    Scales& scales = RecordOf(head).scales;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int t = token + i;
      const float decay = Exp2(m_.decay_sum[head][t] = i ? sum : sum - logs[1]);
      scales.query[Scales::Place(t)] = kMixer ? decay : decay * m_.inverse_norm[0][t] * d_.scale;
      scales.key[Scales::Place(t)] = kMixer         ? decay
                                     : d_.beta.data ? decay * m_.inverse_norm[1][t]
                                                    : 0;
      if (t == kChunk - 1) scales.state = decay;
    }
  }

  // One block of Q K^T (part 0) or of -K K^T (1).
  ORTGDN_DEVICE void Gram(int block, int part) {
    const int i = (block >= 1) + (block >= 3) + (block >= 6), m = block - Lower(i, 0);
    TokenTile& left = part ? m_.key : m_.query;
    float sums[2][8] = {}, x[8];  // two chains hide the products' latency
#pragma unroll
    for (int k = 0; k < kHeadSize / 16; ++k) {
      cuda::Mma<T>(sums[k % 2], LoadBlock(&left.pieces[TokenTile::TokensFirst(16 * i, 16 * k)]),
                   LoadBlock(&m_.key.pieces[TokenTile::ChannelsFirst(16 * m, 16 * k)]));
    }
    const float factor = part == 0 ? (kMixer ? 1 : d_.scale) : (kMixer || d_.beta.data ? -1 : 0);
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const bool above = i == m && PairColumn(e / 2) + e % 2 > PairRow(e / 2);
      x[e] = above ? 0 : factor * (sums[0][e] + sums[1][e]);
    }
    if (part == 0 || i != m) {
      (part ? m_.minus_kk[StrictlyLower(i, m)] : m_.qk[block]).template SetTransposed<T>(x);
      return;
    }
#pragma unroll
    for (int e = 0; e < 8; ++e)
      m_.minus_kk_diagonal[i][PairRow(e / 2)][PairColumn(e / 2) + e % 2] = x[e];
  }

  // A lane finds one row of X[i][i].
  ORTGDN_DEVICE void InvertDiagonal(int head, int i) {
    const int s = Lane() % 16;
    float x[16];
#pragma unroll
    for (int t = 0; t < 16; ++t) {
      float sum = t == s;
#pragma unroll
      for (int quad = 0; quad < t; quad += 4) {
        float gram[4];
        LoadQuad<DType::kFloat32>(m_.minus_kk_diagonal[i][t], quad).To(gram);
#pragma unroll
        for (int m = quad; m < quad + 4 && m < t; ++m) sum += gram[m - quad] * x[m];
      }
      x[t] = m_.beta[head][16 * i + t] * sum;
    }
    m_.diagonal[head][i].Set(s, Split::Of<T>(x));
    m_.diagonal[head][i].Set(16 + s, Split::Of<T>(x + 8));
  }

  // Stores a 16 x 16 accumulator whose upper left quarter is `core`, in a grid `across` cores wide.
  static ORTGDN_DEVICE void StoreBlock(Core* core, int across, const float* x) {
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      core[pair % 2 * across + pair / 2].words[Lane()] = Pack<T>(x[2 * pair], x[2 * pair + 1]);
    }
  }

  template <int j>
  ORTGDN_DEVICE void WriteRows(int head) {
    Record& record = RecordOf(head);
    const float* decay_sum = m_.decay_sum[head];
    const float row_sums[2] = {decay_sum[16 * j + PairRow(0)], decay_sum[16 * j + PairRow(1)]};
    Split x[kBlocks];
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      float out[8] = {};
      if (i >= j) {
        x[i] = SolveBlock(x, m_.diagonal[head][i], j, i);
#pragma unroll
        for (int m = j; m <= i; ++m) Mma<T>(out, x[m], m_.qk[Lower(i, m)].Get());
#pragma unroll
        for (int e = 0; e < 8; ++e) {
          const int s = PairRow(e / 2), t = PairColumn(e / 2) + e % 2;
          const float decay = Exp2(decay_sum[16 * i + t] - row_sums[e / 2 % 2]);
          out[e] = i > j || t >= s ? out[e] * decay : 0;
        }
      }
      StoreBlock(&record.m[2 * j][2 * i], kChunk / 8, out);
    }
    const float to_end[2] = {Exp2(decay_sum[kChunk - 1] - row_sums[0]),
                             Exp2(decay_sum[kChunk - 1] - row_sums[1])};
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      const uint4* keys = m_.key.pieces + half * TokenTile::kHalf;
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        float out[8] = {};
#pragma unroll
        for (int i = j; i < kBlocks; ++i) {
          const uint4 block = LoadBlockTransposed(keys + TokenTile::TokensFirst(16 * i, 16 * n));
          cuda::Mma<T>(out, x[i].low, block);
          cuda::Mma<T>(out, x[i].high, block);
        }
#pragma unroll
        for (int e = 0; e < 8; ++e) out[e] *= to_end[e / 2 % 2];
        StoreBlock(&record.w[2 * j][8 * half + 2 * n], kHeadSize / 8, out);
      }
    }
  }

  // X[j][i], from the blocks to its left.
  ORTGDN_DEVICE Split SolveBlock(const Split (&x)[kBlocks], const SharedSplit& diagonal, int j,
                                 int i) const {
    const uint4 *high = &diagonal.high[Lane()], *low = &diagonal.low[Lane()];
    if (i == j) return {LoadBlock(high), LoadBlock(low)};
    float sum[8] = {}, product[8] = {};
#pragma unroll
    for (int m = j; m < i; ++m) Mma<T>(sum, x[m], m_.minus_kk[StrictlyLower(i, m)].Get());
    Mma<T>(product, Split::Of<T>(sum), {LoadBlockTransposed(high), LoadBlockTransposed(low)});
    return Split::Of<T>(product);
  }

  const Recurrence& p_;
  const DeltaParams& d_;
  const Pass& pass_;
  Shared& m_;
  const int warp_, cell_;
  int first_;  // the chunk's first token
  int first_head_, heads_;
  Request r_;
};

// After the opening pass it runs beside the previous window's scan, which uses the other buffers.
template <DType T, bool kMixer>
__global__ void __launch_bounds__(32 * kWarps, kMixer ? 2 : 3)
    PrepareKernel(const __grid_constant__ Recurrence p, const __grid_constant__ Pass pass,
                  const Division division) {
  extern __shared__ uint4 shared[];
  const unsigned cell = blockIdx.x / division.blocks, index = blockIdx.x % division.blocks;
  if (pass.opening) AwaitPredecessor();
  ReleaseSuccessor();
  Block<T, kMixer> block(p, pass, cell, *reinterpret_cast<Shared*>(shared));
  if (block.Empty()) return OutlastPredecessor();
  if (kMixer && index >= division.matrix_blocks) {
    block.ConvolveValues(2 * (index - division.matrix_blocks));
  } else {
    block.WriteRecords(division, index);
  }
  OutlastPredecessor();
}

}  // namespace

void Prepare(const Recurrence& p, const Pass& pass, const Queue& queue) {
  const Heads& heads = p.delta.heads;
  Division division;
  division.group = heads.Group();
  division.teams = CeilDiv(division.group, kTeam);
  division.matrix_blocks = heads.key_heads * division.teams;
  division.blocks = division.matrix_blocks + (p.mixer ? CeilDiv(heads.value_heads, 2) : 0);
  const Grid grid{pass.window.Cells(p.delta.batch) * division.blocks, 32 * kWarps, sizeof(Shared)};
  WithHalfType(p.delta.type, [&](auto type) {
    Launch(p.mixer ? PrepareKernel<type(), true> : PrepareKernel<type(), false>, grid, queue, p,
           pass, division);
  });
}

}  // namespace ortgdn::cuda
