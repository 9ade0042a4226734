// Products with few tokens, which use each weight as it arrives from memory.
#pragma once

#include "cpu/simd/products/weights.h"

namespace ortgdn::cpu::ORTGDN_PATH {

inline constexpr int kStreamTokens = 4;  // that share one pass over the weights

// Weights are asked for this many bytes early, and only into the second cache: the first can await
// too few lines at once to keep the memory busy.
inline constexpr int kStreamAhead = 8192;

// Kernels that read several rows side by side still fetch in the order of memory, which is much
// faster. Where tokens take several passes over some rows, each pass fetches its share of the next.
struct Fetcher {
  const void* base;
  int64_t offset;
  int step;  // for each line that is read

  template <int kLines>
  ORTGDN_INLINE void Fetch() {
    ORTGDN_EACH(i, kLines) Prefetch<2>(base, offset), offset += step;
  }
};

// Lane i is the sum of the lanes of rows[i].
template <int kCount = kLanes>
ORTGDN_INLINE Vec SumEach(const Vec* rows) {
  if constexpr (kCount == 1) {
    return rows[0];
  } else {
    return Fold<kCount / 2>(SumEach<kCount / 2>(rows), SumEach<kCount / 2>(rows + kCount / 2));
  }
}

template <int kCount>
ORTGDN_INLINE void SumRows(Vec (&rows)[kCount][kLanes], int filled, Vec* sums) {
  for (int t = 0; t < kCount; ++t) {
    for (int row = filled; row < kLanes; ++row) rows[t][row] = Vec{};
    sums[t] = SumEach(rows[t]);
  }
}

// AVX2 shuffles cheaply only within each half of a vector.
inline constexpr int kSegment = kLanes == 8 ? 4 : kLanes;

template <int kOdd, int kLane>
inline constexpr int kUnzippedFrom = kLane / kSegment * kSegment + 2 * kLane % kSegment + kOdd +
                                     (kLane % kSegment < kSegment / 2 ? 0 : kLanes);

// In each segment, the even or odd lanes of a's and then those of b's.
template <int kOdd, int... kLane>
ORTGDN_INLINE Vec Unzip(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
  return Shuffle<kUnzippedFrom<kOdd, kLane>...>(a, b);
}

// Loads kLanes blocks of kWords words each, so that words[j] has word j of every block.
template <int kWords>
ORTGDN_INLINE void LoadBlocks(const char* from, Vec (&words)[kWords]) {
  ORTGDN_EACH(i, kWords) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    const float* low = reinterpret_cast<const float*>(from) + i * kSegment;
    words[i] = _mm256_loadu2_m128(low + kWords * kSegment, low);
#else
    words[i] = LoadOnce(from + i * sizeof(Vec));
#endif
  }
  ORTGDN_EACH(stage, kWords == 4 ? 2 : 3) {
    constexpr std::make_integer_sequence<int, kLanes> lanes;
    Vec next[kWords];
    ORTGDN_EACH(i, kWords / 2) {
      next[i] = Unzip<0>(words[2 * i], words[2 * i + 1], lanes);
      next[kWords / 2 + i] = Unzip<1>(words[2 * i], words[2 * i + 1], lanes);
    }
    ORTGDN_EACH(i, kWords) words[i] = next[i];
  }
}

