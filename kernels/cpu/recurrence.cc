#include "cpu/recurrence.h"

namespace ortgdn::cpu {
namespace {

constexpr int kChunksInSlice = 16;

}  // namespace

Recurrence::Recurrence(const DeltaParams& params, int64_t index)
    : p_(params),
      request_index_(index / p_.heads.key_heads),
      request_(p_.batch[request_index_]),
      key_head_(index % p_.heads.key_heads),
      first_head_(key_head_ * p_.heads.Group()),
      group_width_(p_.heads.Group() * p_.heads.value_size),
      // A per-key decay does not factor out of the Gram matrices.
      chunk_(std::min(request_.length, p_.per_key_decay ? 1 : kChunk)),
      capsule_(p_.heads, p_.capture.capacity, p_.per_key_decay),
      captured_(p_.update ? p_.capture.Count(request_index_, request_.length) : 0),
      panels_per_head_(DivideUp(p_.heads.value_size, simd_.panel_width)),
      gates_(p_, first_head_, chunk_),
      probes_(2 * RoundUp(chunk_, 2), p_.heads.key_size),
      deltas_(1, chunk_ * simd_.panel_width),
      values_(chunk_, group_width_ + simd_.panel_width),
      outputs_(chunk_, group_width_ + simd_.panel_width),
      state_(request_.length > chunk_ ? p_.heads.Group() * panels_per_head_ : 1,
             int64_t{p_.heads.key_size} * simd_.panel_width) {}

bool Recurrence::RunSlice() {
  for (int i = 0; i < kChunksInSlice; ++i) {
    RunChunk(std::min(chunk_, request_.length - position_));
    if (position_ == request_.length) return false;
  }
  return true;
}

void Recurrence::Expect(Source matrix, int rows, int64_t columns) {
  for (int row = 0; row < rows; ++row) {
    const char* bytes = static_cast<const char*>(matrix.At(row, 0).data);
    for (int64_t i = 0; i < columns * SizeOf(matrix.type); i += Lookahead::kPieceBytes) {
      expected_.push_back(bytes + i);
    }
  }
}

void Recurrence::RunChunk(int tokens) {
  const Probes probes{probes_.Row(0), probes_.Stride(), tokens, p_.heads.key_size};
  Gram gram;
  if (tokens) {
    const Target keys = View(probes_.Row(0), 2 * probes.stride);
    Produce(position_, tokens, keys.At(0, probes.stride), keys, values_.At(0));
    if (p_.normalize) simd_.normalize(probes, p_.qk_epsilon, p_.qk_min_norm);
    simd_.gram(probes, gram);
    gates_.Read(request_.start + position_, tokens);

    const int decay_width = gates_.DecayWidth();
    Capture(gates_.Decays().At(0), tokens, decay_width, int64_t{key_head_} * decay_width,
            capsule_.decay_width);
    Capture(keys, tokens, probes.size, capsule_.keys + key_head_ * probes.size,
            p_.heads.KeyWidth());
  } else if (request_.slot < 0 || !p_.present || p_.present == p_.past) {
    return;
  }

  const int next = position_ + tokens;
  expected_.clear();
  if (next < request_.length) Announce(next, std::min(chunk_, request_.length - next));
  Lookahead lookahead{expected_.data(), expected_.data() + expected_.size()};
  for (int member = 0; member < p_.heads.Group(); ++member) {
    AdvanceHead(member, probes, gram, lookahead);
  }
  if (tokens) Consume(position_, tokens, outputs_.At(0));
  position_ = next;
}

void Recurrence::AdvanceHead(int member, const Probes& probes, const Gram& gram,
                             Lookahead& lookahead) {
  const int head = first_head_ + member, size = p_.heads.value_size, width = simd_.panel_width;
  const bool first = position_ == 0, last = position_ + probes.tokens == request_.length;
  const ChunkWeights weights = gates_.Weights(member, probes.tokens, gram);
  for (int i = 0; i < panels_per_head_; ++i) {
    const int column = i * width, columns = std::min(width, size - column);
    float* panel = state_.Row(first && last ? 0 : member * panels_per_head_ + i);
    if (first) LoadPanel(head, column, columns, View(panel, width));
    if (probes.tokens) {
      if (p_.per_key_decay) {
        const float* decays = gates_.Decays().Row(0) + member * probes.size;
        for (int64_t key = 0; key < probes.size; ++key) {
          for (int j = 0; j < columns; ++j) panel[key * width + j] *= decays[key];
        }
      }
      const int at = member * size + column;
      simd_.advance(panel, probes, weights,
                    {values_.Row(0) + at, outputs_.Row(0) + at, values_.Stride(), deltas_.Row(0)},
                    lookahead);
      Capture(View(deltas_.Row(0), width), probes.tokens, columns,
              capsule_.deltas + head * size + column, p_.heads.ValueWidth());
    }
    if (last && p_.present) StorePanel(head, column, columns, View(panel, width));
  }
}

Target Recurrence::StatePanel(const void* states, int head, int first_column) const {
  const Target all{const_cast<void*>(states), p_.state_type,
                   p_.state_key_major ? p_.heads.value_size : p_.heads.key_size};
  const Target state = all.At(0, p_.heads.StateOffset(request_.slot, head));
  return p_.state_key_major ? state.At(0, first_column) : state.At(first_column, 0);
}

void Recurrence::LoadPanel(int head, int first_column, int columns, Target panel) const {
  const Source past = StatePanel(p_.past, head, first_column);
  if (!p_.past) {
    Zero(panel, 1, p_.heads.key_size * panel.stride);
  } else if (p_.state_key_major) {
    simd_.copy(past, panel, p_.heads.key_size, columns);
  } else {
    simd_.transpose(past, panel, columns, p_.heads.key_size);
  }
}

void Recurrence::StorePanel(int head, int first_column, int columns, Source panel) const {
  const auto write = p_.state_key_major ? simd_.copy : simd_.transpose;
  write(panel, StatePanel(p_.present, head, first_column), p_.heads.key_size, columns);
}

void Recurrence::Capture(Source rows, int tokens, int64_t columns, int64_t offset,
                         int64_t entry_width) const {
  if (position_ >= captured_) return;
  const Target section = View(p_.update + request_index_ * capsule_.size + offset, entry_width);
  simd_.copy(rows, section.At(position_, 0), std::min(tokens, captured_ - position_), columns);
}

}  // namespace ortgdn::cpu
