// Turns a stage of the weights' ring (see gemm.h) into wgmma's left operand, in the order of the
// stored columns, so that tokens are read as they are stored too. Of each eight columns, lane i
// takes 2 * (i % 4) and the next, in both rows of its pair.
#pragma once

#include "cuda/projection/sm90/gemm.h"
#include "cuda/projection/weight_tile.cuh"

namespace ortgdn::cuda {

// These take addresses in shared memory, on which the swizzle is one instruction.
ORTGDN_DEVICE uint4 SharedPiece(uint32_t at) {
  uint4 x;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
               : "r"(at)
               : "memory");
  return x;
}
template <int kBytes>
ORTGDN_DEVICE uint32_t SharedBits(uint32_t at) {
  asm volatile("ld.shared.u%1 %0, [%0];" : "+r"(at) : "n"(8 * kBytes) : "memory");
  return at;
}

// Of a row's scales or zero points, the bytes for each kStepColumns.
ORTGDN_DEVICE int ScaleStep(const MatrixTask& task) { return 16 >> task.shift; }
ORTGDN_DEVICE int ZeroStep(const MatrixTask& task) { return task.bits >> task.shift; }

// A sum that the compiler cannot take apart. If its terms are the same in all lanes, it then joins
// an address for free.
ORTGDN_DEVICE uint32_t WholeSum(uint32_t a, uint32_t b) {
  asm("add.u32 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// A lane's pieces of a stage.
template <int kBits>
class StageLines {
 public:
  ORTGDN_DEVICE StageLines(const HopperGemm& g, uint32_t lane_at)
      : half_bytes_(g.pairs[kBits != 0] * 128),
        lane_at_(lane_at),
        piece_at_(Held(lane_at / 128 * 16)) {}

  ORTGDN_DEVICE void Open(uint32_t stage) { stage_ = stage; }

  ORTGDN_DEVICE uint32_t At(int half, int run, int offset = 0) const {
    constexpr int kRuns = LineColumns(kBits) / kRunColumns;  // of a line
    const uint32_t in_line = run % kRuns * (128 / kRuns) + offset;
    return (lane_at_ ^ in_line) + WholeSum(stage_, (run / kRuns * 2 + half) * half_bytes_);
  }

  // Those of the two halves' scales, and then of their zero points.
  ORTGDN_DEVICE uint32_t Piece(int i) const {
    return piece_at_ + WholeSum(stage_, (StepLines(kBits) * 16 + i) * (half_bytes_ / 8));
  }

 private:
  const uint32_t half_bytes_, lane_at_, piece_at_;
  uint32_t stage_;
};

// Every reader is made from the launch, the task, this lane's pair in the tile and in the task, and
// the first step. Open gives it each step's stage. Read then gives a run of 32 columns, over
// kSumScale. Runs are constants, and come in order.

class DenseReader {
 public:
  static constexpr float kSumScale = 1;

  ORTGDN_DEVICE DenseReader(const HopperGemm& g, const MatrixTask&, int pair, int, int)
      : lines_(g, (Lane() / 8 % 2 * g.pairs[0] + pair / 8 * 8 + Lane() % 8) * 128 +
                      (Lane() / 16 ^ Lane() % 8) * 16) {}

  ORTGDN_DEVICE void Open(uint32_t stage) { lines_.Open(stage); }
  ORTGDN_DEVICE Operands Read(int run) const {
    return {LoadBlock(__cvta_shared_to_generic(lines_.At(0, run))),
            LoadBlock(__cvta_shared_to_generic(lines_.At(0, run, 32)))};
  }

 private:
  StageLines<0> lines_;
};

// What the readers of codes share.
template <DType T, int kBits>
class CodeReader {
 public:
  ORTGDN_DEVICE CodeReader(const HopperGemm& g, int pair)
      : lines_(g, pair * 128 + pair % 8 * 16 + (kBits == 8 ? Lane() % 4 * 2 : 0)) {}

 protected:
  ORTGDN_DEVICE void LoadCodes(int run) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto two = [&](int i) {
        return SharedBits<2>(lines_.At(half, run, i / 2 * 16) + i % 2 * 8);
      };
      stored_[half] =
          kBits == 4 ? SharedPiece(lines_.At(half, run)) : uint4{two(0), two(1), two(2), two(3)};
    }
  }

  // Applies weights(half, word) to each word of the run, which has two of this lane's codes.
  template <typename Function>
  ORTGDN_DEVICE Operands Map(Function weights) const {
    const auto four = [&](int half) {
      const uint4& x = stored_[half];
      return uint4{weights(half, x.x), weights(half, x.y), weights(half, x.z), weights(half, x.w)};
    };
    return Operands::Of(four(0), four(1));
  }

  // Puts a word's two integers into the low bits of two 16-bit floats (see Codes). The second of
  // two 4-bit codes stays where it is in its byte, so it counts 16 times.
  ORTGDN_DEVICE uint32_t Integers(uint32_t word) const {
    constexpr uint32_t kBase = Codes<T, kBits>::kHalf ? Codes<T, kBits>::kBase : 0;
    return kBits == 8 ? Permute(word, kBase, 0x5150)
                      : MaskAndSet(Permute(word, 0, selector_), 0x00f0000f, kBase);
  }

  StageLines<kBits> lines_;

 private:
  const uint32_t selector_ = Held(Lane() % 4 * 0x1111);
  uint4 stored_[2];
};

