#include "params/indexer.h"

#include "ort/attention.h"

namespace ortgdn {

void Compute(const schema::BlockIndexer& op, const Call& call) {
  const Tensor x = call.Input(op.kProjection), past = call.Input(op.kPastKey);
  const Places places(op, call);
  x.RequireRank(2, 3, "[tokens..., (H + 1) * D]");
  const Shape tokens(x.shape.begin(), x.shape.end() - 1);
  x.RequireShape(Extend(tokens, {(op.num_heads + 1) * op.head_size}), "[tokens..., (H + 1) * D]");
  Require(op.token_budget % op.compress_ratio == 0,
          "token_budget must be a multiple of compress_ratio");
  Require(op.epsilon >= 0, "epsilon must not be negative");
  Require(!places.last || !places.ids, "position_ids need cu_seqlens");

  const int ratio = op.compress_ratio, budget = op.token_budget;
  IndexerParams p{ReadSizes(x, past, past, 0), ratio, budget / ratio, nullptr};
  past.RequireShape({p.blocks, places.last ? 1 : 2, p.block_size, op.head_size},
                    places.last ? "[B, 1, length, D]" : "[blocks, 2, rows, D]");
  p.heads = op.num_heads, p.epsilon = op.epsilon;
  p.query = ReadHeads(x, tokens, 0, p.size, p.heads, p.size);
  p.key = ReadHeads(x, tokens, p.heads * p.size, p.size, 1, p.size);
  p.query_gain = Gain(call, op.kQueryGain, p.size).As<float>();
  p.key_gain = Gain(call, op.kKeyGain, p.size).As<float>();
  ReadPlaces(p, call, tokens, places);
  p.skips_padding = false;  // its stock form is the same on every provider
  Extent(p.batch.tokens * (p.heads + 1), "tokens times heads");

  BindCaches(p, call, past, {});
  p.output = call.Output(op.kSelection, Extend(tokens, {p.Capacity()})).data;
  if (HasWork(p)) call.Run(p);
}

}  // namespace ortgdn
