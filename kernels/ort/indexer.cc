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
  const Tensor query_gain = call.Input(op.kQueryGain), key_gain = call.Input(op.kKeyGain);
  query_gain.RequireShape({p.size}, "[D]");
  key_gain.RequireShape({p.size}, "[D]");
  p.query_gain = query_gain.As<float>(), p.key_gain = key_gain.As<float>();
  ReadPlaces(p, call, tokens, places);
  p.skips_padding = false;  // its stock form is the same on every provider
  Extent(p.batch.tokens * (p.heads + 1), "tokens times heads");

  const Shape shape{p.blocks, p.kv_heads, p.block_size, p.size};
  const Tensor present = call.StateOutput(op.kPresentKey, shape, past);
  const bool shared = past.Count() && present.data == past.data;
  Require(!shared || shape == past.shape, past.name, " cannot grow in its own buffer");
  p.keys = present.data, p.old_keys = past.data;
  p.fresh = p.last_rows && !shared && present.Count();
  if (!p.fresh) call.Carry(past, present);
  p.output = call.Output(op.kSelection, Extend(tokens, {p.Capacity()})).data;
  if (p.fresh || (p.batch.requests && p.batch.tokens)) call.Run(p);
}

}  // namespace ortgdn
