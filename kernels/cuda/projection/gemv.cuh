// A few tokens times a matrix, at the speed of memory. A block keeps the tokens whole in shared
// memory and takes a range of rows. Each team of warps takes a quarter of those rows' steps, its
// warps in turn. They meet only to add up their sums, in a fixed order. The norm's gain is applied
// to the tokens, and its division to the sums.
#pragma once

#include "cuda/common/copies.cuh"
#include "cuda/projection/gain.cuh"
#include "cuda/projection/scalar.cuh"
#include "cuda/projection/strip.cuh"

namespace ortgdn::cuda {

inline constexpr int kGemvThreads = 32 * kGemvWarps;

// Needs AwaitPredecessor first unless g.constant_weights.
template <DType T>
class GemvBlock {
 public:
  ORTGDN_DEVICE GemvBlock(const Gemv& g, int task, char* shared)
      : g(g), task_(g.tasks.of[task]), strips_(g.strips[task]), shared_(shared) {
    const int block = blockIdx.x - task_.first_block;
    const int longer = task_.rows - task_.blocks * task_.share;
    begin_ = block * task_.share + min(block, longer);
    outputs_ = task_.share + (block < longer);
  }

  template <typename Kind>
  ORTGDN_DEVICE void Run() const {
    const int warp = Warp(), team = warp % kGemvTeams, member = warp / kGemvTeams;
    const int first = team * strips_.quarter + member, strip = strips_.steps.Into(first);
    const int steps = strips_.steps.value,
              last = min((team + 1) * strips_.quarter, strips_.count * steps);
    if (g.norm.gain) CopyGain();
    StripStream<Kind> stream(task_, {begin_, outputs_, strips_.height.value, steps},
                             {strip, first - strip * steps}, (last - first + kTeamWarps - 1) >> 2,
                             shared_ + warp * g.slots * kStripBytes);
    ReleaseSuccessor();
#pragma unroll 1
    for (int i = threadIdx.x; i < (strips_.count + kGemvTeams - 1) * SumsPitch(); i += kGemvThreads)
      Sums()[i] = {};
    Output output = Locate(threadIdx.x);
    if (g.norm.gain) AwaitCopyGroups(kStripSlots), __syncthreads();

    AwaitPredecessor();
    StageTokens<Kind>(warp, output);
    __syncthreads();
    if (g.norm.gain && warp == kGemvWarps - 1) FindInverses();
    const int token = min(Lane() % 4, g.tokens - 1);
    float* const sums = &Sums()[team * SumsPitch() + token * kStripRows + Lane() / 4].x + member;
    stream.Multiply(reinterpret_cast<const uint4*>(Token(min(Kind::TokenOfLane(), g.tokens - 1))) +
                        Kind::PieceOfLane(),
                    reinterpret_cast<const float4*>(Token(token) + 2 * g.columns),
                    [&](int strip, float sum) {
                      if (Lane() % 4 == token) sums[4 * strip * SumsPitch()] = sum;
                    });
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; output.fields;) {
      Finish(output);
      if ((i += kGemvThreads) >= g.tokens * outputs_) break;
      output = Locate(i);
      LoadResidual(output);
    }
  }

 private:
  // It is found before the wait, so that little stands between the last sum and the store.
  struct Output {
    // The token's two bits, and 15 for a strip and, with SwiGLU, for the next: 8 * the index of its
    // first team's sums + its teams. They share a word because registers are scarce.
    uint32_t fields;
    int at;
    uint32_t residual;

    ORTGDN_DEVICE int Part(int half) const { return fields >> 15 * half & 0x7fff; }
    ORTGDN_DEVICE int Token() const { return fields >> 30; }
  };

  ORTGDN_DEVICE char* Token(int token) const {
    return shared_ + g.tokens_at + token * StagedBytes(g.columns);
  }
  // [strip + team][token][row], with a float for each warp of the team.
  ORTGDN_DEVICE float4* Sums() const { return reinterpret_cast<float4*>(shared_ + g.sums_at); }
  ORTGDN_DEVICE int SumsPitch() const { return g.tokens * kStripRows; }
  // Each token's inverse RMS, and then the squares of each 256 columns: [part][token].
  ORTGDN_DEVICE float* Squares() const { return reinterpret_cast<float*>(shared_ + g.squares_at); }

  ORTGDN_DEVICE void CopyGain() const {
    const int bytes = g.columns * SizeOf(g.norm.gain_type);
#pragma unroll 1
    for (int at = 16 * threadIdx.x; at < bytes; at += 16 * kGemvThreads) {
      CopyPiece(shared_ + g.gain_at + at, static_cast<const char*>(g.norm.gain) + at);
    }
    CommitCopies();
  }

