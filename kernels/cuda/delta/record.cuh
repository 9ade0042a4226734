// The first half of the chunked prefill (see chunked.cuh), apart from its copies and its wide
// products, which each architecture does its own way. Four warps build a Record, a SubChunk each.
//
// Matrices are 4 x 4 grids of 16 x 16 blocks. The diagonal blocks of X = T^T come from substitution
// in float. Block row j then follows from left to right,
//
//   X[j][i] = -(sum over m of X[j][m] (K K^T)[i][m]^T) X[i][i]        j <= m < i
//
// and gives block row j of M^T and of W. X is always the left operand, so it never leaves warp j's
// registers.
//
// Keys are not normalised, which would round them again. With D their inverse norms, B D^2 in place
// of B gives D X D. Scaling the rows of K K^T instead leaves X D, which is what M^T and W need.
#pragma once

#include "cuda/common/gates.cuh"
#include "cuda/common/tile.cuh"
#include "cuda/delta/job.cuh"

namespace ortgdn::cuda {

template <DType T>
ORTGDN_DEVICE void Mma(float* sum, const Split& a, const Split& b) {
  Mma<T>(sum, a.low, b.high);
  Mma<T>(sum, a.high, b.low);
  Mma<T>(sum, a.high, b.high);
}

struct SharedSplit {
  uint4 high[32], low[32];

  ORTGDN_DEVICE void Set(unsigned lane, const Split& x) { high[lane] = x.high, low[lane] = x.low; }
  ORTGDN_DEVICE Split Get(unsigned lane) const { return {high[lane], low[lane]}; }
};

// Free again before any SubChunk is written.
struct InverseWork {
  SharedSplit diagonal[kSubChunks];  // X[i][i]: left halves of rows, then right
  SharedSplit minus_kk[kSubChunks * (kSubChunks - 1) / 2];  // below the diagonal, as right operands
  float minus_bkk[kSubChunks][16][16];                      // on it, times beta
};

// Each from the start of its sub-chunk. So only the diagonal blocks need an exponential per
// element.
struct alignas(16) Decays {
  float to_token[kSubChunks][16];  // in the order of Scales::Place
  float to_end[kSubChunks];
};

// The shared memory of one team of four warps, which may put more in the InverseWork's place.
template <size_t kSpareBytes = 1, size_t kAlignment = 128>
struct alignas(kAlignment) ScratchpadOf {
  TokenTile query, key;
  union {
    InverseWork work;
    char spare[kSpareBytes];
  };
  Decays decays;
};

// Warp j of a team. Lanes l and l + 16 both hold the scalars of its l-th token.
//
// Products is WarpProducts or WarpgroupProducts. The builder overwrites both tiles.
template <DType T, typename Products, typename Scratchpad>
class RecordBuilder {
 public:
  ORTGDN_DEVICE RecordBuilder(const Job& job, int team, int j)
      : p_(job.p),
        d_(job.p.delta),
        team_(team),
        j_(j),
        head_(Uniform(job.head)),
        first_row_(Uniform(job.TokenRow(0))),
        tokens_(Uniform(job.Remaining(0))),
        lane_(Kept(Lane())),
        first_piece_(Kept(TokenTile::TokensFirst(16 * j, 0))) {}

  // For the next Build. Keeping the weights from one to the next would spill registers.
  ORTGDN_DEVICE void FetchGates(int n) {
    gates_ = {};
    gates_.Load(d_, GateRow(n), head_);
  }

