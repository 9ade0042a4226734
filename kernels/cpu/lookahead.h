// Memory that is needed soon. Loops that are busy with arithmetic fetch it a little at a time.
#pragma once

#include "cpu/matrix.h"

namespace ortgdn::cpu {

class Lookahead {
 public:
  ORTGDN_ANYWHERE void Clear() { current_ = count_ = 0; }

  ORTGDN_ANYWHERE void Add(Source matrix, int64_t rows, int64_t columns) {
    if (count_ == kMostRegions || rows == 0) return;
    const int64_t size = SizeOf(matrix.type);
    regions_[count_++] = {static_cast<const char*>(matrix.data), matrix.stride * size, rows,
                          columns * size, 0};
  }

  // Starts the next kilobyte on its way to the second cache.
  ORTGDN_ANYWHERE void Fetch() {
    for (int piece = 0; piece < 2 && current_ < count_; ++piece) {
      Region& r = regions_[current_];
      for (int i = 0; i < kPieceBytes; i += kCacheLine) {
        __builtin_prefetch(r.row + r.fetched + i, 0, 2);
      }
      r.fetched += kPieceBytes;
      if (r.fetched < r.row_bytes) continue;
      r.fetched = 0;
      if (--r.rows) {
        r.row += r.stride;
      } else {
        ++current_;
      }
    }
  }

 private:
  static constexpr int kMostRegions = 5, kPieceBytes = 512;

  struct Region {
    const char* row;
    int64_t stride, rows, row_bytes, fetched;
  };

  Region regions_[kMostRegions];
  int current_ = 0, count_ = 0;
};

}  // namespace ortgdn::cpu
