// Products with many tokens. A panel is one piece of a few rows of weights, transposed so that each
// lane has a row. It is packed into the first cache, and all tokens pass over it.
#pragma once

#include "cpu/simd/products/stream.h"

namespace ortgdn::cpu::ORTGDN_PATH {

inline constexpr int kPanelVectors = 2, kPanelRows = kPanelVectors * kLanes;
static_assert(kRowTile % kPanelRows == 0);

// Calls take(i, v) with word i of up to kLanes rows in v, given a vector from each by load(row).
template <typename LoadRow, typename Take>
ORTGDN_INLINE void Transposed(int rows, LoadRow load, Take take) {
  Vec square[kLanes];
  ORTGDN_EACH(i, kLanes) square[i] = load(Min(i, rows - 1));
  TransposeSquare(square);
  ORTGDN_EACH(i, kLanes) take(i, square[i]);
}

template <int kBits>
struct CodePanel {
  static constexpr int kColumns = kGroupSize, kTokenBytes = sizeof(Group);
  static constexpr int kTokens = kRegisters == 32 ? 6 : 4;

  Bits codes[kLanes * kBlockWords][kPanelVectors];
  Vec scales[kLanes][kPanelVectors], offsets[kLanes][kPanelVectors];
  int blocks;
  bool has_offsets;

  void Pack(const WeightMatrix w, int column, int v) {
    blocks = Min(kLanes, (w.columns - column) / kBlockSize);
    has_offsets = w.zero_points;
    const char* first = static_cast<const char*>(w.data) + column / 8 * kBits;
    const int64_t stride = w.row_step * w.DataBytes();
    for (int word = 0; word < blocks * kBits; word += kLanes) {
      Transposed(
          w.rows, [&](int row) { return Load(first + row * stride + 4 * word); },
          [&](int i, Vec words) {
            ORTGDN_EACH(j, 8 / kBits)
            codes[(word + i) * (8 / kBits) + j][v] = Codes<kBits>(words, j);
          });
    }
    const BlockReader reader(w);
    Transposed(
        w.rows, [&](int row) { return reader.Scales(w.Scales(row), column); },
        [&](int i, Vec s) { scales[i][v] = s; });
    if (!has_offsets) return;
    Transposed(
        w.rows, [&](int row) { return reader.Offsets<kBits>(w.ZeroPoints(row), column); },
        [&](int i, Vec o) { offsets[i][v] = o * scales[i][v]; });
  }

  template <int kCount>
  ORTGDN_INLINE void Add(const char* x, Vec (&totals)[kCount][kPanelVectors]) const {
    const Group* groups = reinterpret_cast<const Group*>(x);
    for (int b = 0; b < blocks; ++b) {
      constexpr int kShare = (kCount * kTokenBytes / kCacheLine + kLanes - 1) / kLanes;
      ORTGDN_EACH(i, kShare) Prefetch<1>(groups + kCount, (b * kShare + i) * kCacheLine);
      ByteDot<kBits> dots[kCount][kPanelVectors];
      ORTGDN_EACH(t, kCount) {
        ORTGDN_EACH(v, kPanelVectors) dots[t][v].Begin(Ints{} + groups[t].start[b]);
      }
      ORTGDN_EACH(word, kBlockWords) {
        Bits weights[kPanelVectors];
        ORTGDN_EACH(v, kPanelVectors)
        weights[v] = Bits(LoadOnce(&codes[b * kBlockWords + word][v]));
        ORTGDN_EACH(t, kCount) {
          const Bits values = Bits{} + groups[t].codes[word][b];
          ORTGDN_EACH(v, kPanelVectors) dots[t][v].Add(weights[v], values);
        }
      }
      ORTGDN_EACH(t, kCount) {
        ORTGDN_EACH(v, kPanelVectors) {
          totals[t][v] += ToFloats(dots[t][v].End(Ints{} + groups[t].start[b])) *
                          (scales[b][v] * groups[t].scale[b]);
        }
      }
    }
    for (int b = 0; has_offsets && b < blocks; ++b) {
      ORTGDN_EACH(t, kCount) {
        ORTGDN_EACH(v, kPanelVectors) totals[t][v] += offsets[b][v] * groups[t].sum[b];
      }
    }
  }
};

// Of floats or, with kPairs, of bfloat16 pairs.
template <bool kPairs>
struct WordPanel {
  static constexpr int kColumns = kPieceWords * (kPairs ? 2 : 1), kTokenBytes = 4 * kPieceWords;
  static constexpr int kTokens = kRegisters == 32 ? 12 : 6;

