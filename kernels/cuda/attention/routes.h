// The kernels that route.cu chooses among for GatedAttention.
#pragma once

#include "params/attention.h"

namespace ortgdn::cuda {

// Fills fresh caches: each request's past, and then zeros.
void FillCaches(const AttentionParams& p, const Queue& queue);

// Writes keys and values to the cache, and rotated queries to `queries`, which is
// [tokens, heads, size] in the cache's type. It zeroes the output of tokens that have no cache.
// It lets its successor start only after its own predecessor has ended.
void PrepareAttention(const AttentionParams& p, void* queries, const Queue& queue);

// On tensor cores. It must follow PrepareAttention directly.
bool FitsFlash(const AttentionParams& p);
void RunFlash(const AttentionParams& p, const void* queries, const Queue& queue);

// Any shape, key by key.
void RunGenericAttention(const AttentionParams& p, const void* queries, const Queue& queue);

}  // namespace ortgdn::cuda