// Takes up to kLanes rows through kCount planes of x from `first` on: sums[i] is plane first + i's.
// kPlain weights have whole groups, a scale for each 32, and no zero points.
template <int kBits, int kCount, bool kPlain>
void StreamCodes(const WeightMatrix w, const Operand& x, int first, Fetcher fetcher, Vec* sums) {
  constexpr int kRows = kBits == 4 && kRegisters == 32 ? 2 : 1;  // that share each load of x
  constexpr int kGroupBytes = kGroupSize * kBits / 8;
  const BlockReader reader(w);
  const int64_t piece_stride = x.piece_stride;
  const int scale_shift = __builtin_ctz(w.block_size / SizeOf(w.type));
  Vec rows[kCount][kLanes];
  for (int row = 0; row < w.rows; row += kRows) {
    const char* stored[kRows];
    const void* row_scales[kRows];
    const uint8_t* zero_points[kRows];
    Vec totals[kRows][kCount];
    ORTGDN_EACH(r, kRows) {
      stored[r] = static_cast<const char*>(w.Data(Min(row + r, w.rows - 1)));
      row_scales[r] = w.Scales(Min(row + r, w.rows - 1));
      zero_points[r] = kPlain ? nullptr : w.ZeroPoints(Min(row + r, w.rows - 1));
      ORTGDN_EACH(t, kCount) totals[r][t] = Vec{};
    }
    if (zero_points[0]) Prefetch<2>(zero_points[0], kStreamAhead / 16);
    const char* piece = x.data + first * sizeof(Group);
    for (int64_t column = 0, at = 0; column < w.columns;
         column += kGroupSize, at += kGroupBytes, piece += piece_stride) {
      const Group* groups = reinterpret_cast<const Group*>(piece);
      fetcher.Fetch<kRows * kGroupBytes / kCacheLine>();
      Prefetch<2>(row_scales[0], kRows * (column >> scale_shift) + kStreamAhead / 4);

      Vec words[kRows][kBits];
      ByteDot<kBits> dots[kRows][kCount];
      ORTGDN_EACH(r, kRows) {
        LoadBlocks(stored[r] + at, words[r]);
        ORTGDN_EACH(t, kCount) dots[r][t].Begin(groups[t].start);
      }
      ORTGDN_EACH(word, kBlockWords) {
        Bits codes[kRows];
        ORTGDN_EACH(r, kRows) codes[r] = Codes<kBits>(words[r][word * kBits / 8], word % 2);
        ORTGDN_EACH(t, kCount) {
          const Bits values = Bits(LoadOnce(&groups[t].codes[word]));
          ORTGDN_EACH(r, kRows) dots[r][t].Add(codes[r], values);
        }
      }
      ORTGDN_EACH(r, kRows) {
        const Vec scales = kPlain ? LoadAs(w.type, row_scales[r], column / kBlockSize)
                                  : reader.Scales(row_scales[r], column);
        ORTGDN_EACH(t, kCount) {
          totals[r][t] += ToFloats(dots[r][t].End(groups[t].start)) * (scales * groups[t].scale);
        }
        if (!zero_points[r]) continue;
        const Vec offsets = reader.Offsets<kBits>(zero_points[r], column);
        ORTGDN_EACH(t, kCount) totals[r][t] += offsets * scales * groups[t].sum;
      }
    }
    ORTGDN_EACH(r, kRows) ORTGDN_EACH(t, kCount) rows[t][row + r] = totals[r][t];
  }
  SumRows(rows, w.rows, sums);
}

// The same for dense weights and tokens of floats.
template <DType kType, int kCount>
void StreamDense(const WeightMatrix w, const Operand& x, int first, Fetcher fetcher, Vec* sums) {
  constexpr int kRows = kRegisters == 32 || kCount <= 2 ? 4 : 2;
  constexpr int kSize = kType == DType::kFloat32 ? 4 : 2, kLine = kCacheLine / kSize;
  Vec rows[kCount][kLanes];
  for (int row = 0; row < w.rows; row += kRows) {
    Source stored[kRows];
    ORTGDN_EACH(r, kRows) stored[r] = {w.Data(Min(row + r, w.rows - 1)), kType, 0};
    Vec totals[kRows][kCount] = {};
    const auto add = [&](int column, const float* values, auto lanes)
                         __attribute__((always_inline)) {
                           Vec weights[kRows];
                           ORTGDN_EACH(r, kRows) weights[r] = lanes.Load(stored[r], 0, column);
                           ORTGDN_EACH(t, kCount) {
                             const Vec v = LoadOnce(values + t * kPieceWords);
                             ORTGDN_EACH(r, kRows) totals[r][t] += weights[r] * v;
                           }
                         };
    const auto values = [&](unsigned column) {
      return reinterpret_cast<const float*>(x.data + column / kPieceWords * x.piece_stride) +
             first * kPieceWords + column % kPieceWords;
    };
    int column = 0;
    for (; column + kLine <= w.columns; column += kLine) {
      fetcher.Fetch<kRows>();
      const float* line = values(column);
      ORTGDN_EACH(i, kLine / kLanes) add(column + i * kLanes, line + i * kLanes, AllLanes{});
    }
    for (; column < w.columns; column += kLanes) {
      add(column, values(column), SomeLanes{Min(kLanes, w.columns - column)});
    }
    ORTGDN_EACH(r, kRows) ORTGDN_EACH(t, kCount) rows[t][row + r] = totals[r][t];
  }
  SumRows(rows, w.rows, sums);
}