  // Calls claim_workspace before it uses that, and release_tiles when no warp needs them any more.
  template <typename Claim, typename Release>
  ORTGDN_DEVICE void Build(int n, Scratchpad& scratchpad, SubChunk& sub_chunk,
                           Claim claim_workspace, Release release_tiles) {
    // Otherwise the compiler moves every address out of the caller's loop, and spills them.
    asm volatile("" : "+r"(lane_), "+r"(first_piece_));
    if (kHalf) asm volatile("" : "+r"(j_));
    scratchpad_ = &scratchpad;
    const int tokens = tokens_ - n * kChunk;
    const bool real = Token() < tokens;
    uint4 rows[8];
    float sums[32], own[8];

    LoadRows(scratchpad_->key, rows);
    float power = tokens < kChunk ? TameKeys(rows, tokens) : 1;
    Project<Products>(sums, rows, scratchpad_->key, j_ + 1);
    const float log_decay = SumLogDecays(real), plain_beta = gates_.Beta(d_);
    float key_inverse = AwaitKeyGram(sums, own, rows, power, real);
    if (kHalf && d_.normalize && tokens >= kChunk &&
        Products::Any(team_, !(kLeastInverse <= key_inverse && key_inverse <= kMostInverse))) {
      LoadRows(scratchpad_->key, rows);
      power = TameKeys(rows, tokens);
      Project<Products>(sums, rows, scratchpad_->key, j_ + 1);
      key_inverse = AwaitKeyGram(sums, own, rows, power, real);
    }
    // Only a key of zeros, or within four steps of them, meets this bound. It keeps X finite.
    const float unapplied = kHalf ? fminf(__fdividef(key_inverse, power), 128) : key_inverse;
    const float beta = real ? plain_beta * unapplied : 0;
    claim_workspace();
    KeepKeyGram(sums, own, beta, unapplied);

    const float query_inverse = InverseNorm(d_, Squares(rows)) * (p_.mixer ? 1 : d_.scale);
    Project<Products>(sums, rows, scratchpad_->key, j_ + 1);
    InvertDiagonal(beta);
    Products::Sync(team_);

    // The later a warp's sub-chunk, the more it has of the first, and the less of the second.
    Products::template Await<0>(sums);
    KeepQueryGram(sums, Rows(query_inverse));
    Products::Publish();
    Split x[kSubChunks];
    Solve(x);
    Products::Sync(team_);

    float more_sums[32], ends[kSubChunks];
    StartM(sums, x);
    StartW(more_sums, x, 0);
    LoadQuad<DType::kFloat32>(scratchpad_->decays.to_end, 0).To(ends);
    StoreScales(sub_chunk.scales, ends, Exp2(log_decay), query_inverse, key_inverse);
    Products::template Await<1>(sums);
    const ByRow to_end = StoreM(sub_chunk, sums, ends, log_decay);
    StartW(sums, x, 1);
    Products::template Await<1>(more_sums);
    StoreW(sub_chunk.w, more_sums, to_end);
    Products::template Await<0>(sums);
    Products::Sync(team_);
    release_tiles();
    StoreW(sub_chunk.w + 4, sums, to_end);
  }

 private:
  static constexpr bool kHalf = T == DType::kFloat16;
  // Keys whose inverse norms lie within these are safe in float16 as they are.
  static constexpr float kLeastInverse = 0x1p-7f, kMostInverse = 0x1p5f;
  // A lower log2 decay is already zero to a float, and would swamp the running sum.
  static constexpr float kLeastLogDecay = -100;

  // The scalars of this lane's two rows, indexed like its accumulator.
  struct ByRow {
    float upper, lower;

    ORTGDN_DEVICE float operator[](int e) const { return e & 2 ? lower : upper; }
  };

  // From a scalar for each token, and back.
  ORTGDN_DEVICE ByRow Rows(float x) const {
    return {__shfl_sync(kWholeWarp, x, Row(0)), __shfl_sync(kWholeWarp, x, Row(2))};
  }
  ORTGDN_DEVICE float OfToken(const ByRow& x) const {
    const int holder = lane_ % 8 * 4 + lane_ % 8 / 2;  // the lane that has the diagonal element
    const float upper = __shfl_sync(kWholeWarp, x.upper, holder);
    const float lower = __shfl_sync(kWholeWarp, x.lower, holder);
    return lane_ & 8 ? lower : upper;
  }

  ORTGDN_DEVICE int Token() const { return 16 * j_ + lane_ % 16; }
  ORTGDN_DEVICE int GateRow(int n) const {
    return first_row_ + min(n * kChunk + Token(), tokens_ - 1);
  }
  ORTGDN_DEVICE int Row(int e) const { return PairRow(e / 2, lane_); }
  ORTGDN_DEVICE int Column(int e) const { return PairColumn(e / 2, lane_) + e % 2; }
  static ORTGDN_DEVICE constexpr int StrictlyLower(int i, int m) { return i * (i - 1) / 2 + m; }

