// The layout of activations in each form, and putting them into it.
#pragma once

#include "cpu/products.h"
#include "cpu/simd/products/dot.h"
#include "cpu/simd/rowwise.h"

namespace ortgdn::cpu::ORTGDN_PATH {

// A piece of floats or of bfloat16 pairs.
inline constexpr int kPieceWords = 128;

// An integer piece is a group of blocks, one in each lane, so that a block's products add up
// within a lane and one multiplication scales kLanes blocks.
inline constexpr int kBlockSize = 32, kBlockWords = kBlockSize / 4;
inline constexpr int kGroupSize = kLanes * kBlockSize;

struct Group {
  Bits codes[kBlockWords];  // in the order that Codes gives the weights
  Ints start;               // takes the weights' usual zero point out of a ByteDot
  Vec scale;
  Vec sum;  // of the rounded values, for other zero points
};

ORTGDN_INLINE int Planes(Form form) { return form == Form::kInt24 ? 3 : 1; }

inline Piece PieceOf(Form form) {
  if (form == Form::kFloat) return {kPieceWords, 4 * kPieceWords};
  if (form == Form::kBFloat16) return {2 * kPieceWords, 4 * kPieceWords};
  return {kGroupSize, Planes(form) * static_cast<int>(sizeof(Group))};
}

// Rounds x, whose lanes are blocks, and leaves in it what the rounding lost.
template <int kBits>
ORTGDN_INLINE void RoundGroup(Vec (&x)[kBlockSize], Group& group) {
  constexpr float kRound = 0x1.8p23f;  // leaves the integer in the low bits
  Ints largest{};                      // compared as integers, a NaN wins
  for (const Vec v : x) largest = Max(largest, Ints(v) & 0x7fffffff);
  const Vec scale = Vec(largest) / 127, inverse = scale > 0 ? 1 / scale : Vec{};
  Vec sum{};
  for (int word = 0; word < kBlockWords; ++word) {
    Bits codes{};
    ORTGDN_EACH(byte, 4) {
      Vec& v = x[kBits == 4 ? word / 2 * 8 + 2 * byte + word % 2 : 4 * word + byte];
      const Vec shifted = v * inverse + kRound, code = shifted - kRound;
      codes |= (Bits(shifted) & 0xff) << 8 * byte;
      sum += code;
      v -= code * scale;
    }
    group.codes[word] = codes;
  }
  group.start = __builtin_convertvector(sum * -float{kDotZero<kBits>}, Ints);
  group.scale = scale;
  group.sum = sum * scale;
}

inline void StoreGroups(const float* values, const Operand& form, Group* planes) {
  Vec x[kBlockSize];
  for (int first = 0; first < kBlockSize; first += kLanes) {
    Vec square[kLanes];
    ORTGDN_EACH(i, kLanes) square[i] = Load(values + i * kBlockSize + first);
    TransposeSquare(square);
    ORTGDN_EACH(i, kLanes) x[first + i] = square[i];
  }
  for (int plane = 0; plane < Planes(form.form); ++plane) {
    form.bits == 4 ? RoundGroup<4>(x, planes[plane]) : RoundGroup<8>(x, planes[plane]);
  }
}

inline void Prepare(Source row, int columns, const InputNorm& norm, const Operand& to) {
  const Source gain{norm.gain, norm.gain_type, 0};
  const float factor =
      gain.data ? 1 / __builtin_sqrtf(SumOfSquares(row, columns) / columns + norm.epsilon) : 1;
  const int step = PieceOf(to.form).columns;
  char* piece = to.data;
  for (int first = 0; first < columns; first += step, piece += to.piece_stride) {
    alignas(kCacheLine) float staged[kGroupSize + 2 * kPieceWords];
    float* values = to.form == Form::kFloat ? reinterpret_cast<float*>(piece) : staged;
    const int count = Min(step, columns - first);
    if (count < step) __builtin_memset(values, 0, step * sizeof(float));
    ForEachVector(count, AllFloat(row, gain), [=](int64_t i, auto lanes) {
      const Vec v = lanes.Load(row, 0, first + i);
      lanes.Store(View(values, 0), 0, i,
                  gain.data ? v * factor * lanes.Load(gain, 0, first + i) : v);
    });
    if (to.form == Form::kBFloat16) {
      for (int i = 0; i < step; i += kLanes) StoreAs(DType::kBFloat16, piece, i, Load(values + i));
    } else if (to.form != Form::kFloat) {
      StoreGroups(values, to, reinterpret_cast<Group*>(piece));
    }
  }
}

}  // namespace ortgdn::cpu::ORTGDN_PATH
