// The kernels that route.cu chooses among for GatedAttention.
#pragma once

#include "cuda/entry.h"
#include "params/attention.h"

namespace ortgdn::cuda {

// Fills fresh caches: each request's past, and then zeros.
void FillCaches(const AttentionParams& p, const Queue& queue);

// Writes keys and values to the cache, and rotated queries to `queries`, which is
// [tokens, heads, size] in the cache's type. It zeroes the output of tokens that have no cache.
// It lets its successor start only after its own predecessor has ended.
void PrepareAttention(const AttentionParams& p, void* queries, const Queue& queue);
// The same, for many tokens in half precision.
bool SuitsPrepareGroups(const AttentionParams& p, const Queue& queue);
void PrepareGroups(const AttentionParams& p, void* queries, const Queue& queue);

// The selections of the requests that have many new tokens and a short context. They pass by all
// their keys, as without a selection. The others gather the chosen ones.
struct KeyMask {
  static constexpr int kFewTokens = kMaxCapture;

  uint64_t* bits = nullptr;  // [tokens, words]
  int words = 0;

  ORTGDN_ANYWHERE int Rows() const { return 64 * words; }
  ORTGDN_ANYWHERE uint64_t* Of(int64_t token) const { return bits + token * words; }
  ORTGDN_ANYWHERE bool Covers(const Context& c) const {
    return c.length > kFewTokens && c.past + c.length <= Rows();
  }
};
// It has no words if it could cover no request.
KeyMask MaskKeys(const AttentionParams& p, const Queue& queue);

// Which keys a launch reads. With a selection, there is one for each of the last two.
enum class Keys {
  kAll,
  kMasked,    // of the requests that the mask covers
  kGathered,  // of the others. A tile is one token, and its keys are the slots of its selection.
};

// A softmax's total weight, which is 0 for a token that sees no key, and else at least about 1.
ORTGDN_ANYWHERE float Divisor(float total) { return total == 0 ? 1 : total; }

// On tensor cores. These must follow PrepareAttention directly, or one another.
bool FitsFlash(const AttentionParams& p);
void RunFlash(const AttentionParams& p, const void* queries, Keys keys, const KeyMask& mask,
              const Queue& queue);

// Hopper's, for what FitsFlash. It reads all keys, or those of the mask if that has words.
bool SuitsPersistentFlash(const AttentionParams& p, const Queue& queue);
void RunPersistentFlash(const AttentionParams& p, const void* queries, const KeyMask& mask,
                        const Queue& queue);

// Any shape, key by key.
void RunGenericAttention(const AttentionParams& p, const void* queries, const Queue& queue);

}  // namespace ortgdn::cuda
