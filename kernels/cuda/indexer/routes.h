// The kernels that route.cu runs for BlockIndexer.
#pragma once

#include "cuda/entry.h"
#include "params/indexer.h"

namespace ortgdn::cuda {

// What the later kernels need to know of a token.
struct alignas(16) IndexedToken {
  int position;     // -1 if it has no cache
  int first_block;  // of its Context
  int end;          // the token after its request's last
};

// Some tokens, and room for their scores.
struct Round {
  const IndexedToken* tokens;  // of the whole batch
  int begin, end;
  float* scores;
  int64_t stride;

  ORTGDN_ANYWHERE float* Scores(int token) const { return scores + (token - begin) * stride; }
};

// Writes raw and pooled keys, and rotated queries to `queries`, which is [tokens, heads, size].
void PrepareIndexer(const IndexerParams& p, void* queries, IndexedToken* tokens,
                    const Queue& queue);

// It skips the tokens that take all their blocks.
void ScoreBlocks(const IndexerParams& p, const void* queries, const Round& round,
                 const Queue& queue);

void ChooseBlocks(const IndexerParams& p, const Round& round, const Queue& queue);

}  // namespace ortgdn::cuda
