// CausalConvWithState and VarlenCausalConvWithState.
#include "cpu/channel_conv.h"
#include "cpu/parallel.h"

namespace ortgdn::cpu {
namespace {

constexpr int kTile = 16;  // tokens

// A task takes a block of channels over a span of tokens.
struct Tiling {
  int channels, span;
};

Tiling ChooseTiling(const ConvParams& p, int longest) {
  // Long runs along the input's contiguous axis stream best.
  Tiling tiling = p.channels_first && longest > kTile ? Tiling{64, 8192} : Tiling{1024, 256};
  // Only a request's first span may need its past state.
  tiling.span = std::max(tiling.span, Reach(p));
  return tiling;
}

void ConvolveSpan(const ConvParams& p, const Tiling& tiling, int64_t request_index, int64_t token,
                  int64_t first_channel) {
  const Request request = p.batch[request_index];
  if (token > 0 && token >= request.length) return;
  const int channels = std::min<int64_t>(tiling.channels, p.channels - first_channel);
  const int64_t end = std::min<int64_t>(token + tiling.span, request.length);
  const auto tile = [&] { return static_cast<int>(std::min<int64_t>(kTile, end - token)); };
  ChannelConv conv(p, request_index, first_channel, channels, tile());
  if (token == 0) {
    conv.ReadPast();
    conv.WriteStates();
  }

  if (!p.channels_first) {
    const Target output = Target{p.output, p.type, p.channels}.At(request.start, first_channel);
    for (; token < end; token += tile()) conv.Convolve(token, tile(), output.At(token, 0));
    return;
  }
  const Target output =
      Target{p.output, p.type, request.rows}.At(request_index * p.channels + first_channel, 0);
  const Scratch token_major(tile(), channels);
  for (; token < std::min<int64_t>(Reach(p), end); token += tile()) {
    conv.Convolve(token, tile(), token_major.At(0));
    Simd().transpose(token_major.At(0), output.At(0, token), tile(), channels);
  }
  if (token < end) conv.ConvolveChannelsFirst(token, end - token, output.At(0, token));
}

}  // namespace

void Run(const ConvParams& p, const Pool& pool) {
  int longest = 1;
  for (int64_t i = 0; i < p.batch.requests; ++i) longest = std::max(longest, p.batch[i].length);
  const Tiling tiling = ChooseTiling(p, longest);
  const int64_t spans = CeilDiv(longest, tiling.span);
  const int64_t blocks = CeilDiv(p.channels, tiling.channels);
  ParallelFor(pool, p.batch.requests * spans * blocks, [&](int64_t i) {
    ConvolveSpan(p, tiling, i / blocks / spans, i / blocks % spans * tiling.span,
                 i % blocks * tiling.channels);
  });
}

}  // namespace ortgdn::cpu
