// The second half of the chunked prefill (see chunked.cuh), apart from its copies and its matrix
// products, which each architecture does its own way. A block takes one head of one request through
// a window. Each of eight warps keeps 16 rows of the state in its accumulators.
#pragma once

#include "cuda/common/gates.cuh"
#include "cuda/common/tile.cuh"
#include "cuda/delta/job.cuh"

namespace ortgdn::cuda {

inline constexpr int kStateWarps = kHeadSize / 16;

// One lane's share of a scale for each token, indexed like its accumulator.
class ColumnScales {
 public:
  // `first` is this lane's first, and each sub-chunk's lie `bytes` after those of the one before.
  ORTGDN_DEVICE ColumnScales(const float* first, int bytes) {
#pragma unroll
    for (int k = 0; k < kSubChunks; ++k) LoadQuad<DType::kFloat32>(first, k * bytes / 4).To(x_[k]);
  }
  ORTGDN_DEVICE float operator[](int e) const { return x_[e / 8][e / 4 % 2 * 2 + e % 2]; }
  ORTGDN_DEVICE void Apply(float (&sums)[32]) const {
#pragma unroll
    for (int e = 0; e < 32; ++e) sums[e] *= (*this)[e];
  }

 private:
  float x_[4][4];
};

// One warp's rows of the state, and the steps between its matrix products.
template <DType T>
class StateRows {
 public:
  float s[64];

  ORTGDN_DEVICE StateRows(const Job& job, int warp)
      : row_(16 * warp),
        first_scale_(Kept(Scales::Place(PairColumn(0)))),
        first_piece_(Kept(TokenTile::ChannelsFirst(0, row_))) {
    const DeltaParams& d = job.p.delta;
#pragma unroll
    for (int i = 0; i < 64; ++i) s[i] = 0;
    if (job.Resumes()) {
#pragma unroll
      for (int i = 0; i < 16; ++i)
        LoadQuad<kFloat>(job.pass.carry_in + Carried(job, i), 0).To(Four(i));
    } else if (d.past) {
      ForEachPair(job, d.past, [](auto tag, const void* at, float& x, float& y, int step) {
        constexpr DType kType = decltype(tag)::kType;
        if (kType == kFloat && step == 1) {
          const float2 pair = *static_cast<const float2*>(at);
          x = pair.x, y = pair.y;
        } else {
          x = Load(at, kType, 0), y = Load(at, kType, step);
        }
      });
    }
  }

  ORTGDN_DEVICE void Store(const Job& job) {
    const DeltaParams& d = job.p.delta;
    if (job.Remaining(job.span.count) > 0) {
#pragma unroll
      for (int i = 0; i < 16; ++i)
        StoreQuad<kFloat>(job.pass.carry_out + Carried(job, i), 0, Four(i));
    } else if (d.present && !d.batch.Frozen(job.request)) {
      ForEachPair(job, d.present, [](auto tag, void* at, float x, float y, int step) {
        constexpr DType kType = decltype(tag)::kType;
        if (kType == kFloat && step == 1) {
          *static_cast<float2*>(at) = {x, y};
        } else {
          cuda::Store(at, kType, 0, x);
          cuda::Store(at, kType, step, y);
        }
      });
    }
  }

  ORTGDN_DEVICE ColumnScales Mine(const float (&scales)[16], int bytes_apart) const {
    return {scales + first_scale_, bytes_apart};
  }

  ORTGDN_DEVICE void Operand(uint4 (&operand)[8]) const {
#pragma unroll
    for (int k = 0; k < 8; ++k) operand[k] = PackBlock<T>(s + 8 * k);
  }

  ORTGDN_DEVICE void Decay(float decay) {
#pragma unroll
    for (int i = 0; i < 64; ++i) s[i] *= decay;
  }

  ORTGDN_DEVICE bool Huge() const {
    float largest = 0;
#pragma unroll
    for (int i = 0; i < 64; ++i) largest = fmaxf(largest, fabsf(s[i]));
    return largest > kLargestHalfState;
  }

