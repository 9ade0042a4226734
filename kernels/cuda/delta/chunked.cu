// Runs the chunked prefill window by window. That bounds the scratch, and lets each window's first
// kernel run on the multiprocessors that the previous scan leaves idle.
#include <algorithm>
#include <vector>

#include "cuda/common/launch.cuh"
#include "cuda/delta/chunked.cuh"

namespace ortgdn::cuda {
namespace {

// There are two buffers. Each window costs about ten microseconds, more than a smaller one would
// save by staying in L2.
constexpr int64_t kBufferBytes = 58 << 20;

std::vector<Window> Cut(const Batch& batch, int cells, int lanes) {
  const Window whole = Window::Whole(batch);
  // Every request has a cell, however short. That is no reason to cut what fits both buffers.
  if (batch.offsets && batch.tokens / kChunk <= cells && whole.chunks <= 2 * cells) return {whole};
  int requests = whole.requests, chunks = EvenPart(whole.chunks, cells);
  if (!batch.offsets) {
    requests = EvenPart(whole.requests, std::max(std::min(lanes, cells), cells / whole.chunks));
    chunks = EvenPart(whole.chunks, cells / requests);
  }
  std::vector<Window> windows;
  for (int request = 0; request < whole.requests; request += requests) {
    for (int first = 0; first < whole.chunks; first += chunks) {
      Window window{request, std::min(requests, whole.requests - request), first,
                    std::min(chunks, whole.chunks - first)};
      if (batch.offsets) window.requests = std::min(window.requests, window.chunks);
      windows.push_back(window);
    }
  }
  return windows;
}

}  // namespace

bool FitsChunked(const Recurrence& p) {
  const DeltaParams& d = p.delta;
  if (d.type == DType::kFloat32) return false;
  if (p.mixer) {
    return Aligned(p.conv.input, d.type, 4) && Aligned(p.conv.weight, 8) &&
           Aligned(p.norm.gate, d.type, 8) && Aligned(p.norm.weight, 16) &&
           Aligned(p.norm.output, 16);
  }
  return Aligned(d.query, d.type, 8) && Aligned(d.key, d.type, 8) && Aligned(d.value, d.type, 8) &&
         Aligned(d.output, 16);
}

void RunChunked(const Recurrence& p, const Share& share, bool follows_short, const Queue& queue) {
  const DeltaParams& d = p.delta;
  if (queue.wgmma && !p.mixer) {  // needs no scratch
    return PrepareAndScanSm90(p, {Window::Whole(d.batch), share, true}, queue);
  }
  const int64_t record_bytes = queue.wgmma ? 0 : d.heads.value_heads * sizeof(Record);
  const int64_t cell_bytes =
      record_bytes + (p.mixer ? kChunk * p.conv.channels * SizeOf(d.type) : 0);
  // Requests scanned side by side. Records built at the same time take half of the GPU.
  const int scanning = queue.multiprocessors / (queue.wgmma || queue.overlap ? 2 : 1);
  const int lanes = std::max(scanning / d.heads.value_heads, 1);
  const int64_t state_bytes = d.heads.StateOffset(1, 0) * sizeof(float);
  const std::vector<Window> windows =
      Cut(d.batch, std::max<int64_t>((kBufferBytes - lanes * state_bytes) / cell_bytes, 1), lanes);

  const Window& largest = windows[0];
  const int64_t cells = largest.Cells(d.batch);
  const bool carries = largest.chunks < Window::Whole(d.batch).chunks;
  const int carried = !carries ? 0 : d.batch.offsets ? 1 : largest.requests;
  const int64_t buffer_bytes = cells * cell_bytes + carried * state_bytes;
  char* const scratch = static_cast<char*>(
      queue.scratch.Allocate(std::min<size_t>(windows.size(), 2) * buffer_bytes));
  const auto buffer = [&](size_t i) { return scratch + i % 2 * buffer_bytes; };
  const auto carry = [&](size_t i) {
    return reinterpret_cast<float*>(buffer(i) + cells * cell_bytes);
  };

  // Scans of so few heads leave the conv more multiprocessors than it needs.
  const int together = d.batch.offsets ? 1 : largest.requests;
  const bool leisure = queue.wgmma && SplitsHeadsSm90(together * d.heads.value_heads);

  for (size_t i = 0; i < windows.size(); ++i) {
    const Pass pass{windows[i],
                    share,
                    i == 0 && !(p.mixer && follows_short),
                    reinterpret_cast<Record*>(buffer(i)),
                    buffer(i) + cells * record_bytes,
                    carry(i + 1),
                    carry(i)};
    if (p.mixer) Activate(p, pass, i > 0 && leisure, queue);
    if (queue.wgmma) {
      PrepareAndScanSm90(p, pass, queue);
    } else {
      PrepareSm80(p, pass, queue);
      ScanSm80(p, pass, queue);
    }
  }
}

}  // namespace ortgdn::cuda
