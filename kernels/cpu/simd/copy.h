// Copying and transposing matrices from one element type to another.
#pragma once

#include "cpu/simd/convert.h"

namespace ortgdn::cpu::ORTGDN_PATH {

inline void Copy(Source from, Target to, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row) {
    ForEachVector(columns, AllFloat(from, to), [=](int64_t column, auto lanes) {
      lanes.Store(to, row, column, lanes.Load(from, row, column));
    });
  }
}

template <typename FromLanes, typename ToLanes>
ORTGDN_INLINE void TransposeTile(Source from, Target to, int64_t rows, int64_t columns,
                                 FromLanes from_lanes, ToLanes to_lanes) {
  Vec tile[kLanes];
  ORTGDN_EACH(i, kLanes) tile[i] = i < rows ? from_lanes.Load(from, i, 0) : Vec{};
  TransposeSquare(tile);
  ORTGDN_EACH(i, kLanes) {
    if (i < columns) to_lanes.Store(to, i, 0, tile[i]);
  }
}

inline void TransposeTiles(Source from, Target to, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; row += kLanes) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      const Source source = from.At(row, column);
      const Target target = to.At(column, row);
      const int64_t height = Min<int64_t>(rows - row, kLanes);
      const int64_t width = Min<int64_t>(columns - column, kLanes);
      if (height < kLanes || width < kLanes) {
        TransposeTile(source, target, height, width, SomeLanes{width}, SomeLanes{height});
      } else if (AllFloat(from, to)) {
        TransposeTile(source, target, kLanes, kLanes, AllFloatLanes{}, AllFloatLanes{});
      } else {
        TransposeTile(source, target, kLanes, kLanes, AllLanes{}, AllLanes{});
      }
    }
  }
}

// Conv weights and states are dense and only a few elements wide, which would leave tiles mostly
// empty. With that width fixed, the compiler vectorises the plain loops of these two.
inline constexpr int kNarrowBlock = 128;

template <int kWidth>
void TransposeFromNarrow(Source from, Target to, int64_t rows) {
  float dense[kNarrowBlock * kWidth], split[kWidth][kNarrowBlock];
  for (int64_t row = 0; row < rows; row += kNarrowBlock) {
    const int64_t count = Min<int64_t>(rows - row, kNarrowBlock);
    Copy(from.At(row, 0), View(dense, 0), 1, count * kWidth);
    for (int64_t i = 0; i < count; ++i) {
      for (int j = 0; j < kWidth; ++j) split[j][i] = dense[i * kWidth + j];
    }
    Copy(View(split[0], kNarrowBlock), to.At(0, row), kWidth, count);
  }
}

template <int kWidth>
void TransposeToNarrow(Source from, Target to, int64_t columns) {
  float dense[kNarrowBlock * kWidth], split[kWidth][kNarrowBlock];
  for (int64_t column = 0; column < columns; column += kNarrowBlock) {
    const int64_t count = Min<int64_t>(columns - column, kNarrowBlock);
    Copy(from.At(0, column), View(split[0], kNarrowBlock), kWidth, count);
    for (int64_t i = 0; i < count; ++i) {
      for (int j = 0; j < kWidth; ++j) dense[i * kWidth + j] = split[j][i];
    }
    Copy(View(dense, 0), to.At(column, 0), 1, count * kWidth);
  }
}

template <int kNarrow = 4>
void Transpose(Source from, Target to, int64_t rows, int64_t columns) {
  if constexpr (kNarrow == 0) {
    TransposeTiles(from, to, rows, columns);
  } else if (columns == kNarrow && from.stride == kNarrow) {
    TransposeFromNarrow<kNarrow>(from, to, rows);
  } else if (rows == kNarrow && to.stride == kNarrow) {
    TransposeToNarrow<kNarrow>(from, to, columns);
  } else {
    Transpose<kNarrow - 1>(from, to, rows, columns);
  }
}

}  // namespace ortgdn::cpu::ORTGDN_PATH
