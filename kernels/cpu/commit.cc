// StateCommit.
#include "cpu/parallel.h"
#include "cpu/replay.h"
#include "cpu/scratch.h"
#include "params/delta.h"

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
  const Updates updates{count,
                        {capsule + head, layout.decay_width},
                        p.state_key_major ? keys : deltas,
                        p.state_key_major ? deltas : keys};
  Replay(updates, past, present, rows, columns);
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
