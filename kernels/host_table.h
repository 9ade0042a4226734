// Reading rows of a table that is mapped from a file, for the CPU and the CUDA kernels.
#pragma once

#include "params/ngram.h"
#include "platform.h"

namespace ortgdn {

// So many rows are asked for before the first of them is read.
inline constexpr int64_t kRowsAhead = 256;

// Starts the disk on all these rows at once. Page faults would fetch them one after another, each
// with many neighbours that no token needs. A row of -1 is passed over.
inline void FetchAhead(const HostTable& table, const int64_t* rows, int64_t count) {
  const auto fetch = [](const char* data, int bytes) {
    platform::StartReading(data, bytes);
    __builtin_prefetch(data);
  };
  for (int64_t i = 0; i < count; ++i) {
    if (rows[i] < 0) continue;
    fetch(table.data + rows[i] * table.row_bytes, table.row_bytes);
    if (table.scales) fetch(table.scales + rows[i] * table.scale_bytes, table.scale_bytes);
  }
}

}  // namespace ortgdn