  // This lane's row of the k-th 16 channels, for LoadBlock and StoreBlock.
  ORTGDN_DEVICE uint4* Piece(TokenTile& tile, int k) const {
    return &tile.pieces[(first_piece_ ^ k % 4 * 2) + k / 4 * TokenTile::kHalf];
  }

  ORTGDN_DEVICE void LoadRows(TokenTile& tile, uint4 (&rows)[8]) const {
#pragma unroll
    for (int k = 0; k < 8; ++k) rows[k] = LoadBlock(Piece(tile, k));
  }

  ORTGDN_DEVICE void DiagonalBlock(const float (&sums)[32], float (&own)[8]) const {
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const float near = j_ & 1 ? sums[8 + e] : sums[e], far = j_ & 1 ? sums[24 + e] : sums[16 + e];
      own[e] = j_ & 2 ? far : near;
    }
  }

  ORTGDN_DEVICE float Diagonal(const float (&block)[8]) const {
    return OfToken(lane_ & 4 ? ByRow{block[1], block[7]} : ByRow{block[0], block[6]});
  }

  // Picks out the diagonal block, and returns the inverse norm of the key, which was taken times
  // `power`. The queries take the keys' place in `rows`.
  ORTGDN_DEVICE float AwaitKeyGram(float (&sums)[32], float (&own)[8], uint4 (&rows)[8],
                                   float power, bool real) const {
    Products::template Await<0>(sums);
    LoadRows(scratchpad_->query, rows);
    DiagonalBlock(sums, own);
    const float squares = Diagonal(own);
    return InverseNorm(d_, !real ? 1 : kHalf ? __fdividef(squares, power * power) : squares);
  }

  ORTGDN_DEVICE float Squares(const uint4 (&rows)[8]) const {
    float gram[8] = {};
#pragma unroll
    for (const uint4& x : rows) Mma<T>(gram, x, {x.x, x.z, x.y, x.w});
    return Diagonal(gram);
  }

  // Clears the keys past the end, which may be another request's NaN. For float16's sake it brings
  // the others near unit length, by the power of two that it returns.
  ORTGDN_DEVICE float TameKeys(uint4 (&rows)[8], int tokens) const {
    float power = 1;
    if (kHalf && d_.normalize) {
      power = __uint_as_float(__float_as_uint(InverseNorm(d_, Squares(rows))) & 0x7f800000u);
      power = Token() < tokens ? fminf(fmaxf(power, 0x1p-14f), 0x1p15f) : 1;
    }
    const ByRow powers = Rows(power);
    const auto tame = [&](uint32_t pair, int e) {
      if (kHalf) pair = Multiply<T>(pair, Pack<T>(powers[e], powers[e]));
      return 16 * j_ + Row(e) < tokens ? pair : 0;
    };
#pragma unroll
    for (int k = 0; k < 8; ++k) {
      rows[k] = {tame(rows[k].x, 0), tame(rows[k].y, 2), tame(rows[k].z, 4), tame(rows[k].w, 6)};
      StoreBlock(Piece(scratchpad_->key, k), rows[k]);
    }
    Products::Publish();
    Products::Sync(team_);
    return power;
  }

  // The running sum, base 2, within this sub-chunk. Tokens past the end do not decay.
  ORTGDN_DEVICE float SumLogDecays(bool real) const {
    const float log = kLog2E * gates_.LogDecay(d_);
    float sum = !real ? 0 : log < kLeastLogDecay ? kLeastLogDecay : log;
#pragma unroll
    for (int step = 1; step < 16; step *= 2) {
      const float before = __shfl_up_sync(kWholeWarp, sum, step, 16);
      if (lane_ % 16 >= step) sum += before;
    }
    float* to = lane_ < 16 ? &scratchpad_->decays.to_token[j_][Scales::Place(lane_)]
                           : &scratchpad_->decays.to_end[j_];
    if (lane_ < 16 || lane_ == 31) *to = Exp2(sum);
    return sum;
  }

