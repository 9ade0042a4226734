// GatedAttention: appending to the cache, then a running softmax over it, a chunk at a time.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <deque>
#include <vector>

#include "cpu/attention_heads.h"
#include "cpu/parallel.h"
#include "cpu/primitives.h"
#include "cpu/products.h"
#include "cpu/scratch.h"

namespace ortgdn::cpu {
namespace {

// How many queries, at most, share one read of the keys and values.
constexpr int kTileQueries = 96;
// A request's context is cut into segments until it makes this many tasks.
constexpr int kWantedTasks = 32, kShortestSegment = 128;

// Whether a token's selection leaves out any row up to its own.
bool IsSparse(const AttentionParams& p, const Context& context, int t) {
  const int position = context.past + t;
  return p.selection &&
         (position >= p.selection_width || p.Chosen(context.start + t)[position] < 0);
}

// Some tokens of a request, with the query heads of some key heads. A query is numbered by its key
// head, then its token, then its place in the group. A sparse token is alone in its tile, whose
// positions are then places in its selection.
class Tile {
 public:
  Tile(const AttentionParams& p, const Context& context, int first, int tokens, int first_head,
       int heads, int segments, bool wanted)
      : p_(p),
        context_(context),
        first_(first),
        tokens_(tokens),
        first_head_(first_head),
        heads_(heads),
        chosen_(IsSparse(p, context, first) ? p.Chosen(context.start + first) : nullptr),
        span_(RoundUp(std::max<int64_t>(CeilDiv(End() - Begin(), segments), 1), kAttentionChunk)),
        parts_(p.heads && wanted ? CeilDiv(End() - Begin(), span_) : 0),
        unfinished_(parts_.size()) {}

  int Segments() const { return parts_.size(); }

  void Append() const {
    for (int t = first_; t < first_ + tokens_; ++t) {
      const Rotation rotation(p_, context_, t);
      for (int head = first_head_; head < first_head_ + heads_; ++head) {
        const int position = context_.past + t;
        Simd().copy(
            rotation.Apply(HeadOf(p_, p_.key, context_.start + t, head), p_.key_gain).View(),
            Cached(p_, p_.keys, context_, position, head), 1, p_.size);
        Simd().copy(HeadOf(p_, p_.value, context_.start + t, head),
                    Cached(p_, p_.values, context_, position, head), 1, p_.size);
      }
    }
  }

  // Whichever segment ends last writes the output.
  void Attend(int segment) {
    const int count = heads_ * each_;
    const Queries queries(count, p_.size);
    for (int t = 0; t < tokens_; ++t) {
      const Rotation rotation(p_, context_, first_ + t);
      ForEachQuery(t, [&](int query, int head) {
        const Source raw = HeadOf(p_, p_.query, context_.start + first_ + t, head);
        queries.Set(query, rotation.Apply(raw, p_.query_gain).View());
      });
    }

    parts_[segment] = std::make_unique<Part>(count, p_.size);
    const Scratch scores(each_, kAttentionChunk);
    const Scratch gathered(chosen_ ? 1 : 0, kAttentionChunk * p_.size);
    const int end = std::min<int64_t>(End(), Begin() + (segment + int64_t{1}) * span_);
    for (int position = Begin() + segment * span_, length; position < end; position += length) {
      length = std::min(kAttentionChunk, end - position);
      if (!chosen_) length = std::min(length, p_.block_size - position % p_.block_size);
      for (int h = 0; h < heads_; ++h) {
        const Source keys = Chunk(p_.keys, h, position, length, gathered);
        queries.Multiply(h * each_, each_, keys, length, scores);
        const Source values = Chunk(p_.values, h, position, length, gathered);
        AddChunk(*parts_[segment], h, scores, values, position, length);
      }
    }
    if (--unfinished_ == 0) Finish();
  }

 private:
  // The running softmax of each query over one segment.
  struct Part {
    Part(int queries, int size) : weights(queries), sums(queries, size) {}

    std::vector<SoftmaxWeight> weights;
    Scratch sums;
  };

  int Position(int t) const { return context_.past + first_ + t; }
  int Begin() const { return p_.First(Position(0)); }
  int End() const {
    if (!chosen_) return p_.Last(context_, Position(tokens_ - 1)) + 1;
    const auto is_row = [](int32_t row) { return row >= 0; };
    return std::partition_point(chosen_, chosen_ + p_.selection_width, is_row) - chosen_;
  }

  // Keys or values, one after another: where the cache has them, or else gathered in `room`.
  Source Chunk(void* cache, int h, int position, int length, const Scratch& room) const {
    if (!chosen_) return Cached(p_, cache, context_, position, first_head_ + h);
    const Target to{room.Row(0), p_.cache_type, p_.size};
    for (int i = 0; i < length; ++i) {
      const Source row = Cached(p_, cache, context_, chosen_[position + i], first_head_ + h);
      std::memcpy(to.At(i, 0).data, row.data, p_.size * SizeOf(p_.cache_type));
    }
    return to;
  }

  template <typename Visit>
  void ForEachQuery(int t, Visit visit) const {
    for (int h = 0; h < heads_; ++h) {
      for (int g = 0; g < group_; ++g)
        visit(h * each_ + t * group_ + g, (first_head_ + h) * group_ + g);
    }
  }

