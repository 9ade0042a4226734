// BlockIndexer: appending raw keys, pooling the blocks that they complete, scoring and choosing.
#include "cpu/indexer.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "cpu/parallel.h"
#include "cpu/primitives.h"
#include "cpu/scratch.h"

namespace ortgdn::cpu {
namespace {

// The tokens that share one read of the pooled keys, and the blocks of one product.
constexpr int kTileTokens = 16, kChunkBlocks = 64;
// With fewer tiles than this, each is scored by several tasks, of so many blocks.
constexpr int kWantedTasks = 16, kSegmentBlocks = 8 * kChunkBlocks;

// Some tokens, or some blocks, of a request.
struct Span {
  Context context;
  int begin, end;
};

void Cut(const Context& context, int begin, int end, int step, std::vector<Span>& spans) {
  for (; begin < end; begin += step) spans.push_back({context, begin, std::min(begin + step, end)});
}

Target PooledKey(const IndexerParams& p, const Context& context, int block) {
  return Target{p.Pooled(), p.type, 0}.At(0, p.PooledRow(context, block));
}

void Append(const IndexerParams& p, const Span& tokens) {
  const Context& c = tokens.context;
  for (int t = tokens.begin; t < tokens.end; ++t) {
    const int position = c.past + t;
    Simd().copy(HeadOf(p, p.key, c.start + t, 0), Cached(p, p.keys, c, position, p.kRaw), 1,
                p.size);
    if (!p.last_rows && position % p.ratio == 0) {
      Rotation(p, c, t).Store(Cached(p, p.keys, c, position, p.kPooled));
    }
  }
}

void PoolBlocks(const IndexerParams& p, const Span& blocks) {
  const Context& c = blocks.context;
  for (int block = blocks.begin; block < blocks.end; ++block) {
    const int first = block * p.ratio;
    Head mean =
        MeanOf(p.ratio, p.size, [&](int i) { return Cached(p, p.keys, c, first + i, p.kRaw); });
    const Rotation rotation = p.last_rows ? Rotation(p, c, first - c.past)
                                          : Rotation(p, Cached(p, p.keys, c, first, p.kPooled));
    Simd().copy(rotation.Apply(mean.View(), p.key_gain).View(), PooledKey(p, c, block), 1, p.size);
  }
}

// Tokens that have more blocks than they may take. Only the tiles at work hold scores.
class Tile {
 public:
  Tile(const IndexerParams& p, const Span& tokens)
      : p_(p),
        context_(tokens.context),
        first_(tokens.begin),
        tokens_(tokens.end - tokens.begin),
        blocks_(p.Whole(context_.past + tokens.end - 1)),
        queries_(tokens_ * p.heads, p.size),
        scores_(tokens_, blocks_) {
    for (int t = 0; t < tokens_; ++t) {
      const Rotation rotation(p, context_, first_ + t);
      for (int h = 0; h < p.heads; ++h) {
        Head query =
            rotation.Apply(HeadOf(p, p.query, context_.start + first_ + t, h), p.query_gain);
        Head room;
        const Target rounded{room.x, p.type, 0};
        Simd().copy(query.View(), rounded, 1, p.size);
        queries_.Set(t * p.heads + h, rounded);
      }
    }
  }

  int Segments() const { return CeilDiv(blocks_, kSegmentBlocks); }

  void Score(int segment) const {
    const Scratch gathered(1, kChunkBlocks * p_.size), products(tokens_ * p_.heads, kChunkBlocks);
    const int end = std::min(blocks_, (segment + 1) * kSegmentBlocks);
    for (int first = segment * kSegmentBlocks; first < end; first += kChunkBlocks) {
      const int count = std::min(kChunkBlocks, end - first);
      const Target keys = View(gathered.Row(0), p_.size);
      for (int i = 0; i < count; ++i) {
        Simd().copy(PooledKey(p_, context_, first + i), keys.At(i, 0), 1, p_.size);
      }
      queries_.Multiply(0, tokens_ * p_.heads, keys, count, products);
      for (int query = 0; query < tokens_ * p_.heads; ++query) {
        AddRelu(products.Row(query), scores_.Row(query / p_.heads) + first, count);
      }
    }
  }

