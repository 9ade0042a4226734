#include "cpu/head_states.h"

namespace ortgdn::cpu {

HeadStates::HeadStates(const DeltaParams& params, int64_t request, int first_head, bool one_chunk,
                       bool writes)
    : p_(params),
      present_(writes ? p_.present : nullptr),
      offset_(p_.heads.StateOffset(p_.batch[request].slot, first_head)),
      direct_(one_chunk && p_.past && p_.state_type == DType::kFloat32 && !p_.per_key_decay &&
              p_.heads.key_size % simd_.state_tile_width == 0 &&
              p_.heads.value_size % simd_.state_tile_width == 0),
      tiles_per_head_(CeilDiv(p_.heads.value_size, simd_.state_tile_width)),
      tiles_(one_chunk ? !direct_ : p_.heads.Group() * tiles_per_head_,
             int64_t{p_.heads.key_size} * simd_.state_tile_width) {}

void HeadStates::Advance(int member, const Chunk& chunk, const ChunkWeights& weights,
                         const float* key_decays, const TokenRows& rows, Lookahead& lookahead) {
  if (direct_) return AdvanceDirectly(member, chunk.probes, weights, rows, lookahead);
  const int width = simd_.state_tile_width, key_size = p_.heads.key_size;
  for (int i = 0; i < tiles_per_head_; ++i) {
    const int column = i * width, columns = std::min(width, p_.heads.value_size - column);
    float* tile = tiles_.Row(chunk.first && chunk.last ? 0 : member * tiles_per_head_ + i);
    if (chunk.first) LoadTile(member, column, columns, View(tile, width));
    for (int64_t key = 0; key_decays && key < key_size; ++key) {
      for (int j = 0; j < columns; ++j) tile[key * width + j] *= key_decays[key];
    }
    simd_.advance_key_major({tile, tile, width}, chunk.probes, weights, rows,
                            member * p_.heads.value_size + column, lookahead);
    if (chunk.last && present_) {
      const auto store = p_.state_key_major ? simd_.copy : simd_.transpose;
      store(View(tile, width), Columns(present_, member, column), key_size, columns);
    }
  }
}

void HeadStates::AdvanceDirectly(int member, const Probes& probes, const ChunkWeights& weights,
                                 const TokenRows& rows, Lookahead& lookahead) const {
  const auto from_column = [&](int column) {
    const Target past = Columns(p_.past, member, column);
    return State{static_cast<float*>(past.data),
                 static_cast<float*>(Columns(present_, member, column).data), past.stride};
  };
  if (!p_.state_key_major) {
    return simd_.advance_value_major(from_column(0), p_.heads.value_size, probes, weights, rows,
                                     member * p_.heads.value_size);
  }
  for (int column = 0; column < p_.heads.value_size; column += simd_.state_tile_width) {
    simd_.advance_key_major(from_column(column), probes, weights, rows,
                            member * p_.heads.value_size + column, lookahead);
  }
}

void HeadStates::Announce(Lookahead& lookahead) const {
  constexpr int kHeadStart = 16;  // fetches that the state is kept ahead of its use
  if (!p_.past || (direct_ && !p_.state_key_major)) return;
  lookahead.Add(Past(), 1, Size());
  for (int i = 0; i < kHeadStart; ++i) lookahead.Fetch();
}

void HeadStates::Carry() const {
  if (!present_ || present_ == p_.past) return;
  if (p_.past) {
    simd_.copy(Past(), Columns(present_, 0, 0), 1, Size());
  } else {
    Zero(Columns(present_, 0, 0), 1, Size());
  }
}

Target HeadStates::Columns(const void* states, int member, int first_column) const {
  const Target all{const_cast<void*>(states), p_.state_type,
                   p_.state_key_major ? p_.heads.value_size : p_.heads.key_size};
  const Target state = all.At(0, offset_ + p_.heads.StateOffset(0, member));
  return p_.state_key_major ? state.At(0, first_column) : state.At(first_column, 0);
}

void HeadStates::LoadTile(int member, int first_column, int columns, Target tile) const {
  const Source past = Columns(p_.past, member, first_column);
  if (!p_.past) {
    Zero(tile, 1, p_.heads.key_size * tile.stride);
  } else if (p_.state_key_major) {
    simd_.copy(past, tile, p_.heads.key_size, columns);
  } else {
    simd_.transpose(past, tile, columns, p_.heads.key_size);
  }
}

}  // namespace ortgdn::cpu