  ORTGDN_DEVICE Output Locate(int i) const {
    if (i >= g.tokens * outputs_) return {};
    const int token = (i >= outputs_) + (i >= 2 * outputs_) + (i >= 3 * outputs_);
    const int row = i - token * outputs_, band = strips_.height.Into(row);
    const auto parts = [&](int strip) {
      const int from = strip * strips_.steps.value;
      int first = 0, last = 0;
#pragma unroll
      for (int team = 1; team < kGemvTeams; ++team) {
        first += team * strips_.quarter <= from;
        last += team * strips_.quarter < from + strips_.steps.value;
      }
      const int index =
          (strip + first) * SumsPitch() + token * kStripRows + row - band * strips_.height.value;
      return 8u * index + last - first + 1;
    };
    const uint32_t second = task_.swiglu ? parts(2 * band + 1) : 0;
    return {Held(parts(band << task_.swiglu) | second << 15 | static_cast<uint32_t>(token) << 30),
            Held(token * task_.rows + begin_ + row), 0};
  }

  ORTGDN_DEVICE void LoadResidual(Output& output) const {
    output.residual = LoadBitsIf<T>(g.residual && output.fields,
                                    static_cast<const Bits<T>*>(g.residual) + output.at);
  }

  // A warp takes 256 columns of a token at a time, and each lane only what it copied itself.
  template <typename Kind>
  ORTGDN_DEVICE void StageTokens(int warp, Output& output) const {
    const auto for_each_piece = [&](auto body) {
#pragma unroll 1
      for (int token = 0, first = 256 * warp; token < g.tokens; ++token, first -= g.columns) {
#pragma unroll 1
        for (; first < g.columns; first += 8 * kGemvThreads) body(token, first + 8 * Lane());
      }
    };
    for_each_piece([&](int token, int column) {
      CopyPiece(Token(token) + 2 * column,
                Advance(g.input, T, int64_t{token} * g.columns + column));
    });
    CommitCopies();
    LoadResidual(output);
    AwaitCopyGroups<0>(0);
    for_each_piece([&](int token, unsigned column) {
      uint4* const piece = reinterpret_cast<uint4*>(Token(token) + 2 * column);
      float x[8];
      UnpackBlock<T>(*piece, x);
      if (g.norm.gain) {
        float gain[8], squares = 0;
        LoadGain<T>(shared_ + g.gain_at, g.norm.gain_type, column, gain);
        for (int i = 0; i < 8; ++i) squares += x[i] * x[i], x[i] *= gain[i];
        squares = LaneSum(squares);
        if (Lane() == 0) Squares()[(1 + column / 256) * kGemvTokens + token] = squares;
      }
      StagePiece<Kind>(x, piece,
                       reinterpret_cast<float2*>(Token(token) + 2 * g.columns) + column / 32);
    });
  }

  // Eight lanes take each token.
  ORTGDN_DEVICE void FindInverses() const {
    float sum = 0;
#pragma unroll 1
    for (int part = Lane() % 8; part < g.columns / 256; part += 8) {
      sum += Squares()[(1 + part) * kGemvTokens + Lane() / 8];
    }
    sum = LaneSum<8>(sum);
    if (Lane() % 8 == 0)
      Squares()[Lane() / 8] = rsqrtf(__fdividef(sum, g.columns) + g.norm.epsilon);
  }

  ORTGDN_DEVICE float Total(const Output& output, int half) const {
    const int index = output.Part(half) >> 3, teams = output.Part(half) & 7;
    float total = 0;
#pragma unroll
    for (int team = 0; team < kGemvTeams; ++team) {
      const float4 part = Sums()[index + min(team, teams - 1) * SumsPitch()];
      if (team < teams) total += (part.x + part.y) + (part.z + part.w);
    }
    return g.norm.gain ? total * Squares()[output.Token()] : total;
  }

  ORTGDN_DEVICE void Finish(const Output& output) const {
    float y = Total(output, 0);
    if (output.Part(1)) y = SwiGlu(y, Total(output, 1));
    StoreOutput<T>(task_, output.at, y + Decode(output.residual, T));
  }

  const Gemv& g;
  const MatrixTask& task_;
  const Gemv::Strips& strips_;
  char* const shared_;
  int begin_, outputs_;
};

}  // namespace ortgdn::cuda
