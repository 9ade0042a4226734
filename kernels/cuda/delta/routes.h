// The kernels that route.cu chooses among for the recurrence.
#pragma once

#include "cuda/entry.h"
#include "params/log.h"

namespace ortgdn::cuda {

inline constexpr int kHeadSize = 128;             // of the short and chunked kernels
inline constexpr float kLargestHalfState = 1024;  // leaves float16 room for sums over a head

// GatedDeltaNet, which sets only `delta`, or the whole mixer.
struct Recurrence : MixerParams {
  bool mixer;
  StateLog log{};  // null data unless it is LoggedDeltaMixer
};

// Whether all requests are known to have the same length.
ORTGDN_ANYWHERE bool Alike(const Batch& b) { return !b.offsets && !b.lengths && !b.slots; }

// Any shape. Leaves the conv's state and update to FinishConv, but writes a ring itself.
void RunGeneric(const Recurrence& p, const Queue& queue);

// How the short and the chunked kernels divide a batch.
struct Share {
  int longest_short = INT32_MAX;  // requests up to this length are the short kernel's
  // Unless null, it also takes each head whose state float16 products could not hold, and marks
  // every head of the longer requests here as taken or not: [request][value head].
  uint8_t* taken = nullptr;
};

// Eight tokens at a time, in float. It zeroes all padding and captures for every request, also
// outside its share. It writes the conv's state and update only if `finishes_conv`, which needs
// ShortCanFinishConv.
bool FitsShort(const Recurrence& p);
bool ShortCanFinishConv(const Recurrence& p, const Queue& queue);
void RunShort(const Recurrence& p, const Share& share, bool finishes_conv, const Queue& queue);

// With a log, the same for the requests of more than kMaxCapture tokens. It folds all their logs
// into their states, and leaves their padding and rings to RunLoggedVerify.
void FoldAndRunShort(const Recurrence& p, const Share& share, const Queue& queue);

// With a log, the requests of one token; and the rest of up to kMaxCapture, with those of one
// unless `decoded`. `beside` is as for FinishConv.
bool FitsLogged(const Recurrence& p);
void RunLoggedDecode(const Recurrence& p, bool beside, const Queue& queue);
void RunLoggedVerify(const Recurrence& p, bool decoded, bool beside, const Queue& queue);

// On tensor cores, for the rest of the share. Needs FitsShort too. Leaves capture and padding to
// RunShort, and the conv's state and update to FinishConv.
bool FitsChunked(const Recurrence& p);
void RunChunked(const Recurrence& p, const Share& share, bool follows_short, const Queue& queue);

}  // namespace ortgdn::cuda
