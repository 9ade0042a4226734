// The n-gram block. Its products cost a thousand times more, so tasks are simple and coarse.
#include <vector>

#include "cpu/parallel.h"
#include "cpu/primitives.h"
#include "cpu/scratch.h"
#include "cpu/sum.h"
#include "host_table.h"

namespace ortgdn::cpu {
namespace {

constexpr int kTile = 32;  // tokens that are convolved at once

// Some channels of a history, from `channel` on.
struct HistoryPart {
  const History& h;
  int64_t channel, channels;

  Source Past(int64_t slot) const {
    return Source{h.past, h.type, h.channels}.At(slot * h.length, channel);
  }
  Target Present(int64_t slot) const {
    return Target{h.present, h.type, h.channels}.At(slot * h.length, channel);
  }
  Target Update(int64_t request) const {
    return Target{h.update, h.type, h.channels}.At(request * h.capacity, channel);
  }
  void ClearUpdate(int64_t request) const {
    if (h.update) Zero(Update(request), h.capacity, channels);
  }
  // `rows` are those of the request's tokens from `first` on.
  void Capture(int64_t request, Source rows, int first, int count) const {
    count = std::min(count, h.capacity - first);
    if (h.update && count > 0) Simd().copy(rows, Update(request).At(first, 0), count, channels);
  }
};

void DecodeRow(const NGramEmbeddingParams& p, int64_t row, float* scales, float* out) {
  const char* data = p.table.data + row * p.table.row_bytes;
  if (p.codebook) {
    for (int i = 0; i < p.table.row_bytes; ++i) {
      const float* values = p.codebook + int64_t{static_cast<uint8_t>(data[i])} * p.per_code;
      for (int j = 0; j < p.per_code; ++j) out[i * p.per_code + j] = values[j];
    }
  } else {
    Simd().copy({data, p.table_type, 0}, View(out, 0), 1, p.row_size);
  }
  if (!p.table.scales) return;
  const int blocks = p.row_size / p.block;
  Simd().copy({p.table.scales + row * p.table.scale_bytes, p.scale_type, 0}, View(scales, 0), 1,
              blocks);
  for (int block = 0; block < blocks; ++block, out += p.block) {
    for (int i = 0; i < p.block; ++i) out[i] *= scales[block];
  }
}

void RememberIds(const NGramEmbeddingParams& p, int64_t i) {
  const Request request = p.batch[i];
  const HistoryPart part{p.history, 0, 1};
  const int length = p.history.length;
  part.ClearUpdate(i);
  if (request.slot < 0) return;
  const auto* past = static_cast<const float*>(part.Past(request.slot).data);
  auto* present = static_cast<float*>(part.Present(request.slot).data);
  for (int t = 0; t < std::min(request.length, p.history.capacity); ++t) {
    const float id = p.Remembered(request.start + t);
    part.Capture(i, {&id, DType::kFloat32, 1}, t, 1);
  }
  for (int row = 0; row < length && !p.batch.Frozen(i); ++row) {
    const int from = row + request.length;
    present[row] = from < length ? past[from] : p.Remembered(request.start + from - length);
  }
}

void MixStream(const NGramMixerParams& p, int64_t i, int stream) {
  const Request request = p.batch[i];
  const int size = p.hidden, held = p.history.length, tile = std::min(kTile, request.length);
  const int64_t width = p.history.channels, channel = int64_t{stream} * size;
  const HistoryPart part{p.history, channel, size};
  const Target output = Target{p.output, p.type, width}.At(request.start, channel);
  const auto copy = Simd().copy;
  part.ClearUpdate(i);
  Zero(output.At(request.length, 0), request.rows - request.length, size);
  if (request.slot < 0) return;

  const Scratch rows(5, size), taps(p.taps + 1, size), window(held + tile, size);
  const Scratch sums(tile, size), local(tile, size);
  float *const k = rows.Row(0), *const v = rows.Row(1);
  float *const key_gain = rows.Row(2), *const query_gain = rows.Row(3), *const gain = rows.Row(4);
  const auto load = [&](const void* data, int64_t at, float* to) {
    copy(Source{data, p.type, 0}.At(0, at), View(to, 0), 1, size);
  };
  load(p.key_gain, channel, key_gain), load(p.query_gain, channel, query_gain);
  load(p.conv_gain, channel, gain);
  Simd().transpose(Source{p.conv_weight, p.type, p.taps}.At(channel, 0), taps.At(0), size, p.taps);
  const Filter filter{{taps.Row(0), taps.Stride()}, p.taps, p.dilation, true};
  copy(part.Past(request.slot), window.At(0), held, size);

  for (int first = 0; first < request.length; first += tile) {
    const int count = std::min(tile, request.length - first);
    for (int t = 0; t < count; ++t) {
      const int64_t token = request.start + first + t;
      float *const x = sums.Row(t), *const normed = window.Row(held + t);
      load(p.input, token * width + channel, x), load(p.key, token * width + channel, k);
      load(p.value, token * size, v);
      const auto squares = [&](const float* y) {
        return Sum(size, [y](int c) { return y[c] * y[c]; });
      };
      const float dot = Sum(size, [&](int c) { return k[c] * key_gain[c] * x[c] * query_gain[c]; });
      const auto factors = StreamFactors::Of(p, dot, squares(k), squares(x), squares(v));
      for (int c = 0; c < size; ++c) x[c] += factors.gate * v[c];
      for (int c = 0; c < size; ++c) normed[c] = factors.normed * v[c] * gain[c];
    }
    Simd().convolve(filter, window.At(0), local.At(0), count, size);
    for (int t = 0; t < count; ++t) {
      float *const x = sums.Row(t), *const y = local.Row(t);
      for (int c = 0; c < size; ++c) x[c] += y[c];
    }
    copy(sums.At(0), output.At(first, 0), count, size);
    part.Capture(i, window.At(held), first, count);
    std::memmove(window.Row(0), window.Row(count), held * window.Stride() * sizeof(float));
  }
  if (!p.batch.Frozen(i)) copy(window.At(0), part.Present(request.slot), held, size);
}

}  // namespace

void Run(const NGramEmbeddingParams& p, const Pool& pool) {
  const int64_t total = p.batch.tokens * p.heads;
  ParallelFor(pool, CeilDiv(total, kRowsAhead), [&](int64_t task) {
    const int64_t first = task * kRowsAhead, count = std::min(kRowsAhead, total - first);
    int64_t rows[kRowsAhead];
    for (int64_t i = 0; i < count; ++i) {
      const Place place(p.batch, (first + i) / p.heads);
      rows[i] = place.index < 0 ? -1 : p.Row(place, static_cast<int>((first + i) % p.heads));
    }
    std::vector<float> scales(p.row_size / p.block);
    ReadRows(p.table, rows, count, [&](int64_t i) {
      float* out = p.output + (first + i) * p.row_size;
      if (rows[i] < 0) {
        std::fill_n(out, p.row_size, 0.f);
      } else {
        DecodeRow(p, rows[i], scales.data(), out);
      }
    });
  });
  for (int64_t i = 0; i < p.batch.requests; ++i) RememberIds(p, i);
}

void Run(const NGramMixerParams& p, const Pool& pool) {
  ParallelFor(pool, p.batch.requests * p.streams, [&](int64_t task) {
    MixStream(p, task / p.streams, static_cast<int>(task % p.streams));
  });
}

void Run(const HistoryCommitParams& p, const Pool&) {
  const History& h = p.history;
  const HistoryPart part{h, 0, h.channels};
  const int64_t row_bytes = h.channels * SizeOf(h.type);
  for (int64_t i = 0; i < p.batch.requests; ++i) {
    const int64_t slot = p.batch[i].slot;
    if (slot < 0 || (!p.accepted[i] && h.past == h.present)) continue;
    const int added = std::min(p.accepted[i], h.length), kept = h.length - added;
    const Target present = part.Present(slot);
    std::memmove(present.data, part.Past(slot).At(added, 0).data, kept * row_bytes);
    if (!added) continue;
    std::memcpy(present.At(kept, 0).data, part.Update(i).At(p.accepted[i] - added, 0).data,
                added * row_bytes);
  }
}

}  // namespace ortgdn::cpu