  void Choose() const {
    std::vector<float> ranked;
    for (int t = 0; t < tokens_; ++t) {
      const int whole = p_.Whole(context_.past + first_ + t);
      const float* scores = scores_.Row(t);
      ranked.assign(scores, scores + whole);
      const auto last = ranked.begin() + p_.most - 1;
      std::nth_element(ranked.begin(), last, ranked.end(), std::greater<>());
      int ties = std::count(ranked.begin(), last + 1, *last);
      int32_t* to = p_.Selection(context_.start + first_ + t);
      for (int block = 0; block < whole; ++block) {
        if (scores[block] > *last || (scores[block] == *last && ties-- > 0)) {
          std::iota(to, to + p_.ratio, block * p_.ratio);
          to += p_.ratio;
        }
      }
    }
  }

 private:
  const IndexerParams& p_;
  const Context context_;
  const int first_, tokens_, blocks_;
  const Queries queries_;
  const Scratch scores_;
};

void FillUnranked(const IndexerParams& p, const Span& tokens) {
  for (int t = tokens.begin; t < tokens.end; ++t) {
    const int position = tokens.context.past + t;
    int32_t* to = p.Selection(tokens.context.start + t);
    const int first = p.Whole(position) > p.most ? p.most * p.ratio : 0;
    for (int slot = first; slot < p.Capacity(); ++slot) to[slot] = p.Unranked(position, slot);
  }
}

void Rank(const IndexerParams& p, const std::vector<Span>& tiles, const Pool& pool) {
  if (tiles.size() >= kWantedTasks) {
    return ParallelFor(pool, tiles.size(), [&](int64_t i) {
      const Tile tile(p, tiles[tiles.size() - 1 - i]);  // later tokens see more
      for (int segment = 0; segment < tile.Segments(); ++segment) tile.Score(segment);
      tile.Choose();
    });
  }
  std::vector<std::unique_ptr<Tile>> few(tiles.size());
  ParallelFor(pool, few.size(), [&](int64_t i) { few[i] = std::make_unique<Tile>(p, tiles[i]); });
  std::vector<std::pair<const Tile*, int>> tasks;
  for (const auto& tile : few) {
    for (int segment = 0; segment < tile->Segments(); ++segment) {
      tasks.emplace_back(tile.get(), segment);
    }
  }
  ParallelFor(pool, tasks.size(), [&](int64_t i) { tasks[i].first->Score(tasks[i].second); });
  ParallelFor(pool, few.size(), [&](int64_t i) { few[i]->Choose(); });
}

}  // namespace

void Run(const IndexerParams& params, const Pool& pool) {
  IndexerParams p = params;
  if (p.fresh) {
    ParallelFor(pool, p.batch.requests, [&](int64_t i) { FillHead(p, p.old_keys, p.keys, i); });
  }
  const Scratch pooled(p.last_rows ? 1 : 0, p.batch.requests * p.MostBlocks() * p.size);
  p.pooled = pooled.Row(0);

  std::vector<Span> tokens, blocks, tiles;
  for (int64_t i = 0; i < p.batch.requests; ++i) {
    const Context c = p[i];
    std::fill(p.Selection(c.start + c.length), p.Selection(c.start + p.batch[i].rows), -1);
    Cut(c, 0, c.length, kTileTokens, tokens);
    Cut(c, p.last_rows ? 0 : c.past / p.ratio, (c.past + c.length) / p.ratio, kChunkBlocks, blocks);
    Cut(c, std::max(p.Capacity() - c.past, 0), c.length, kTileTokens, tiles);
  }
  ParallelFor(pool, tokens.size(), [&](int64_t i) {
    Append(p, tokens[i]);
    FillUnranked(p, tokens[i]);
  });
  ParallelFor(pool, blocks.size(), [&](int64_t i) { PoolBlocks(p, blocks[i]); });
  Rank(p, tiles, pool);
}

}  // namespace ortgdn::cpu