// For SymmetricCodes in blocks of 32.
class SymmetricReader : public CodeReader<DType::kBFloat16, 4> {
 public:
  static constexpr float kSumScale = SymmetricCodes::kSumScale;

  ORTGDN_DEVICE SymmetricReader(const HopperGemm& g, const MatrixTask&, int pair, int, int)
      : CodeReader(g, pair) {}

  ORTGDN_DEVICE void Open(uint32_t stage) { lines_.Open(stage); }
  ORTGDN_DEVICE Operands Read(int run) {
    LoadCodes(run);
    for (int half = 0; run % 4 == 0 && half < 2; ++half) {
      asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];"
                   : "=r"(scales_[half][0]), "=r"(scales_[half][1])
                   : "r"(lines_.Piece(half) + 2 * run)
                   : "memory");
    }
    return Map([&](int half, uint32_t word) {
      const uint32_t scales = scales_[half][run / 2 % 2];
      return MultiplyAdd<DType::kBFloat16>(Integers(word),
                                           SymmetricCodes::Factors(Both(scales, run % 2)),
                                           Both(SymmetricCodes::Offsets(scales), run % 2));
    });
  }

 private:
  uint32_t scales_[2][2];
};

// For any codes. Lane i fetches the scales and zero points of runs 2 * (i % 4) and the next, and
// passes them to its neighbours in turn.
template <DType T, int kBits>
class BlockReader : public CodeReader<T, kBits> {
 public:
  using Code = Codes<T, kBits>;
  static constexpr float kSumScale = Code::kSumScale;