  // The plain op's token t of a chunk, in float. Its output takes the place of its values.
  ORTGDN_DEVICE void Step(const DeltaParams& d, const Gates& gates, int t, const TokenTile& query,
                          const TokenTile& key, TokenTile& values) {
    const auto at = [t](auto& tile, int channel) {
      return &tile.pieces[TokenTile::Index(t, channel)];
    };
    const auto pair = [&](const TokenTile& tile, int i) {
      return Unpack<T>(reinterpret_cast<const uint32_t*>(at(tile, 8 * i))[Lane() % 4]);
    };
    // The lane's two rows times the normalised vector. Returns its inverse norm.
    const auto recall = [&](const TokenTile& tile, float (&sums)[2]) {
      float squares = sums[0] = sums[1] = 0;
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const float2 x = pair(tile, i);
        squares += x.x * x.x + x.y * x.y;
#pragma unroll
        for (int r = 0; r < 2; ++r) sums[r] += s[4 * i + 2 * r] * x.x + s[4 * i + 2 * r + 1] * x.y;
      }
      const float inverse = InverseNorm(d, LaneSum<4>(squares));
      for (float& sum : sums) sum = LaneSum<4>(sum) * inverse;
      return inverse;
    };
    float u[2], output[2];
    Decay(expf(gates.LogDecay(d)));
    const float inverse = recall(key, u);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float v = Load(at(values, row_ + 8 * r), T, Lane() / 4);
      u[r] = gates.Beta(d) * (v - (d.beta.data ? u[r] : 0)) * inverse;
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const float2 k = pair(key, i / 2);
      s[2 * i] += u[i % 2] * k.x, s[2 * i + 1] += u[i % 2] * k.y;
    }
    recall(query, output);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (Lane() % 4 == 0)
        cuda::Store(at(values, row_ + 8 * r), T, Lane() / 4, output[r] * d.scale);
    }
  }

  ORTGDN_DEVICE void LoadValues(TokenTile& tile, uint4 (&values)[4]) const {
#pragma unroll
    for (int k = 0; k < 4; ++k) values[k] = LoadBlockTransposed(Piece(tile, k));
  }

  // Turns the values into R, given S K^T. Tokens past the end may hold another request's NaN, so
  // they are cleared, not scaled.
  ORTGDN_DEVICE void Residual(uint4 (&residual)[4], const float (&recalled)[32],
                              const ColumnScales& scales, int tokens) const {
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      float v[8];
      UnpackBlock<T>(residual[k], v);
#pragma unroll
      for (int e = 0; e < 8; ++e) v[e] -= recalled[8 * k + e] * scales[8 * k + e];
      residual[k] = PackBlock<T>(v);
    }
    if (tokens >= kChunk) return;
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const uint32_t near = Mask(tokens - PairColumn(4 * k)),
                     far = Mask(tokens - PairColumn(4 * k + 2));
      residual[k].x &= near, residual[k].y &= near, residual[k].z &= far, residual[k].w &= far;
    }
  }

  // The output takes the place of this warp's values.
  ORTGDN_DEVICE void StageOutput(const float (&output)[32], TokenTile& values) const {
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const uint4 block = PackBlock<T>(output + 8 * k);
#if __CUDA_ARCH__ >= 900
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       SharedAddress(Piece(values, k))),
                   "r"(block.x), "r"(block.y), "r"(block.z), "r"(block.w)
                   : "memory");
#else
      uint32_t words[4] = {block.x, block.y, block.z, block.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(words[i]));
        uint4* piece =
            &values.pieces[TokenTile::Index(16 * k + i / 2 * 8 + Lane() / 4, row_ + i % 2 * 8)];
        reinterpret_cast<uint32_t*>(piece)[Lane() % 4] = words[i];
      }
#endif
    }
  }

 private:
  static constexpr DType kFloat = DType::kFloat32;

  ORTGDN_DEVICE auto& Four(int i) { return reinterpret_cast<float (&)[4]>(s[4 * i]); }
  ORTGDN_DEVICE int64_t Carried(const Job& job, int i) const {
    return job.CarryOffset() + row_ * kHeadSize + 4 * (32 * i + Lane());
  }

  // This lane's row of the k-th 16 tokens, for ldmatrix and stmatrix.
  ORTGDN_DEVICE uint4* Piece(TokenTile& tile, int k) const {
    return &tile.pieces[first_piece_] + TokenTile::Index(16 * k, 0);
  }

  // Keeps the first `count` elements of a pair.
  static ORTGDN_DEVICE uint32_t Mask(int count) {
    return count > 1 ? ~0u : count > 0 ? 0xffffu : 0;
  }

  // Walks the op's state: visit(type tag, address of a pair, x, y, elements from x to y).
  template <typename Data, typename Visit>
  ORTGDN_DEVICE void ForEachPair(const Job& job, Data* states, Visit visit) {
    const DeltaParams& d = job.p.delta;
    SwitchType(d.state_type, [&](auto tag) {
      const auto walk = [&](int row_step, int key_step) {
        Data* first = Advance(states, tag.kType,
                              d.heads.StateOffset(job.r.slot, job.head) +
                                  (row_ + PairRow(0)) * row_step + PairColumn(0) * key_step);
#pragma unroll
        for (int pair = 0; pair < 32; ++pair) {
          visit(tag, Advance(first, tag.kType, 8 * (pair % 2 * row_step + pair / 2 * key_step)),
                s[2 * pair], s[2 * pair + 1], key_step);
        }
      };
      d.state_key_major ? walk(1, kHeadSize) : walk(kHeadSize, 1);
    });
  }

  const int row_, first_scale_, first_piece_;
};

}  // namespace ortgdn::cuda
