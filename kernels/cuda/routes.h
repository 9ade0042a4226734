// The kernels that entry.cu chooses among for the recurrence.
#pragma once

#include "cuda/entry.h"

namespace ortgdn::cuda {

inline constexpr int kHeadSize = 128;  // of the short and chunked kernels

// GatedDeltaNet, which sets only `delta`, or the whole mixer.
struct Recurrence : MixerParams {
  bool mixer;
};

// Any shape. Leaves the conv's state and update to FinishConv.
void RunGeneric(const Recurrence& p, const Queue& queue);

// Eight tokens at a time, in float. It zeroes all padding, but for a request of more than `longest`
// tokens it does nothing else except capture. It writes the conv's state and update only if
// `finishes_conv`, which needs ShortCanFinishConv.
bool FitsShort(const Recurrence& p);
bool ShortCanFinishConv(const Recurrence& p, const Queue& queue);
void RunShort(const Recurrence& p, int longest, bool finishes_conv, const Queue& queue);

// On tensor cores, for the requests of more than `shortest` tokens. Needs FitsShort too. Leaves
// capture and padding to RunShort, and the conv's state and update to FinishConv.
bool FitsChunked(const Recurrence& p);
void RunChunked(const Recurrence& p, int shortest, const Queue& queue);

// `beside` lets it overlap the previous kernel, which must not read the conv's past state.
void FinishConv(const ConvParams& p, bool beside, const Queue& queue);

}  // namespace ortgdn::cuda
