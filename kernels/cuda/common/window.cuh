// Cutting a batch into chunks of 64 tokens without reading its offsets on the host.
#pragma once

#include "cuda/common/threads.cuh"

namespace ortgdn::cuda {

inline constexpr int kChunk = 64;

// The size of the equal parts, none over `most`, that make `total`.
inline int EvenPart(int64_t total, int64_t most) { return CeilDiv(total, CeilDiv(total, most)); }

// A request's chunks within a window.
struct Span {
  int first, count;
  int cell;  // of the first
};

// Whose chunk a cell holds. The chunk may lie outside the request.
struct Cell {
  int request;
  Request r;
  int chunk;
};

// The chunks that one launch covers. Each has a cell, counted from 0; some cells stay empty.
//
// In a uniform batch it is the chunks [first, first + chunks) of `requests` requests. In a ragged
// one, the chunks of request i are numbered on from offsets[i] / 64 + i, which needs no prefix sum
// and leaves each request at least one number, and the window is the numbers [first, first +
// chunks).
struct Window {
  int first_request, requests;  // if ragged, 0 and the most requests that it can touch
  int first, chunks;

  static Window Whole(const Batch& batch) {
    const int64_t chunks = batch.offsets ? batch.tokens / kChunk + batch.requests
                                         : CeilDiv(batch.uniform_rows, kChunk);
    return {0, static_cast<int>(batch.requests), 0, static_cast<int>(chunks)};
  }

  int64_t Cells(const Batch& batch) const {
    return batch.offsets ? chunks : int64_t{requests} * chunks;
  }

  ORTGDN_DEVICE int RequestOf(const Batch& batch, int cell) const {
    if (!batch.offsets) return first_request + cell / chunks;
    int low = 0, high = static_cast<int>(batch.requests) - 1;
    while (low < high) {
      const int middle = high - (high - low) / 2;
      if (batch.offsets[middle] / kChunk + int64_t{middle} <= first + cell) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }

  ORTGDN_DEVICE int ChunkOf(const Batch& batch, int cell, int request, const Request& r) const {
    if (!batch.offsets) return first + cell - (request - first_request) * chunks;
    return first + cell - static_cast<int>(r.start / kChunk) - request;
  }

  ORTGDN_DEVICE Cell At(const Batch& batch, int cell) const {
    const int request = RequestOf(batch, cell);
    const Request r = batch[request];
    return {request, r, ChunkOf(batch, cell, request, r)};
  }

  ORTGDN_DEVICE Span SpanOf(const Batch& batch, int request, const Request& r) const {
    const int at_cell_zero = ChunkOf(batch, 0, request, r);
    const int opening = batch.offsets ? at_cell_zero : first;
    const int begin = max(opening, 0);
    const int end = min(opening + chunks, (r.length + kChunk - 1) / kChunk);
    return {begin, end - begin, begin - at_cell_zero};
  }
};

}  // namespace ortgdn::cuda