  Vec words[kPieceWords][kPanelVectors];
  int count;

  void Pack(const WeightMatrix& w, int column, int v) {
    const int columns = Min(kColumns, w.columns - column);
    count = kPairs ? (columns + 1) / 2 : columns;
    if (!kPairs && w.IsFp8()) return WidenFp8(w, column, v);
    if (!kPairs && w.bits)
      return w.bits == 4 ? Dequantize<4>(w, column, v) : Dequantize<8>(w, column, v);
    const Source stored = Source{w.data, w.type, int64_t{w.row_step} * w.columns}.At(0, column);
    for (int word = 0; word < count; word += kLanes) {
      const int first = kPairs ? 2 * word : word, left = columns - first;
      const auto pack = [&](auto load) {
        Transposed(w.rows, load, [&](int i, Vec value) { words[word + i][v] = value; });
      };
      if (kPairs && left >= 2 * kLanes) {
        pack([&](int row) { return Load(stored.At(row, first).data); });
      } else if (kPairs) {
        pack([&](int row) {
          Vec pairs{};
          __builtin_memcpy(&pairs, stored.At(row, first).data, 2 * left);
          return pairs;
        });
      } else if (left >= kLanes) {
        pack([&](int row) { return AllLanes{}.Load(stored, row, first); });
      } else {
        pack([&](int row) { return SomeLanes{left}.Load(stored, row, first); });
      }
    }
  }

  void WidenFp8(const WeightMatrix w, int column, int v) {
    Vec scales;
    for (int i = 0; i < kLanes; ++i) scales[i] = w.Fp8Scale(Min(i, w.rows - 1), column);
    scales *= kFp8Factor;
    const char* stored = static_cast<const char*>(w.data) + column;
    const int64_t stride = w.row_step * w.DataBytes();
    for (int first = 0; first < count; first += kLanes) {
      Transposed(
          w.rows, [&](int row) { return LoadFp8(stored + row * stride + first, count - first); },
          [&](int i, Vec codes) { words[first + i][v] = codes * scales; });
    }
  }

  template <int kBits>
  void Dequantize(const WeightMatrix w, int column, int v) {
    constexpr int kCodes = 32 / kBits;  // in a word
    const BlockReader reader(w);
    Vec scales[kLanes], zero_points[kLanes];
    Transposed(
        w.rows, [&](int row) { return reader.Scales(w.Scales(row), column); },
        [&](int i, Vec s) { scales[i] = s, zero_points[i] = Splat(1 << (kBits - 1)); });
    if (w.zero_points) {
      Transposed(
          w.rows, [&](int row) { return reader.Offsets<kBits>(w.ZeroPoints(row), column); },
          [&](int i, Vec offsets) { zero_points[i] -= offsets; });
    }
    const char* stored = static_cast<const char*>(w.data) + column / 8 * kBits;
    const int64_t stride = w.row_step * w.DataBytes();
    for (int first = 0; first < count; first += kLanes * kCodes, stored += sizeof(Vec)) {
      Bits packed[kLanes];
      Transposed(
          w.rows, [&](int row) { return Load(stored + row * stride); },
          [&](int i, Vec word) { packed[i] = Bits(word); });
      for (int i = 0; i < kLanes; ++i) {
        const int at = first + i * kCodes, block = at / kBlockSize;
        ORTGDN_EACH(j, kCodes) {
          const Vec codes = ToFloats(Ints(packed[i] >> j * kBits & ((1 << kBits) - 1)));
          words[at + j][v] = (codes - zero_points[block]) * scales[block];
        }
      }
    }
  }