  ORTGDN_DEVICE BlockReader(const HopperGemm& g, const MatrixTask& task, int pair, int task_pair,
                            int first_step)
      : CodeReader<T, kBits>(g, pair), task_(task) {
    const auto skip = [&](const char* first, uint32_t stride, int step) -> uint32_t {
      return (reinterpret_cast<uintptr_t>(first) + task_pair * stride + first_step * step) % 16;
    };
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const MatrixTask::Half& h = task.halves[half];
      skips_ |= skip(h.scales, task.scale_stride, ScaleStep(task)) << 8 * half |
                skip(h.zero_points, task.zero_stride, ZeroStep(task)) << 8 * (2 + half);
    }
  }

  ORTGDN_DEVICE void Open(uint32_t stage) {
    this->lines_.Open(stage);
    const auto start = [&](int i) { return this->lines_.Piece(i) + Byte(skips_, i); };
    const uint32_t block = Lane() % 4 * 2 >> task_.shift, next = block + (task_.shift == 0);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto scale = [&](uint32_t i) { return SharedBits<2>(start(half) + 2 * i); };
      own_scales_[half] = Permute(scale(block), scale(next), 0x5410);
    }
    own_zeros_ = 0x01010101u << (kBits - 1);
    if (task_.halves[0].zero_points) {
      const auto zero = [&](int half, uint32_t i) {
        const uint32_t byte = SharedBits<1>(start(2 + half) + i * kBits / 8);
        return kBits == 8 ? byte : byte >> i % 2 * 4 & 15;
      };
      own_zeros_ = zero(0, block) | zero(0, next) << 8 | zero(1, block) << 16 | zero(1, next) << 24;
    }
    skips_ = (skips_ + ScaleStep(task_) * 0x0101 + ZeroStep(task_) * 0x01010000) & 0x0f0f0f0f;
  }

  ORTGDN_DEVICE Operands Read(int run) {
    this->LoadCodes(run);
    if (run % 2 == 0) {
      const auto pass = [&](uint32_t x) { return __shfl_sync(kWholeWarp, x, run / 2, 4); };
      scales_[0] = pass(own_scales_[0]), scales_[1] = pass(own_scales_[1]);
      zeros_ = pass(own_zeros_);
    }
    constexpr uint32_t kFactors = kBits == 4 && !Code::kHalf ? 0x7d007f00 : Code::kFactor;
    return this->Map([&](int half, uint32_t word) {
      const uint32_t offset = Code::Offset(Byte(zeros_, 2 * half + run % 2));
      return Multiply<T>(MultiplyAdd<T>(this->Integers(word), kFactors, offset),
                         Both(scales_[half], run % 2));
    });
  }

 private:
  static ORTGDN_DEVICE uint32_t Byte(uint32_t word, int i) {
    return __byte_perm(word, 0, 0x4440 + i);
  }

  const MatrixTask& task_;
  uint32_t skips_ = 0;  // a byte for each piece: where this step's part of it starts
  uint32_t own_scales_[2], own_zeros_, scales_[2], zeros_;
};

// FP8 has few scales, so the lanes read them from memory, a step ahead. Lane i has that of half
// i % 4 / 2, for the first or the second kFp8Tile columns of the step.
template <DType T>
class Fp8Reader : public CodeReader<T, 8> {
 public:
  using Code = Fp8Codes<T>;
  static constexpr float kSumScale = Code::kSumScale;

  ORTGDN_DEVICE Fp8Reader(const HopperGemm& g, const MatrixTask& task, int pair, int task_pair,
                          int first_step)
      : CodeReader<T, 8>(g, pair), left_(task.shift ? g.steps - first_step : 1) {
    const int half = Lane() % 4 / 2, last = Pairs(task) - 1;
    const int row = task.swiglu ? min(task_pair, last) : 2 * min(task_pair, last) + half;
    scales_ = reinterpret_cast<const float*>(task.halves[half].scales +
                                             int64_t{row / task.fp8_tile_rows} * task.scale_stride);
    if (task.shift) scales_ += 2 * first_step + Lane() % 2;
    next_ = *scales_;
  }

  ORTGDN_DEVICE void Open(uint32_t stage) {
    this->lines_.Open(stage);
    own_factor_ = Code::Factor(next_);
    if (--left_ > 0) next_ = *(scales_ += 2);
  }

  ORTGDN_DEVICE Operands Read(int run) {
    this->LoadCodes(run);
    for (int half = 0; run % 4 == 0 && half < 2; ++half)
      factors_[half] = __shfl_sync(kWholeWarp, own_factor_, 2 * half + run / 4, 4);
    return this->Map([&](int half, uint32_t word) {
      return Multiply<T>(Code::Pair(word, 0x9180), factors_[half]);
    });
  }

 private:
  const float* scales_;
  int left_;  // steps with scales of their own
  float next_;
  uint32_t own_factor_, factors_[2];
};

// Calls body(tag) with the reader that a task needs.
template <DType T, typename Body>
ORTGDN_DEVICE void SwitchReader(const MatrixTask& task, Body body) {
  if (task.bits == 0) return body(Tag<DenseReader>{});
  if (task.fp8_tile_rows) return body(Tag<Fp8Reader<T>>{});
  if constexpr (T == DType::kBFloat16) {
    if (task.bits == 4 && task.shift == 0 && !task.halves[0].zero_points)
      return body(Tag<SymmetricReader>{});
  }
  task.bits == 4 ? body(Tag<BlockReader<T, 4>>{}) : body(Tag<BlockReader<T, 8>>{});
}

}  // namespace ortgdn::cuda