  ORTGDN_DEVICE void KeepKeyGram(const float (&gram)[32], const float (&own)[8], float beta,
                                 float inverse) const {
    const float minus = d_.beta.data ? -inverse : 0;
    const ByRow factors = Rows(minus * beta), inverses = Rows(minus);
#pragma unroll
    for (int e = 0; e < 8; e += 2) {
      auto& pair = reinterpret_cast<float2&>(scratchpad_->work.minus_bkk[j_][Row(e)][Column(e)]);
      pair = {own[e] * factors[e], own[e + 1] * factors[e]};
    }
#pragma unroll
    for (int m = 0; m < kSubChunks - 1; ++m) {
      if (m >= j_) break;
      const float* x = gram + 8 * m;
      float turned[8] = {x[0], x[1], x[4], x[5], x[2], x[3], x[6], x[7]};
#pragma unroll
      for (int e = 0; e < 8; ++e) turned[e] *= inverses[e / 2];
      scratchpad_->work.minus_kk[StrictlyLower(j_, m)].Set(lane_, Split::Of<T>(turned));
    }
    __syncwarp();
  }

  // lower(Q K^T) takes the place of this warp's queries: the high part, then the low.
  ORTGDN_DEVICE void KeepQueryGram(const float (&gram)[32], const ByRow& factors) const {
    const auto store = [&](int m, const Split& block) {
      StoreBlock(Piece(scratchpad_->query, m), block.high);
      StoreBlock(Piece(scratchpad_->query, m) + TokenTile::kHalf, block.low);
    };
    float x[8];
    DiagonalBlock(gram, x);
#pragma unroll
    for (int e = 0; e < 8; ++e) x[e] = Column(e) > Row(e) ? 0 : x[e] * factors[e];
    store(j_, Split::Of<T>(x));
#pragma unroll
    for (int m = 0; m < kSubChunks - 1; ++m) {
      if (m < j_) {
#pragma unroll
        for (int e = 0; e < 8; ++e) x[e] = gram[8 * m + e] * factors[e];
        store(m, Split::Of<T>(x));
      } else {
        store(m + 1, {});
      }
    }
  }

  // A lane finds its token's row of X[j][j], and keeps half of it.
  ORTGDN_DEVICE void InvertDiagonal(float beta) const {
    float x[16];
#pragma unroll
    for (int t = 0; t < 16; ++t) {
      x[t] = t == lane_ % 16 ? beta : 0;
#pragma unroll
      for (int quad = 0; quad < t; quad += 4) {
        float gram[4];
        LoadQuad<DType::kFloat32>(scratchpad_->work.minus_bkk[j_][t], quad).To(gram);
#pragma unroll
        for (int m = quad; m < quad + 4 && m < t; ++m) x[t] += gram[m - quad] * x[m];
      }
    }
#pragma unroll
    for (int t = 0; t < 8; ++t) x[t] = lane_ < 16 ? x[t] : x[8 + t];
    scratchpad_->work.diagonal[j_].Set(lane_, Split::Of<T>(x));
  }

  ORTGDN_DEVICE void Solve(Split (&x)[kSubChunks]) const {
    const SharedSplit& first = scratchpad_->work.diagonal[j_];
    const Split own{LoadBlock(&first.high[lane_]), LoadBlock(&first.low[lane_])};
    float sums[kSubChunks][8] = {};
    x[0] = j_ == 0 ? own : Split{};
#pragma unroll
    for (int m = 0; m < kSubChunks - 1; ++m) {
      if (m < j_) {
        x[m + 1] = j_ == m + 1 ? own : Split{};
        continue;
      }
      const SharedSplit& next = scratchpad_->work.diagonal[m + 1];
      const Split right{LoadBlockTransposed(&next.high[lane_]),
                        LoadBlockTransposed(&next.low[lane_])};
#pragma unroll
      for (int i = m + 1; i < kSubChunks; ++i) {
        Mma<T>(sums[i], x[m], scratchpad_->work.minus_kk[StrictlyLower(i, m)].Get(lane_));
      }
      float product[8] = {};
      Mma<T>(product, Split::Of<T>(sums[m + 1]), right);
      x[m + 1] = Split::Of<T>(product);
    }
  }