  // Neighbouring tokens that see the same part of the chunk go together.
  void AddChunk(Part& part, int h, const Scratch& scores, Source values, int position,
                int length) const {
    const auto seen_by = [&](int t) {
      return std::pair(std::max(p_.First(Position(t)) - position, 0),
                       std::min(p_.Last(context_, Position(t)) + 1 - position, length));
    };
    for (int t = 0, next = 1; t < tokens_; t = next++) {
      while (next < tokens_ && seen_by(next) == seen_by(t)) ++next;
      const auto [begin, end] = seen_by(t);
      if (begin >= end) continue;
      const int query = h * each_ + t * group_, queries = (next - t) * group_;
      for (int row = t * group_; begin && row < next * group_; ++row) {
        std::copy(scores.Row(row) + begin, scores.Row(row) + end, scores.Row(row));
      }
      Simd().attend({scores.Row(t * group_), scores.Stride()}, p_.scale, values.At(begin, 0),
                    end - begin, p_.size,
                    {&part.weights[query], {part.sums.Row(query), part.sums.Stride()}, queries});
    }
  }

  void Finish() {
    for (int t = 0; t < tokens_; ++t) {
      const int64_t token = context_.start + first_ + t;
      ForEachQuery(t, [&](int query, int head) {
        float highest = SoftmaxWeight().highest, total = 0;
        for (const auto& part : parts_) highest = std::max(highest, part->weights[query].highest);
        Head sum{};
        for (const auto& part : parts_) {
          const float fade = std::exp(part->weights[query].highest - highest);
          total += fade * part->weights[query].total;
          SimdProducts().scale_and_add(fade, {part->sums.Row(query), 0}, sum.View(), sum.View(), 1,
                                       p_.size);
        }
        Simd().gate(sum.x, 1 / total, HeadOf(p_, p_.gate, token, head),
                    Target{p_.output, p_.type, p_.size}.At(token * p_.heads + head, 0), p_.size);
      });
    }
    for (auto& part : parts_) part.reset();
  }

  const AttentionParams& p_;
  const Context context_;
  const int first_, tokens_, first_head_, heads_;
  const int32_t* const chosen_;                             // or null
  const int group_ = p_.Group(), each_ = tokens_ * group_;  // queries of a key head
  const int span_;                                          // of a segment
  std::vector<std::unique_ptr<Part>> parts_;
  std::atomic<int> unfinished_;
};

// The division depends on this request alone. Few queries wait on memory, where a block's key heads
// follow one another, so their tile takes all heads.
void AddTiles(const AttentionParams& p, const Context& context, std::deque<Tile>& tiles) {
  const int group = std::max(p.Group(), 1), step = std::max(kTileQueries / group, 1);
  const int heads = context.length <= SimdProducts().most_streamed / group ? p.kv_heads : 1;
  const int64_t count = CeilDiv(context.length, step) * (p.kv_heads / heads);
  const int unwanted = context.length - p.Wanted(context).length;
  for (int first = 0, tokens; first < context.length; first += tokens) {
    const int most = IsSparse(p, context, first) ? 1 : std::min(step, context.length - first);
    tokens = 1;
    while (tokens < most && !IsSparse(p, context, first + tokens)) ++tokens;
    if (p.selection && *p.Chosen(context.start + first) < 0) {
      const int64_t width = int64_t{p.heads} * p.size;
      Zero(Target{p.output, p.type, width}.At(context.start + first, 0), 1, width);
    }
    const int64_t tasks =
        IsSparse(p, context, first) ? context.length * (p.kv_heads / heads) : count;
    const int segments = std::min(CeilDiv(kWantedTasks, tasks),
                                  CeilDiv(context.past + first + tokens, kShortestSegment));
    for (int head = 0; head < p.kv_heads; head += heads) {
      tiles.emplace_back(p, context, first, tokens, head, heads, segments,
                         first + tokens > unwanted);
    }
  }
}

}  // namespace

void Run(const AttentionParams& p, const Pool& pool) {
  if (p.fresh) {
    ParallelFor(pool, 2 * p.batch.requests * p.kv_heads, [&](int64_t i) {
      FillHead(p, i % 2 ? p.old_values : p.old_keys, i % 2 ? p.values : p.keys, i / 2);
    });
  }
  std::deque<Tile> tiles;
  for (int64_t i = 0; i < p.batch.requests; ++i) {
    const Context context = p[i];
    const int64_t width = int64_t{p.heads} * p.size;
    Zero(Target{p.output, p.type, width}.At(context.start + context.length, 0),
         p.batch[i].rows - context.length, width);
    AddTiles(p, context, tiles);
  }
  ParallelFor(pool, tiles.size(), [&](int64_t i) { tiles[i].Append(); });

  std::vector<std::pair<Tile*, int>> tasks;  // later tokens see more, so they start first
  for (auto tile = tiles.rbegin(); tile != tiles.rend(); ++tile) {
    for (int segment = 0; segment < tile->Segments(); ++segment)
      tasks.emplace_back(&*tile, segment);
  }
  ParallelFor(pool, tasks.size(), [&](int64_t i) { tasks[i].first->Attend(tasks[i].second); });
}

}  // namespace ortgdn::cpu
