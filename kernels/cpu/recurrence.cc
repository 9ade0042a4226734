#include "cpu/recurrence.h"

namespace ortgdn::cpu {
namespace {

// A pause lets the state fall out of cache, so slices are as long as an even load allows.
constexpr int kMostSlices = 12, kShortestSlice = 8 * kChunk;

}  // namespace

Recurrence::Recurrence(const DeltaParams& params, int64_t index, const StateLog* log)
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
      log_(log),
      logs_(log && request_.length <= kMaxCapture),
      gates_(p_, first_head_, chunk_),
      states_(p_, request_index_, first_head_, request_.length == chunk_,
              !logs_ && !p_.batch.Frozen(request_index_)),
      probes_(2 * RoundUp(chunk_, 4), p_.heads.key_size),
      values_(chunk_, group_width_ + simd_.state_tile_width),
      outputs_(chunk_, values_.Stride()),
      deltas_(captured_ || logs_ ? chunk_ : 0, values_.Stride()) {
  if (request_.length > 0) states_.Announce(lookahead_);
}

bool Recurrence::RunSlice() {
  if (request_.length == 0 && request_.slot >= 0) states_.Carry();
  const int slice = std::max<int>(kShortestSlice, CeilDiv(request_.length, kMostSlices));
  for (const int start = position_; position_ < request_.length && position_ - start < slice;) {
    RunChunk(std::min(chunk_, request_.length - position_));
  }
  return position_ < request_.length;
}

void Recurrence::RunChunk(int tokens) {
  const Probes probes{probes_.Row(0), probes_.Stride(), tokens, p_.heads.key_size};
  const Target keys = View(probes.rows, 2 * probes.stride);
  Buffers buffers{keys.At(0, probes.stride), keys, values_.At(0), outputs_.At(0)};
  gates_.Read(request_.start + position_, tokens);
  Produce(position_, tokens, buffers);
  if (p_.normalize) simd_.normalize(probes, p_.qk_epsilon, p_.qk_min_norm);
  Gram gram;
  simd_.gram(probes, gram);

  const int next = position_ + tokens;
  if (next < request_.length) {
    lookahead_.Clear();
    Announce(next, std::min(chunk_, request_.length - next));
  }
  const bool capturing = position_ < captured_;
  const TokenRows rows{{static_cast<float*>(buffers.values.data), buffers.values.stride},
                       {static_cast<float*>(buffers.outputs.data), buffers.outputs.stride},
                       {capturing || logs_ ? deltas_.Row(0) : nullptr, deltas_.Stride()}};
  for (int member = 0; member < p_.heads.Group(); ++member) {
    const ChunkWeights& weights = gates_.Weights(member, tokens, gram);
    if (logs_) {
      LogChunk(member, probes, weights, rows);
      continue;
    }
    if (log_ && position_ == 0) LogOf(member).FoldIfDue();
    states_.Advance(member, {probes, position_ == 0, next == request_.length}, weights,
                    p_.per_key_decay ? gates_.Decays() + member * probes.size : nullptr, rows,
                    lookahead_);
  }
  Consume(position_, tokens, buffers.outputs);

  if (capturing) {
    Capture(View(gates_.Decays(), gates_.DecayWidth()), tokens, 0, gates_.DecayWidth());
    Capture(keys, tokens, capsule_.keys, probes.size);
    Capture(deltas_.At(0), tokens, capsule_.deltas, group_width_);
  }
  position_ = next;
}

// The state itself is only read: the entries add their share to what it recalls.
void Recurrence::LogChunk(int member, const Probes& probes, const ChunkWeights& weights,
                          const TokenRows& rows) {
  static_assert(kMaxCapture <= kChunk);
  const int64_t column = int64_t{member} * p_.heads.value_size;
  HeadLog log = LogOf(member);
  log.FoldIfDue();
  ChunkWeights decayed = weights;
  for (int t = 0; t < probes.tokens; ++t) {
    decayed.carried[t] *= log.Decay();
    log.Recall(probes.rows + 2 * t * probes.stride, -weights.carried[t], values_.Row(t) + column);
  }
  states_.Advance(member, {probes, true, true}, decayed, nullptr, rows, lookahead_);
  for (int t = 0; t < probes.tokens; ++t) {
    const float* key = probes.rows + 2 * t * probes.stride;
    log.Recall(key + probes.stride, weights.scale * weights.carried[t], rows.outputs[t] + column);
    log.Write(t, gates_.Decays()[t * gates_.DecayWidth() + member], key, rows.deltas[t] + column);
  }
}

void Recurrence::Capture(Source rows, int tokens, int64_t section, int64_t columns) const {
  const Target entries =
      View(p_.update + request_index_ * capsule_.size + section, p_.heads.key_heads * columns);
  simd_.copy(rows, entries.At(position_, key_head_ * columns),
             std::min(tokens, captured_ - position_), columns);
}

void RunRecurrences(const DeltaParams& p, const Pool& pool, const StartJob& start) {
  const int64_t count = p.batch.requests * p.heads.key_heads;
  if (p.batch.MostRows() > kShortestSlice) return RunInTurns(pool, count, start);
  // The pool gives each thread neighbouring jobs, and mostly those whose states it has cached.
  ParallelFor(pool, count, [&](int64_t index) { start(index)->RunSlice(); });
}

}  // namespace ortgdn::cpu
