#include "params/sample.h"

#include "ort/ops.h"

namespace ortgdn {
namespace {

using Op = schema::Sample;

// The rows of an optional table that is `width` wide.
int RowsOf(const Tensor& table, int64_t width, const char* layout) {
  if (!table) return 0;
  table.RequireRank(2, 2, layout);
  table.RequireShape({table.shape[0], width}, layout);
  return Extent(table.shape[0], layout);
}

void ReadSettings(SampleParams& p, const Call& call, const Tensor& settings) {
  const Tensor options = call.Input(Op::kOptions), positions = call.Input(Op::kPositions);
  const Tensor adjustments = call.Input(Op::kAdjustments), biases = call.Input(Op::kBiases);
  const Tensor masks = call.Input(Op::kMasks), proposals = call.Input(Op::kProposals);
  const Tensor latest = call.Input(Op::kLatest);
  Require(options && positions, "settings needs options and positions");
  settings.RequireShape({p.rows, sizeof(SampleSettings) / 4}, "[R, 6]");
  options.RequireShape({p.rows, sizeof(SampleOptions) / 4}, "[R, 8]");
  positions.RequireShape({p.rows}, "[R]");
  latest.RequireShape({p.rows}, "[R]");
  p.adjustment_count = RowsOf(adjustments, 2, "[A, 2]");
  biases.RequireIf(static_cast<bool>(adjustments), "adjustments is");
  biases.RequireShape({p.adjustment_count}, "[A]");
  p.mask_count = RowsOf(masks, (p.vocabulary + 31) / 32, "[M, ceil(V / 32)]");
  p.proposal_count = RowsOf(proposals, p.vocabulary, "[P, V]");
  p.settings = settings.As<SampleSettings>(), p.options = options.As<SampleOptions>();
  p.positions = positions.As<int32_t>(), p.latest = latest.As<int32_t>();
  p.adjustments = adjustments.As<Adjustment>(), p.biases = biases.As<float>();
  p.masks = masks.As<uint32_t>(), p.proposals = proposals.As<float>();
}

void RequireRow(const SampleParams& p, int row) {
  Require(!p.drafts || p.drafts[row] < p.vocabulary, "drafts must be below V");
  if (!p.settings) return;
  Require(!p.latest || p.latest[row] < p.vocabulary, "latest must be below V");
  const SampleSettings& s = p.settings[row];
  const SampleOptions& o = p.options[row];
  Require(s.temperature >= 0 && s.top_p > 0 && s.min_p <= 1 && s.repetition > 0,
          "settings must have temperature >= 0, top_p > 0, min_p <= 1 and repetition > 0");
  Require(o.alternatives <= kMostAlternatives, "options must ask for at most 20 alternatives");
  Require(o.mask < p.mask_count && o.proposal < p.proposal_count && o.first_adjustment >= 0 &&
              int64_t{o.first_adjustment} + o.adjustments <= p.adjustment_count,
          "options must stay within adjustments, masks and proposals");
  for (int i = 0; i < o.adjustments; ++i) {
    const int token = p.adjustments[o.first_adjustment + i].token;
    Require(0 <= token && token < p.vocabulary, "adjustments must name tokens below V");
  }
}

}  // namespace

void Compute(const Op& op, const Call& call) {
  const Tensor logits = call.Input(op.kLogits), settings = call.Input(op.kSettings);
  const Tensor drafts = call.Input(op.kDrafts), first_rows = call.Input(op.kFirstRows);
  logits.RequireRank(2, 3, "[R, V] or [1, R, V]");
  Require((logits.Rank() == 2 || logits.shape[0] == 1) && logits.shape.back() > 0 &&
              logits.shape.back() <= kLargestVocabulary,
          "logits must be [R, V] or [1, R, V] with V from 1 to 2^22, not ", logits.shape);

  SampleParams p{};
  p.type = logits.Type(), p.logits = logits.data;
  p.rows = Extent(logits.shape[logits.Rank() - 2], "the number of rows");
  p.vocabulary = static_cast<int>(logits.shape.back());
  drafts.RequireShape({p.rows}, "[R]");
  first_rows.RequireRank(1, 1, "[B]");
  Require(!first_rows || drafts, "first_rows needs drafts");
  p.drafts = drafts.As<int32_t>(), p.first_rows = first_rows.As<int32_t>();
  if (settings.Count()) ReadSettings(p, call, settings);
  for (int row = 0; call.OnHost() && row < p.rows; ++row) RequireRow(p, row);

  const int64_t described = p.settings ? p.rows : 0;
  const Tensor accepted = call.Output(op.kAccepted, {first_rows.Count()});
  const Tensor logprobs = call.Output(op.kLogprobs, {described, 1 + kMostAlternatives});
  const Tensor alternatives = call.Output(op.kAlternatives, {described, kMostAlternatives});
  alternatives.RequireIf(static_cast<bool>(logprobs), "logprobs is");
  p.tokens = call.Output(op.kTokens, {p.rows}).As<int32_t>();
  p.requests = Extent(accepted.Count(), "the batch size"), p.accepted = accepted.As<int32_t>();
  if (described) p.logprobs = logprobs.As<float>(), p.alternatives = alternatives.As<int32_t>();
  call.Run(p);
}

}  // namespace ortgdn