// The same for FP8 weights. A piece of the tokens meets one scale of each row.
template <int kCount>
void StreamFp8(const WeightMatrix w, const Operand& x, int first, Fetcher fetcher, Vec* sums) {
  static_assert(kPieceWords == kFp8Tile);
  constexpr int kRows = kRegisters == 32 || kCount == 1 ? (kCount <= 2 ? 4 : 2) : 1;
  const int scale_step = w.fp8 == Fp8Scales::kTile;
  Vec rows[kCount][kLanes];
  for (int row = 0; row < w.rows; row += kRows) {
    const char* stored[kRows];
    const float* scales[kRows];
    ORTGDN_EACH(r, kRows) {
      stored[r] = static_cast<const char*>(w.Data(Min(row + r, w.rows - 1)));
      scales[r] = w.TileScales(Min(row + r, w.rows - 1));
    }
    Vec totals[kRows][kCount] = {};
    for (int column = 0, piece = 0; column < w.columns; column += kPieceWords, ++piece) {
      const float* values =
          reinterpret_cast<const float*>(x.data + piece * x.piece_stride) + first * kPieceWords;
      Vec parts[kRows][kCount] = {};
      const auto add = [&](int i, int left) __attribute__((always_inline)) {
        Vec weights[kRows];
        ORTGDN_EACH(r, kRows) weights[r] = LoadFp8(stored[r] + column + i, left);
        ORTGDN_EACH(t, kCount) {
          const Vec v = LoadOnce(values + t * kPieceWords + i);
          ORTGDN_EACH(r, kRows) parts[r][t] += weights[r] * v;
        }
      };
      fetcher.Fetch<kRows * kPieceWords / kCacheLine>();
      const int count = Min(kPieceWords, w.columns - column), whole = count / kLanes * kLanes;
      for (int i = 0; i < whole; i += kLanes) add(i, kLanes);
      if (whole < count) add(whole, count - whole);
      ORTGDN_EACH(r, kRows) {
        ORTGDN_EACH(t, kCount) totals[r][t] += parts[r][t] * scales[r][piece * scale_step];
      }
    }
    ORTGDN_EACH(r, kRows) ORTGDN_EACH(t, kCount) rows[t][row + r] = totals[r][t] * kFp8Factor;
  }
  SumRows(rows, w.rows, sums);
}

using StreamKernel = void (*)(WeightMatrix, const Operand&, int, Fetcher, Vec*);

template <int kCount = kStreamTokens>
StreamKernel ChooseStreamKernel(const WeightMatrix& w, int count) {
  if constexpr (kCount > 1) {
    if (count < kCount) return ChooseStreamKernel<kCount - 1>(w, count);
  }
  if (w.IsFp8()) return StreamFp8<kCount>;
  if (w.bits == 0) {
    return w.type == DType::kFloat32   ? StreamDense<DType::kFloat32, kCount>
           : w.type == DType::kFloat16 ? StreamDense<DType::kFloat16, kCount>
                                       : StreamDense<DType::kBFloat16, kCount>;
  }
  if (w.block_size == kBlockSize && w.columns % kGroupSize == 0 && !w.zero_points) {
    return w.bits == 4 ? StreamCodes<4, kCount, true> : StreamCodes<8, kCount, true>;
  }
  return w.bits == 4 ? StreamCodes<4, kCount, false> : StreamCodes<8, kCount, false>;
}

inline void MultiplyStreaming(const WeightMatrix& w, const Operand& x, FloatRows<float> y) {
  const int planes = Planes(x.form), step = kStreamTokens / planes;
  const int passes = (x.tokens + step - 1) / step, line_share = (kCacheLine + passes - 1) / passes;
  const int64_t tile_bytes = kLanes * w.DataBytes();
  // The dense and FP8 kernels start four rows at once.
  const bool integers = w.IsInteger();
  const int64_t lead = passes > 1 ? Max<int64_t>(kStreamAhead, tile_bytes)
                                  : kStreamAhead + (integers ? 0 : 2 * w.DataBytes());
  for (int row = 0; row < w.rows; row += kLanes) {
    const WeightMatrix part = w.Slice(row, Min(kLanes, w.rows - row));
    Fetcher fetcher{part.data, lead, line_share};
    for (int token = 0; token < x.tokens; token += step, fetcher.offset += tile_bytes / passes) {
      const int count = Min(step, x.tokens - token);
      Vec sums[kStreamTokens];
      ChooseStreamKernel(w, count * planes)(part, x, token * planes, fetcher, sums);
      if (planes == 3) sums[0] += sums[1] + sums[2];
      for (int t = 0; t < count; ++t) Store(y[token + t] + row, sums[t]);
    }
  }
}

}  // namespace ortgdn::cpu::ORTGDN_PATH