  ORTGDN_DEVICE void StartM(float (&sum)[32], const Split (&x)[kSubChunks]) const {
    Products::Begin();
#pragma unroll
    for (int m = 0; m < kSubChunks; ++m) {
      const int first = m < j_ ? kSubChunks : m;
      Products::Across(sum, x[m].low, scratchpad_->query, m, m > 0, first, kSubChunks);
      Products::Across(sum, x[m].high, scratchpad_->query, kSubChunks + m, true, first, kSubChunks);
      Products::Across(sum, x[m].high, scratchpad_->query, m, true, first, kSubChunks);
    }
    Products::Commit();
  }

  ORTGDN_DEVICE void StartW(float (&sum)[32], const Split (&x)[kSubChunks], int half) const {
    Products::Begin();
#pragma unroll
    for (int i = 0; i < kSubChunks; ++i) {
      Products::Along(sum, x[i].low, scratchpad_->key, i, half, i > 0, i >= j_);
      Products::Along(sum, x[i].high, scratchpad_->key, i, half, true, i >= j_);
    }
    Products::Commit();
  }

  ORTGDN_DEVICE void StoreScales(Scales& scales, const float (&ends)[kSubChunks], float decay,
                                 float query_inverse, float key_inverse) const {
#pragma unroll
    for (int i = 0; i < kSubChunks - 1; ++i) decay *= i < j_ ? ends[i] : 1;
    const float inverse = lane_ < 16 ? query_inverse : d_.beta.data ? key_inverse : 0;
    (lane_ < 16 ? scales.query : scales.key)[Scales::Place(lane_ % 16)] = decay * inverse;
    if (lane_ == 0) scales.state = ends[0] * ends[1] * ends[2] * ends[3];
  }

  // Returns each row's decay to the chunk's end.
  ORTGDN_DEVICE ByRow StoreM(SubChunk& sub_chunk, const float (&sum)[32],
                             const float (&ends)[kSubChunks], float log_decay) const {
    const ByRow logs = Rows(log_decay);
    ByRow factors = Rows(Exp2(__shfl_sync(kWholeWarp, log_decay, 15) - log_decay));
    float x[8], columns[4];
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      columns[c] = __shfl_sync(kWholeWarp, log_decay, Column(c / 2 * 4 + c % 2));
    }
    DiagonalBlock(sum, x);
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const float decay = Exp2(columns[e / 4 * 2 + e % 2] - logs[e]);
      x[e] = Column(e) < Row(e) ? 0 : x[e] * decay;
    }
    Products::Store(sub_chunk.m[j_], lane_, PackBlock<T>(x));
#pragma unroll
    for (int i = 1; i < kSubChunks; ++i) {
      LoadQuad<DType::kFloat32>(scratchpad_->decays.to_token[i], lane_ % 4 * 4).To(columns);
      if (i <= j_) continue;
#pragma unroll
      for (int e = 0; e < 8; ++e) x[e] = sum[8 * i + e] * factors[e] * columns[e / 4 * 2 + e % 2];
      Products::Store(sub_chunk.m[i], lane_, PackBlock<T>(x));
      factors = {factors.upper * ends[i], factors.lower * ends[i]};
    }
    return factors;
  }

  ORTGDN_DEVICE void StoreW(Square* squares, const float (&sum)[32], const ByRow& factors) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float x[8];
#pragma unroll
      for (int e = 0; e < 8; ++e) x[e] = sum[8 * i + e] * factors[e];
      Products::Store(squares[i], lane_, PackBlock<T>(x));
    }
  }

  const Recurrence& p_;
  const DeltaParams& d_;
  const int team_;
  int j_;
  const int head_, first_row_, tokens_;
  unsigned lane_, first_piece_;
  Scratchpad* scratchpad_;
  Gates gates_;
};

}  // namespace ortgdn::cuda
