// StateCommit.
#include "cpu/parallel.h"
#include "cpu/primitives.h"
#include "cpu/scratch.h"

namespace ortgdn::cpu {
namespace {

template <typename Element>
void CommitConv(const CommitParams& p, const CommitLayer& layer, int64_t request, int64_t slot) {
  const int64_t count = p.accepted[request], length = p.conv_length, channels = p.channels;
  const Element* past = static_cast<const Element*>(layer.past_conv) + slot * channels * length;
  Element* present = static_cast<Element*>(layer.conv) + slot * channels * length;
  const Element* update =
      static_cast<const Element*>(layer.conv_update) + request * p.capacity * channels;
  for (int64_t c = 0; c < channels; ++c, past += length, present += length) {
    for (int64_t i = count; i < count + length; ++i) {
      present[i - count] = i < length ? past[i] : update[(i - length) * channels + c];
    }
  }
}

// S = decay * S + sum_t remaining[t] * u[t] k[t]^T. Whichever of u and k runs along the state's
// rows supplies the terms of the rank update, and the other its factors.
void CommitHead(const CommitParams& p, const CommitLayer& layer, int64_t request, int64_t slot,
                int head) {
  const Heads& heads = p.heads;
  const int rows = p.state_key_major ? heads.key_size : heads.value_size;
  const int columns = p.state_key_major ? heads.value_size : heads.key_size;
  const int64_t offset = heads.StateOffset(slot, head);
  const Source past = Source{layer.past_recurrent, p.state_type, columns}.At(0, offset);
  const Target present = Target{layer.recurrent, p.state_type, columns}.At(0, offset);
  const int count = p.accepted[request];
  if (count == 0) {
    if (present.data != past.data) {
      std::memcpy(present.data, past.data, rows * columns * SizeOf(p.state_type));
    }
    return;
  }

  const CapsuleLayout layout(heads, p.capacity, false);
  const float* capsule = layer.capsule + request * layout.size;
  const Source keys{capsule + layout.keys + head / heads.Group() * heads.key_size, DType::kFloat32,
                    heads.KeyWidth()};
  const Source deltas{capsule + layout.deltas + head * heads.value_size, DType::kFloat32,
                      heads.ValueWidth()};
  const Primitives& simd = Simd();
  const Scratch factors(count, rows);
  simd.copy(p.state_key_major ? keys : deltas, factors.At(0), count, rows);
  float decay = 1;
  for (int t = count - 1; t >= 0; --t) {
    for (int row = 0; row < rows; ++row) factors.Row(t)[row] *= decay;
    decay *= capsule[t * layout.decay_width + head];
  }

  const int width = simd.state_tile_width;
  const Scratch tile(1, int64_t{rows} * width), terms(1, count * width);
  Lookahead nothing;
  for (int column = 0; column < columns; column += width) {
    const int used = std::min(width, columns - column);
    simd.copy((p.state_key_major ? deltas : keys).At(0, column), View(terms.Row(0), width), count,
              used);
    simd.copy(past.At(0, column), View(tile.Row(0), width), rows, used);
    simd.rank_update({tile.Row(0), tile.Row(0), width}, rows, decay,
                     {factors.Row(0), factors.Stride()}, {terms.Row(0), width}, count, nothing);
    simd.copy(View(tile.Row(0), width), present.At(0, column), rows, used);
  }
}

}  // namespace

void Run(const CommitParams& p, const Pool& pool) {
  const int64_t parts = p.heads.value_heads + 1;  // the conv state is the last
  ParallelFor(pool, p.layer_count * p.batch.requests * parts, [&](int64_t i) {
    const CommitLayer& layer = p.layers[i / parts / p.batch.requests];
    const int64_t request = i / parts % p.batch.requests, slot = p.batch[request].slot;
    if (slot < 0) return;
    if (i % parts < p.heads.value_heads) {
      CommitHead(p, layer, request, slot, i % parts);
    } else if (p.conv_type == DType::kFloat32) {
      CommitConv<uint32_t>(p, layer, request, slot);
    } else {
      CommitConv<uint16_t>(p, layer, request, slot);
    }
  });
}

}  // namespace ortgdn::cpu