  template <int kCount>
  ORTGDN_INLINE void Add(const char* x, Vec (&totals)[kCount][kPanelVectors]) const {
    for (int i = 0; i < count; ++i) {
      Prefetch<1>(x, kCount * (kTokenBytes + 4 * i));
      Vec weights[kPanelVectors];
      ORTGDN_EACH(v, kPanelVectors) weights[v] = LoadOnce(&words[i][v]);
      ORTGDN_EACH(t, kCount) {
        const Vec value = Splat(Load<float>(x + t * kTokenBytes + 4 * i));
        ORTGDN_EACH(v, kPanelVectors) {
          if constexpr (kPairs) {
#ifdef __AVX512BF16__  // clang checks the operands even of a branch that is discarded
            asm("vdpbf16ps %2, %1, %0" : "+v"(totals[t][v]) : "v"(weights[v]), "v"(value));
#endif
          } else {
            totals[t][v] += weights[v] * value;
          }
        }
      }
    }
  }
};

// Asks for the next panel's weights a few rows at a time, while this one is in use.
class NextPanel {
 public:
  ORTGDN_INLINE NextPanel(const WeightMatrix& w, int row, int column, int columns, int turns)
      : w_(w),
        row_(int64_t{row} * w.row_step),
        data_at_(column * w.DataBytes() / w.columns),
        scales_at_(column * w.ScaleBytes() / w.columns),
        bytes_(columns * w.DataBytes() / w.columns),
        scale_bytes_(w.ScaleBytes()),
        step_((kPanelRows + turns - 1) / turns) {}

  ORTGDN_INLINE void Fetch() {
    for (int i = 0; i < step_ && left_; ++i, --left_, row_ += w_.row_step) {
      const int64_t start = row_ * w_.DataBytes() + data_at_;
      for (int at = 0; at <= bytes_; at += kCacheLine) Prefetch<2>(w_.data, start + at);
      if (w_.IsInteger()) Prefetch<2>(w_.scales, row_ * scale_bytes_ + scales_at_);
    }
  }

 private:
  const WeightMatrix& w_;
  int64_t row_;
  const int64_t data_at_, scales_at_, bytes_, scale_bytes_;
  const int step_;
  int left_ = kPanelRows;
};

// Passes the tokens over a panel in tiles of kCount, and then the rest in smaller ones.
template <typename Panel, int kCount = Panel::kTokens>
void PassTokens(const Panel& panel, const char* x, int tokens, bool first, FloatRows<float> y,
                NextPanel& next) {
  for (; tokens >= kCount; tokens -= kCount, x += kCount * Panel::kTokenBytes, y.data = y[kCount]) {
    next.Fetch();
    Vec totals[kCount][kPanelVectors];
    ORTGDN_EACH(t, kCount) ORTGDN_EACH(v, kPanelVectors) totals[t][v] = Vec{};
    panel.Add(x, totals);
    ORTGDN_EACH(t, kCount) {
      ORTGDN_EACH(v, kPanelVectors) {
        float* sums = y[t] + v * kLanes;
        Store(sums, first ? totals[t][v] : totals[t][v] + Load(sums));
      }
    }
  }
  if constexpr (kCount > 1) {
    constexpr int kSmaller = kCount > 8 ? 8 : kCount > 4 ? 4 : kCount / 2;
    if (tokens) PassTokens<Panel, kSmaller>(panel, x, tokens, first, y, next);
  }
}

template <typename Panel>
void MultiplyByPanels(const WeightMatrix& w, const Operand& x, FloatRows<float> y) {
  Panel panel;
  for (int row = 0; row < w.rows; row += kPanelRows) {
    const char* piece = x.data;
    for (int column = 0; column < w.columns; column += Panel::kColumns, piece += x.piece_stride) {
      for (int v = 0; v < kPanelVectors; ++v) {
        const int first = Min(row + v * kLanes, w.rows - 1);  // spare lanes repeat the last row
        panel.Pack(w.Slice(first, Min(kLanes, w.rows - first)), column, v);
      }
      const bool last = column + Panel::kColumns >= w.columns;
      NextPanel next(w, last ? row + kPanelRows : row, last ? 0 : column + Panel::kColumns,
                     Panel::kColumns, Max(x.tokens / Panel::kTokens, 1));
      PassTokens(panel, piece, x.tokens, column == 0, {y.data + row, y.stride}, next);
    }
  }
}

}  // namespace ortgdn::cpu::ORTGDN_PATH
