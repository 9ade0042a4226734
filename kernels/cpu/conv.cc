// CausalConvWithState and VarlenCausalConvWithState.
#include "cpu/channel_conv.h"
#include "cpu/parallel.h"

namespace ortgdn::cpu {
namespace {

// A task takes a block of channels over a span of tokens, a tile of tokens at a time.
struct Tiling {
  int channels, span, tile;
};

Tiling ChooseTiling(const ConvParams& p, int longest) {
  // Long runs along the input's contiguous axis stream best.
  Tiling tiling = p.channels_first && longest > 16 ? Tiling{32, 8192, 128} : Tiling{1024, 256, 16};
  // Only a request's first span may need its past state.
  tiling.span = std::max(tiling.span, Reach(p));
  tiling.tile = std::min(tiling.tile, longest);
  return tiling;
}

void ConvolveSpan(const ConvParams& p, const Tiling& tiling, int64_t request_index,
                  int64_t first_token, int64_t first_channel) {
  const Request request = p.batch[request_index];
  if (first_token > 0 && first_token >= request.length) return;
  const int channels = std::min<int64_t>(tiling.channels, p.channels - first_channel);
  ChannelConv conv(p, request_index, first_channel, channels, tiling.tile);
  if (first_token == 0) {
    conv.ReadPast();
    conv.WriteStates();
  }

  const Scratch token_major(p.channels_first ? tiling.tile : 0, channels);
  const int64_t end = std::min<int64_t>(first_token + tiling.span, request.length);
  for (int64_t token = first_token; token < end; token += tiling.tile) {
    const int rows = std::min<int64_t>(tiling.tile, end - token);
    if (p.channels_first) {
      const Target output{p.output, p.type, request.rows};
      conv.Convolve(token, rows, token_major.At(0));
      Simd().transpose(token_major.At(0),
                       output.At(request_index * p.channels + first_channel, token), rows,
                       channels);
    } else {
      const Target output{p.output, p.type, p.channels};
      conv.Convolve(token, rows, output.At(request.start + token, first_channel));
    }
  }
}

}  // namespace

void Run(const ConvParams& p, const Pool& pool) {
  int longest = 1;
  for (int64_t i = 0; i < p.batch.requests; ++i) longest = std::max(longest, p.batch[i].length);
  const Tiling tiling = ChooseTiling(p, longest);
  const int64_t spans = DivideUp(longest, tiling.span);
  const int64_t blocks = DivideUp(p.channels, tiling.channels);
  ParallelFor(pool, p.batch.requests * spans * blocks, [&](int64_t i) {
    ConvolveSpan(p, tiling, i / blocks / spans, i / blocks % spans * tiling.span,
                 i % blocks * tiling.channels);
  });
}

}  // namespace ortgdn::cpu
